"""The formats of FP8 checkpoints. Importing this gives vLLM's names for them to our classes.

Each keeps vLLM's parsing and its lists of layers to leave alone, and says only which `Scheme` a
layer has.
"""

from collections.abc import Iterable
from typing import Any, NoReturn, cast

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    is_layer_skipped,
    kFp8StaticChannelSym,
)

from hpu_specdec import logger
from hpu_specdec.config.validation import FP8_CACHES
from hpu_specdec.models.loading.unused import in_any_section, key_paths, refuse_unused
from hpu_specdec.models.quantization.methods import FP8ExpertsMethod, FP8LinearMethod
from hpu_specdec.models.quantization.scheme import Scheme

# These name the format, its writer, or layers and dtypes that the tensors show as well.
_COMMON_KEYS = (
    "quant_method|version|producer|quant_library|fmt|expert_dtype",
    "ignore|ignored_layers|exclude_modules|modules_to_(not_)?convert",
)


def refuse(feature: str) -> NoReturn:
    raise ValueError(f"hpu-specdec does not support {feature}.")


class FP8Format:
    is_stored = True  # whether the checkpoint is in FP8, or is quantised as it loads
    known_keys: tuple[str, ...] = ()  # patterns for the keys that are read, or change no result

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """A key that is null, false or empty turns nothing on."""
        groups = config.get("config_groups") or ()
        sections = {"quantization", "config_groups", *groups}
        refuse_unused(
            (path for path, value in key_paths(config, sections) if value),
            in_any_section(_COMMON_KEYS + cls.known_keys),
            "hpu-specdec does not support the key {name} in a quantization_config.",
        )
        return cast(Any, super()).from_config(config)

    def scheme(self, layer: nn.Module, prefix: str) -> Scheme | None:
        raise NotImplementedError

    def input_scale(self, prefix: str) -> float | None:
        """A linear layer's, if it comes from elsewhere than the checkpoint."""
        return None

    def kv_scales(self, prefix: str) -> tuple[float, float] | None:
        """What an FP8 cache takes if the checkpoint has no scales, or None if it must have them."""
        return 1.0, 1.0

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        prefix = prefix.removeprefix("draft.")  # A draft model's checkpoint does not have that.
        if isinstance(layer, Attention):
            if get_current_vllm_config().cache_config.cache_dtype in FP8_CACHES:
                self.kv_scales(prefix)  # Any refusal then comes before a weight is read.
            return None
        if isinstance(layer, LinearBase):
            # HunYuan's router is never stored in FP8, although its configs do not list it.
            if prefix.endswith(".gate.wg") or (scheme := self.scheme(layer, prefix)) is None:
                return UnquantizedLinearMethod()
            return FP8LinearMethod(scheme, prefix, self.input_scale(prefix))
        if isinstance(layer, RoutedExperts) and (scheme := self.scheme(layer, prefix)):
            return FP8ExpertsMethod(scheme, prefix, layer.moe_config)
        return None


@register_quantization_config("fp8")
class HPUFp8Config(FP8Format, Fp8Config):
    known_keys = (
        "activation_scheme|weight_block_size|store_dtype",
        # The scales themselves show all that these say. `dequantize` is for `transformers`.
        "scale_fmt|kv_cache_scheme|weight_per_tensor|act_per_tensor|dequantize",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.store_dtype not in (None, "fp8"):
            refuse(f"FP8 weights with the store_dtype {self.store_dtype}")
        _check_block(self.weight_block_size or ())

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        """Without a file to read, vLLM would quantise with a class of its own, and no float32."""
        return ["/config.json"]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        if "quant_method" in config:
            return super().from_config(config)
        at_load = cls()  # The model is not stored in FP8, and this was its config.json.
        at_load.is_stored = False
        return at_load

    def scheme(self, layer: nn.Module, prefix: str) -> Scheme | None:
        skipped, mode = self.ignored_layers, self.ignored_layers_match_mode
        if is_layer_skipped(prefix, skipped, self.packed_modules_mapping, match_mode=mode):
            return None
        if block := self.weight_block_size:
            return Scheme("block", False, (block[0], block[1]), "weight_scale_inv")
        return Scheme("tensor" if self.is_stored else None, self.activation_scheme == "static")


@register_quantization_config("compressed-tensors")
class HPUCompressedTensorsConfig(FP8Format, CompressedTensorsConfig):
    known_keys = (
        "targets|weights|input_activations|output_activations|format",
        "kv_cache_scheme|sparsity_config|transform_config|total_num_(kv_)?heads",
        "quantization_status|global_compression_ratio|run_compressed",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for group in self.target_scheme_map.values():
            _compressed_scheme(group)
            inputs = group["input_activations"]
            if inputs.dynamic and inputs.strategy != "token":
                logger.info(
                    "Where hpu-specdec rounds activations, each token has one scale, although the "
                    "checkpoint asks for one for each %s.",
                    inputs.strategy,
                )
        if self.transform_config is not None and self.transform_config.config_groups:
            refuse("compressed-tensors with a transform_config")
        cache = self.kv_cache_scheme or {}
        wanted = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True}
        for key, value in (wanted | {"dynamic": False}).items():
            if cache.get(key, value) != value:
                refuse(f"a kv_cache_scheme with the {key} {cache[key]}")

    def scheme(self, layer: nn.Module, prefix: str) -> Scheme | None:
        if not isinstance(layer, RoutedExperts):
            return _compressed_scheme(self.get_scheme_dict(layer, prefix))
        # The checkpoint knows each projection of an expert as a linear layer.
        names = (f"{prefix}.0.{name}_proj" for name in ("gate", "up", "down"))
        linear = nn.Linear(1, 1, device="meta")
        schemes = {_compressed_scheme(self.get_scheme_dict(linear, name)) for name in names}
        if len(schemes) > 1:
            refuse(f"experts whose projections are quantised in different ways ({prefix})")
        return schemes.pop()

    def kv_scales(self, prefix: str) -> tuple[float, float] | None:
        return None if self.kv_cache_scheme else super().kv_scales(prefix)


def _compressed_scheme(group: Any) -> Scheme | None:
    if group is None:
        return None
    weights, inputs = group["weights"], group["input_activations"]
    for part, found in (("weights", weights), ("activations", inputs)):
        if found is not None and (found.type, found.num_bits, found.symmetric) != (
            "float",
            8,
            True,
        ):
            kind = f"{'' if found.symmetric else 'asymmetric '}{found.type}{found.num_bits}"
            refuse(f"quantised {part} in {kind}, only in FP8")
    if weights.strategy not in ("tensor", "channel", "block") or weights.dynamic:
        refuse(f"FP8 weights with the strategy {weights.strategy}")
    if group.get("output_activations") is not None:
        refuse("quantised output_activations")
    if inputs is None:  # A Gaudi's kernels would round the activations all the same.
        refuse("FP8 weights whose config has no input_activations")
    is_static = not inputs.dynamic
    if is_static and inputs.strategy != "tensor":
        refuse(f"static activation scales with the strategy {inputs.strategy}")
    block = tuple(weights.block_structure) if weights.strategy == "block" else (1, 0)
    _check_block(filter(None, block))
    return Scheme(weights.strategy, is_static, block)


def _check_block(sides: Iterable[int]) -> None:
    """`take_weight_scales` tells the size of a block from the shape of the scales."""
    for side in sides:
        if type(side) is not int or side < 1 or side.bit_count() != 1:
            refuse(f"FP8 weights in blocks with a side of {side!r}, only powers of two")


@register_quantization_config("modelopt")
class HPUModelOptConfig(FP8Format, ModelOptFp8Config):
    known_keys = (
        "quant_algo|kv_cache_quant_algo|kv_cache_scheme|group_size",
        "targets|weights|input_activations|quant_type",  # These restate `quant_algo`.
    )

    def __init__(self, quant_method: str, *args: Any, **kwargs: Any) -> None:
        if quant_method != "FP8":
            refuse(f"ModelOpt's quant_algo {quant_method}, only FP8")
        super().__init__(quant_method, *args, **kwargs)

    def scheme(self, layer: nn.Module, prefix: str) -> Scheme | None:
        return None if self.is_layer_excluded(prefix) else Scheme("tensor", has_input_scale=True)


class HPUOnlineConfig(FP8Format, OnlineQuantizationConfig):
    """vLLM builds its own class for `fp8_per_channel` whatever is registered. See `as_ours`."""

    is_stored = False

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        if args.targets is not None:
            refuse("targets in --quantization-config; name the other layers in its ignore")
        for spec in filter(None, (args.linear, args.moe)):
            if spec.weight not in (None, kFp8StaticChannelSym) or spec.activation is not None:
                refuse("quantising at load in another way than --quantization fp8_per_channel")

    def scheme(self, layer: nn.Module, prefix: str) -> Scheme | None:
        spec = self.args.moe if isinstance(layer, RoutedExperts) else self.args.linear
        is_ignored = should_ignore_layer(prefix, self.ignored_layers, self.packed_modules_mapping)
        return None if is_ignored or spec is None or spec.weight is None else Scheme(None)


def as_ours(quant_config: Any) -> Any:
    if getattr(quant_config, "online_quantization_config", None) is not None:
        refuse("--quantization-config with another format than fp8_per_channel")
    is_vllms = type(quant_config) is OnlineQuantizationConfig
    return HPUOnlineConfig(quant_config.args) if is_vllms else quant_config
