"""Gumbel noise as a pure function of (seed, position, token).

No generator state exists, so there is nothing to rewind after a rejected draft and nothing that
another request could disturb. All arithmetic is int32, wrapping on overflow.
"""

import torch
from torch import Tensor

# These odd multipliers have well-mixed bits. One is the golden ratio's, and two are MurmurHash3's.
_GOLDEN = 0x9E3779B1 - 2**32
_FIRST = 0x85EBCA6B - 2**32
_SECOND = 0xC2B2AE35 - 2**32

_BELOW_ONE = 1.0 - 2.0**-24


def _fold(bits: Tensor, by: int) -> Tensor:  # int32, any shape
    """Mix the high bits into the low. The mask drops the copies that a shift makes of the sign."""
    return torch.bitwise_right_shift(bits, by).bitwise_and_(2 ** (32 - by) - 1).bitwise_xor_(bits)


def _scramble(bits: Tensor) -> Tensor:  # int32, any shape
    bits = _fold(bits + _GOLDEN, 16).mul_(_FIRST)
    return _fold(_fold(bits, 13).mul_(_SECOND), 16)


def uniform(
    seeds: Tensor,  # [T, 2] int32: the low and the high word
    positions: Tensor,  # [T] int32
    tokens: Tensor,  # [V] or [T, V] int32
) -> Tensor:  # [T, V] float32, strictly inside (0, 1)
    low, high = seeds.unbind(1)
    # With only one key of 32 bits, a busy server would soon give two tokens the same noise.
    first_key = _scramble(_scramble(_scramble(low) + high) + positions)
    second_key = _scramble(_scramble(_scramble(high) + positions) + low)

    bits = torch.bitwise_xor(first_key.unsqueeze(1), _scramble(tokens)).mul_(_FIRST)
    bits = _fold(bits, 15).add_(second_key.unsqueeze(1)).mul_(_SECOND)
    bits = _fold(bits, 15).mul_(_GOLDEN)
    return bits.bitwise_and_(2**31 - 1).float().add_(0.5).mul_(2.0**-31).clamp_max_(_BELOW_ONE)


def gumbel(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:  # shapes as in `uniform`
    # Using 1 - u takes the large values, which decide a draw, from near 0, where floats are dense.
    return uniform(seeds, positions, tokens).neg_().log1p_().neg_().log_().neg_()
