"""Paged attention, as a module that holds its own KV cache."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import FullAttentionSpec

from hpu_specdec.config.validation import FP8_CACHES
from hpu_specdec.devices import Device
from hpu_specdec.ops.attention import dense
from hpu_specdec.ops.attention.cache import gather_blocks, write_cache
from hpu_specdec.ops.attention.flat import DraftKeys, FlatKernels, flat_attention, times_blocks
from hpu_specdec.ops.attention.metadata import AttentionMetadata
from hpu_specdec.ops.finite import nan_on_overflow
from hpu_specdec.ops.fp8 import FP8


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
        self.kernel_takes_sinks = sinks is not None and device.takes_sinks()
        self.is_block_first = False  # or else all the pages of a head lie together
        self.register_buffer("sinks", None if sinks is None else device.upload(sinks.data.float()))

    @property
    def caches(self) -> tuple[Tensor, ...]:  # the keys first, and the values last
        return (self.keys,) if self.is_latent else (self.keys, self.values)

    def allocate(self, blocks: int) -> None:
        spec = self.spec
        shape = spec.num_kv_heads * blocks * spec.block_size, spec.head_size
        head_pages = torch.arange(spec.num_kv_heads) * (1 if self.is_block_first else blocks)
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
        keys = write_cache(self.keys, rows, keys, lambda new: self.encode(new, True))
        if self.is_latent:
            return keys, keys
        return keys, write_cache(self.values, rows, values, lambda new: self.encode(new, False))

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
        written = self._encode_and_write(keys, values, attn_metadata.slot_mapping)
        return self._attend_own(queries, *written, attn_metadata.mask)

    def attend_written(self, queries: Tensor, attn_metadata: AttentionMetadata) -> Tensor:
        """Do as `attend` does, once another layer's call of that has written the cache."""
        if attn_metadata.block_ids is not None:
            return self.attend_drafts(queries, None, attn_metadata)
        rows = self.cache_rows(cast(Tensor, attn_metadata.slot_mapping))
        keys, values = (c.index_select(0, rows).view(len(queries), -1) for c in self.caches)
        return self._attend_own(queries, keys, values, attn_metadata.mask)

    def _attend_own(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> Tensor:  # as in `attend`, with the keys and the values as they are stored
        keys, values = (
            self.decode(keys, True, queries.dtype),
            self.decode(values, self.is_latent, queries.dtype),
        )
        heads = self._by_head(queries), self._by_head(keys), self._by_head(values)
        return self.attend_densely(*heads, mask).transpose(1, 2).reshape_as(queries)

    def attend_drafts(
        self,
        queries: Tensor,  # [T, Hq * D]
        drafts: DraftKeys | None,
        attn_metadata: AttentionMetadata,
    ) -> Tensor:  # [T, Hq * D]
        """Attend over the cache as it is, and over the keys of any drafts that are not in it."""
        block_ids, mask = attn_metadata.block_ids, attn_metadata.mask
        req_indices = attn_metadata.req_indices
        assert block_ids is not None and mask is not None
        if req_indices is not None:
            by_head = queries.unflatten(1, (-1, self.spec.head_size))
            by_row = by_head.unflatten(0, (-1, mask.shape[1]))
            kernels = self.device.kernels
            flat = FlatKernels(self._multiply, kernels.sum_by_request, kernels.fp32_softmax)
            runs = [self._gather(block_ids.unsqueeze(1) + self.head_pages)]
            if count := mask.shape[0] - block_ids.shape[0]:
                runs.insert(0, self._in_place(count))
            options = self.scale, flat, self.soft_cap, self.sinks, drafts
            return flat_attention(by_row, runs, attn_metadata, *options).reshape_as(queries)

        keys, values = self._read(block_ids, queries.dtype)
        if drafts is not None:
            keys = torch.cat([keys, self._by_head(drafts.keys[0])], 2)
            values = torch.cat([values, self._by_head(drafts.values[0])], 2)
            mask = torch.cat([mask, drafts.mask[0]], 1)
        by_head = self._by_head(queries)
        output = self.attend_densely(by_head, keys, values, mask, attn_metadata.slices)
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
        return self._read(attn_metadata.block_ids, keys.dtype)[0][0, 0]

    def _gather(self, pages: Tensor) -> Iterator[Tensor]:  # [N, Hkv] or [Hkv, N]
        """Yield those pages of keys, and then of values: [*pages.shape, S, D], as stored."""
        page = self.spec.block_size, self.spec.head_size
        if self.is_latent:  # Dynamo cannot close a generator that has stopped in a `yield from`.
            yield (rows := gather_blocks(self.keys.view(-1, *page), pages))
            yield rows
        else:
            yield gather_blocks(self.keys.view(-1, *page), pages)
            yield gather_blocks(self.values.view(-1, *page), pages)

    def _in_place(self, count: int) -> Iterator[Tensor]:
        """Yield, as `_gather` would, the blocks that follow the null block. Nothing is copied."""
        block = self.spec.num_kv_heads, self.spec.block_size, self.spec.head_size
        yield self.keys.view(-1, *block).narrow(0, 1, count)
        yield self.caches[-1].view(-1, *block).narrow(0, 1, count)

    def _read(self, block_ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:  # [N]
        """Return the keys and the values of those blocks: [1, Hkv, N * S, D] each."""
        blocks = self._gather(self.head_pages.unsqueeze(1) + block_ids)
        keys = self.decode(next(blocks), True, dtype).flatten(1, 2)[None]
        if self.is_latent:
            return keys, keys
        return keys, self.decode(next(blocks), False, dtype).flatten(1, 2)[None]

    def _multiply(self, values: Tensor, stored: Tensor, req_indices: Tensor | None) -> Tensor:
        """As in `times_blocks`."""
        is_keys = req_indices is not None or self.is_latent
        return times_blocks(values, self.decode(stored, is_keys, values.dtype), req_indices)

    def _by_head(self, values: Tensor) -> Tensor:  # [T, heads * D] -> [1, heads, T, D]
        return values.unflatten(1, (-1, self.spec.head_size)).transpose(0, 1).unsqueeze(0)

    def attend_densely(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        slices: Tensor | None = None,
    ) -> Tensor:  # shapes as in `dense_attention`, or with `slices` as in `sliced_attention`
        kernels, head_size = self.device.kernels, queries.shape[3]
        # No fused kernel caps its scores, or is known to take heads as large as a latent.
        is_fused = self.soft_cap is None and not (
            self.is_latent and head_size == self.spec.head_size
        )
        unfused = partial(dense.unfused_attention, scale=self.scale, soft_cap=self.soft_cap)
        if slices is not None and mask is not None:
            attend = partial(kernels.attention_with_sums, scale=self.scale) if is_fused else unfused
            return dense.sliced_attention(queries, keys, values, mask, slices, self.sinks, attend)
        if is_fused and self.sinks is None:
            return kernels.dense_attention(queries, keys, values, mask, self.scale)
        if self.kernel_takes_sinks:
            return kernels.dense_attention(queries, keys, values, mask, self.scale, self.sinks)
        inputs = queries, keys, values, dense.causal_mask(queries) if mask is None else mask
        if self.sinks is None:
            return unfused(*inputs)[0]
        inputs = dense.with_sinks(*inputs, self.sinks / self.scale)
        return kernels.dense_attention(*inputs, self.scale)[..., :head_size]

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
        self, queries: Tensor, drafts: DraftKeys | None, attn_metadata: AttentionMetadata
    ) -> Tensor:  # as above
        block_ids, mask = attn_metadata.block_ids, attn_metadata.mask
        req_indices = attn_metadata.req_indices
        kernels = self.device.kernels.paged[self.cache_dtype]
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

    def _multiply(self, values: Tensor, stored: Tensor, req_indices: Tensor | None) -> Tensor:
        """Two codes hold a value of bfloat16, but not one of float32."""
        if (multiply := self.device.kernels.fp8.multiply) is None or values.dtype != torch.bfloat16:
            return super()._multiply(values, stored, req_indices)
        is_keys = req_indices is not None or self.is_latent
        return multiply(values, stored, req_indices, self.k_scale if is_keys else self.v_scale)
