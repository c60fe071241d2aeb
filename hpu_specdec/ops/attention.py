"""Attention over a paged cache. Every block is gathered once, however long the queries are.

A cache is `[Hkv * P * S, D]`. Heads come first so that gathered blocks feed a matrix product
without being transposed, and it is flat so that a write is one `index_copy_` on dimension 0.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.ops.attention_metadata import AttentionMetadata
from hpu_specdec.ops.finite import zero_overflow
from hpu_specdec.ops.layout import arange

# This is below any score but finite, so that a query which sees no key gives zeros and not NaN.
_FLOOR = -1e30


class DraftKeys(NamedTuple):
    """The keys and values of C drafts of each request. A drafter keeps these out of its cache."""

    keys: Tensor  # [B, C, Hkv * D]
    values: Tensor  # [B, C, Hkv * D]
    mask: Tensor  # [B or 1, W, C] 0 or -inf


def write_cache(
    cache: Tensor,  # [Hkv * P * S, D]
    rows: Tensor,  # [T * Hkv]
    values: Tensor,  # [T, Hkv * D]
    encode: Callable[[Tensor], Tensor] = lambda values: values,  # into the cache's dtype
) -> Tensor:  # [T, Hkv * D] as they were written
    values = encode(zero_overflow(values))
    cache.index_copy_(0, rows, values.reshape(-1, cache.shape[1]))
    return values


def gather_blocks(
    cache: Tensor,  # [Hkv * P, S, D]
    pages: Tensor,  # [N, Hkv] or [Hkv, N]: head * P + block
) -> Tensor:  # [*pages.shape, S, D]
    return cache.index_select(0, pages.flatten()).unflatten(0, pages.shape)


def dense_attention(
    queries: Tensor,  # [1, Hq, T, D]
    keys: Tensor,  # [1, Hkv, K, D]
    values: Tensor,  # [1, Hkv, K, D]
    mask: Tensor | None,  # [T, K]; without one, K is T and attention is causal
    scale: float,
) -> Tensor:  # [1, Hq, T, D]
    """Attention for a prefill, or for the decode of one request."""
    return F.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )


def unfused_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    soft_cap: float | None,
) -> Tensor:  # shapes as in `dense_attention`
    """For what no fused kernel takes. It holds all the scores: [Hq, T, K] in float32."""
    folded, mask = fold_heads(queries * scale, mask, keys.shape[1])
    scores = _capped((folded @ keys.transpose(2, 3)).float(), soft_cap) + mask
    return (scores.log_softmax(3).exp().to(values.dtype) @ values).view(queries.shape)


def _capped(scores: Tensor, soft_cap: float | None) -> Tensor:  # any shape
    return scores if soft_cap is None else (scores / soft_cap).tanh() * soft_cap


def with_sinks(
    queries: Tensor,  # [1, Hq, T, D]
    keys: Tensor,  # [1, Hkv, K, D]
    values: Tensor,  # [1, Hkv, K, D]
    mask: Tensor,  # [T, K]
    sinks: Tensor,  # [Hq] divided by the scale of the scores
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # the first four, with D + 8 and K + 1
    """Make the sink one more key, with a value of zero, so that a fused kernel can take it.

    Each query carries its head's sink in a new column, and only the new key has a 1 there.
    Columns come in eights, since kernels are made for such heads.
    """
    columns = F.pad(sinks.to(queries.dtype).view(1, -1, 1, 1), (0, 7))
    queries = torch.cat([queries, columns.expand(-1, -1, queries.shape[2], -1)], 3)
    sink_key = F.pad(keys.new_full((1, keys.shape[1], 1, 1), 1.0), (keys.shape[3], 7))
    keys = torch.cat([F.pad(keys, (0, 8)), sink_key], 2)
    return queries, keys, F.pad(values, (0, 8, 0, 1)), F.pad(mask, (0, 1))


def causal_mask(queries: Tensor) -> Tensor:  # [1, Hq, T, D] -> [T, T]
    steps = arange(queries.shape[2], queries)
    return torch.where(steps <= steps.unsqueeze(1), 0.0, float("-inf")).to(queries.dtype)


def fold_heads(
    queries: Tensor,  # [1, Hq, T, D]
    mask: Tensor,  # [T, K]
    kv_heads: int,
) -> tuple[Tensor, Tensor]:  # [1, Hkv, Hq / Hkv * T, D], and the mask for that many queries
    """Make one head of those that share their keys, since a product of a few rows runs badly."""
    _, heads, _, head_size = queries.shape
    return queries.reshape(1, kv_heads, -1, head_size), torch.cat([mask] * int(heads // kv_heads))


def sum_by_request(
    values: Tensor,  # [N, X]
    req_indices: Tensor,  # [N]
    one_hot: Tensor,  # [B, N]
) -> Tensor:  # [B, X]
    """Add up each request's blocks. A Gaudi's indexed sums are not safe on repeated indices."""
    # Zero times a NaN would carry the NaN into every other request.
    return one_hot.to(values.dtype) @ values.nan_to_num(0.0, 0.0, 0.0)


def flat_attention(
    queries: Tensor,  # [B, W, Hq, D]
    blocks: Iterator[Tensor],  # [N, Hkv, S, D] of keys, and then of values
    attn_metadata: AttentionMetadata,
    scale: float,
    add_up: Callable[[Tensor, Tensor, Tensor], Tensor] = sum_by_request,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,  # [Hq] a score for each head that brings no value
    drafts: DraftKeys | None = None,  # not together with sinks or a soft cap
) -> Tensor:  # [B, W, Hq, D]
    """Attention for many requests, at a cost that follows N and not B times the longest.

    Each block meets all the queries of its request in one product, and takes a softmax of its own.
    Only the blocks' small results are then rescaled and added up, so the scores are read once.
    The values are asked for only when the keys are done with, so that only one of them is held.
    """
    _, _, mask, req_indices, one_hot = attn_metadata
    assert mask is not None and req_indices is not None and one_hot is not None
    num_reqs, query_len, heads, head_size = queries.shape
    keys = next(blocks)
    _, kv_heads, block_size, _ = keys.shape

    by_head = (queries * scale).transpose(1, 2).reshape(num_reqs, kv_heads, -1, head_size)
    scores = _capped(by_head.index_select(0, req_indices) @ keys.transpose(2, 3), soft_cap)
    del keys
    scores = (
        (scores.view(-1, heads, query_len, block_size) + mask.unsqueeze(1)).float().flatten(1, 2)
    )
    block_peaks = scores.amax(2).clamp_min(_FLOOR)  # [N, Hq * W]
    weights = (scores - block_peaks.unsqueeze(2)).exp()
    parts = weights.to(queries.dtype).unflatten(1, (kv_heads, -1)) @ next(blocks)

    floors = block_peaks.new_full((num_reqs, heads * query_len), _FLOOR)
    if sinks is not None:
        floors = sinks.float().view(1, -1, 1).expand(num_reqs, -1, query_len).reshape(num_reqs, -1)
    if drafts is not None:  # They are like one more block of each request.
        own_keys, own_values = (x.unflatten(2, (kv_heads, -1)).transpose(1, 2) for x in drafts[:2])
        own_scores = (by_head @ own_keys.transpose(2, 3)).view(num_reqs, heads, query_len, -1)
        own_scores = (own_scores + drafts.mask.unsqueeze(1)).float().flatten(1, 2)
        floors = own_scores.amax(2).clamp_min(_FLOOR)
    peaks = floors.index_reduce(0, req_indices, block_peaks, "amax")
    factors = (block_peaks - peaks.index_select(0, req_indices)).exp()
    totals = add_up(weights.sum(2) * factors, req_indices, one_hot)
    if sinks is not None:
        totals = totals + (floors - peaks).exp()
    if drafts is not None:
        own_weights = (own_scores - peaks.unsqueeze(2)).exp()
        totals = totals + own_weights.sum(2)
    # A request's highest score has weight 1, so only a request without keys has a total below 1.
    totals = totals.clamp_min(1.0)
    shares = (factors / totals.index_select(0, req_indices)).unsqueeze(2)
    parts = (parts.flatten(1, 2) * shares).to(queries.dtype).flatten(1)
    output = add_up(parts, req_indices, one_hot)
    if drafts is not None:
        own_shares = (own_weights / totals.unsqueeze(2)).to(queries.dtype)
        output = output + (own_shares.unflatten(1, (kv_heads, -1)) @ own_values).flatten(1)
    return output.view(num_reqs, heads, query_len, head_size).transpose(1, 2)
