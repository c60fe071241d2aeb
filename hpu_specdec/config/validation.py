"""What we cannot serve is refused by name, since it would otherwise give a wrong answer."""

import os
import unicodedata
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from hpu_specdec.config.images import has_known_patches, takes_images, unknown_encoder
from hpu_specdec.config.limits import MAX_BAD_WORD_BYTES, MAX_DEPTH, MAX_DRAFTS, MAX_LOGPROBS
from hpu_specdec.config.plugins import SELECT_US, gaudi_plugins
from hpu_specdec.config.settings import ENTRY, Settings, settings_of
from hpu_specdec.config.snapshots import keeps_snapshots
from hpu_specdec.config.widths import has_lookup, is_lookup

if TYPE_CHECKING:
    from vllm import EngineArgs, SamplingParams
    from vllm.config import ModelConfig, MultiModalConfig, SpeculativeConfig, VllmConfig

# These are the executors that we serve, each with our subclass of it.
EXECUTORS = {
    "uni": "hpu_specdec.compat.executors.HPUUniProcExecutor",
    "mp": "hpu_specdec.compat.executors.HPUMultiprocExecutor",
}
VLLM_SERIES = "0.33"
FP8_FORMATS = ("compressed-tensors", "fp8", "fp8_per_channel", "inc", "modelopt", "online")
MXFP4_FORMAT = "gpt_oss_mxfp4"  # vLLM gives a gpt-oss checkpoint in `mxfp4` this name.
FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_inc")
BLOCK_METHODS = ("dflash", "dspark")
# vLLM has no classes of its own for these. See `models/transformers_backend.py`.
THROUGH_TRANSFORMERS = tuple(
    f"{name}ForCausalLM"
    for name in (
        *("Arcee", "Cwm", "GPTNeoX", "Glm", "HunYuanDenseV1", "HunYuanMoEV1", "Jais2", "Mellum"),
        *("Olmo3", "Phi", "SeedOss", "SmolLM3", "Starcoder2"),
    )
)
MAX_LOOKUP = 32
_UNLIMITED = (0, float("inf"))
BROKEN_GRAMMAR_BACKEND = "lm-format-enforcer"  # It fails on import.
NOT_APPLIED = ("prompt_logprob_token_ids", "trace_decode_token_ids", "watermarking")
_NOT_IN_SPECULATION = {
    "max_model_len": "",
    "enforce_eager": "",
    "attention_backend": "",
    "dspark_draft_topk": "",
    "enable_adaptive_verification": "; use the setting adaptive",
    "draft_lm_head_quantization": "; use its quantization, or the setting draft_vocab_size",
}
# Beyond these, float32 or vLLM's own messages would overflow.
_RANGES = {
    "seed": (-(2**63), 2**64 - 1),
    "top_k": (-1, 2**63 - 1),
    "repetition_penalty": (1e-6, 1e6),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}


def check_vllm_version() -> None:
    found = version("vllm")
    if not found.startswith(f"{VLLM_SERIES}."):
        raise ValueError(f"hpu-specdec needs vLLM {VLLM_SERIES}, but vLLM {found} is installed.")


def unsupported_in_request(params: "SamplingParams") -> Iterator[tuple[str, str]]:
    """The name of each option that we refuse, with the reason."""
    for name in NOT_APPLIED:
        if (value := getattr(params, name)) is not None and value is not False:
            yield name, f"does not support the sampling option {name}"
    for name, (low, high) in _RANGES.items():
        if (value := getattr(params, name)) is not None and not low <= value <= high:
            yield name, f"takes {name} from {low} to {high}"
    if params.prompt_logprobs is not None and not params.skip_reading_prefix_cache:
        yield "prompt_logprobs", "cannot give prompt_logprobs for tokens from the prefix cache"

    words = params.bad_words or ()
    if any(word.isspace() for word in words):
        yield "bad_words", "takes no bad_words that are only white space"
    if sum(2 + _most_bytes(word) for word in words) > MAX_BAD_WORD_BYTES:
        limit = f"{MAX_BAD_WORD_BYTES} bytes of bad_words"
        yield "bad_words", f"takes {limit}, counting 2 more for each"


def _most_bytes(word: str) -> int:
    """The longer of a word's two sizes, since a tokenizer may normalise it first."""
    return max(len(form.encode()) for form in (word, unicodedata.normalize("NFKD", word)))


def unsupported_in_arguments(args: "EngineArgs") -> Iterator[str]:
    """vLLM would stop on these before it shows us its config, with advice that cannot help."""
    if "ray" in (args.distributed_executor_backend, args.data_parallel_backend):
        yield "Ray; use the executor 'mp', with --nnodes for several hosts"
    speculation = args.speculative_config or {}
    if "suffix" in (args.spec_method, speculation.get("method")):
        yield "the speculation method 'suffix'; use 'ngram_gpu' with the setting history"
    if "medusa" in (args.spec_method, speculation.get("method")):
        yield "the speculation method 'medusa', which vLLM has dropped; use 'eagle3' or 'ngram_gpu'"
    if args.attention_backend is not None or _option(args.attention_config, "backend"):
        yield "another attention back end (--attention-backend)"
    if args.return_sampling_mask:
        yield "--return-sampling-mask"
    if args.watermark_config is not None:
        yield "watermarks (--watermark-config)"
    for key in speculation:
        if key.replace("-", "_") in (ENTRY, *Settings.model_fields):
            entry = f'{{"{ENTRY}": {{...}}}}'
            yield f"{key!r} in the speculative config; it belongs in --additional-config '{entry}'"


def unsupported_in_engine(config: "VllmConfig") -> Iterator[str]:
    from vllm import envs

    if envs.VLLM_USE_RUST_FRONTEND:
        yield "vLLM's Rust front end, which skips our checks; unset VLLM_USE_RUST_FRONTEND"
    if envs.VLLM_BATCH_INVARIANT:
        yield "VLLM_BATCH_INVARIANT, since passes of different shapes round differently; unset it"
    if names := gaudi_plugins("general"):  # They patch the layers and the scheduler that we use.
        yield f"running with vllm-gaudi's plugins {', '.join(names)}; set {SELECT_US}"
    cache, parallel, offload = config.cache_config, config.parallel_config, config.offload_config
    if (lora := config.lora_config) is not None:
        if _name(lora.lora_dtype) not in ("auto", _name(config.model_config.dtype)):
            yield "a --lora-dtype other than the model's"
        if lora.default_mm_loras or lora.enable_tower_connector_lora:
            yield "adapters for an image encoder, or default ones for images"
    speculation = config.speculative_config
    for dtype in (cache.cache_dtype, speculation and speculation.kv_cache_dtype):
        if dtype not in (None, "auto", _name(config.model_config.dtype), *FP8_CACHES):
            yield f"a KV cache in {dtype}, only in the model's dtype or in fp8"
    if cache.kv_cache_dtype_skip_layers:
        yield "--kv-cache-dtype-skip-layers"
    if config.kv_transfer_config is not None or cache.kv_offloading_size is not None:
        yield "KV connectors or KV offloading"
    if config.ec_transfer_config is not None:
        yield "connectors for an encoder's cache (--ec-transfer-config)"
    if config.weight_transfer_config is not None:
        yield "new weights for a running target (--weight-transfer-config)"
    if config.aux_output_config.enabled:
        yield "--enable-return-routed-experts"
    if config.engram_config is not None:
        yield "n-gram embeddings (--engram-config)"
    if parallel.enable_fault_tolerance:
        yield "--enable-fault-tolerance"
    if config.diffusion_config is not None:
        yield "diffusion models (--diffusion-config)"
    if cache.prefix_match_unit not in (None, cache.block_size):
        yield f"a --prefix-match-unit other than the --block-size, which is {cache.block_size}"
    if config.model_config.is_moe and parallel.data_parallel_size > 1:
        # vLLM spreads the experts over the replicas, with --enable-expert-parallel or without.
        yield (
            "expert parallelism across data-parallel ranks, whose replicas would have to agree "
            "on the shape of every pass; run a server for each replica"
        )
    if parallel.enable_eplb:
        yield "expert load balancing (--enable-eplb)"
    if parallel.pipeline_parallel_size > 1:
        yield "pipeline parallelism"
    if parallel.distributed_executor_backend not in (*EXECUTORS, *EXECUTORS.values()):
        yield f"the executor {parallel.distributed_executor_backend!r}, only 'uni' and 'mp'"
    cards = os.environ.get("HABANA_VISIBLE_MODULES", "").replace(",", " ").split()
    if 0 < len(cards) < parallel.local_world_size:
        yield f"{parallel.local_world_size} ranks, since HABANA_VISIBLE_MODULES lists {len(cards)}"
    if parallel.prefill_context_parallel_size > 1 or parallel.decode_context_parallel_size > 1:
        yield "context parallelism"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        yield "weight offloading"
    if config.profiler_config.profiler not in (None, "torch"):
        yield f"the profiler {config.profiler_config.profiler}, only torch"
    scheduler = config.scheduler_config.scheduler_cls
    if scheduler is not None and not str(scheduler).startswith("hpu_specdec."):
        yield "another scheduler (--scheduler-cls)"


def unsupported_in_settings(config: "VllmConfig") -> Iterator[str]:
    settings, speculates = settings_of(config), config.speculative_config is not None
    names_layers = settings.spool_layers is not None
    if not speculates and (settings.adaptive or settings.lookup):
        yield "the settings adaptive and lookup without a --speculative-config; add one"
    if not speculates and settings.history != "off":
        yield "the setting history without a --speculative-config; add the method ngram_gpu"
    if config.num_speculative_tokens > MAX_DEPTH and not has_lookup(config):
        yield f"num_speculative_tokens above {MAX_DEPTH} without lookup, which alone goes further"
    if settings.tree_nodes is not None:
        yield from _unsupported_in_trees(config, settings.tree_nodes)
    if (size := settings.draft_vocab_size) is not None:
        if getattr(config.speculative_config, "method", None) not in ("mtp", "draft_model"):
            yield "the setting draft_vocab_size with a method other than mtp and draft_model"
        if size > (vocab_size := config.model_config.get_vocab_size()):
            yield f"a draft_vocab_size above the target's vocabulary of {vocab_size}"
    if not speculates and ((settings.spool and not names_layers) or settings.watch):
        yield "the settings spool and watch without a --speculative-config"
    if names_layers and (speculates or not settings.spool):
        yield "the setting spool_layers with a --speculative-config, or without spool"
    if settings.trace is not None and not Path(settings.trace).expanduser().parent.is_dir():
        yield f"the trace {settings.trace}, whose folder is missing; make that folder"
    if settings.watch is not None and Path(settings.watch).expanduser().is_file():
        yield f"the file {settings.watch} for the setting watch, which takes a folder"
    if settings.snapshot_mb and not keeps_snapshots(config):
        yield "the setting snapshot_mb without recurrent layers and --enable-prefix-caching"
    if settings.spool_all_routes and not settings.spool:
        yield "the setting spool_all_routes without spool"


def _unsupported_in_trees(config: "VllmConfig", num_nodes: int) -> Iterator[str]:
    if (speculation := config.speculative_config) is None:
        yield "the setting tree_nodes without a --speculative-config"
    elif speculation.rejection_sample_method == "synthetic":
        yield "the setting tree_nodes with synthetic acceptance, whose rates are those of a chain"
    elif min(speculation.num_speculative_tokens, num_nodes - 1) > MAX_DEPTH:
        yield f"a tree with num_speculative_tokens above {MAX_DEPTH}; only chains are deeper"
    elif is_lookup(speculation.method) and settings_of(config).history == "off":
        yield f"the setting tree_nodes with {speculation.method} but no history, which makes chains"
    if num_nodes >= (max_model_len := config.model_config.max_model_len):
        yield (
            f"a tree of {num_nodes} nodes, since a request has room in the KV cache for only "
            f"{max_model_len} tokens with its prompt; lower tree_nodes or raise --max-model-len"
        )


def unsupported_in_model(model: "ModelConfig") -> Iterator[str]:
    if model.runner_type == "pooling":
        yield "pooling models"
    if (media := model.multimodal_config) is not None:
        yield from _unsupported_in_media(media)
    if takes_images(model) and not has_known_patches(model.hf_config):
        yield unknown_encoder(model)
    if model.enable_trace_replay:
        yield "--enable-trace-replay"
    if model.is_deepseek_mla and not model.use_mla:
        yield "latent attention with VLLM_MLA_DISABLE; unset that variable"
    if any(hasattr(model.hf_text_config, key) for key in ("index_topk", "sparse_attention_config")):
        yield "sparse attention, in which an indexer chooses the keys"
    if model.using_transformers_backend() and model.architectures[0] not in THROUGH_TRANSFORMERS:
        yield f"vLLM's Transformers back end, which {model.architectures[0]} would run on"
    if model.is_encoder_decoder:
        yield "encoder-decoder models"
    if model.is_attention_free or (model.is_hybrid and not _has_our_recurrence(model)):
        yield "recurrent layers other than Mamba-2 and Qwen's gated delta rule beside attention"
    if tuple(getattr(model.hf_text_config, "time_step_limit", None) or _UNLIMITED) != _UNLIMITED:
        yield "a time_step_limit, which vLLM would ignore"
    if model.dtype not in (torch.float32, torch.bfloat16):
        yield f"{_name(model.dtype)}, only float32 and bfloat16; set --dtype bfloat16"
    if model.head_dtype != model.dtype:
        yield "a head_dtype other than the model's"
    if not getattr(model.hf_text_config, "is_causal", True):
        yield "bidirectional attention"
    if getattr(model.hf_text_config, "dual_chunk_attention_config", None):
        yield "dual chunk attention"
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if rope.get("extrapolation_factor", 1) != 1:
        yield "an extrapolation_factor other than 1, which vLLM would ignore"
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # vLLM's table has just so many positions, whatever max_position_embeddings says.
        original = rope.get("original_max_position_embeddings") or model.max_model_len
        if (positions := int(original * rope["factor"])) < model.max_model_len:
            yield f"a context beyond that of the model's YaRN; set --max-model-len {positions}"
    unscaled = rope.get("llama_4_scaling_beta") and rope["original_max_position_embeddings"]
    # vLLM applies this scaling only from a config in Mistral's own format.
    if 0 < (unscaled or 0) < model.max_model_len and not hasattr(
        model.hf_text_config, "llama_4_scaling"
    ):
        yield f"llama_4_scaling_beta; set --config-format mistral or --max-model-len {unscaled}"
    if model.enable_prompt_embeds:
        yield "prompt embeddings"
    if model.logprobs_mode != "raw_logprobs":
        yield f"--logprobs-mode {model.logprobs_mode}"
    if model.use_fp64_gumbel:
        yield "--use-fp64-gumbel, since its sampler's noise is in float32"
    if model.logits_processors:
        yield "custom logits processors"


def _unsupported_in_media(media: "MultiModalConfig") -> Iterator[str]:
    for modality in media.limit_per_prompt.keys() - {"image"}:
        if media.get_limit_per_prompt(modality):
            yield f"{modality}, only images; take it out of --limit-mm-per-prompt"
    if media.enable_mm_embeds:
        yield "embeddings of images or video (--enable-mm-embeds)"
    if media.mm_encoder_only:
        yield "--mm-encoder-only"
    if media.mm_encoder_attn_dtype is not None:
        yield "--mm-encoder-attn-dtype"
    if media.mm_processor_cache_type != "lru" and not media.language_model_only:
        yield "a --mm-processor-cache-type other than lru, since its scheduler checks each image"


def unsupported_in_speculation(speculation: "SpeculativeConfig", backend: str) -> Iterator[str]:
    if backend == BROKEN_GRAMMAR_BACKEND:  # Nor can it take back a rejected draft.
        yield f"the structured-output back end {backend} under speculation"
    if speculation.num_speculative_tokens > MAX_DRAFTS:
        yield f"num_speculative_tokens above {MAX_DRAFTS}"
    for option in ("prompt_lookup_max", "prompt_lookup_min"):
        if (getattr(speculation, option) or 0) > MAX_LOOKUP:
            yield f"{option} above {MAX_LOOKUP}"
    for option, advice in _NOT_IN_SPECULATION.items():
        if getattr(speculation, option):
            yield f"{option} in the speculative config{advice}"
    if speculation.parallel_drafting and speculation.method not in BLOCK_METHODS:
        yield "parallel_drafting in the speculative config"
    if speculation.is_xpress():
        yield "XPress heads"
    if speculation.rejection_sample_method not in ("standard", "synthetic"):
        yield f"rejection_sample_method {speculation.rejection_sample_method!r}"
    draft = speculation.draft_model_config
    if draft.quantization == "inc" and draft.model != speculation.target_model_config.model:
        yield "the quantization inc for a drafter, whose inputs INC has not measured"


def _has_our_recurrence(model: "ModelConfig") -> bool:
    """Olmo's form of the delta rule, which may have negative eigenvalues, is another layer."""
    text = model.hf_text_config
    heads = "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"
    return any(hasattr(text, key) for key in heads) and not hasattr(text, "linear_allow_neg_eigval")


def _option(config: object, name: str) -> object:
    """An engine's arguments may hold a config, or the dict to make it of."""
    return config.get(name) if isinstance(config, dict) else getattr(config, name)


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
