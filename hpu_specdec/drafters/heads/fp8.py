"""FP8 for EAGLE and block heads, which are built of PyTorch's layers and not of vLLM's.

A head is built and cut up in a wider dtype. Its weights then get their stored codes back.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.devices.layers import FP8Linear, swap_modules
from hpu_specdec.drafters.weights import draft_quant_config
from hpu_specdec.models.quantization.scales import (
    CacheScales,
    is_fp8,
    take_input_scale,
    take_weight_scales,
)
from hpu_specdec.ops.fp8 import FP8, FP8_MAX, quantise

# What `dequantised` leaves beside a weight, for `add_scales` to hand to its module.
SCALES, INPUT_SCALE = "fp8_scales", "fp8_input_scale"


def take_kv_scales(
    found: CacheScales, layers: Iterable[str], is_latent: bool = False
) -> list[tuple[float, float]]:
    """Return the scales for the caches of these layers, and refuse any others."""
    scales = [found.pop(f"{name}.self_attn", is_latent) or (1.0, 1.0) for name in layers]
    found.finish()
    return scales


def dequantised(
    tensors: dict[str, Tensor], layers: int
) -> tuple[dict[str, Tensor], list[tuple[float, float]]]:
    """Return a head's tensors with none in FP8, and the scales for each layer's cache."""
    cache_scales = CacheScales()
    found = {name: each for name, each in tensors.items() if not cache_scales.take(name, each)}
    kv_scales = take_kv_scales(cache_scales, (f"layers.{n}" for n in range(layers)))
    for name, codes in [(name, each) for name, each in found.items() if is_fp8(each)]:
        scales, module = take_weight_scales(name, codes, found), name.removesuffix(".weight")
        found[name] = codes.float().mul_(scales)
        if codes.dtype == FP8:  # No device computes in another kind of FP8.
            found[f"{module}.{SCALES}"] = scales
        if (input_scale := take_input_scale(name, found)) is not None and codes.dtype == FP8:
            found[f"{module}.{INPUT_SCALE}"] = input_scale
    return found, kv_scales


def add_scales(head: nn.Module, tensors: dict[str, Tensor]) -> None:
    for prefix, part in head.named_modules():
        if (scales := tensors.get(f"{prefix}.{SCALES}")) is not None:
            # As a parameter, it is cut up with the weight among the ranks.
            part.register_parameter(SCALES, nn.Parameter(scales, requires_grad=False))
            part.register_buffer(INPUT_SCALE, tensors.get(f"{prefix}.{INPUT_SCALE}"))


def join_scales(joined: nn.Linear, parts: Sequence[Any]) -> None:
    """Give a layer the scales of those whose outputs it joins, if they are all in FP8."""
    if all(hasattr(part, SCALES) for part in parts):
        scales = [getattr(part, SCALES).data.expand_as(part.weight) for part in parts]
        inputs = [getattr(part, INPUT_SCALE) for part in parts]
        is_static = all(each is not None for each in inputs)
        joined.register_parameter(SCALES, nn.Parameter(torch.cat(scales), requires_grad=False))
        joined.register_buffer(INPUT_SCALE, torch.cat(inputs).amax(0, True) if is_static else None)


def keep_input_scales(linear: nn.Linear, part: int, parts: int) -> None:
    """Cut a layer's scales as `keep_inputs` cuts its weight."""
    if (scales := getattr(linear, SCALES, None)) is not None and scales.shape[1] > 1:
        scales.data = scales.data.tensor_split(parts, dim=1)[part]


def cast_head(config: VllmConfig, head: nn.Module) -> None:
    """Hold in FP8 what was stored so, or all if the config asks, and cast the rest."""
    stored = {}
    for module in head.modules():
        if hasattr(module, SCALES):
            stored[module] = getattr(module, SCALES).data, getattr(module, INPUT_SCALE)
            delattr(module, SCALES)
            delattr(module, INPUT_SCALE)
    quantises_all = draft_quant_config(config) is not None and not stored

    def in_fp8(module: nn.Module) -> nn.Module | None:
        if not isinstance(module, nn.Linear) or not (quantises_all or module in stored):
            return None
        weight, bias = module.weight.data, None if module.bias is None else module.bias.data
        if quantises_all:
            return FP8Linear(*quantise(weight), bias=bias)
        scales, input_scale = stored[module]
        codes = (weight / scales).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
        return FP8Linear(codes, *_by_group(scales), input_scale, bias)

    swap_modules(head.to(config.model_config.dtype), in_fp8)


def _by_group(scales: Tensor) -> tuple[Tensor, int]:  # [N, 1] or [N, K] -> [N, G]
    """Keep one column for each group of inputs, and tell the groups' size, or 0 if there is one."""
    starts = (scales[:, 1:] != scales[:, :-1]).any(0).nonzero().flatten() + 1
    size = math.gcd(*starts.tolist())
    return scales[:, :: size or scales.shape[1]].contiguous(), size


def fp8_form(head: Any) -> dict[str, Any]:
    """What new weights must share with a head, since its graphs and its caches depend on it."""
    return {"the KV cache": head.kv_scales} | {
        name: (layer.group_size, layer.input_scale is None)
        for name, layer in head.named_modules()
        if isinstance(layer, FP8Linear)
    }
