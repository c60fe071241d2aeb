"""Whether a deployment is served, and what it needs. This reads configs, and takes no card."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from vllm import AsyncEngineArgs
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.entrypoints.openai.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hpu_specdec.buckets.choice import buckets_for, prefill_row_counts
from hpu_specdec.compat.mistakes import explain
from hpu_specdec.config.limits import cdiv
from hpu_specdec.config.snapshots import num_snapshots, recurrent_state_bytes
from hpu_specdec.config.validation import FP8_CACHES
from hpu_specdec.config.widths import verify_widths
from hpu_specdec.devices import device_class
from hpu_specdec.drafters import drafter_class
from hpu_specdec.drafters.base import DrafterSize
from hpu_specdec.models.latent_attention import LatentAttention
from hpu_specdec.models.loading import build_without_weights
from hpu_specdec.runner import summary
from hpu_specdec.tools.doctor.lines import Line


def deployment_lines(words: list[str]) -> Iterator[Line]:
    """`words` are what would follow `vllm serve`."""
    try:
        config = _engine_config(words)
        with _on_one_rank(config):
            model = build_without_weights(config)
    except (ValueError, OSError) as error:
        yield Line("served", explain(error), ok=False)
        return
    yield Line("served", summary.describe_target(config))
    yield Line("drafter", summary.describe_drafter(config))
    yield from _graphs(config)
    yield from _memory(config, model)


def _engine_config(words: list[str]) -> VllmConfig:
    parser = make_arg_parser(FlexibleArgumentParser(prog="hpu-specdec doctor", usage="see --help"))
    args = parser.parse_args(words)
    if args.model_tag is None and not any(
        word.startswith(("--model", "--config")) for word in words
    ):
        raise ValueError("Give the MODEL that these flags are for.")
    args.model = args.model_tag or args.model
    validate_parsed_serve_args(args)
    return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)


@contextmanager
def _on_one_rank(config: VllmConfig) -> Iterator[None]:
    """vLLM's layers ask their process group for its size, so there has to be one."""
    parallel, config.parallel_config = config.parallel_config, ParallelConfig()
    try:
        with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
            try:
                yield
            finally:
                destroy_model_parallel()
                destroy_distributed_environment()
    finally:
        config.parallel_config = parallel


def _graphs(config: VllmConfig) -> Iterator[Line]:
    limits, widths = device_class().limits, [each.num_nodes for each in verify_widths(config)]
    prefill, decode = buckets_for(config, limits, widths, prefill_row_counts(config, limits)[-1])
    yield Line("buckets", summary.describe_buckets(prefill, decode))
    target, draft = len(prefill.shapes + decode.shapes), sum(s.width > 1 for s in decode.shapes)
    detail = (
        f"{target} shapes of the target and {draft} of the drafter, and small graphs around them"
    )
    yield Line("graphs to warm", detail, figures={"target": target, "draft": draft})


def _memory(config: VllmConfig, model: nn.Module) -> Iterator[Line]:
    """Every figure is for one rank."""
    cache, speculation = config.cache_config, config.speculative_config
    ranks, dtype = config.parallel_config.tensor_parallel_size, config.model_config.dtype
    assert isinstance(dtype, torch.dtype)
    drafter = drafter_class(config).estimate_size(config) if speculation else DrafterSize()
    target_bytes, draft_bytes = _weight_bytes(model) // ranks, drafter.parameters * dtype.itemsize
    draft_bytes //= speculation.draft_tensor_parallel_size or 1 if speculation else 1
    states = config.scheduler_config.max_num_seqs + 1 + num_snapshots(config)
    state_bytes = int(states * recurrent_state_bytes(config))
    detail = f"{target_bytes / 2**30:.2f} GiB of weights on each rank"
    detail += f", and about {draft_bytes / 2**30:.2f} GiB of the drafter's" * bool(draft_bytes)
    detail += f", and {state_bytes / 2**30:.2f} GiB of recurrent states" * bool(state_bytes)
    yield Line("memory", detail, figures={"target_bytes": target_bytes, "draft_bytes": draft_bytes})

    layers = [
        (m.num_kv_heads, 2 * m.head_size) for m in model.modules() if isinstance(m, Attention)
    ]
    layers += [m.cache_options[:2] for m in model.modules() if isinstance(m, LatentAttention)]
    numbers = sum(max(heads // ranks, 1) * size for heads, size in [*layers, *drafter.caches])
    item_size = 1 if cache.cache_dtype in FP8_CACHES else dtype.itemsize
    block_bytes = numbers * cache.block_size * item_size
    longest = cdiv(config.model_config.max_model_len, cache.block_size) + 1
    # With --max-model-len auto, vLLM shortens the context to fit.
    needed, lines = 2 if config.model_config.original_max_model_len == -1 else longest, []
    for name, memory, max_tokens in device_class().capacities(target_bytes + draft_bytes):
        share = (memory - state_bytes) * cache.gpu_memory_utilization
        blocks = min(
            int(share) // block_bytes, max(cdiv(max_tokens, cache.block_size) + 1, longest)
        )
        if cache.kv_cache_memory_bytes is not None:
            blocks = cache.kv_cache_memory_bytes // block_bytes
        blocks = cache.num_gpu_blocks_override or blocks
        detail = f"at most {summary.describe_cache(blocks, cache.block_size, block_bytes)}"
        if not (fits := blocks >= needed and blocks * block_bytes <= memory):
            detail = (
                "no room for the weights and one whole sequence. Raise --tensor-parallel-size, "
            )
            detail += "or lower --max-model-len."
        lines.append(Line(f"KV cache on {name}", detail, fits, {"blocks": max(blocks, 0)}))
    # Which kind of card the user has is not known, so one that has room is enough.
    yield from (line._replace(ok=any(each.ok for each in lines)) for line in lines)


def _weight_bytes(model: nn.Module) -> int:
    """A layer that is quantised as it loads still has the checkpoint's dtype here."""
    sizes: dict[Any, int] = {}  # Tied weights count once.
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        is_fp8 = isinstance(module, LinearBase | RoutedExperts) and not (
            isinstance(method, UnquantizedLinearMethod) or "Unquantized" in type(method).__name__
        )
        for name, each in module.named_parameters(recurse=False):
            sizes[each] = each.numel() if is_fp8 and name.endswith("weight") else each.nbytes
    return sum(sizes.values())
