"""The gated delta rule and its causal convolution, for many tokens at once.

Each of Hv heads has a state S [Dk, Dv]. A token fades it, and then adds key x update, where the
update is the share `beta` of what its value lacks: beta * (value - key @ S). An update depends
only on the tokens before it. So the state after any number of a window's tokens can be had from
the state before the window and its `Updates`, and that is how a rejected draft is undone.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


class Tokens(NamedTuple):
    """All in float32. Padding has a `beta` and a `fade` of 0, and so changes nothing."""

    queries: Tensor  # [B, Hv, W, Dk]
    keys: Tensor  # [B, Hv, W, Dk]
    values: Tensor  # [B, Hv, W, Dv]
    betas: Tensor  # [B, Hv, W, 1]
    fades: Tensor  # [B, Hv, W, 1] logarithms


class Updates(NamedTuple):
    keys: Tensor  # [B, Hv, W, Dk]
    values: Tensor  # [B, Hv, W, Dv]
    fades: Tensor  # [B, Hv, W, 1]


def causal_conv(
    joined: Tensor,  # [B, K - 1 + W, C] the K - 1 inputs before a window, then its own
    weight: Tensor,  # [K, C]
) -> Tensor:  # [B, W, C]
    width = joined.shape[1] - len(weight) + 1
    taps = [joined[:, tap : tap + width] * row for tap, row in enumerate(weight.unbind())]
    return F.silu(torch.stack(taps).sum(0))


def rows_from(
    values: Tensor,  # [B, n, C]
    starts: Tensor,  # [B]
    count: int,
) -> Tensor:  # [B, count, C]
    rows, length = values.shape[:2]
    firsts = torch.arange(rows, dtype=torch.int32, device=values.device) * length + starts
    places = firsts.unsqueeze(1) + torch.arange(count, dtype=torch.int32, device=values.device)
    return values.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, (rows, count))


def advance(
    state: Tensor,  # [B, Hv, Dk, Dv]
    updates: Updates,
    counts: Tensor | None = None,  # [B]
) -> Tensor:  # [B, Hv, Dk, Dv]
    """The state after the first `counts` tokens of a window, or after all."""
    keys, values, fades = updates
    if counts is not None:
        steps = torch.arange(keys.shape[2], dtype=torch.int32, device=keys.device)
        kept = steps.view(-1, 1) < counts.view(-1, 1, 1, 1)
        keys, values, fades = (torch.where(kept, part, 0.0) for part in updates)
    so_far = fades.cumsum(2)
    total = so_far[:, :, -1:]
    return state * total.exp() + (keys * (total - so_far).exp()).transpose(2, 3) @ values


def window(
    state: Tensor,  # [B, Hv, Dk, Dv]
    tokens: Tokens,
) -> tuple[Tensor, Updates]:  # [B, Hv, W, Dv]
    """The outputs of a few tokens. The state is left for `advance`, once it is known how far."""
    return _read(state, _prepare(tokens))


def chunked(
    state: Tensor,  # [B, Hv, Dk, Dv]
    tokens: Tokens,
) -> tuple[Tensor, Tensor]:  # [B, Hv, W, Dv], and the state after them
    """Many tokens. Only what depends on the state is done chunk by chunk."""
    width = int(tokens.keys.shape[2])
    size = min(width, CHUNK)
    padded = (F.pad(part, (0, 0, 0, -width % size)) for part in tokens)
    prepared = _prepare(Tokens(*(part.unflatten(2, (-1, size)) for part in padded)))
    outputs = []
    for chunk in zip(*(part.unbind(2) for part in prepared), strict=True):
        output, updates = _read(state, _Prepared(*chunk))
        outputs.append(output)
        state = advance(state, updates)
    return torch.cat(outputs, 2).narrow(2, 0, width), state


class _Prepared(NamedTuple):
    """What a chunk of C tokens needs of no state. All are [..., C, n]."""

    keys: Tensor
    fades: Tensor
    queries: Tensor  # faded from the chunk's start
    attention: Tensor  # of each query to the updates up to its own
    own_updates: Tensor  # as they would be from a state of zeros
    state_weights: Tensor  # times the state: what to take off those


def _prepare(tokens: Tokens) -> _Prepared:
    queries, keys, values, betas, fades = tokens
    steps = torch.arange(keys.shape[-2], dtype=torch.int32, device=keys.device)
    rows, columns = steps.view(-1, 1), steps.view(1, -1)
    so_far = fades.cumsum(-2)
    between = torch.where(columns <= rows, so_far - so_far.transpose(-1, -2), -torch.inf).exp()
    overlaps = (keys @ keys.transpose(-1, -2)) * between * betas

    # Invert I + the overlaps below the diagonal, doubling the size of the blocks that are done.
    # The shorter product of powers would overflow on a run of like keys.
    inverse, size = torch.where(columns == rows, 1.0, 0.0), 1
    while size < len(steps):
        row_block, column_block = (torch.floor_divide(s, size) for s in (rows, columns))
        joining = (row_block % 2 == 1) & (column_block == row_block - 1)
        inverse = inverse - inverse @ torch.where(joining, overlaps, 0.0) @ inverse
        size *= 2

    return _Prepared(
        keys=keys,
        fades=fades,
        queries=queries * so_far.exp(),
        attention=(queries @ keys.transpose(-1, -2)) * between,
        own_updates=inverse @ (values * betas),
        state_weights=inverse @ (keys * (betas * so_far.exp())),
    )


def _read(state: Tensor, chunk: _Prepared) -> tuple[Tensor, Updates]:  # state: [B, Hv, Dk, Dv]
    values = chunk.own_updates - chunk.state_weights @ state
    outputs = chunk.queries @ state + chunk.attention @ values
    return outputs, Updates(chunk.keys, values, chunk.fades)
