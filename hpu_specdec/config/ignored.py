"""The engine's arguments that have no effect here, and why. `validation` has those we refuse."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hpu_specdec.config.settings import settings_of

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import VllmConfig

_OWN_KERNELS = "it has its own runner and kernels"
# For each reason, these are fields of `EngineArgs`. None of them would change more than rounding.
IGNORED = {
    "its devices capture graphs themselves": (
        "compilation_config cudagraph_capture_sizes max_cudagraph_capture_size cudagraph_metrics "
        "optimization_level"
    ),
    _OWN_KERNELS: (
        "attention_config kernel_config ir_op_priority moe_backend linear_backend all2all_backend "
        "mamba_config mamba_backend gdn_prefill_backend enable_flashinfer_autotune "
        "enable_bf16x3_router_gemm override_attention_dtype kv_sharing_fast_prefill enable_dbo "
        "ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold "
        "enable_layerwise_nvtx_tracing jit_monitor_mode jit_monitor_verbose enable_cumem_allocator"
    ),
    "it keeps recurrent states in tables of its own, in float32; see the setting snapshot_mb": (
        "mamba_cache_mode mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype "
        "enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds"
    ),
    "a Gaudi's kernels need each rank's experts to be consecutive": "expert_placement_strategy",
    "its ranks load a layer at a time, and keep only their own experts": "enable_ep_weight_filter",
    "it applies all adapters in one product, and none to experts": (
        "fully_sharded_loras specialize_active_lora enable_mixed_moe_lora_format "
        "enable_moe_shared_loras"
    ),
}
# These are keys of the speculative config.
IGNORED_IN_SPECULATION = {
    _OWN_KERNELS: "moe_backend disable_padded_drafter_batch use_local_argmax_reduction",
    "it has no method suffix": (
        "suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests "
        "suffix_decoding_max_spec_factor suffix_decoding_min_token_prob"
    ),
}


def ignored_arguments(args: "EngineArgs") -> Iterator[tuple[str, str]]:
    """Name each that was given, with the reason. vLLM has not yet filled in its defaults."""
    from vllm import EngineArgs

    defaults = EngineArgs(args.model)
    for reason, names in IGNORED.items():
        for name in names.split():
            # vLLM's parser gives False for some flags whose default is None.
            if (getattr(args, name) or None) != (getattr(defaults, name) or None):
                yield f"--{name.replace('_', '-')}", reason
    given = {key.replace("-", "_") for key in args.speculative_config or ()}
    for reason, names in IGNORED_IN_SPECULATION.items():
        for name in sorted(given.intersection(names.split())):
            yield f"{name} in the speculative config", reason
    if os.environ.get("VLLM_USE_V2_MODEL_RUNNER", "0") != "0":
        yield "VLLM_USE_V2_MODEL_RUNNER", _OWN_KERNELS


def ignored_settings(config: "VllmConfig") -> Iterator[tuple[str, str]]:
    settings, speculation = settings_of(config), config.speculative_config
    if "spool_mb" in settings.model_fields_set and settings.spool is None:
        yield "the setting spool_mb", "there is no setting spool"
    if speculation is None:
        return
    is_lookup = speculation.method in ("ngram", "ngram_gpu")
    has_lengths = speculation.prompt_lookup_min or speculation.prompt_lookup_max
    if has_lengths and not (is_lookup or settings.lookup):
        yield "prompt_lookup_min and prompt_lookup_max", "the setting lookup is not true"
    if is_lookup and speculation.draft_sample_method != "greedy":
        yield "draft_sample_method", "lookup has no probabilities to sample from"
