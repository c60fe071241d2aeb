"""Giving a loaded model the CPU's kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from hpu_specdec.config.environment import flag
from hpu_specdec.devices.cpu.experts import ChosenExperts
from hpu_specdec.devices.cpu.layers import FusedRMSNorm, FusedRotary, FusedSiluAndMul
from hpu_specdec.devices.cpu.linear import PanelLinear
from hpu_specdec.devices.layers import Experts, FP8Linear, RMSNorm, Rotary, our_layer, swap_modules


class _TunedLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:  # x: [T, in]
        return layer.tuned(x, bias)


class _TunedHeadMethod(UnquantizedEmbeddingMethod):
    apply = _TunedLinearMethod.apply


def tune(model: nn.Module) -> None:
    model.requires_grad_(False)
    # Each layer is replaced as it is reached, so that only one is ever held twice.
    for name in [name for name, each in model.named_modules() if isinstance(each, Experts)]:
        model.set_submodule(name, ChosenExperts(model.get_submodule(name)))  # type: ignore[arg-type]
    tables = [each for each in model.modules() if isinstance(each, VocabParallelEmbedding)]
    # Some models score with their very embedding module.
    head = getattr(model, "lm_head", tables[0] if tables else None)
    for module in list(model.modules()):
        is_plain = type(getattr(module, "quant_method", None)) is UnquantizedLinearMethod
        if isinstance(module, LinearBase) and is_plain:
            _tune_product(module, _TunedLinearMethod())
        elif module is head and isinstance(module, VocabParallelEmbedding):
            _tune_product(module, _TunedHeadMethod())
    swap_modules(model, _with_kernel)


def tune_head(head: nn.Module) -> None:
    is_exact = flag("HPU_SPECDEC_EXACT_HEAD")

    def in_panels(module: nn.Module) -> nn.Module | None:
        return PanelLinear.of_head(module, is_exact) if isinstance(module, nn.Linear) else None

    swap_modules(head, in_panels)
    tune(head)


def _tune_product(layer: Any, method: UnquantizedLinearMethod | UnquantizedEmbeddingMethod) -> None:
    # A recurrent layer keeps the weight of its convolution in a linear layer.
    if layer.weight.dim() != 2:
        return
    layer.tuned, layer.quant_method, dtype = PanelLinear(layer.weight), method, layer.weight.dtype
    if isinstance(layer, LinearBase | ParallelLMHead):  # An embedding still needs its table.
        # Some of vLLM's layers ask their weight for its dtype.
        layer.weight = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)


def _with_kernel(module: Any) -> nn.Module | None:
    if isinstance(module, nn.Linear):
        return PanelLinear(module.weight, module.bias)
    if type(module) is FP8Linear:
        return PanelLinear.of_fp8(module)
    if type(module) is SiluAndMul:
        return FusedSiluAndMul()
    plain = our_layer(module) or module
    if type(plain) is RMSNorm:
        return FusedRMSNorm(plain)
    return FusedRotary(plain) if type(plain) is Rotary else None
