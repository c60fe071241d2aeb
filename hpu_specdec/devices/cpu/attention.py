"""The CPU's attention. `ops/attention` has its plain form, with the shapes."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpu_specdec.config.limits import MAX_DEPTH
from hpu_specdec.devices.cpu.kernels import as_rows, empty, is_running, launch
from hpu_specdec.devices.cpu.loops.compiling import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    LONGS,
    MATRIX,
    kernel,
    matrix_on_stack,
    on_stack,
    pointer,
    share,
    unpack,
)
from hpu_specdec.devices.cpu.loops.softmax import count_seen, into_panel, soften
from hpu_specdec.devices.cpu.loops.vectors import (
    PANEL,
    READ_AGAIN,
    at,
    max_rows,
    multiply,
    scale_and_add,
)
from hpu_specdec.devices.kernels import PagedKernels
from hpu_specdec.ops import finite
from hpu_specdec.ops.attention import dense
from hpu_specdec.ops.input_batch import NULL_BLOCK

_FLOOR = np.float32(-1e30)  # as in `ops`
_LARGEST = np.float32(finite.LARGEST)
_ZERO, _ONE = np.float32(0), np.float32(1)
_KEYS, _SCORED = PANEL, max_rows(PANEL)  # keys and queries that are scored together
_QUERIES = 96  # that go through the blocks together


@kernel
def _store(arguments: Any, thread: int, threads: int) -> None:
    cache, new, slot_mapping, head_rows = unpack(arguments, (MATRIX, MATRIX, LONGS, LONGS))
    for token in share(len(slot_mapping), thread, threads):
        for head in range(len(head_rows)):
            own = new[token, head * cache.shape[1] :]
            into = cache[head_rows[head] + slot_mapping[token]]
            for i in range(len(into)):
                into[i] = own[i] if abs(own[i]) < _LARGEST else np.float32(0)


def _write(cache: Tensor, new: Tensor, slot_mapping: Tensor, head_rows: Tensor) -> Tensor:
    launch(_store, new.numel(), cache, as_rows(new), slot_mapping.contiguous(), head_rows)
    return cache  # as in `PagedKernels`


@kernel
def _check_sizes(arguments: Any, thread: int, threads: int) -> None:
    found = unpack(arguments, (MATRIX, MATRIX, MATRIX, MATRIX, MATRIX, INT))
    out, attended, queries, keys, values, kv_size = found
    for token in share(len(out), thread, threads):
        into, size = out[token], np.float32(0)
        for i in range(len(into)):
            into[i] = attended[token, i]
            size += abs(queries[token, i])
        for i in range(kv_size):
            size += abs(keys[token, i]) + abs(values[token, i])
        if not size < _LARGEST:
            into[:] = np.nan


def _nan_on_overflow(output: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    out, matrices = empty(*output.shape), map(as_rows, (output, queries, keys, values))
    launch(_check_sizes, out.numel(), out, *matrices, keys.shape[1])
    return out  # as in `PagedKernels`


@cache
def _attender(size: int) -> Any:
    """Build the kernel for heads of that size. It reads each block where it lies.

    It turns a few keys into a panel, as a linear layer's weight is, and all the queries that
    share those keys then meet it. So drafts add little to the cost of a request.
    """
    tile = max_rows(size)

    @kernel
    def attend(arguments: Any, thread: int, threads: int) -> None:
        tensors = MATRIX, MATRIX, MATRIX, LONGS, LONGS, INTS, MATRIX, MATRIX, MATRIX, MATRIX, MATRIX
        found = unpack(arguments, (*tensors, FLOATS, INT, INT, FLOAT, FLOAT))
        out, queries, keys, head_rows, block_ids, req_indices, values, mask = found[:8]
        draft_keys, draft_values, draft_mask, sinks, block_size, width, scale, soft_cap = found[8:]
        rows, kv_heads = len(out) // width, len(head_rows)
        group, num_drafts = out.shape[1] // size // kv_heads, len(draft_keys) // rows
        parts = (width * group + _QUERIES - 1) // _QUERIES
        own, sums = matrix_on_stack(_QUERIES, size), matrix_on_stack(_QUERIES, size)
        scores, states = matrix_on_stack(_QUERIES, _KEYS), matrix_on_stack(_QUERIES, 3)
        panel, added = matrix_on_stack(size, _KEYS), matrix_on_stack(tile, size)
        own_values = matrix_on_stack(num_drafts, size)
        tokens = pointer(on_stack(8 * _QUERIES), INT)

        for item in range(thread, rows * kv_heads * parts, threads):
            rest, kv_head = divmod(item, kv_heads)
            row, part = divmod(rest, parts)
            start, count = part * _QUERIES, min(_QUERIES, width * group - part * _QUERIES)
            for q in range(count):
                tokens[q], head = (start + q) // group, kv_head * group + (start + q) % group
                query = at(queries, row * width + tokens[q], head * size)
                scale_and_add(at(own, q, 0), query, scale, 0, size)
                sums[q] = 0
                states[q, 0], states[q, 1] = (sinks[head], _ONE) if len(sinks) else (_FLOOR, _ZERO)
            for s in range(num_drafts):
                value = at(draft_values, row * num_drafts + s, kv_head * size)
                scale_and_add(at(own_values, s, 0), value, 0, 0, size)

            for n in range(len(block_ids) + (num_drafts > 0)):
                if n == len(block_ids):  # The drafts are like one more block of each row.
                    block_keys = draft_keys[row * num_drafts :, kv_head * size :]
                    bias = draft_mask[row * width % len(draft_mask) :, 0:]
                    block_values, used, ahead = own_values, num_drafts, 0
                elif block_ids[n] == NULL_BLOCK or (len(req_indices) and req_indices[n] != row):
                    continue
                else:
                    first, used = head_rows[kv_head] + block_ids[n] * block_size, block_size
                    block_keys, block_values = keys[first:, 0:], values[first:]
                    bias = mask[n * width :, 0:] if len(req_indices) else mask[0:, n * block_size :]
                    following = block_ids[min(n + 1, len(block_ids) - 1)]
                    ahead = (following - block_ids[n]) * block_size * size * 4

                for s in range(0, used, _KEYS):
                    # Keys that no query sees, such as those of later tokens, are not read.
                    seen = 0
                    for token in range(tokens[0], tokens[count - 1] + 1):
                        seen = max(seen, count_seen(at(bias, token, s), used - s))
                    if not seen:
                        continue
                    into_panel(panel, block_keys[s : s + seen], size, ahead)
                    for q in range(0, count, _SCORED):
                        some = own[q : min(q + _SCORED, count)]
                        multiply(scores[q:], some, panel, _KEYS, 0, READ_AGAIN)
                    for q in range(count):
                        for i in range(seen if soft_cap else 0):
                            scores[q, i] = np.tanh(scores[q, i] / soft_cap) * soft_cap
                        soften(at(scores, q, 0), at(bias, tokens[q], s), seen, at(states, q, 0))
                    for q in range(0, count, tile):
                        weights = scores[q : min(q + tile, count), :seen]
                        multiply(added, weights, block_values[s:], size, ahead, READ_AGAIN)
                        for i in range(len(weights)):
                            kept = at(sums, q + i, 0)
                            scale_and_add(kept, kept, states[q + i, 2], at(added, i, 0), size)

            for q in range(count):
                head = kv_head * group + (start + q) % group
                # A query's highest score has weight 1, so only one without keys has less in all.
                factor = _ONE if states[q, 1] < 1 else _ONE / states[q, 1]
                into = at(out, row * width + tokens[q], head * size)
                scale_and_add(into, at(sums, q, 0), factor, 0, size)

    return attend


def _paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    head_rows: Tensor,
    block_ids: Tensor,
    mask: Tensor,
    req_indices: Tensor | None,
    drafts: list[Tensor],
    sinks: Tensor | None,
    scale: float,
    soft_cap: float | None,
) -> Tensor:  # as in `PagedKernels`
    out, width = empty(*queries.shape), mask.shape[-2]
    block_size = mask.numel() // (width * len(block_ids))
    own = [as_rows(each.flatten(0, 1)) for each in drafts] if drafts else (None,) * 3
    tensors = out, as_rows(queries), keys, head_rows, block_ids, req_indices, values
    options = sinks, block_size, width, scale, soft_cap or 0.0
    work = mask.numel() * queries.shape[1]
    launch(_attender(keys.shape[1]), work, *tensors, as_rows(mask.flatten(0, -2)), *own, *options)
    return out


KERNELS = PagedKernels(_write, _paged_attention, _nan_on_overflow)


def sum_by_request(values: Tensor, req_indices: Tensor, one_hot: Tensor) -> Tensor:
    """Here an indexed sum is safe, and costs B times less than the product."""
    sums = values.new_zeros(len(one_hot), values.shape[1], dtype=torch.float32)
    return sums.index_add_(0, req_indices, values.float()).to(values.dtype)


def dense_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    if mask is None or not 1 < queries.shape[2] <= 1 + MAX_DEPTH:
        return dense.dense_attention(queries, keys, values, mask, scale)
    folded, mask = dense.fold_heads(queries, mask, keys.shape[1])
    return dense.dense_attention(folded, keys, values, mask, scale).reshape_as(queries)


@torch.library.custom_op("hpu_specdec::encoder_attention", mutates_args=(), device_types="cpu")
def encoder_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:  # as in `ops.attention.dense`
    """PyTorch's kernel is good at this, but would take a minute for warm-up's largest image."""
    if not is_running():
        return torch.zeros_like(queries)
    return dense.encoder_attention(queries, keys, values, mask, scale).contiguous()
