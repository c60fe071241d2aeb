"""The scan of a recurrent layer and its causal convolution, for many tokens at once.

Each of Hv heads has a state S [Dk, Dv]. A token first multiplies S by its decay. It then adds the
outer product of its key and its update. In Mamba-2 that update is the token's value, and under the
delta rule it is beta * (value - key @ S). An update depends only on earlier tokens. So the state
after any number of a pass's tokens follows from the state before the pass and its `StateUpdates`.
A rejected draft is undone by never applying its update.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.ops.layout import arange, operand

CHUNK = 64


class ScanInputs(NamedTuple):
    """All are float32. Padding has an update and a log decay of 0, and so changes nothing."""

    queries: Tensor  # [B, Hv, W, Dk]
    keys: Tensor  # [B, Hv, W, Dk]
    values: Tensor  # [B, Hv, W, Dv]
    log_decays: Tensor  # [B, Hv, W, 1]
    betas: Tensor | None = None  # [B, Hv, W, 1] under the delta rule

    @classmethod
    def by_head(cls, *parts: Tensor) -> "ScanInputs":  # [B, W, Hv, n] each
        return cls(*(part.transpose(1, 2) for part in parts))


class StateUpdates(NamedTuple):
    keys: Tensor  # [B, Hv, W, Dk]
    values: Tensor  # [B, Hv, W, Dv]
    log_decays: Tensor  # [B, Hv, W, 1]


def causal_conv(
    joined: Tensor,  # [B, K - 1 + W, C] the K - 1 inputs before a pass, then the pass's own
    weight: Tensor,  # [K, C]
    bias: Tensor | None = None,  # [C]
) -> Tensor:  # [B, W, C]
    width = joined.shape[1] - len(weight) + 1
    terms = [joined[:, shift : shift + width] * row for shift, row in enumerate(weight.unbind())]
    total = torch.stack(terms).sum(0)
    return F.silu(total if bias is None else total + bias)


def slice_rows(
    values: Tensor,  # [B, n, C]
    starts: Tensor,  # [B]
    count: int,
) -> Tensor:  # [B, count, C]
    rows, length = values.shape[:2]
    firsts = arange(rows, values) * operand(length, values) + starts
    index = firsts.unsqueeze(1) + arange(count, values)
    return values.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, (rows, count))


def apply_updates(
    state: Tensor,  # [B, Hv, Dk, Dv]
    updates: StateUpdates,
    num_committed: Tensor | None = None,  # [B]
) -> Tensor:  # [B, Hv, Dk, Dv]
    """Return the state after the first `num_committed` tokens of a pass, or else after all."""
    keys, values, log_decays = updates
    if num_committed is not None:
        steps = arange(keys.shape[2], keys)
        is_accepted = steps.view(-1, 1) < num_committed.view(-1, 1, 1, 1)
        keys, values, log_decays = (torch.where(is_accepted, part, 0.0) for part in updates)
    so_far = log_decays.cumsum(2)
    total = so_far[:, :, -1:]
    return state * total.exp() + (keys * (total - so_far).exp()).transpose(2, 3) @ values


def deferred_scan(
    state: Tensor,  # [B, Hv, Dk, Dv]
    tokens: ScanInputs,
) -> tuple[Tensor, StateUpdates]:  # [B, Hv, W, Dv]
    """Compute the outputs of a verify. Its updates wait until acceptance is known."""
    return _read(state, _prepare(tokens))


def chunked_scan(
    state: Tensor,  # [B, Hv, Dk, Dv]
    tokens: ScanInputs,
) -> tuple[Tensor, Tensor]:  # [B, Hv, W, Dv], and the state after them
    """Compute a prefill. Only the work that depends on the state is done chunk by chunk."""
    width = int(tokens.keys.shape[2])
    size = min(width, CHUNK)
    # Where there is nothing to add, `pad` keeps its input's strides, which a trace does not expect.
    given = (part.contiguous() for part in tokens if part is not None)
    padded = (F.pad(part, (0, 0, 0, -width % size)) for part in given)
    prepared = _prepare(ScanInputs(*(part.unflatten(2, (-1, size)) for part in padded)))
    outputs = []
    for chunk in zip(*(part.unbind(2) for part in prepared if part is not None), strict=True):
        output, updates = _read(state, _Prepared(*chunk))
        outputs.append(output)
        state = apply_updates(state, updates)
    return torch.cat(outputs, 2).narrow(2, 0, width), state


class _Prepared(NamedTuple):
    """The part of a chunk's work that needs no state. With C tokens, all are [..., C, n]."""

    keys: Tensor
    log_decays: Tensor
    queries: Tensor  # decayed from the chunk's start
    attention: Tensor  # of each query to the updates up to its own
    own_updates: Tensor  # as they would be from a state of zeros
    state_weights: Tensor | None = None  # The delta rule subtracts their product with the state.


def _prepare(tokens: ScanInputs) -> _Prepared:
    queries, keys, values, log_decays, betas = tokens
    steps = arange(keys.shape[-2], keys)
    rows, columns = steps.view(-1, 1), steps.view(1, -1)
    so_far = log_decays.cumsum(-2)
    between = torch.where(columns <= rows, so_far - so_far.transpose(-1, -2), -torch.inf).exp()
    common = keys, log_decays, queries * so_far.exp(), (queries @ keys.transpose(-1, -2)) * between
    if betas is None:
        return _Prepared(*common, values)
    overlaps = (keys @ keys.transpose(-1, -2)) * between * betas

    # Invert I + the overlaps below the diagonal, doubling the size of the blocks that are done.
    # The shorter product of powers would overflow on a run of similar keys.
    inverse, size = torch.where(columns == rows, 1.0, 0.0), 1
    while size < len(steps):
        row_block, column_block = (torch.floor_divide(s, size) for s in (rows, columns))
        joining = (row_block % 2 == 1) & (column_block == row_block - 1)
        inverse = inverse - inverse @ torch.where(joining, overlaps, 0.0) @ inverse
        size *= 2

    state_weights = inverse @ (keys * (betas * so_far.exp()))
    return _Prepared(*common, inverse @ (values * betas), state_weights)


def _read(state: Tensor, chunk: _Prepared) -> tuple[Tensor, StateUpdates]:  # [B, Hv, Dk, Dv]
    values = chunk.own_updates
    if chunk.state_weights is not None:
        values = values - chunk.state_weights @ state
    outputs = chunk.queries @ state + chunk.attention @ values
    return outputs, StateUpdates(chunk.keys, values, chunk.log_decays)
