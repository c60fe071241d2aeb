"""The operations that a device may replace with fused kernels of its own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_specdec.ops.attention.dense import dense_attention, encoder_attention, unfused_attention
from hpu_specdec.ops.attention.flat import sum_by_request
from hpu_specdec.ops.layers import add_lora
from hpu_specdec.ops.sample.truncation import cutoff, cutoff_for_draw


class FP8Casts(NamedTuple):
    """How a device turns values of any shape into FP8 codes and back, under a scale [1]."""

    encode: Callable[[Tensor, Tensor], Tensor]  # A value that is too large gets the largest code.
    decode: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    storage_dtype: torch.dtype
    widening: float = 1.0  # A checkpoint's scales grow by this where the codes stop short of 448.
    # This is `times_blocks` for blocks of codes and then their scale, if they need no widening.
    multiply: Callable[..., Tensor] | None = None


class PagedKernels(NamedTuple):
    """Attention that reads a cache's blocks where they lie. The shapes are `PagedAttention`'s."""

    # It takes the cache, new keys or values, `slot_mapping` and `head_rows`.
    write: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    # It takes the queries, both caches, `head_rows`, the metadata's `block_ids`, `mask` and
    # `req_indices`, a list with any `DraftKeys`, and the sinks, the scale and the soft cap.
    attend: Callable[..., Tensor]
    nan_on_overflow: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # as in `ops.finite`


class Kernels:
    """By default they are the plain functions of `ops/`."""

    fp8: FP8Casts

    def __init__(self) -> None:
        self.dense_attention: Callable[..., Tensor] = dense_attention
        self.attention_with_sums: Callable[..., tuple[Tensor, Tensor]] = unfused_attention
        self.encoder_attention: Callable[..., Tensor] = encoder_attention
        self.fp32_softmax = True  # in flat attention
        self.reads_in_place = False  # whether that is worth a `BlockPlaces`
        self.sum_by_request: Callable[..., Tensor] = sum_by_request
        self.cutoff: Callable[..., Tensor] = cutoff
        self.cutoff_for_draw: Callable[..., Tensor] = cutoff_for_draw
        self.add_lora: Callable[..., Tensor] = add_lora
        self.paged: dict[torch.dtype, PagedKernels] = {}  # by the dtype of the cache
        self.has_mxfp4 = True  # whether a graph can hold experts in that format
