"""Having vLLM build and load a model, with the checks that it leaves out."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from hpu_specdec.models.attention_backend import unsupported_in_attention
from hpu_specdec.models.experts import unsupported_in_experts
from hpu_specdec.models.latent_attention import LatentAttention
from hpu_specdec.models.layerwise import load_by_layer


class LoadedModel(NamedTuple):
    whole: nn.Module  # Adapters name their tensors from here.
    language_model: nn.Module
    layers: nn.ModuleList


def load_model(config: VllmConfig, prefix: str, adopt: Callable[[nn.Module], None]) -> LoadedModel:
    """Call `adopt` on any layer that is complete early, and at last on the language model."""
    loader = get_model_loader(config.load_config)
    if isinstance(loader, DefaultModelLoader):
        model = _parts(_build(config, prefix, "cpu"), config)
        load_by_layer(model.whole, model.layers, loader, config, adopt)
    else:  # vLLM's other loaders fill a model all at once.
        model = _parts(loader.load_model(config, config.model_config, prefix), config)
    adopt(model.language_model)
    return model


def build_without_weights(config: VllmConfig) -> nn.Module:
    """Build the model on tensors without data, and refuse what loading it would refuse."""
    if config.model_config.is_hybrid:
        import_module("hpu_specdec.models.recurrence")  # It registers our recurrent layer.
    model = _parts(_build(config, "", "meta"), config).language_model
    for layer in model.modules():
        options: Iterable[str] = ()
        if isinstance(layer, MoERunner):
            options = unsupported_in_experts(layer, model)
        elif isinstance(layer, AttentionLayerBase) and not hasattr(layer, "conv1d"):
            options = unsupported_in_attention(layer, config.model_config)
        for option in options:
            raise ValueError(f"hpu-specdec does not support {option}.")
    return model


def _build(config: VllmConfig, prefix: str, device: str) -> nn.Module:
    dtype = cast(torch.dtype, config.model_config.dtype)
    with torch.device(device), set_default_torch_dtype(dtype):
        return initialize_model(config, prefix=prefix).eval()


def _parts(whole: Any, config: VllmConfig) -> LoadedModel:
    model = whole.get_language_model() if hasattr(whole, "get_language_model") else whole
    if not hasattr(model, "compute_logits"):
        raise ValueError(
            "hpu-specdec does not support a multimodal model whose language model has no lm_head."
        )
    _check_windows(model, config.model_config)
    return LoadedModel(whole, model, _decoder_layers(model))


def _decoder_layers(model: nn.Module) -> nn.ModuleList:
    """Models name their layers in many ways, but all keep them in a list that holds attention."""
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and any(
            isinstance(each, AttentionLayerBase | LatentAttention) for each in module.modules()
        ):
            return module
    raise ValueError("hpu-specdec does not support a model without attention layers.")


def _check_windows(model: nn.Module, config: ModelConfig) -> None:
    """For some Qwens, vLLM gives a window to all layers or to none, whatever `layer_types` says."""
    kinds, size = getattr(config.hf_text_config, "layer_types", None), config.get_sliding_window()
    if kinds and size and size < config.max_model_len:
        layers = [module for module in model.modules() if isinstance(module, Attention)]
        found = sum(layer.sliding_window is not None for layer in layers)
        if found != (wanted := kinds.count("sliding_attention")):
            raise ValueError(
                f"hpu-specdec does not support a sliding window in {wanted} layers, since vLLM "
                f"gives it to {found}; set --max-model-len {size}."
            )
