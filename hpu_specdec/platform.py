"""The platform that vLLM loads: it picks our worker, scheduler and attention back end."""

import os
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from hpu_specdec import logger
from hpu_specdec.compat.callers import nearest_caller
from hpu_specdec.compat.shutdown import heed_sigterm_while_starting
from hpu_specdec.compat.startup import prepare_server, prepare_vllm
from hpu_specdec.config import validation
from hpu_specdec.config.environment import check_flags
from hpu_specdec.config.ignored import ignored_arguments, ignored_settings
from hpu_specdec.config.images import check_tiles_fit
from hpu_specdec.config.limits import Limits
from hpu_specdec.config.settings import settings_of
from hpu_specdec.config.snapshots import num_snapshots
from hpu_specdec.config.widths import tree_nodes
from hpu_specdec.devices import choose_start_method, device_class

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_MIDDLEWARE = [
    "hpu_specdec.compat.server.predictions.Predictions",
    "hpu_specdec.compat.server.middleware.StreamRefusals",
    "hpu_specdec.compat.server.middleware.AdapterRefusals",
    "hpu_specdec.compat.server.lifespan.Lifespan",
    "hpu_specdec.online.opt_out.RememberRequest",
    "hpu_specdec.endpoint.RefreshMetrics",
]

choose_start_method()  # vLLM's command line chooses before it calls any hook.


class HPUPlatform(Platform):
    _enum = PlatformEnum.OOT
    # vLLM builds and loads models on the host; the worker's device then adopts them.
    device_name = "cpu"
    device_type = "cpu"
    device_control_env_var = "HABANA_VISIBLE_MODULES"
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.engine.arg_utils import EngineArgs

        validation.check_vllm_version()
        if (args := nearest_caller(EngineArgs)) is not None:  # It is about to make a config.
            _refuse(validation.unsupported_in_arguments(args))
            _warn_of(ignored_arguments(args))
            _choose_dtype(args)
        prepare_vllm()
        if parser is not None:
            prepare_server(parser, _MIDDLEWARE)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        from hpu_specdec.compat.speculative_config import restore_speculative_config

        restore_speculative_config(vllm_config)
        # The device captures graphs itself.
        vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        """vLLM asks this before it looks a format up, so only then are our classes imported."""
        if quant not in (*validation.FP8_FORMATS, validation.MXFP4_FORMAT):
            raise ValueError(
                f"hpu-specdec does not support quantised weights ({quant}), only gpt-oss's MXFP4 "
                f"and FP8 in the formats {', '.join(validation.FP8_FORMATS)}."
            )
        module = {"inc": "inc", validation.MXFP4_FORMAT: "mxfp4"}.get(quant, "formats")
        import_module(f"hpu_specdec.models.quantization.{module}")

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from hpu_specdec.buckets.choice import ignored_bucket_options
        from hpu_specdec.compat.speculative_config import restore_concurrency

        if vllm_config.model_config is None:  # vLLM also builds placeholder configs.
            return
        validation.check_vllm_version()
        prepare_vllm()
        device = device_class()
        _choose_block_size(vllm_config, device.limits.block_size)
        _refuse(_unsupported(vllm_config))
        heed_sigterm_while_starting()

        restore_concurrency(vllm_config)
        _adjust_for_model(vllm_config)
        _adjust_for_trees(vllm_config)
        _check_for_workers(vllm_config, device.limits)
        _warn_of([*ignored_settings(vllm_config), *ignored_bucket_options(vllm_config)])
        device.configure(vllm_config)
        _choose_classes(vllm_config)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Keep the block size chosen above: the back end takes any."""

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from hpu_specdec.compat.server.requests import validate_request
        from hpu_specdec.online.opt_out import opt_out_if_in_doubt

        config = validate_request(processed_inputs.get("prompt_token_ids", ()), params)
        opt_out_if_in_doubt(params, settings_of(config), processed_inputs.get("cache_salt"))

    @classmethod
    def get_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return "hpu_specdec.models.attention.backend.HPUAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return device_class().communicator

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return device_class().opaque_collectives

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled kernels are for other devices."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """A process has one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Sampling uses no generator on the device."""


def _refuse(features: Iterable[str]) -> None:
    for feature in features:
        raise ValueError(f"hpu-specdec does not support {feature}.")


def _warn_of(ignored: Iterable[tuple[str, str]]) -> None:
    for option, reason in ignored:
        logger.warning("hpu-specdec ignores %s, since %s.", option, reason)


def _unsupported(config: "VllmConfig") -> Iterator[str]:
    """Only the first feature is reported, so each check may assume that those before it passed."""
    yield from validation.unsupported_in_model(config.model_config)
    if (speculation := config.speculative_config) is not None:
        from hpu_specdec.drafters import METHODS, drafter_class
        from hpu_specdec.drafters.dflash.checkpoint import check_method

        if speculation.method not in METHODS:
            yield f"the speculation method {speculation.method!r}, only {', '.join(METHODS)}"
        check_method(config)
        drafter, settings = drafter_class(config), settings_of(config)
        yield from drafter.unsupported(config)
        if (settings.spool or settings.watch) and not drafter.learns:
            yield f"the settings spool and watch with the method {speculation.method}"
        if settings.tree_nodes and not drafter.makes_trees:
            yield f"the setting tree_nodes with the method {speculation.method}, which makes chains"
        grammar_backend = config.structured_outputs_config.backend
        yield from validation.unsupported_in_speculation(speculation, grammar_backend)
    yield from validation.unsupported_in_engine(config)
    yield from validation.unsupported_in_settings(config)


def _check_for_workers(config: "VllmConfig", limits: Limits) -> None:
    """A worker would find these faults only once its weights are in, and the doctor never."""
    from hpu_specdec.buckets.choice import buckets_for
    from hpu_specdec.buckets.trace import check_trace
    from hpu_specdec.online.spool import check_spool, model_name

    check_flags()
    if config.model_config.original_max_model_len != -1:  # Else the context may yet be shortened.
        check_tiles_fit(config, buckets_for(config, limits)[0].largest.query_len)
    if (settings := settings_of(config)).trace is not None:
        check_trace(Path(settings.trace).expanduser())
    if settings.spool is not None:
        check_spool(Path(settings.spool).expanduser(), model_name(config.model_config.model))


def _choose_classes(config: "VllmConfig") -> None:
    parallel, scheduling = config.parallel_config, config.scheduler_config
    if parallel.worker_cls == "auto":
        parallel.worker_cls = "hpu_specdec.runner.worker.HPUWorker"
    executor = str(parallel.distributed_executor_backend)
    parallel.distributed_executor_backend = validation.EXECUTORS.get(executor, executor)
    name = "AsyncHPUScheduler" if scheduling.async_scheduling else "HPUScheduler"
    scheduling.scheduler_cls = f"hpu_specdec.scheduler.scheduler.{name}"


def _choose_dtype(args: Any) -> None:
    """`supported_dtypes` would have vLLM warn that the device lacks the checkpoint's dtype."""
    # These options go only with a model in bfloat16.
    overrides = args.hf_overrides if isinstance(args.hf_overrides, dict) else {}
    drafters = (args.speculative_config or {}).get("kv_cache_dtype")
    named = args.kv_cache_dtype, drafters, args.lora_dtype, overrides.get("head_dtype")
    is_bound = any("bfloat16" in str(each) for each in named)
    is_bound |= args.quantization in ("fp8_per_channel", "online")
    if args.dtype == "auto" and not is_bound and device_class().widens_weights:
        args.dtype = "float32"


def _choose_block_size(config: "VllmConfig", default: int) -> None:
    cache = config.cache_config
    if not cache.user_specified_block_size:
        # Prefixes match in whole blocks, so a coarser unit asks for larger blocks.
        unit = cache.prefix_match_unit or default
        cache.block_size = unit if unit % default == 0 else default


def _adjust_for_model(config: "VllmConfig") -> None:
    cache, parallel = config.cache_config, config.parallel_config
    config.attention_config.backend = None  # vLLM chooses Triton's for Gemma 4.
    if (media := config.model_config.multimodal_config) is not None:
        # With these limits vLLM refuses both. Its config turns each count into an object.
        counts: Any = {"video": 0, "audio": 0}
        media.limit_per_prompt |= type(media)(limit_per_prompt=counts).limit_per_prompt
    if config.quant_config is not None:
        from hpu_specdec.models.quantization.formats import as_ours

        config.quant_config = as_ours(config.quant_config)
    if (path := os.environ.get("QUANT_CONFIG")) and config.model_config.quantization != "inc":
        from hpu_specdec.models.quantization.inc import check_without_inc

        check_without_inc(config, Path(path))
    if config.model_config.is_hybrid:
        # Recurrent states and their snapshots are in tables of ours, and not in vLLM's blocks.
        cache.mamba_cache_mode, cache.mamba_block_size = "none", None
        num_snapshots(config)  # It refuses a budget that holds none.
    experts, ranks = config.model_config.get_num_experts(), parallel.tensor_parallel_size
    if parallel.enable_expert_parallel and experts % ranks:  # vLLM's gpt-oss would load them wrong.
        logger.warning(
            "%d experts do not divide among %d ranks, so hpu-specdec turns "
            "--enable-expert-parallel off, and gives each rank a slice of every expert.",
            experts,
            ranks,
        )
        parallel.enable_expert_parallel = False
    # The experts' order among the ranks changes no result.
    parallel.expert_placement_strategy = "linear"


def _adjust_for_trees(config: "VllmConfig") -> None:
    speculation, num_nodes = config.speculative_config, tree_nodes(config)
    if speculation is not None and num_nodes is not None:
        if speculation.num_speculative_tokens >= num_nodes:
            logger.warning(
                "hpu-specdec lowers num_speculative_tokens to %d, which is all the drafts that a "
                "tree of %d nodes has.",
                num_nodes - 1,
                num_nodes,
            )
            speculation.num_speculative_tokens = num_nodes - 1
    elif settings_of(config).tree_nodes:
        logger.warning("hpu-specdec gives a target with recurrent layers chains, not trees.")
