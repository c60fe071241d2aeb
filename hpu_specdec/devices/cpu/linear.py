"""Matrix products that are bound by memory at few rows, as they are on a Gaudi.

Speculation pays only if verifying k + 1 rows costs about as much as decoding one. So a weight is
cut into panels of a few outputs, each of which is read once, from start to end, and in as few
bytes as hold it exactly. The arithmetic is float32.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpu_specdec.devices.cpu.kernels import (
    FLOATS,
    INT,
    INTS,
    MATRIX,
    as_rows,
    empty,
    kernel,
    launch,
    matrix_on_stack,
    share,
    unpack,
)
from hpu_specdec.devices.cpu.pages import in_huge_pages
from hpu_specdec.devices.cpu.vectors import (
    FP8_SHORTFALL,
    LANES,
    READ_AGAIN,
    READ_ONCE,
    add_products,
    max_rows,
)
from hpu_specdec.devices.layers import FP8Linear

_PANEL = 2 * LANES  # outputs
_TILE = max_rows(_PANEL)  # rows of the input that are multiplied together
_CACHED_INPUTS = 2**17  # So many floats of the input stay in the L2 cache as the panels go by.
_PREFETCH_BYTES = 4096
_MIN_ROUNDED_WEIGHTS = 2**17  # A head's smaller matrices stay in the L2 cache as they are.
_ELEMENTS = {
    torch.float32: numba.float32,
    torch.bfloat16: numba.uint16,
    torch.uint8: numba.uint8,
    torch.int8: numba.int8,
}


@cache
def _multiplier(dtype: torch.dtype, cache: int) -> Any:
    weights = _ELEMENTS[dtype][:, ::1]

    @kernel
    def multiply(arguments: Any, thread: int, threads: int) -> None:
        kinds = MATRIX, weights, MATRIX, FLOATS, INTS, MATRIX, INT
        x, panels, scales, bias, ends, out, group_size = unpack(arguments, kinds)
        depth, width, num_weights = panels.shape[1] // _PANEL, out.shape[1], max(len(ends), 1)
        num_panels, num_groups = len(panels) // num_weights, len(scales) // num_weights
        stretch = max(_CACHED_INPUTS // depth // _TILE, 4) * _TILE
        sums, weight, first = matrix_on_stack(_TILE, _PANEL), 0, 0
        while weight < num_weights:
            count = min(stretch, (ends[weight] if len(ends) else len(x)) - first)
            tiles = (count + _TILE - 1) // _TILE
            ahead = _PREFETCH_BYTES if tiles == 1 else panels.strides[0]
            for panel in share(num_panels if count else 0, thread, threads):
                column, stored = panel * _PANEL, panels[weight * num_panels + panel]
                columns = min(_PANEL, width - column)
                for tile in range(tiles):
                    top, bottom = first + count * tile // tiles, first + count * (tile + 1) // tiles
                    for group, start in enumerate(range(0, depth, group_size)):
                        sums[: bottom - top] = 0
                        inputs = x[top:bottom, start : min(start + group_size, depth)]
                        add_products(sums, inputs, stored[start * _PANEL :], _PANEL, ahead, cache)
                        for row in range(top, bottom):
                            own, into = sums[row - top], out[row, column:]
                            if len(scales):
                                factors = scales[weight * num_groups + group, column:]
                                for i in range(_PANEL):
                                    own[i] *= factors[i] if i < columns else 0
                            if start or len(bias):
                                before = into if start else bias[weight * width + column :]
                                for i in range(columns):
                                    own[i] += before[i]
                            for i in range(_PANEL):
                                if i < columns:
                                    into[i] = own[i]
            weight, first = weight + (count < stretch), first + count

    return multiply


class PanelLinear(nn.Module):
    """It has one weight, or those of E experts one after another."""

    panels: Tensor  # [E * out / panel, in * panel] in float32, bfloat16, int8, or FP8 as bytes
    scales: Tensor | None  # [E * G, out] for each `group_size` inputs
    bias: Tensor | None  # [E * out]

    def __init__(
        self,
        weights: Tensor | Sequence[Tensor],  # [out, in] each
        bias: Tensor | None = None,  # [E * out]
        scales: Tensor | None = None,  # as above
        group_size: int = 0,
        may_halve: bool = True,
    ) -> None:
        super().__init__()
        weights = [weights.data] if isinstance(weights, Tensor) else weights
        self.outputs, self.group_size = len(weights[0]), group_size or weights[0].shape[1]
        # Most checkpoints are stored in bfloat16, and then half the bytes lose nothing.
        if may_halve and all(map(_fits_bfloat16, weights)):
            weights = [each.bfloat16() for each in weights]
        self.register_buffer("panels", _cut_into_panels(weights))
        self.register_buffer("bias", None if bias is None else bias.data.float())
        self.register_buffer("scales", None if scales is None else scales.float().contiguous())

    @classmethod
    def of_fp8(cls, *plain: FP8Linear) -> "PanelLinear":
        """Activations stay as they are, so a model computes what its dequantised twin would."""
        codes = [each.weight.view(torch.uint8) for each in plain]
        scales = torch.cat([each.weight_scale.T.float() for each in plain]) * FP8_SHORTFALL
        return cls(codes, joined_biases(plain), scales, plain[0].group_size)

    @classmethod
    def of_head(cls, plain: nn.Linear) -> "PanelLinear":
        """Its form depends on its shape alone, so a hot swap can put any weight in its place."""
        weight = plain.weight.data
        if weight.numel() < _MIN_ROUNDED_WEIGHTS:
            return cls(weight, plain.bias, may_halve=False)
        scales = weight.abs().amax(1, keepdim=True).float().clamp_min(1e-30) / 127
        return cls((weight / scales).round_().to(torch.int8), plain.bias, scales.T)

    def forward(
        self,
        x: Tensor,  # [..., in]
        bias: Tensor | None = None,  # [out] for vLLM's layers, which hold their own
        ends: Tensor | None = None,  # [E] where each expert's rows end. Later ones are not written.
    ) -> Tensor:  # [..., out]
        rows, size = as_rows(x.float().flatten(0, -2)), self.panels.shape[1] // _PANEL
        if rows.shape[1] != size:
            raise ValueError(f"A layer for {size} inputs was given {rows.shape[1]}.")
        # A head's weights are read again for the next draft.
        is_read_again = self.panels.dtype == torch.int8 or len(rows) > _TILE
        multiply = _multiplier(self.panels.dtype, READ_AGAIN if is_read_again else READ_ONCE)
        out, bias = empty(len(rows), self.outputs), self.bias if bias is None else bias.float()
        own = self.panels, self.scales, bias, ends, out, self.group_size
        launch(multiply, out.numel() * size, rows, *own)
        return out.to(x.dtype) if x.dim() == 2 else out.to(x.dtype).unflatten(0, x.shape[:-1])


def joined_biases(layers: Sequence[Any]) -> Tensor | None:  # [E * out]
    return None if layers[0].bias is None else torch.cat([each.bias for each in layers])


def _fits_bfloat16(weight: Tensor) -> bool:  # [out, in]
    return weight.dtype == torch.float32 and not weight.contiguous().view(torch.int16)[:, ::2].any()


def _cut_into_panels(weights: Sequence[Tensor]) -> Tensor:  # [out, in] each -> as above
    (outputs, inputs), dtype = weights[0].shape, weights[0].dtype
    padding = -outputs % _PANEL
    panels = in_huge_pages((len(weights), (outputs + padding) // _PANEL, inputs, _PANEL), dtype)
    for into, weight in zip(panels, weights, strict=True):
        by_panel = (F.pad(weight, (0, 0, 0, padding)) if padding else weight).unflatten(
            0, (-1, _PANEL)
        )
        if dtype == torch.bfloat16:  # The two halves of a panel alternate.
            into.unflatten(2, (LANES, 2)).copy_(
                by_panel.unflatten(1, (2, LANES)).permute(0, 3, 2, 1)
            )
        else:
            into.copy_(by_panel.transpose(1, 2))
    return panels.view(-1, inputs * _PANEL)
