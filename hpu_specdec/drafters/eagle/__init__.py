"""EAGLE and EAGLE-3 heads."""
