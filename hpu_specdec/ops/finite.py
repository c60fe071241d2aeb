"""Keeping a token whose numbers are not finite away from all others, and reporting it to the host.

A mask hides a key by adding -inf to its score, and a value by a weight of zero. Neither hides a
NaN, or a score that has overflowed. So such numbers are stored as zeros, and the token's own
output becomes NaN instead. The residual stream carries that to the logits, where it is noticed.
"""

import torch
from torch import Tensor

# No working model comes near this, and no product of two smaller numbers can overflow a score.
LARGEST = 2.0**40
# In place of a sampled token, `NOT_FINITE - p` says that the numbers at position p are not finite.
NOT_FINITE = -3


def zero_overflow(values: Tensor) -> Tensor:  # any shape
    return torch.where(values.abs() < LARGEST, values, 0.0)


def nan_on_overflow(
    output: Tensor,  # [T, X]
    *inputs: Tensor,  # [T, any] each
) -> Tensor:  # [T, X]
    sizes = torch.cat(inputs, 1).abs().sum(1, keepdim=True)
    return torch.where(sizes < LARGEST, output, torch.nan)


def is_finite(values: Tensor) -> Tensor:  # [T, X] -> [T] bool
    return values.sum(1).abs() < torch.inf


def mark_failures(
    sampled: Tensor,  # [T]
    are_finite: Tensor,  # [T] bool
    positions: Tensor,  # [T]
) -> Tensor:  # [T]
    return torch.where(are_finite, sampled, positions * -1 + NOT_FINITE)
