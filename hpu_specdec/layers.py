"""Modules that the target and the drafters share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hpu_specdec.ops.layers import rms_norm, rotary_table, rotate


class RMSNorm(nn.Module):
    """Called like vLLM's: with a residual, it also returns the sum that it normalised."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(
        self,
        values: Tensor,  # [..., H]
        residual: Tensor | None = None,  # [..., H]
    ) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return rms_norm(values, self.weight, self.eps)
        residual = values + residual
        return rms_norm(residual, self.weight, self.eps), residual


class Rotary(nn.Module):
    """Called like vLLM's, whose table it takes, so every kind of RoPE scaling carries over."""

    table: Tensor  # [positions, 2, D]

    def __init__(self, cos_sin: Tensor) -> None:  # [positions, D]
        super().__init__()
        self.register_buffer("table", rotary_table(cos_sin), persistent=False)

    def forward(
        self,
        positions: Tensor,  # [T]
        *projections: Tensor,  # [T, heads * D] each
    ) -> tuple[Tensor, ...]:
        angles = self.table.index_select(0, positions)
        return tuple(rotate(projection, angles) for projection in projections)


def swap_modules(model: nn.Module, replace: Callable[[nn.Module], nn.Module | None]) -> None:
    """Put `replace(module)` in the place of each module for which it is not None."""
    # Layers share one rotary module, and must share its replacement too.
    replacements = {module: replace(module) for module in model.modules()}
    for parent in replacements:
        for name, child in parent.named_children():
            if (replacement := replacements[child]) is not None:
                setattr(parent, name, replacement)
