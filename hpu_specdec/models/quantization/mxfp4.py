"""gpt-oss's experts in MXFP4. Importing this gives vLLM's name for that format to our class."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.utils import set_weight_attrs

from hpu_specdec.config.limits import cdiv
from hpu_specdec.config.validation import MXFP4_FORMAT
from hpu_specdec.devices.layers import MXFP4Linear
from hpu_specdec.models.quantization.formats import FP8Format, refuse
from hpu_specdec.ops.mxfp4 import GROUP_SIZE, NAN_SCALE

# vLLM's names for the projections and their tensors, with those of the checkpoint.
_STEMS = {"w13": "gate_up_proj", "w2": "down_proj"}
_TENSORS = {"weight": "blocks", "weight_scale": "scales", "bias": "bias"}


@register_quantization_config(MXFP4_FORMAT)
class HPUMxfp4Config(FP8Format, GptOssMxfp4Config):
    """No weight is in FP8, but the KV cache may be."""

    def scheme(self, layer: nn.Module, prefix: str) -> None:
        return None

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return MXFP4ExpertsMethod(prefix, layer.moe_config)
        return super().get_quant_method(layer, prefix)


class MXFP4ExpertsMethod(FusedMoEMethodBase):
    """It leaves its lists of projections where `FP8ExpertsMethod` does."""

    def __init__(self, prefix: str, moe: Any) -> None:
        super().__init__(moe)
        self.prefix, self.missing = prefix, set[str]()
        loader = get_model_loader(get_current_vllm_config().load_config)
        self.is_watched = isinstance(loader, DefaultModelLoader)  # Others may write it directly.

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extras: Any,
    ) -> None:
        # vLLM gives each rank whole groups, so that the last may have fewer than the others.
        size, ranks = self.moe.intermediate_size, self.moe.tp_size
        share = cdiv(size // GROUP_SIZE, ranks) * GROUP_SIZE
        if share * (ranks - 1) >= size:
            refuse(f"MXFP4 experts of {size} rows on {ranks} ranks; add --enable-expert-parallel")
        inner = min(share, size - share * self.moe.tp_rank)
        shapes = {"w13": (2 * inner, hidden_size), "w2": (hidden_size, inner)}
        for stem, (outputs, inputs) in shapes.items():
            tensors = (
                torch.empty(num_experts, outputs, inputs // 2, dtype=torch.uint8),
                torch.empty(num_experts, outputs, inputs // GROUP_SIZE, dtype=torch.uint8),
                torch.empty(num_experts, outputs, dtype=params_dtype),
            )
            for (name, stored), tensor in zip(_TENSORS.items(), tensors, strict=True):
                self.missing.add(key := f"{self.prefix}.{_STEMS[stem]}_{stored}")
                parameter = nn.Parameter(tensor, requires_grad=False)
                set_weight_attrs(parameter, {"weight_loader": partial(self._load, key)})
                layer.register_parameter(f"{stem}_{name}", parameter)

    def _load(self, key: str, param: Tensor, loaded: Tensor, **_: Any) -> None:  # any shape each
        """vLLM's own loader would take a tensor of any dtype, or one that is too small."""
        if loaded.shape != param.shape or loaded.is_floating_point() != param.is_floating_point():
            found, wanted = (f"{each.dtype} {list(each.shape)}" for each in (loaded, param))
            raise ValueError(f"This rank's part of {key} is {found}, and should be {wanted}.")
        if key.endswith("scales") and (loaded == NAN_SCALE).any():
            raise ValueError(f"The scale {key} is not finite.")
        param.data.copy_(loaded)
        self.missing.discard(key)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.missing and self.is_watched:
            raise ValueError(f"The checkpoint lacks {min(self.missing)}.")
        for stem in _STEMS:
            names = [f"{stem}_{name}" for name in _TENSORS]
            tensors = [getattr(layer, name).data for name in names]
            setattr(layer, f"{stem}_quantised", list(map(MXFP4Linear, *tensors)))
            for name in names:
                delattr(layer, name)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""
