"""The CPU's attention. `ops/attention` has its plain form, with the shapes."""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from hpu_specdec.config.limits import MAX_DEPTH
from hpu_specdec.devices.cpu.kernels import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    LONGS,
    MATRIX,
    as_rows,
    empty,
    kernel,
    launch,
    matrix_on_stack,
    pointer,
    share,
    unpack,
)
from hpu_specdec.devices.cpu.vectors import (
    LANES,
    READ_AGAIN,
    add_products,
    max_rows,
    prefetch,
    soften,
)
from hpu_specdec.devices.kernels import PagedKernels
from hpu_specdec.ops import finite
from hpu_specdec.ops.attention import dense
from hpu_specdec.ops.input_batch import NULL_BLOCK

_FLOOR = np.float32(-1e30)  # as in `ops`
_LARGEST = np.float32(finite.LARGEST)
_KEYS = 8  # that are scored together
_VECTORS = 4  # of queries, that go through the blocks together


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

    Each lane of a vector has one query, so that drafts add little to the cost of a row.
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
        queries_per_head, most = width * group, _VECTORS * LANES
        parts = (queries_per_head + most - 1) // most
        own, sums = matrix_on_stack(_VECTORS, size * LANES), matrix_on_stack(most, size)
        states = matrix_on_stack(_VECTORS * 3, LANES)  # as in `soften`
        scores = matrix_on_stack(max(block_size, num_drafts), LANES)
        drafts = matrix_on_stack(2 * num_drafts, size)

        for item in range(thread, rows * kv_heads * parts, threads):
            rest, kv_head = divmod(item, kv_heads)
            row, part = divmod(rest, parts)
            start, count = part * most, min(most, queries_per_head - part * most)
            vectors = (count + LANES - 1) // LANES
            tokens = range(start // group, (start + count - 1) // group + 1)
            sums[:count], own[:vectors], states[: 3 * vectors] = 0, 0, 0
            states[: 3 * vectors : 3] = _FLOOR
            for q in range(count):
                (vector, lane), (token, head) = divmod(q, LANES), divmod(start + q, group)
                head += kv_head * group
                query = queries[row * width + token, head * size :]
                for i in range(size):
                    own[vector, i * LANES + lane] = query[i] * scale
                if len(sinks):
                    states[3 * vector, lane], states[3 * vector + 1, lane] = sinks[head], 1
            for s in range(num_drafts):
                for i in range(size):
                    drafts[s, i] = draft_keys[row * num_drafts + s, kv_head * size + i]
                    drafts[num_drafts + s, i] = draft_values[
                        row * num_drafts + s, kv_head * size + i
                    ]

            for n in range(len(block_ids) + (num_drafts > 0)):
                if n == len(block_ids):  # The drafts are like one more block of each row.
                    block_keys, block_values, used = drafts, drafts[num_drafts:], num_drafts
                    bias, ahead = draft_mask[row * width % len(draft_mask) :, 0:], 0
                elif block_ids[n] == NULL_BLOCK or (len(req_indices) and req_indices[n] != row):
                    continue
                else:
                    first, used = head_rows[kv_head] + block_ids[n] * block_size, block_size
                    block_keys, block_values = keys[first:], values[first:]
                    bias = mask[n * width :, 0:] if len(req_indices) else mask[0:, n * block_size :]
                    following = block_ids[min(n + 1, len(block_ids) - 1)]
                    ahead = (following - block_ids[n]) * block_size * size * 4
                # Keys that no query sees, such as those of padding, are not read.
                seen = biased = np.int32(0)
                for token in tokens:
                    biases = pointer(bias[token].ctypes.data, numba.float32)
                    for s in range(used):
                        seen = max(seen, np.int32(s + 1) if biases[s] > -np.inf else np.int32(0))
                        biased |= biases[s] != 0

                for vector in range(vectors if seen else 0):
                    first, last = vector * LANES, min(count, (vector + 1) * LANES)
                    scores[:seen] = 0
                    for s in range(0, seen, _KEYS):
                        some = block_keys[s : min(s + _KEYS, seen)]
                        for line in range(0, 0 if vector else _KEYS * size * 4, 64):
                            prefetch(some.ctypes.data + ahead + line, READ_AGAIN)
                        add_products(scores[s:], some, own[vector], LANES, 0, READ_AGAIN)
                    if soft_cap:
                        scores[:seen] = np.tanh(scores[:seen] / soft_cap) * soft_cap
                    for q in range(first, last if biased else first):
                        token = (start + q) // group
                        for s in range(seen):
                            scores[s, q - first] += bias[token, s]
                    soften(scores, seen, states[3 * vector :])
                    for q in range(first, last):
                        factor = states[3 * vector + 2, q - first]
                        for i in range(size):
                            sums[q, i] *= factor
                    for q in range(first, last, tile):
                        weights = scores[:seen, q - first : min(q + tile, last) - first].T
                        add_products(sums[q:], weights, block_values, size, ahead, READ_AGAIN)

            for q in range(count):
                token, head = divmod(start + q, group)
                into = out[row * width + token, (kv_head * group + head) * size :]
                # A query's highest score has weight 1, so only one without keys has less in all.
                total = states[3 * (q // LANES) + 1, q % LANES]
                total = np.float32(1) if total < 1 else total
                for i in range(size):
                    into[i] = sums[q, i] / total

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
