"""Where a drafter's weights come from, and the configs with which vLLM loads them."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform


def is_targets_checkpoint(config: VllmConfig) -> bool:
    """A target in object storage has two names: its address, and a local folder for its config."""
    target, speculation = config.model_config, config.speculative_config
    return speculation is not None and speculation.model in (target.model, target.model_weights)


def draft_load_config(config: VllmConfig) -> LoadConfig:
    assert config.speculative_config is not None
    # The target's load format says nothing of how the drafter is stored.
    return config.speculative_config.draft_load_config or replace(
        config.load_config, load_format="hf", model_loader_extra_config={}
    )


def draft_config(config: VllmConfig) -> VllmConfig:
    """Copy the engine's config for a drafter. By default, its cache is as the target's."""
    assert config.speculative_config is not None
    own = copy(config)  # `replace` would set the whole engine up again.
    own.load_config, own.cache_config = draft_load_config(config), copy(config.cache_config)
    own.lora_config = None  # Adapters are the target's alone.
    if (dtype := config.speculative_config.kv_cache_dtype) is not None:
        own.cache_config.cache_dtype = dtype
    return own


def draft_quant_config(config: VllmConfig) -> Any:
    assert config.speculative_config is not None
    draft = config.speculative_config.draft_model_config
    if draft.quantization is None:
        return None
    # A worker that was spawned has not yet registered our formats.
    current_platform.verify_quantization(draft.quantization)
    # Any way to quantise at load comes to the same for a drafter, whose inputs nobody measured.
    if draft.model_arch_config.quantization_config is None:
        return get_quantization_config("fp8").from_config({})
    return VllmConfig.get_quantization_config(draft, draft_load_config(config))


def draft_weights(
    config: VllmConfig, holder: ModelConfig | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Read the tensors of the speculative config's model, or else those of `holder`."""
    assert config.speculative_config is not None
    loader = DefaultModelLoader(draft_load_config(config))
    model = holder or config.speculative_config.draft_model_config
    return loader.get_all_weights(model, nn.Module())
