"""Choosing tokens, and accepting the drafts that guessed them."""

import torch
from torch import Tensor

from hpu_specdec.ops.noise import gumbel


def greedy(logits: Tensor) -> Tensor:  # [T, V] -> [T] int32
    return logits.argmax(1).int()


def sample(
    logits: Tensor,  # [T, V]
    temperatures: Tensor,  # [T], 0 for greedy
    seeds: Tensor,  # [T, 2] int32
    positions: Tensor,  # [T] int32
) -> Tensor:  # [T] int32
    """Draw from softmax(logits / temperature) by the Gumbel-max trick."""
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    # Scaling the noise, not the logits, makes temperature 0 greedy without a special case.
    return greedy(gumbel(seeds, positions, tokens).mul_(temperatures.unsqueeze(1)).add_(logits))


def count_kept(
    window: Tensor,  # [B, W] each row's last token, then its drafts
    sampled: Tensor,  # [B, W] the target's token after each of those
    counts: Tensor,  # [B] tokens of each row that are not padding
) -> Tensor:  # [B] int32
    """How many of the sampled tokens stand: one, and one more for each leading right draft."""
    width = window.shape[1]
    steps = torch.arange(1, width, dtype=torch.int32, device=window.device)
    first_miss = torch.where(window[:, 1:] == sampled[:, :-1], width, steps).amin(1)
    return torch.minimum(first_miss, counts)
