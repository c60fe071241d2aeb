"""Encoding one image at a time, in a bucket of patches. Each block is a graph of its own."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from hpu_specdec.buckets.ranges import BucketRange
from hpu_specdec.devices import Device
from hpu_specdec.devices.layers import linear_of
from hpu_specdec.models.vision.pool import ImagePool
from hpu_specdec.models.vision.towers import Tower
from hpu_specdec.ops.layers import rotate


class ImageEncoder(nn.Module):
    def __init__(
        self, tower: Tower, config: VllmConfig, device: Device, load: Callable[[nn.Module], None]
    ) -> None:
        """`load` gives modules the device's kernels, and moves them there."""
        super().__init__()
        self._cutter, self._device = tower.cutter, device
        weight, bias = tower.convolution.weight.data, tower.convolution.bias
        self.embedding: Any = nn.Module()
        self.embedding.patches = linear_of(weight.flatten(1), bias)
        self.embedding.register_buffer("positions", tower.position_table)
        self.blocks: Any = nn.ModuleList(tower.blocks)
        self._taps, mergers = zip(*tower.mergers, strict=True)
        self.mergers = nn.ModuleList(mergers)
        load(self)

        # The scheduler keeps so many tokens of images at most, and refuses any image with more.
        capacity = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
        self.pool = ImagePool(capacity.encoder_cache_size, len(mergers), config, device)
        largest, limits = min(self.pool.capacity, config.model_config.max_model_len), device.limits
        sizes = BucketRange().sizes(limits.min_image_tokens, largest, limits.fine_buckets)
        self.bucket_sizes = self._cutter.bucket_sizes(sizes)  # in tokens
        self._embed = device.graphs.wrap("encoder", self._embed_patches, self.embedding)
        self._block = device.graphs.wrap("encoder", self._run_block)
        self._merge = device.graphs.wrap("encoder", _merge_into_pool)

    def encode(self, image: dict[str, Any], rows: Tensor, min_tokens: int = 0) -> None:
        """Queue an image as vLLM's processor has left it. `rows` has the pool's for each token."""

        def pad(num_tokens: int) -> int:
            return next(size for size in self.bucket_sizes if size >= max(num_tokens, min_tokens))

        upload = self._device.upload
        for on_host, tokens in self._cutter.cut(image, pad):
            missing = pad(len(tokens)) - len(tokens)
            places = upload(F.pad(rows[tokens], (0, missing), value=self.pool.spare_row))
            patches = tree_map_only(Tensor, upload, on_host)
            hidden = self._embed(patches.pixels, patches.table_rows, patches.table_weights)
            for index, block in enumerate(self.blocks):
                mask = patches.window_mask if block.is_windowed else patches.key_mask
                hidden = self._block(block, hidden, patches.angles, mask)
                for tap, merger, level in zip(
                    self._taps, self.mergers, self.pool.levels, strict=True
                ):
                    if tap == index:
                        self._merge(merger, level, hidden, places)

    def encode_blank(self, num_tokens: int) -> None:
        """Run the graphs of a bucket, and write only the spare row."""
        self.encode(self._cutter.blank(), torch.full([num_tokens], self.pool.spare_row), num_tokens)

    # What follows runs inside graphs.

    def _embed_patches(self, pixels: Tensor, rows: Any, weights: Any) -> Tensor:  # as in `Patches`
        hidden = self.embedding.patches(pixels)
        if rows is None:
            return hidden
        positions = self.embedding.positions.index_select(0, rows.flatten())
        return hidden + (positions.unflatten(0, rows.shape) * weights).sum(1)

    def _run_block(self, block: Any, hidden: Tensor, angles: Any, mask: Any) -> Tensor:  # [N, E]
        queries, keys, values = block.qkv(block.norm1(hidden))[0].chunk(3, dim=1)
        if angles is not None:
            queries, keys = rotate(queries, angles), rotate(keys, angles)
        heads = [each.unflatten(1, (-1, block.head_size)) for each in (queries, keys, values)]
        if block.is_windowed:
            runs = _in_windows(*heads, size=mask.shape[2])
        else:
            runs = [each.unsqueeze(0) for each in heads]
        by_head = (each.transpose(1, 2).contiguous() for each in runs)
        attended = self._device.kernels.encoder_attention(*by_head, mask, block.head_size**-0.5)
        hidden = hidden + block.proj(attended.transpose(1, 2).reshape(queries.shape))[0]
        return hidden + block.mlp(block.norm2(hidden))


def _in_windows(queries: Tensor, *cached: Tensor, size: int) -> list[Tensor]:  # [N, heads, D] each
    """Cut the queries into runs of S, and give each the keys and values of three: [R, 3 * S, ...].

    A window has S patches, or fewer at the image's edge, and so reaches at most into the next run.
    """
    runs = [queries.unflatten(0, (-1, size))]
    for each in cached:
        padded = F.pad(each.unflatten(0, (-1, size)), (0, 0, 0, 0, 0, 0, 1, 1))
        runs.append(torch.cat([padded[:-2], padded[1:-1], padded[2:]], 1))
    return runs


def _merge_into_pool(merger: Any, level: Any, hidden: Tensor, rows: Tensor) -> None:  # [N, E], [n]
    level.rows.index_copy_(0, rows, merger(hidden))
