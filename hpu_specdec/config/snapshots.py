"""How many snapshots of a recurrent state an engine keeps. Scheduler and worker must agree."""

import math
from copy import copy
from typing import TYPE_CHECKING, Any

from hpu_specdec.config.settings import settings_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DEFAULT_SNAPSHOT_MB = 2048  # on each rank
MAX_SNAPSHOTS = 1024
NULL_SNAPSHOT = 0  # It is never given out, so warm-up may use it.


def keeps_snapshots(config: "VllmConfig") -> bool:
    return bool(config.model_config.is_hybrid and config.cache_config.enable_prefix_caching)


def recurrent_state_bytes(config: "VllmConfig") -> int:
    """Of one request, on one rank."""
    if not config.model_config.is_hybrid:
        return 0
    model, plain = config.model_config, copy(config)
    plain.speculative_config = None  # vLLM would count room for drafts.
    model_class: Any = model.registry.resolve_model_cls(model.architectures, model)[0]
    numbers = sum(map(math.prod, model_class.get_mamba_state_shape_from_config(plain)))
    text = model.hf_text_config
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", ())
    # In Falcon-H1, every layer has both attention and a state.
    layers = sum(kind in ("linear_attention", "mamba") for kind in kinds) or text.num_hidden_layers
    return 4 * numbers * layers


def num_snapshots(config: "VllmConfig") -> int:
    """The null snapshot is among them, unless there are none."""
    if not keeps_snapshots(config):
        return 0
    megabytes = recurrent_state_bytes(config) / 2**20
    budget = settings_of(config).snapshot_mb or DEFAULT_SNAPSHOT_MB
    if budget < 2 * megabytes:
        raise ValueError(
            f"A snapshot of the recurrent state takes {megabytes:.3g} MiB, and prefix caching "
            f"needs room for two, so a snapshot_mb of {budget} is too small."
        )
    return min(int(budget / megabytes), MAX_SNAPSHOTS)
