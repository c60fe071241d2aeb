"""Cutting what vLLM's processor has made of an image into the inputs of the encoder, on the host.

A pass of the encoder has N patches. Those that become one token follow one another, whatever the
model, since attention knows a patch's place only from its embedding or its rotation.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.config.limits import cdiv
from hpu_specdec.ops.layers import rotary_table


class Patches(NamedTuple):
    pixels: Tensor  # [N, C]
    # A patch's position embedding is a weighted sum of n rows of a table.
    table_rows: Tensor | None = None  # [N, n]
    table_weights: Tensor | None = None  # [N, n, 1]
    angles: Tensor | None = None  # [N, 2, D] as `rotate` takes them
    key_mask: Tensor | None = None  # [1, 1, 1, N] -inf for padding
    window_mask: Tensor | None = None  # [N / S, 1, S, 3 * S] for runs of S queries


# Each pass comes with the number, within the image, of each of its tokens that is not padding.
Passes = Iterator[tuple[Patches, Tensor]]


class Tiles:
    """For an encoder that takes squares of one size. Each is a pass, and none has padding."""

    def __init__(self, vision_config: Any, num_tokens: int, dtype: torch.dtype) -> None:
        self._config, self._num_tokens, self._dtype = vision_config, num_tokens, dtype
        side = vision_config.image_size // vision_config.patch_size
        rows, columns = _coordinates(side, side, side // round(num_tokens**0.5))
        self._order = rows * side + columns

    def bucket_sizes(self, sizes: list[int]) -> list[int]:
        return [self._num_tokens]

    def blank(self) -> dict[str, Tensor]:
        size = self._config.image_size
        return {"pixel_values": torch.zeros(1, self._config.num_channels, size, size)}

    def cut(self, image: dict[str, Tensor], pad: Callable[[int], int]) -> Passes:
        size, rows = self._config.patch_size, self._order.int().unsqueeze(1)
        weights = torch.ones(len(rows), 1, 1, dtype=self._dtype)
        for index, tile in enumerate(image["pixel_values"]):
            pixels = F.unfold(tile.float(), size, stride=size).T[self._order].to(self._dtype)
            tokens = index * self._num_tokens + torch.arange(self._num_tokens)
            yield Patches(pixels.contiguous(), rows, weights), tokens


class Grid:
    """For Qwen's encoders, which take a whole image in its own shape."""

    def __init__(self, tower: Any, dtype: torch.dtype) -> None:
        self._merge, self._dtype = tower.spatial_merge_size, dtype
        self._normalise = tower.input_norm
        self._cos_sin = tower.rotary_pos_emb.cos_sin_cache.to(dtype)
        self._width = tower.patch_embed.proj.input_size
        self._table_side = getattr(tower, "num_grid_per_side", 0)
        # This is in tokens, and 0 if the encoder has no windows.
        self._window_side = getattr(tower, "window_size", 0) // tower.patch_size // self._merge

    def bucket_sizes(self, sizes: list[int]) -> list[int]:
        unit = self._window_side**2 or 1
        return sorted({cdiv(size, unit) * unit for size in sizes})

    def blank(self) -> dict[str, Tensor]:
        pixels = torch.zeros(self._merge**2, self._width, dtype=torch.uint8)
        return {"pixel_values": pixels, "image_grid_thw": torch.tensor([1, *[self._merge] * 2])}

    def cut(self, image: dict[str, Tensor], pad: Callable[[int], int]) -> Passes:
        _, height, width = image["image_grid_thw"].tolist()
        rows, columns = _coordinates(height, width, self._merge)
        per_token, windows = self._merge**2, torch.zeros_like(rows)
        if side := self._window_side * self._merge:
            windows = rows // side * width + columns // side
        order = windows.argsort(stable=True)  # The patches of a window come together.
        size = pad(len(order) // per_token) * per_token

        def padded(values: Tensor, fill: float = 0) -> Tensor:  # [patches, ...] -> [N, ...]
            result = values.new_full((size, *values.shape[1:]), fill)
            result[: len(order)] = values[order]
            return result

        cos, sin = self._cos_sin[torch.stack([rows, columns], 1)].chunk(2, dim=2)
        patches = Patches(
            padded(self._normalise(image["pixel_values"], self._dtype).to(self._dtype)),
            angles=padded(rotary_table(torch.cat([cos.flatten(1), sin.flatten(1)], 1))),
            key_mask=self._mask(torch.arange(size) < len(order)).view(1, 1, 1, -1),
        )
        if side:
            own = padded(windows, -1).view(-1, side**2)
            near = F.pad(own, (0, 0, 1, 1), value=-2).flatten().unfold(0, 3 * side**2, side**2)
            mask = self._mask(own.unsqueeze(2) == near.unsqueeze(1))
            patches = patches._replace(window_mask=mask.unsqueeze(1))
        if self._table_side:
            (down, by_row), (across, by_column) = map(
                self._corners, (rows, columns), (height, width)
            )
            table_rows = down.unsqueeze(2) * self._table_side + across.unsqueeze(1)
            weights = by_row.unsqueeze(2) * by_column.unsqueeze(1)
            patches = patches._replace(
                table_rows=padded(table_rows.flatten(1).int()),
                table_weights=padded(weights.view(-1, 4, 1).to(self._dtype)),
            )
        yield patches, order[::per_token] // per_token

    def _corners(self, places: Tensor, count: int) -> tuple[Tensor, Tensor]:  # [n] -> [n, 2] each
        """Stretch the table over `count` places, and give each its two neighbours with weights."""
        exact = torch.linspace(0, self._table_side - 1, count)[places]
        below, fraction = exact.long(), exact.frac()
        above = (below + 1).clamp_max(self._table_side - 1)
        return torch.stack([below, above], 1), torch.stack([1 - fraction, fraction], 1)

    def _mask(self, is_seen: Tensor) -> Tensor:  # any shape
        return torch.where(is_seen, 0.0, -torch.inf).to(self._dtype)


def _coordinates(height: int, width: int, merge: int) -> tuple[Tensor, Tensor]:  # [patches] each
    """Give the row and the column of each patch. A token is a square of `merge` patches a side."""
    grid = torch.arange(height * width).view(height // merge, merge, width // merge, merge)
    order = grid.transpose(1, 2).flatten()
    return order // width, order % width
