"""Corrections to vLLM's model classes, and uses of their private names."""
