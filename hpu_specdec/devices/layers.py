"""Layers in plain PyTorch, in whose place a device may put its own kernels."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import layernorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from hpu_specdec.ops import mxfp4
from hpu_specdec.ops.experts import activate
from hpu_specdec.ops.fp8 import dequantise
from hpu_specdec.ops.layers import rms_norm, rotary_table, rotate


class RMSNorm(nn.Module):
    """It is called like vLLM's: with a residual, it also returns the sum that it normalised."""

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
            return self.normalise(values)
        residual = values + residual
        return self.normalise(residual), residual

    def normalise(self, values: Tensor) -> Tensor:  # [..., H] -> [..., H]
        return rms_norm(values, self.weight, self.eps)


class Rotary(nn.Module):
    """It is called like vLLM's and takes its table, so every kind of RoPE scaling carries over."""

    table: Tensor  # [positions, 2, D]

    def __init__(self, cos_sin: Tensor) -> None:  # [positions, D]
        super().__init__()
        self.register_buffer("table", rotary_table(cos_sin), persistent=False)

    def forward(
        self,
        positions: Tensor,  # [T]
        *projections: Any,  # [T, heads * D] or [T, heads, D] each
    ) -> tuple[Any, ...]:
        if projections[-1] is None:  # The layer reads another's keys.
            return *self.turn(positions, *projections[:-1]), None
        return self.turn(positions, *projections)

    def turn(self, positions: Tensor, *projections: Tensor) -> tuple[Tensor, ...]:  # as above
        angles = self.table.index_select(0, positions)
        if angles.dtype != projections[0].dtype:  # Some models keep their table in float32.
            angles = angles.to(projections[0].dtype)
        return tuple(
            self.rotate(p, angles) if p.dim() == 2 else self.rotate(p.flatten(1), angles).view_as(p)
            for p in projections
        )

    def rotate(self, values: Tensor, angles: Tensor) -> Tensor:  # [T, heads * D], [T, 2, D]
        return rotate(values, angles)


class PartialRotary(nn.Module):
    """Rotates only the start of each head."""

    def __init__(self, rotary: Rotary, head_size: int) -> None:
        super().__init__()
        self.rotary = rotary
        self.sizes = [rotary.table.shape[2], head_size - rotary.table.shape[2]]

    def forward(
        self,
        positions: Tensor,  # [T]
        *projections: Tensor,  # [T, heads * D] each
    ) -> tuple[Tensor, ...]:
        parts = [p.unflatten(1, (-1, sum(self.sizes))).split(self.sizes, 2) for p in projections]
        turned = self.rotary(positions, *[start.flatten(1) for start, _ in parts])
        return tuple(
            torch.cat([start.unflatten(1, (-1, self.sizes[0])), rest], 2).flatten(1)
            for start, (_, rest) in zip(turned, parts, strict=True)
        )


class Float32Norm(nn.Module):
    """A norm whose weight stays in float32, whatever the dtype of its inputs."""

    def __init__(self, norm: RMSNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(
        self,
        values: Tensor,  # [..., H]
        residual: Tensor | None = None,  # [..., H]
    ) -> Tensor | tuple[Tensor, Tensor]:
        total = values if residual is None else values + residual
        normed = self.norm(total.float()).to(values.dtype)
        return normed if residual is None else (normed, total)


class FP8Linear(nn.Module):
    """A weight in FP8. Every format of checkpoint is brought into this one."""

    weight: Tensor  # [out, in]
    weight_scale: Tensor  # [out, G] for each `group_size` inputs, or with G = 1 for all
    input_scale: Tensor | None  # [1]; without it, each token gets a scale of its own
    bias: Tensor | None  # [out]

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        group_size: int = 0,
        input_scale: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.group_size = group_size or weight.shape[1]
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("input_scale", input_scale)
        self.register_buffer("bias", bias)

    def dequantised(self) -> Tensor:  # [out, in]
        return dequantise(self.weight, self.weight_scale, self.group_size)

    def forward(self, inputs: Tensor) -> Tensor:  # [T, in] -> [T, out]
        return nn.functional.linear(inputs, self.dequantised().to(inputs.dtype), self.bias)


class MXFP4Linear(nn.Module):
    """A weight in MXFP4, as gpt-oss's experts are published."""

    weight: Tensor  # [out, in / 2] bytes
    weight_scale: Tensor  # [out, in / 32] bytes
    bias: Tensor  # [out]

    def __init__(self, weight: Tensor, weight_scale: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("bias", bias)

    def in_fp8(self) -> FP8Linear:
        """The same weight exactly, in twice the bytes."""
        codes, scales = mxfp4.as_fp8(self.weight, self.weight_scale)
        return FP8Linear(codes, scales, mxfp4.GROUP_SIZE, bias=self.bias)

    def forward(self, inputs: Tensor) -> Tensor:  # [T, in] -> [T, out]
        return self.in_fp8()(inputs)


class Experts(nn.Module):
    """The routed experts of one layer. Their shapes depend on the data, so a graph needs a kernel.

    Each projection is an `nn.Linear`, an `FP8Linear` or an `MXFP4Linear`: from H to 2 * I, and from
    I to H. The experts are numbered from `first_expert`. A choice of any other adds nothing.
    """

    def __init__(
        self,
        gate_ups: Iterable[nn.Module],
        downs: Iterable[nn.Module],
        activation: str = "silu",
        first_expert: int = 0,
        is_adapted: bool = False,  # whether adapters may need its `project`
    ) -> None:
        super().__init__()
        self.gate_ups: Any = nn.ModuleList(gate_ups)
        self.downs: Any = nn.ModuleList(downs)
        self.activation, self.first_expert, self.is_adapted = activation, first_expert, is_adapted

    def forward(
        self,
        hidden: Tensor,  # [T, H]
        chosen: Tensor,  # [T, k] int64
        weights: Tensor,  # [T, k] in the dtype of `hidden`
    ) -> Tensor:  # [T, H]
        output = torch.zeros_like(hidden)
        for expert in range(len(self.downs)):
            rows, places = torch.where(chosen == self.first_expert + expert)
            active = activate(self.gate_ups[expert](hidden[rows]), self.activation)
            output[rows] += self.downs[expert](active) * weights[rows, places].unsqueeze(1)
        return output


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:  # [out, in], [out]
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


def our_layer(module: nn.Module) -> RMSNorm | Rotary | None:
    """Return our form of vLLM's norm or rotary embedding, if we have one that is equivalent."""
    if type(module) is layernorm.RMSNorm and module.variance_size_override is None:
        norm = RMSNorm(module.hidden_size, module.variance_epsilon)
        norm.weight = nn.Parameter(module.weight.data, requires_grad=False)
        return norm
    if (
        isinstance(module, RotaryEmbedding)
        and type(module).forward is RotaryEmbedding.forward
        and type(module).forward_native is RotaryEmbedding.forward_native
        and module.is_neox_style
        and module.rotary_dim == module.head_size
    ):
        return Rotary(module.cos_sin_cache)
    return None


def swap_modules(model: nn.Module, replace: Callable[[nn.Module], nn.Module | None]) -> None:
    """Put `replace(module)` in the place of each module for which it is not None."""
    # Layers share one rotary module, and must share its replacement too.
    replacements = {module: replace(module) for module in model.modules()}
    for parent in replacements:
        for name, child in parent.named_children():
            if (replacement := replacements[child]) is not None:
                setattr(parent, name, replacement)
