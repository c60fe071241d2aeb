"""Paged attention, as a module that holds its own KV cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import FullAttentionSpec

from hpu_specdec.config.validation import FP8_CACHES
from hpu_specdec.devices import Device
from hpu_specdec.ops import attention as ops
from hpu_specdec.ops.attention_metadata import AttentionMetadata
from hpu_specdec.ops.finite import nan_on_overflow
from hpu_specdec.ops.fp8 import FP8
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.pruning import Pruning, gather_kept, scatter_kept


class AttentionOptions(NamedTuple):
    kv_heads: int
    head_size: int
    scale: float
    soft_cap: float | None = None
    sinks: Tensor | None = None  # [Hq]
    kv_scales: tuple[float, float] = (1.0, 1.0)  # Only an FP8 cache has a use for these.
    is_latent: bool = False  # whether each key is its own value too, and is cached once


def paged_attention(
    options: AttentionOptions, config: VllmConfig, device: Device
) -> "PagedAttention":
    is_fp8 = config.cache_config.cache_dtype in FP8_CACHES
    # A layer with a window keeps all its blocks too, so that all layers share one block table.
    spec = FullAttentionSpec(
        block_size=config.cache_config.block_size,
        num_kv_heads=options.kv_heads,
        head_size=options.head_size,
        head_size_v=0 if options.is_latent else options.head_size,
        dtype=FP8 if is_fp8 else cast(torch.dtype, config.model_config.dtype),
    )
    if spec.dtype in device.kernels.paged:
        return FusedPagedAttention(spec, options, device)
    return (FP8PagedAttention if is_fp8 else PagedAttention)(spec, options, device)


class PagedAttention(nn.Module):
    """One layer's KV cache, and attention over it."""

    keys: Tensor  # [Hkv * P * S, D]
    values: Tensor  # [Hkv * P * S, D], unless the cache is latent
    head_pages: Tensor  # [Hkv] the first page of each head
    head_rows: Tensor  # [Hkv] the first row of each head
    sinks: Tensor | None  # [Hq]

    def __init__(self, spec: FullAttentionSpec, options: AttentionOptions, device: Device) -> None:
        super().__init__()
        self.spec, self.device, self.cache_dtype = spec, device, spec.dtype
        self.scale, self.soft_cap = options.scale, options.soft_cap
        self.is_latent = options.is_latent
        sinks = options.sinks
        self.register_buffer("sinks", None if sinks is None else device.upload(sinks.data.float()))

    @property
    def caches(self) -> tuple[Tensor, ...]:  # the keys first, and the values last
        return (self.keys,) if self.is_latent else (self.keys, self.values)

    def allocate(self, blocks: int) -> None:
        spec = self.spec
        shape = spec.num_kv_heads * blocks * spec.block_size, spec.head_size
        head_pages = torch.arange(spec.num_kv_heads) * blocks
        # Masking multiplies an unwritten row by zero, which is safe only if the row is finite.
        for name in ("keys",) if self.is_latent else ("keys", "values"):
            self.register_buffer(name, self.device.zeros(shape, self.cache_dtype))
        self.register_buffer("head_pages", self.device.upload(head_pages))
        self.register_buffer("head_rows", self.device.upload(head_pages * spec.block_size))

    def cache_rows(self, slot_mapping: Tensor) -> Tensor:  # [T] -> [T * Hkv]
        return (slot_mapping.unsqueeze(1) + self.head_rows).flatten()

    def write(
        self,
        keys: Tensor,  # [T, Hkv * D]
        values: Tensor,  # [T, Hkv * D]
        slot_mapping: Tensor,  # [T]
    ) -> None:
        self._encode_and_write(keys, values, slot_mapping)

    def _encode_and_write(
        self, keys: Tensor, values: Tensor, slot_mapping: Tensor
    ) -> tuple[Tensor, Tensor]:  # as in `write`, and then [T, Hkv * D] each, as they were written
        rows = self.cache_rows(slot_mapping)
        keys = ops.write_cache(self.keys, rows, keys, lambda new: self.encode(new, True))
        if self.is_latent:
            return keys, keys
        return keys, ops.write_cache(self.values, rows, values, lambda new: self.encode(new, False))

    def attend(
        self,
        queries: Tensor,  # [T, Hq * D]
        keys: Tensor,  # [T, Hkv * D]
        values: Tensor,  # [T, Hkv * D]
        attn_metadata: AttentionMetadata,
    ) -> Tensor:  # [T, Hq * D]
        """Write the pass's own keys and values, then attend over the cache."""
        assert attn_metadata.slot_mapping is not None
        if attn_metadata.block_ids is not None:
            self.write(keys, values, attn_metadata.slot_mapping)
            return self.attend_drafts(queries, None, attn_metadata)
        keys, values = self._encode_and_write(keys, values, attn_metadata.slot_mapping)
        keys, values = (
            self.decode(keys, True, queries.dtype),
            self.decode(values, self.is_latent, queries.dtype),
        )
        heads = self._by_head(queries), self._by_head(keys), self._by_head(values)
        return self._dense_attention(*heads, attn_metadata.mask).transpose(1, 2).reshape_as(queries)

    def attend_drafts(
        self,
        queries: Tensor,  # [T, Hq * D]
        drafts: ops.DraftKeys | None,
        attn_metadata: AttentionMetadata,
    ) -> Tensor:  # [T, Hq * D]
        """Attend over the cache as it is, and over the keys of any drafts that are not in it."""
        block_ids, mask = attn_metadata.block_ids, attn_metadata.mask
        req_indices = attn_metadata.req_indices
        assert block_ids is not None and mask is not None
        if req_indices is not None:
            by_head = queries.unflatten(1, (-1, self.spec.head_size))
            by_row = by_head.unflatten(0, (-1, mask.shape[1]))
            blocks = self._gather(block_ids.unsqueeze(1) + self.head_pages, queries.dtype)
            options = (
                self.scale,
                self.device.kernels.sum_by_request,
                self.soft_cap,
                self.sinks,
                drafts,
            )
            return ops.flat_attention(by_row, blocks, attn_metadata, *options).reshape_as(queries)

        blocks = self._gather(self.head_pages.unsqueeze(1) + block_ids, queries.dtype)
        keys, values = (each.flatten(1, 2)[None] for each in blocks)
        if drafts is not None:
            keys = torch.cat([keys, self._by_head(drafts.keys[0])], 2)
            values = torch.cat([values, self._by_head(drafts.values[0])], 2)
            mask = torch.cat([mask, drafts.mask[0]], 1)
        output = self._dense_attention(self._by_head(queries), keys, values, mask)
        return output.transpose(1, 2).reshape_as(queries)

    def nan_on_overflow(
        self, output: Tensor, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:  # shapes as in `attend`
        return nan_on_overflow(output, queries, keys, values)

    def write_and_read_keys(
        self,
        keys: Tensor,  # [T, D] for a latent cache
        attn_metadata: AttentionMetadata,  # for dense attention
    ) -> Tensor:  # [K, D] as many as the mask has columns
        assert attn_metadata.slot_mapping is not None
        written, _ = self._encode_and_write(keys, keys, attn_metadata.slot_mapping)
        if attn_metadata.block_ids is None:
            return self.decode(written, True, keys.dtype)
        return next(self._gather(attn_metadata.block_ids, keys.dtype)).flatten(0, 1)

    def _gather(self, pages: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:  # [N, Hkv], [Hkv, N]
        """Yield those pages of keys, and then of values: [*pages.shape, S, D]."""

        def read(cache: Tensor, is_keys: bool) -> Tensor:  # [Hkv * P * S, D]
            by_page = cache.view(-1, self.spec.block_size, self.spec.head_size)
            return self.decode(ops.gather_blocks(by_page, pages), is_keys, dtype)

        if self.is_latent:  # Dynamo cannot close a generator that has stopped in a `yield from`.
            yield (rows := read(self.keys, True))
            yield rows
        else:
            yield read(self.keys, True)
            yield read(self.values, False)

    def _by_head(self, values: Tensor) -> Tensor:  # [T, heads * D] -> [1, heads, T, D]
        return values.unflatten(1, (-1, self.spec.head_size)).transpose(0, 1).unsqueeze(0)

    def _dense_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> Tensor:  # shapes as in `ops.dense_attention`
        # No fused kernel caps its scores, or is known to take heads as large as a latent.
        is_fused = self.soft_cap is None and not self.is_latent
        if is_fused and self.sinks is None:
            return self.device.kernels.dense_attention(queries, keys, values, mask, self.scale)
        inputs = queries, keys, values, ops.causal_mask(queries) if mask is None else mask
        if not is_fused:
            return ops.unfused_attention(*inputs, self.scale, self.soft_cap)
        assert self.sinks is not None
        inputs = ops.with_sinks(*inputs, self.sinks / self.scale)
        return self.device.kernels.dense_attention(*inputs, self.scale)[..., : self.spec.head_size]

    # A cache in another dtype than the model's overrides these two.

    def encode(self, values: Tensor, is_keys: bool) -> Tensor:  # any shape
        return values

    def decode(self, stored: Tensor, is_keys: bool, dtype: torch.dtype) -> Tensor:  # any shape
        return stored


class FusedPagedAttention(PagedAttention):
    """For a device whose kernels need not gather the blocks first."""

    def write(self, keys: Tensor, values: Tensor, slot_mapping: Tensor) -> None:  # as above
        for cache, new in zip(self.caches, (keys, values), strict=False):
            self.device.kernels.paged[self.cache_dtype].write(
                cache, new, slot_mapping, self.head_rows
            )

    def attend_drafts(
        self, queries: Tensor, drafts: ops.DraftKeys | None, attn_metadata: AttentionMetadata
    ) -> Tensor:  # as above
        block_ids, mask = attn_metadata.block_ids, attn_metadata.mask
        req_indices = attn_metadata.req_indices
        kernels = self.device.kernels.paged[self.cache_dtype]
        if req_indices is None and len(queries) > kernels.max_dense_tokens:
            return super().attend_drafts(queries, drafts, attn_metadata)
        blocks = self.keys, self.caches[-1], self.head_rows, block_ids, mask, req_indices
        return kernels.attend(
            queries, *blocks, list(drafts or ()), self.sinks, self.scale, self.soft_cap
        )

    def nan_on_overflow(
        self, output: Tensor, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:  # as above
        kernels = self.device.kernels.paged[self.cache_dtype]
        return kernels.nan_on_overflow(output, queries, keys, values)


class FP8PagedAttention(PagedAttention):
    """Its scales are fixed, so what a token stores does not depend on the others in its pass."""

    k_scale: Tensor  # [1]
    v_scale: Tensor  # [1]

    def __init__(self, spec: FullAttentionSpec, options: AttentionOptions, device: Device) -> None:
        super().__init__(spec, options, device)
        self.cache_dtype = device.kernels.fp8.storage_dtype
        for name, scale in zip(("k_scale", "v_scale"), options.kv_scales, strict=True):
            self.register_buffer(
                name, device.upload(torch.tensor([scale * device.kernels.fp8.widening]))
            )

    def encode(self, values: Tensor, is_keys: bool) -> Tensor:  # any shape
        return self.device.kernels.fp8.encode(values, self.k_scale if is_keys else self.v_scale)

    def decode(self, stored: Tensor, is_keys: bool, dtype: torch.dtype) -> Tensor:  # any shape
        return self.device.kernels.fp8.decode(
            stored, self.k_scale if is_keys else self.v_scale, dtype
        )


@dataclass
class CurrentPass:
    """Carries a pass's metadata past vLLM's layers, which have no argument for it."""

    attn_metadata: tuple[AttentionMetadata, ...] = ()  # one for each of the model's windows
    pruning: Pruning | None = None
    lora_mask: Tensor | None = None  # as `LoRA.mask` makes it
    # Only recurrent layers read these two. Each takes the first of the states that are left.
    input_batch: InputBatch | None = None
    states: tuple[tuple[Tensor, ...], ...] = ()


class TargetAttention(nn.Module):
    """Stands in for vLLM's `Attention`, whose look-up by name makes each layer trace anew."""

    def __init__(self, cache: PagedAttention, window_index: int, current: CurrentPass) -> None:
        super().__init__()
        self.cache, self.window_index, self.current = cache, window_index, current

    @property
    def is_dense(self) -> bool:
        """Whether every token of the pass is scored against every key."""
        return self.current.attn_metadata[self.window_index].req_indices is None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, output_shape: object = None
    ) -> Tensor:
        """As in `attend`, but some models pass each head apart: [T, heads, D].

        `output_shape` only helps vLLM to allocate the result, which is [T, Hq * D] in any case.
        """
        flat = [each if each.dim() == 2 else each.flatten(1) for each in (query, key, value)]
        attn_metadata, pruning = self.current.attn_metadata[self.window_index], self.current.pruning
        query, key, value = (scatter_kept(each, pruning) for each in flat)
        output = gather_kept(self.cache.attend(query, key, value, attn_metadata), pruning)
        return self.cache.nan_on_overflow(output, *flat)

    def attend_expanded(
        self,
        queries: Tensor,  # [T, heads, D]
        latents: Tensor,  # [T, X]
        expand: Callable[[Tensor], tuple[Tensor, Tensor]],  # [K, X] -> [heads, K, D] each
    ) -> Tensor:  # [T, heads, D]
        """Dense attention over the keys and values that are made of a latent cache's rows."""
        cache, attn_metadata = self.cache, self.current.attn_metadata[self.window_index]
        keys, values = expand(cache.write_and_read_keys(latents, attn_metadata))
        heads = queries.transpose(0, 1)[None], keys[None], values[None]
        output = cache.device.kernels.dense_attention(*heads, attn_metadata.mask, cache.scale)
        output = output[0].transpose(0, 1).flatten(1)
        return nan_on_overflow(output, queries.flatten(1), latents).view(queries.shape)
