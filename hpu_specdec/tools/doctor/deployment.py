"""Whether a deployment is served, and what it needs. This reads no weights, and takes no card."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from hpu_specdec.buckets.choice import buckets_for
from hpu_specdec.compat.server.mistakes import explain
from hpu_specdec.config.limits import min_cache_blocks
from hpu_specdec.config.snapshots import num_snapshots, recurrent_state_bytes
from hpu_specdec.config.validation import FP8_CACHES
from hpu_specdec.devices import device_class
from hpu_specdec.drafters import drafter_class
from hpu_specdec.drafters.base import DrafterSize
from hpu_specdec.models.attention.latent import LatentAttention
from hpu_specdec.runner import summary
from hpu_specdec.tools.doctor.lines import Line
from hpu_specdec.tools.doctor.start_up import start_without_weights

_NO_ROOM = "no room for one whole sequence. Raise --tensor-parallel-size, or lower --max-model-len."


def deployment_lines(words: list[str]) -> Iterator[Line]:
    """`words` are what would follow `vllm serve`."""
    try:
        config, model = start_without_weights(words)
    except Exception as error:  # vLLM also refuses with an assertion, a KeyError or a TypeError.
        kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
        yield Line("served", kind + explain(error), ok=False)
        return
    yield Line("served", summary.describe_target(config))
    yield Line("drafter", summary.describe_drafter(config))
    prefill, decode = buckets_for(config, device_class().limits)
    yield Line("buckets", summary.describe_buckets(prefill, decode))
    target = len(prefill.shapes + decode.shapes)
    draft = sum(shape.query_len > 1 and not shape.listed_blocks for shape in decode.shapes)
    detail = f"{target} shapes of the target and {draft} of the drafter, and small graphs besides"
    yield Line("graphs to warm", detail, figures={"target": target, "draft": draft})
    experts = (
        each.local_num_experts for each in model.modules() if isinstance(each, RoutedExperts)
    )
    if times := device_class().warm_up_seconds(target, max(experts, default=0)):
        detail = "may take {:.0f} minutes at the first start, and {:.0f} at later ones"
        figures = dict(zip(("first_seconds", "later_seconds"), times, strict=True))
        yield Line("warm-up", detail.format(*(each / 60 for each in times)), figures=figures)
    yield from _memory(config, model)


def _memory(config: VllmConfig, model: nn.Module) -> Iterator[Line]:
    """Every figure is for one rank."""
    cache, speculation = config.cache_config, config.speculative_config
    ranks, dtype = config.parallel_config.tensor_parallel_size, config.model_config.dtype
    assert isinstance(dtype, torch.dtype)
    drafter = drafter_class(config).estimate_size(config) if speculation else DrafterSize()
    mxfp4_bits, matrix_bytes = device_class().mxfp4_bits(dtype), dtype.itemsize
    stored = config.model_config.hf_config.dtype
    if device_class().widens_weights and isinstance(stored, torch.dtype):
        matrix_bytes = min(matrix_bytes, stored.itemsize)
    target_bytes = _weight_bytes(model, mxfp4_bits, matrix_bytes)
    draft_bytes = drafter.parameters * matrix_bytes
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
    layers += [(max(heads // ranks, 1), size) for heads, size in drafter.caches]
    numbers = sum(heads * size for heads, size in layers)
    item_size = 1 if cache.cache_dtype in FP8_CACHES else dtype.itemsize
    block_bytes = numbers * cache.block_size * item_size
    longest = min_cache_blocks(config.model_config.max_model_len, cache.block_size)
    # With --max-model-len auto, vLLM shortens the context to fit.
    needed, lines = 1 if config.model_config.original_max_model_len == -1 else longest, []
    sharing = config.parallel_config.local_world_size if device_class().has_host_memory else 1
    weight_bytes = sharing * (target_bytes + draft_bytes)
    for name, total, max_tokens in device_class().capacities(weight_bytes):
        memory = total // sharing
        share = (memory - state_bytes) * cache.gpu_memory_utilization
        useful = max(min_cache_blocks(max_tokens, cache.block_size), longest)
        blocks = min(int(share) // block_bytes, useful)
        if cache.kv_cache_memory_bytes is not None:
            blocks = cache.kv_cache_memory_bytes // block_bytes
        blocks = cache.num_gpu_blocks_override or blocks
        blocks += blocks == longest - 1  # The worker adds the null block, which vLLM forgets.
        detail = f"at most {summary.describe_cache(blocks, cache.block_size, block_bytes)}"
        if not (fits := blocks >= needed and blocks * block_bytes <= memory):
            detail = _NO_ROOM
        lines.append(Line(f"KV cache on {name}", detail, fits, {"blocks": max(blocks, 0)}))
    # Which kind of card the user has is not known, so one that has room is enough.
    yield from (line._replace(ok=any(each.ok for each in lines)) for line in lines)


def _weight_bytes(model: nn.Module, mxfp4_bits: int, matrix_bytes: int) -> int:
    """A layer that is quantised as it loads still has the checkpoint's dtype here."""
    sizes: dict[Any, int] = {}  # Tied weights count once.
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        has_matrices = isinstance(module, LinearBase | RoutedExperts)
        is_fp8 = not (
            isinstance(method, UnquantizedLinearMethod) or "Unquantized" in type(method).__name__
        )
        for name, each in module.named_parameters(recurse=False):
            sizes[each] = each.nbytes
            if has_matrices and name.endswith("weight"):
                sizes[each] = each.numel() * (1 if is_fp8 else matrix_bytes)
            if each.dtype == torch.uint8 and name.endswith("weight"):  # A byte has two of MXFP4.
                sizes[each] = each.numel() * mxfp4_bits // 4
    return sum(sizes.values())
