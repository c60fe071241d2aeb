"""A simulated Gaudi. It computes real values, and fails or misbehaves wherever a card would.

The code in `devices/hpu` runs over it unchanged. It says nothing about speed.
"""
