"""Having vLLM build and load a model, with the checks that it leaves out."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.utils.torch_utils import set_default_torch_dtype

from hpu_specdec.compat.models.experts import admitting_experts_without_gate
from hpu_specdec.config.images import takes_images
from hpu_specdec.models.attention.backend import unsupported_in_attention
from hpu_specdec.models.attention.latent import LatentAttention
from hpu_specdec.models.experts import unsupported_in_experts
from hpu_specdec.models.loading.layerwise import load_by_layer
from hpu_specdec.models.loading.weights import CheckedLoader, Tensors
from hpu_specdec.models.quantization.scales import CacheScales
from hpu_specdec.models.recurrent.layers import RECURRENT_LAYERS
from hpu_specdec.models.vision.towers import Tower, tower_reader
from hpu_specdec.models.vocabulary import is_tied, with_ties_checked

_CAUSAL_MASKS = r".*\.(attn|attention)\.(masked_)?bias"  # GPT-2 and its like save theirs.
_MTP = r"(model\.)?(language_model\.)?mtp[._].*"
_MEDIA = r".*(vision|visual|image|video|audio|projector|merger).*"


class LoadedModel(NamedTuple):
    whole: nn.Module  # Adapters name their tensors from here.
    language_model: nn.Module
    layers: nn.ModuleList
    tower: Callable[[], Tower] | None  # if it takes images

    @property
    def mapper(self) -> Any:
        """The `WeightsMapper` from a checkpoint's names to those of `whole`, if they differ."""
        mapper = getattr(self.whole, "hf_to_vllm_mapper", None)
        return mapper and mapper.get_rename_mapper()


class _WithHead(nn.Module):
    """A language model whose `lm_head` the multimodal model around it holds, as SmolVLM does."""

    def __init__(self, body: Any, whole: Any) -> None:
        super().__init__()
        if not hasattr(whole, "lm_head"):
            raise ValueError("hpu-specdec does not support a language model without an lm_head.")
        self.model, self.lm_head = getattr(body, "text_model", body), whole.lm_head
        self.compute_logits, self.logits_processor = whole.compute_logits, whole.logits_processor

    def forward(self, input_ids: Tensor, positions: Tensor) -> Any:  # [T] each
        return self.model(input_ids, positions, None)


@admitting_experts_without_gate()
def load_model(
    config: VllmConfig,
    prefix: str,
    cache_scales: CacheScales,
    to_device: Callable[[nn.Module], None],
) -> LoadedModel:
    """Call `to_device` on any layer that is complete early, and at last on the language model.

    By then `cache_scales` has the scales of that part, which `to_device` must take out.
    """
    loader, model_config = get_model_loader(config.load_config), config.model_config
    _follow_kv_cache_scheme(config)

    def checked(whole: Any) -> CheckedLoader:
        harmless = list(_harmless(whole, model_config))
        return CheckedLoader(whole.load_weights, config, cache_scales, harmless)

    if isinstance(loader, DefaultModelLoader):
        model = _parts(_build(config, prefix, "cpu"), config)

        def read() -> Tensors:
            tensors = loader.get_all_weights(model_config, model.whole)
            return with_ties_checked(tensors, model_config)

        load_by_layer(model.whole, model.layers, read, checked(model.whole), config, to_device)
    else:  # vLLM's other loaders build a model themselves, and fill it all at once.
        fill = loader.load_weights

        def fill_checked(whole: Any, model_config: ModelConfig) -> None:
            load = checked(whole)
            whole.load_weights = lambda weights: load(with_ties_checked(weights, model_config))
            fill(whole, model_config)
            del whole.load_weights

        cast(Any, loader).load_weights = fill_checked
        model = _parts(loader.load_model(config, model_config, prefix), config)
    to_device(model.language_model)
    cache_scales.finish()
    return model


@admitting_experts_without_gate()
def build_without_weights(config: VllmConfig) -> LoadedModel:
    """Build the model on tensors without data, and refuse what loading it would refuse."""
    _follow_kv_cache_scheme(config)
    return _parts(_build(config, "", "meta"), config)


def _follow_kv_cache_scheme(config: VllmConfig) -> None:
    """vLLM leaves this to its `Attention`, which not every model has, or tells of the scheme."""
    has_scheme = getattr(config.quant_config, "kv_cache_scheme", None)
    if has_scheme and config.cache_config.cache_dtype == "auto":
        config.cache_config.cache_dtype = "fp8"


def _harmless(whole: nn.Module, config: ModelConfig) -> Iterator[str]:
    """Yield patterns for the tensors that a language model has no need of."""
    text = config.hf_text_config
    yield from (_CAUSAL_MASKS, _MTP)
    for index in range(getattr(text, "num_nextn_predict_layers", None) or 0):
        yield rf"(.*\.)?layers\.{text.num_hidden_layers + index}\..*"
    if is_tied(config):
        yield r"(.*\.)?(lm_head|output)\.weight"  # `with_ties_checked` compares it.
    if config.multimodal_config is not None:
        yield from () if takes_images(config) else [_MEDIA]
        for name, module in whole.named_modules():
            if isinstance(module, StageMissingLayer):
                yield rf"(model\.)?{name}\..*"


def _build(config: VllmConfig, prefix: str, device: str) -> nn.Module:
    dtype = cast(torch.dtype, config.model_config.dtype)
    with torch.device(device), set_default_torch_dtype(dtype):
        return initialize_model(config, prefix=prefix).eval()


def _parts(whole: Any, config: VllmConfig) -> LoadedModel:
    model = whole.get_language_model() if hasattr(whole, "get_language_model") else whole
    if not hasattr(model, "compute_logits"):
        model = _WithHead(model, whole)
    has_images = takes_images(config.model_config)
    tower = tower_reader(whole, model, config.model_config) if has_images else None
    if ".nvidia." in type(model).__module__:
        raise ValueError("hpu-specdec does not support a model that needs NVIDIA's kernels.")
    _check_layers(model, config.model_config)
    _check_windows(model, config.model_config)
    return LoadedModel(whole, model, _decoder_layers(model), tower)


def _decoder_layers(model: nn.Module) -> nn.ModuleList:
    """Models name their layers in many ways, but all keep them in a list that holds attention."""
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and any(
            isinstance(each, AttentionLayerBase | LatentAttention) for each in module.modules()
        ):
            return module
    raise ValueError("hpu-specdec does not support a model without attention layers.")


def _check_layers(model: nn.Module, config: ModelConfig) -> None:
    """This comes before the weights, whose faults would only be a sign of such an option."""
    for layer in model.modules():
        options: Iterable[str] = ()
        if isinstance(layer, MoERunner):
            options = unsupported_in_experts(layer)
        elif isinstance(layer, AttentionLayerBase) and type(layer).__name__ not in RECURRENT_LAYERS:
            options = unsupported_in_attention(layer, config)
        for option in options:
            raise ValueError(f"hpu-specdec does not support {option}.")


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
