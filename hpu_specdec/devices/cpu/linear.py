"""Matrix products that are bound by memory at few rows, as they are on a Gaudi.

Speculation pays only if verifying k + 1 rows costs about as much as decoding one. So a weight is
cut into panels of a few outputs, each of which is read once, from start to end, and in as few
bytes as hold it exactly. The arithmetic is float32.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpu_specdec.devices.cpu.kernels import as_rows, empty, launch
from hpu_specdec.devices.cpu.loops.compiling import (
    INT,
    INTS,
    MATRIX,
    kernel,
    matrix_on_stack,
    share,
    unpack,
)
from hpu_specdec.devices.cpu.loops.vectors import (
    FP8_SHORTFALL,
    LANES,
    PANEL,
    READ_AGAIN,
    READ_ONCE,
    at,
    max_rows,
    multiply,
    scale_and_add,
)
from hpu_specdec.devices.cpu.pages import in_huge_pages
from hpu_specdec.devices.layers import FP8Linear

_CACHED_INPUTS = 2**17  # So many floats of the input stay in the L2 cache as the panels go by.
_PREFETCH_BYTES = 4096
_MIN_ROUNDED_WEIGHTS = 2**17  # A head's smaller matrices stay in the L2 cache as they are.
_ELEMENTS = {
    torch.float32: numba.float32,
    torch.bfloat16: numba.uint16,
    torch.float16: numba.int16,
    torch.uint8: numba.uint8,
    torch.int8: numba.int8,
}


def _panel_width(dtype: torch.dtype) -> int:
    """In outputs. With fewer, one row's sums would wait for each other and not for the memory."""
    return 2 * PANEL if dtype == torch.int8 else PANEL


@cache
def _multiplier(dtype: torch.dtype, cache: int) -> Any:
    weights, width = _ELEMENTS[dtype][:, ::1], _panel_width(dtype)
    max_tile = max_rows(width)  # rows of the input that are multiplied together

    @kernel
    def linear(arguments: Any, thread: int, threads: int) -> None:
        kinds = MATRIX, weights, MATRIX, MATRIX, INTS, MATRIX, INT
        x, panels, scales, biases, ends, out, group_size = unpack(arguments, kinds)
        depth, num_panels = panels.shape[1] // width, out.shape[1] // width
        num_groups = (depth + group_size - 1) // group_size
        stretch = max(_CACHED_INPUTS // depth // max_tile, 4) * max_tile
        sums, weight, first = matrix_on_stack(max_tile, width), 0, 0
        while weight < max(len(ends), 1):
            count = min(stretch, (ends[weight] if len(ends) else len(x)) - first)
            tiles = (count + max_tile - 1) // max_tile
            ahead = _PREFETCH_BYTES if tiles == 1 else panels.strides[0]
            for panel in share(num_panels if count else 0, thread, threads):
                column, stored = panel * width, panels[weight * num_panels + panel]
                for tile in range(tiles):
                    top, bottom = first + count * tile // tiles, first + count * (tile + 1) // tiles
                    for group in range(num_groups):
                        start = group * group_size
                        inputs = x[top:bottom, start : start + group_size]
                        inputs = inputs[:, : depth - start]
                        multiply(sums, inputs, stored[start * width :], width, ahead, cache)
                        factors = at(scales, weight * num_groups + group, column)
                        for row in range(top, bottom):
                            into = at(out, row, column)
                            before = into if group else at(biases, weight, column)
                            scale_and_add(into, at(sums, row - top, 0), factors, before, width)
            weight, first = weight + (count < stretch), first + count

    return linear


class PanelLinear(nn.Module):
    """It has one weight, or those of E experts one after another."""

    # In these three, the outputs are padded to whole panels.
    panels: Tensor  # [E * out / panel, in * panel] in a dtype of `_ELEMENTS`, FP8 as bytes
    scales: Tensor | None  # [E * G, out] for each `group_size` inputs
    bias: Tensor | None  # [E, out]

    def __init__(
        self,
        weights: Tensor | Sequence[Tensor],  # [out, in] each
        bias: Tensor | None = None,  # [E, out] or [out]
        scales: Tensor | None = None,  # as above
        group_size: int = 0,
        may_halve: bool = True,
    ) -> None:
        super().__init__()
        weights = [weights.data] if isinstance(weights, Tensor) else weights
        self.outputs, self.group_size = len(weights[0]), group_size or weights[0].shape[1]
        # Most checkpoints are stored in 16 bits, and then half the bytes lose nothing.
        for dtype in (torch.bfloat16, torch.float16) if may_halve else ():
            if all(_fits(each, dtype) for each in weights):
                weights = [each.to(dtype) for each in weights]
        self.register_buffer("panels", _cut_into_panels(weights))
        for name, values in ("bias", bias), ("scales", scales):
            if values is not None:
                values = values.data.float().reshape(-1, self.outputs)
                values = F.pad(
                    values, (0, -self.outputs % _panel_width(self.panels.dtype))
                ).contiguous()
            self.register_buffer(name, values)

    @classmethod
    def of_fp8(cls, *plain: FP8Linear) -> "PanelLinear":
        """Activations stay as they are, so a model computes what its dequantised twin would."""
        codes = [each.weight.view(torch.uint8) for each in plain]
        scales = torch.cat([each.weight_scale.T.float() for each in plain]) * FP8_SHORTFALL
        return cls(codes, joined_biases(plain), scales, plain[0].group_size)

    @classmethod
    def of_head(cls, plain: nn.Linear, is_exact: bool = False) -> "PanelLinear":
        """Its form depends on its shape alone, so a hot swap can put any weight in its place."""
        weight = plain.weight.data
        if is_exact or weight.numel() < _MIN_ROUNDED_WEIGHTS:
            return cls(weight, plain.bias, may_halve=False)
        scales = weight.abs().amax(1, keepdim=True).float().clamp_min(1e-30) / 127
        return cls((weight / scales).round_().to(torch.int8), plain.bias, scales.T)

    def forward(
        self,
        x: Tensor,  # [..., in]
        bias: Tensor | None = None,  # [out] for vLLM's layers, which hold their own
        ends: Tensor | None = None,  # [E] where each expert's rows end. Later ones are not written.
    ) -> Tensor:  # [..., out]
        is_matrix = x.dim() == 2 and x.dtype == torch.float32
        rows = as_rows(x if is_matrix else x.float().flatten(0, -2))
        size = self.panels.shape[1] // (width := _panel_width(self.panels.dtype))
        if rows.shape[1] != size:
            raise ValueError(f"A layer for {size} inputs was given {rows.shape[1]}.")
        # A head's weights are read again for the next draft.
        is_read_again = self.panels.dtype == torch.int8 or len(rows) > max_rows(width)
        linear = _multiplier(self.panels.dtype, READ_AGAIN if is_read_again else READ_ONCE)
        out = empty(len(rows), self.outputs + -self.outputs % width)
        own = self.panels, self.scales, self.bias, ends, out, self.group_size
        launch(linear, out.numel() * size, rows, *own)
        if self.outputs % width:
            out = out[:, : self.outputs].contiguous()
        if bias is not None:
            out += bias
        return out if is_matrix else out.to(x.dtype).unflatten(0, x.shape[:-1])


def joined_biases(layers: Sequence[Any]) -> Tensor | None:  # [E, out]
    return None if layers[0].bias is None else torch.stack([each.bias for each in layers])


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:  # [out, in]
    if weight.dtype != torch.float32:
        return False
    if dtype == torch.bfloat16:  # This is the usual case, for which one quick pass will do.
        return not np.bitwise_or.reduce(weight.numpy().view(np.int32), None) & 0xFFFF
    return torch.equal(weight.to(dtype).float(), weight)


def _cut_into_panels(weights: Sequence[Tensor]) -> Tensor:  # [out, in] each -> as above
    (outputs, inputs), dtype = weights[0].shape, weights[0].dtype
    padding = -outputs % (width := _panel_width(dtype))
    panels = in_huge_pages((len(weights), (outputs + padding) // width, inputs, width), dtype)
    for into, weight in zip(panels, weights, strict=True):
        by_panel = (F.pad(weight, (0, 0, 0, padding)) if padding else weight).unflatten(
            0, (-1, width)
        )
        if dtype == torch.bfloat16:  # The two halves of a panel alternate.
            into.unflatten(2, (LANES, 2)).copy_(
                by_panel.unflatten(1, (2, LANES)).permute(0, 3, 2, 1)
            )
        else:
            into.copy_(by_panel.transpose(1, 2))
    return panels.view(-1, inputs * width)
