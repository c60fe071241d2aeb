"""Ending a request's reasoning once it has used up its `thinking_token_budget`.

A state is a row of int32: the budget, the tokens that are left of it, and the latest L tokens.
"""

import torch
from torch import Tensor

from hpu_specdec.ops.layout import arange, take

# This stands for no budget, and for what is left of one outside reasoning.
UNLIMITED = 2**30
ANY_TOKEN = -1
_FORCED = 1e9  # as in vLLM


def _ends_with(states: Tensor, patterns: Tensor) -> Tensor:  # [..., 2 + L], [N, L] -> [..., N]
    is_met = (states[..., 2:].unsqueeze(-2) == patterns) | (patterns == ANY_TOKEN)
    return is_met.float().amin(-1) > 0


def think(
    states: Tensor,  # [..., 2 + L]
    tokens: Tensor,  # [..., 1]
    markers: Tensor,  # [2, L] the start and the end of reasoning, each after `ANY_TOKEN`s
) -> Tensor:  # [..., 2 + L]
    """Take one more token of text. Each start of reasoning gives the whole budget again."""
    budgets, left, latest = states[..., :1], states[..., 1:2], states[..., 3:]
    starts, ends = _ends_with(torch.cat([budgets, left, latest, tokens], -1), markers).split(1, -1)
    left = torch.where(
        ends | (budgets == UNLIMITED), UNLIMITED, torch.where(starts, budgets, left - 1)
    )
    return torch.cat([budgets, left, latest, tokens], -1)


def think_along_tree(
    states: Tensor,  # [B, 2 + L] after each request's last token
    input_ids: Tensor,  # [B, W]
    parents: Tensor,  # [B, W] as in `Tree`
    max_depth: int,
    markers: Tensor,  # [2, L]
) -> Tensor:  # [B, W, 2 + L]
    nodes = arange(parents.shape[1], parents).unsqueeze(1)
    at_root = at_node = states.unsqueeze(1).expand(-1, parents.shape[1], -1)
    for _ in range(max_depth):  # Each round makes one more depth right.
        followed = think(take(at_node, parents), input_ids.unsqueeze(2), markers)
        at_node = torch.where(nodes == 0, at_root, followed)
    return at_node


def force_end(
    logits: Tensor,  # [B, W, V]
    states: Tensor,  # [B, W, 2 + L]
    ending: Tensor,  # [E] the tokens that end reasoning by force
    prefixes: Tensor,  # [E, L] what precedes each of them in `ending`, after `ANY_TOKEN`s
) -> Tensor:  # [B, W, V]
    """Where nothing is left, go on from the longest part of `ending` that has been said."""
    lengths = arange(ending.shape[0], logits)
    said = torch.where(_ends_with(states, prefixes), lengths, 0).amax(2)
    due = ending.index_select(0, said.flatten()).view(*said.shape, 1)
    tokens = arange(logits.shape[2], logits)
    # A token that a grammar forbids would end the request with an error.
    is_forced = (tokens == due) & (states[..., 1:2] <= 0) & (logits > float("-inf"))
    return torch.where(is_forced, _FORCED, logits)
