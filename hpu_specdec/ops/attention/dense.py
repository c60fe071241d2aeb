"""Attention that scores every token against every key: for a prefill, or a lone request."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.ops.layout import arange


def dense_attention(
    queries: Tensor,  # [1, Hq, T, D]
    keys: Tensor,  # [1, Hkv, K, D]
    values: Tensor,  # [1, Hkv, K, D]
    mask: Tensor | None,  # [T, K]; without one, K is T and attention is causal
    scale: float,
) -> Tensor:  # [1, Hq, T, D]
    return F.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )


def encoder_attention(
    queries: Tensor,  # [R, heads, T, D]
    keys: Tensor,  # [R, heads, K, D]
    values: Tensor,  # [R, heads, K, D]
    mask: Tensor | None,  # [R, 1, T or 1, K]; without one, every query sees every key
    scale: float,
) -> Tensor:  # [R, heads, T, D]
    return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


def unfused_attention(
    queries: Tensor,  # [R, Hq, T, D]
    keys: Tensor,  # [R, Hkv, K, D]
    values: Tensor,  # [R, Hkv, K, D]
    mask: Tensor | None,  # [T, K]; without one, every query sees every key
    scale: float,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor]:  # [R, Hq, T, D], and [R, Hq, T, 1] the log of each softmax's sum
    """For what no fused kernel takes. It holds all the scores: [R, Hq, T, K] in float32."""
    folded = (queries * scale).reshape(*keys.shape[:2], -1, keys.shape[3])
    scores = capped((folded @ keys.transpose(2, 3)).float(), soft_cap).view(*queries.shape[:3], -1)
    scores = scores if mask is None else scores + mask
    logs = scores.log_softmax(3)
    output = logs.exp().to(values.dtype).view(*folded.shape[:3], -1) @ values
    return output.view(queries.shape), scores.amax(3, keepdim=True) - logs.amax(3, keepdim=True)


def sliced_attention(
    queries: Tensor,  # [1, Hq, T, D]
    keys: Tensor,  # [1, Hkv, R * L + K, D]
    values: Tensor,  # [1, Hkv, R * L + K, D]
    mask: Tensor,  # [T, K] for the last keys
    slices: Tensor,  # [R] 0 if every query sees the whole slice, or else -inf
    sinks: Tensor | None,  # [Hq]
    attend: Callable[..., tuple[Tensor, Tensor]],  # like `unfused_attention`, with its scale
) -> Tensor:  # [1, Hq, T, D]
    """Attention for a chunk of a long prompt, most of whose context needs no mask.

    Each slice of L keys takes a softmax of its own, and the results are weighed by their sums.
    """
    count, sizes = slices.shape[0], [keys.shape[2] - mask.shape[1], mask.shape[1]]
    firsts, lasts = zip(keys.split(sizes, 2), values.split(sizes, 2), strict=True)
    stacked = (each[0].unflatten(1, (count, -1)).transpose(0, 1) for each in firsts)
    outputs, log_sums = attend(queries.expand(count, -1, -1, -1), *stacked, None)
    last_output, last_log_sum = attend(queries, *lasts, mask)
    scores = [log_sums + slices.view(-1, 1, 1, 1), last_log_sum]
    scores += [] if sinks is None else [sinks.view(1, -1, 1, 1).expand_as(last_log_sum)]
    shares = torch.cat(scores).log_softmax(0).exp()
    output = (outputs * shares[:count]).sum(0, keepdim=True) + last_output * shares[count]
    return output.to(queries.dtype)


def capped(scores: Tensor, soft_cap: float | None) -> Tensor:  # any shape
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
