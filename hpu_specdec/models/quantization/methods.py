"""vLLM's quantisation methods for FP8. They load a layer, and leave `FP8Linear` modules in it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.utils.fp8_utils import validate_fp8_block_shape
from vllm.model_executor.parameter import (
    BlockQuantScaleParameter,
    ChannelQuantScaleParameter,
    ModelWeightParameter,
    PerTensorScaleParameter,
)
from vllm.model_executor.utils import set_weight_attrs

from hpu_specdec.devices.layers import FP8Linear
from hpu_specdec.models.quantization.scheme import LoadChecks, Scheme, checked, unset
from hpu_specdec.ops.fp8 import FP8, quantise


@register_weight_loader_v2_supported_method
class FP8LinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme, prefix: str, input_scale: float | None = None) -> None:
        """`input_scale` is for a layer that is quantised as it loads, if one was measured."""
        self.scheme, self.prefix, self.input_scale = scheme, prefix, input_scale
        self.checks = LoadChecks(prefix, scheme)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extras: Any,
    ) -> None:
        scheme, inputs, parts = self.scheme, input_size_per_partition, output_partition_sizes
        self.parts = parts
        if scheme.strategy is None:
            sizes = inputs, parts, input_size, output_size
            UnquantizedLinearMethod().create_weights(layer, *sizes, params_dtype, **extras)
            return

        def add(name: str, kind: Any, data: Tensor, **dimensions: int) -> None:
            loader = self.checks.watching(name, extras["weight_loader"])
            layer.register_parameter(name, kind(data=data, weight_loader=loader, **dimensions))

        both, scales = {"output_dim": 0, "input_dim": 1}, scheme.scale_shape(sum(parts), inputs)
        add("weight", ModelWeightParameter, torch.empty(sum(parts), inputs, dtype=FP8), **both)
        if scheme.strategy == "block":
            layer.weight_block_size = block = list(scheme.block_size)
            validate_fp8_block_shape(layer, input_size, output_size, inputs, parts, block)
            add(scheme.scale_name, BlockQuantScaleParameter, unset(*scales), **both)
        elif scheme.strategy == "channel":
            add(scheme.scale_name, ChannelQuantScaleParameter, unset(*scales), output_dim=0)
        else:
            add(scheme.scale_name, PerTensorScaleParameter, unset(len(parts)))
        if scheme.has_input_scale:
            add("input_scale", PerTensorScaleParameter, unset(len(parts)))

    def process_weights_after_loading(self, layer: Any) -> None:
        self.checks.finish()
        scheme, weight = self.scheme, _take(layer, "weight")
        input_scale = None if self.input_scale is None else torch.tensor([self.input_scale]).float()
        if scheme.strategy is None:
            weight, scales = quantise(weight)
        else:
            stored = _take_scale(layer, self.prefix, scheme.scale_name)
            scales = scheme.scales_by_row(stored, self.parts)
        if scheme.has_input_scale:  # Fused parts read one input.
            input_scale = _take_scale(layer, self.prefix, "input_scale").abs().amax().view(1)
        layer.fp8 = FP8Linear(weight, scales, scheme.block_size[1], input_scale)
        vars(self).clear()  # What is left would make this layer seem to differ from the others.

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:  # x: [T, in]
        return layer.fp8(x) if bias is None else layer.fp8(x) + bias


class FP8ExpertsMethod(FusedMoEMethodBase):
    """`SparseMoE` takes the lists `w13_quantised` and `w2_quantised` that this leaves."""

    def __init__(self, scheme: Scheme, prefix: str, moe: Any) -> None:
        super().__init__(moe)
        if moe.has_bias:
            raise ValueError("hpu-specdec does not support experts with biases in FP8.")
        self.scheme, self.prefix = scheme, prefix
        self.num_parts = 2 if moe.is_act_and_mul else 1  # of `w13`, which may lack a gate
        self.checks = {name: LoadChecks(f"{prefix}.{name}", scheme) for name in ("w13", "w2")}

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extras: Any,
    ) -> None:
        scheme, inner = self.scheme, intermediate_size_per_partition
        if scheme.strategy == "block" and any(inner % size for size in scheme.block_size):
            raise ValueError(
                f"hpu-specdec does not support {inner} rows of an expert on a rank, which cuts "
                f"through FP8 blocks of {list(scheme.block_size)}. Add "
                "--enable-expert-parallel, or use a checkpoint with a scale for each channel."
            )

        def add(stem: str, name: str, data: Tensor) -> None:
            loader = extras["weight_loader"]
            if scheme.strategy is not None:
                loader = self.checks[stem].watching(name, loader)
                loader.supports_moe_loading = True  # Some of vLLM's models ask a loader this.
            parameter = nn.Parameter(data, requires_grad=False)
            set_weight_attrs(parameter, {"weight_loader": loader, "quant_method": scheme.strategy})
            layer.register_parameter(f"{stem}_{name}", parameter)

        dtype = params_dtype if scheme.strategy is None else FP8
        shapes = {"w13": (self.num_parts * inner, hidden_size), "w2": (hidden_size, inner)}
        for stem, shape in shapes.items():
            add(stem, "weight", torch.empty(num_experts, *shape, dtype=dtype))
            if scheme.strategy == "tensor":
                add(
                    stem, scheme.scale_name, unset(num_experts, *[self.num_parts] * (stem == "w13"))
                )
            elif scheme.strategy is not None:
                add(stem, scheme.scale_name, unset(num_experts, *scheme.scale_shape(*shape)))
            if scheme.has_input_scale:
                add(stem, "input_scale", unset(num_experts))

    def process_weights_after_loading(self, layer: Any) -> None:
        for stem, checks in self.checks.items():
            checks.finish()
            setattr(layer, f"{stem}_quantised", list(self._projections(layer, stem)))

    def _projections(self, layer: Any, stem: str) -> Iterator[FP8Linear]:
        scheme, weights = self.scheme, _take(layer, f"{stem}_weight")
        if scheme.strategy is None:
            yield from (FP8Linear(*quantise(weight)) for weight in weights)
            return
        count = self.num_parts if stem == "w13" else 1
        parts = [weights.shape[1] // count] * count
        scales, inputs = _take_scale(layer, self.prefix, f"{stem}_{scheme.scale_name}"), None
        if scheme.has_input_scale:
            inputs = _take_scale(layer, self.prefix, f"{stem}_input_scale").abs()
            # The hidden states are cast once, for all the experts.
            inputs = inputs.amax().repeat(len(inputs)) if stem == "w13" else inputs
        for expert, weight in enumerate(weights):
            input_scale = None if inputs is None else inputs[expert].view(1).clone()
            by_row = scheme.scales_by_row(scales[expert], parts)
            yield FP8Linear(weight, by_row, scheme.block_size[1], input_scale)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""


def _take(layer: nn.Module, name: str) -> Tensor:
    tensor = getattr(layer, name).data
    delattr(layer, name)
    return tensor


def _take_scale(layer: nn.Module, prefix: str, name: str) -> Tensor:
    return checked(_take(layer, name), f"{prefix}.{name}")
