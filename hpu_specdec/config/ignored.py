"""The engine's arguments that have no effect here, and why. `validation` has those we refuse."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hpu_specdec.config.settings import settings_of
from hpu_specdec.config.widths import is_lookup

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
        "kv_sharing_fast_prefill enable_dbo "
        "ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold "
        "enable_layerwise_nvtx_tracing jit_monitor_mode jit_monitor_verbose enable_cumem_allocator "
        "enable_hc_sp enable_batch_sharded_sampling sparse_indexer_topk_backend monokernel "
        "mamba_ssu_algorithm kda_prefill_backend kda_decode_backend mm_encoder_attn_backend"
    ),
    "it keeps recurrent states in tables of its own, in float32; see the setting snapshot_mb": (
        "mamba_cache_mode mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype "
        "enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds use_replayssm "
        "replayssm_buffer_len enable_mamba_shared_prefix_checkpoint prefix_cache_retention_interval"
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
    "it has no sparse attention": "index_share_for_mtp_iteration",
    "its drafters can use every block of a prefix-cache hit": (
        "disable_eagle_block_drop disable_lookahead_block_hashes"
    ),
    "it accepts only exact drafts": "fly_window_size fly_entropy_threshold fly_entropy_top_k",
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
    if os.environ.get("VLLM_USE_V2_MODEL_RUNNER", "1") != "1":
        yield "VLLM_USE_V2_MODEL_RUNNER", _OWN_KERNELS
    for name in ("VLLM_COMPUTE_NANS_IN_LOGITS", "VLLM_RAISE_ON_LOGIT_NANS"):
        if os.environ.get(name, "0") != "0":
            yield name, "it always ends a request whose logits are not finite, with an error"


def ignored_settings(config: "VllmConfig") -> Iterator[tuple[str, str]]:
    settings, speculation = settings_of(config), config.speculative_config
    if "spool_mb" in settings.model_fields_set and settings.spool is None:
        yield "the setting spool_mb", "there is no setting spool"
    if "history_tokens" in settings.model_fields_set and settings.history == "off":
        yield "the setting history_tokens", "the setting history is off"
    if speculation is None:
        return
    has_no_drafter = is_lookup(speculation.method)
    has_lengths = speculation.prompt_lookup_min or speculation.prompt_lookup_max
    if has_lengths and not (has_no_drafter or settings.lookup):
        yield "prompt_lookup_min and prompt_lookup_max", "the setting lookup is off"
    if has_no_drafter and speculation.draft_sample_method != "greedy":
        yield "draft_sample_method", "lookup has no probabilities to sample from"
