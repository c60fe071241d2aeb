"""Where an engine's buckets come from: our file, vllm-gaudi's file, or else the ranges."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from vllm.config import VllmConfig

from hpu_specdec.buckets.files import BucketFile, VllmGaudisFile, read_ours, read_vllm_gaudis
from hpu_specdec.buckets.ranges import BucketRange, Ranges
from hpu_specdec.buckets.shapes import Buckets, decode_buckets, listed_buckets, prefill_buckets
from hpu_specdec.config.environment import set_variables
from hpu_specdec.config.limits import MAX_DEPTH, Limits, cdiv
from hpu_specdec.config.settings import settings_of
from hpu_specdec.config.validation import FP8_CACHES
from hpu_specdec.config.widths import tree_nodes, verify_widths


def read_bucket_file(config: VllmConfig) -> BucketFile | None:
    block_size = config.cache_config.block_size
    if (ours := settings_of(config).buckets) is not None:
        return read_ours(Path(ours).expanduser(), block_size)
    if theirs := os.environ.get("VLLM_BUCKETING_FROM_FILE"):
        return read_vllm_gaudis(Path(os.path.expanduser(theirs)), block_size)
    return None


def ignored_bucket_options(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """Name each option that another outranks, with the reason."""
    file = read_bucket_file(config)
    if settings_of(config).buckets is not None and os.environ.get("VLLM_BUCKETING_FROM_FILE"):
        yield "VLLM_BUCKETING_FROM_FILE", "the setting buckets names a file"
    if isinstance(file, VllmGaudisFile) and file.has_prompt_batches:
        yield (
            "the batch sizes of the file's prompt buckets",
            "it flattens a batch of prompts into one",
        )
    outranked = []
    if file and file.prefill:
        outranked.append(("PROMPT_(QUERY|SEQ|CTX)", "the bucket file has buckets for prefill"))
    elif BucketRange.read("PROMPT_QUERY").given:
        outranked.append(("PROMPT_SEQ", "the range VLLM_PROMPT_QUERY_BUCKET takes its place"))
    if file and file.decode:
        outranked.append(("DECODE_(BS|BLOCK)", "the bucket file has buckets for decode"))
    for dimensions, reason in outranked:
        if names := set_variables(f"{dimensions}_BUCKET_(MIN|STEP|MAX)"):
            yield ", ".join(names), reason


def prefill_batch_sizes(config: VllmConfig, limits: Limits) -> list[int]:
    """The requests of a prefill are padded to one of these."""
    # A recurrent layer would carry its state from one request's chunk into the next.
    most = 1 if config.model_config.is_hybrid else config.scheduler_config.max_num_seqs
    return sorted({min(size, most) for size in limits.prefill_batch_sizes})


def _max_decode_context(config: VllmConfig, limits: Limits) -> int:
    """Each pass reads all the weights, so one should hold a whole cache, however small a token."""
    model, parallel = config.model_config, config.parallel_config
    item_size = (
        1 if config.cache_config.cache_dtype in FP8_CACHES else cast(Any, model.dtype).itemsize
    )
    numbers = model.get_num_kv_heads(parallel) * model.get_head_size() * (1 if model.use_mla else 2)
    in_one, in_all = limits.max_decode_bytes
    room = min(in_one, in_all // max(model.get_num_layers_by_block_type(parallel), 1))
    return max(
        limits.max_decode_context, min(room // (numbers * item_size), limits.max_cache_tokens)
    )


def buckets_for(config: VllmConfig, limits: Limits) -> tuple[Buckets, Buckets]:
    """Return the buckets for prefill, and those for decode."""
    block_size, max_len = config.cache_config.block_size, config.model_config.max_model_len
    max_tokens = config.scheduler_config.max_num_batched_tokens
    max_num_reqs = min(config.scheduler_config.max_num_seqs, max_tokens)
    max_prefills = prefill_batch_sizes(config, limits)[-1]
    widths = [width.num_nodes for width in verify_widths(config)]
    is_adaptive = settings_of(config).adaptive
    if is_adaptive and not (limits.fine_buckets or tree_nodes(config)):
        # Where padding is cheap, those between are not worth their graphs. But a deep chain
        # fits only small batches.
        is_deep = config.num_speculative_tokens > MAX_DEPTH
        widths = [*widths[: 1 + is_deep], widths[-1]]

    is_float32 = config.model_config.dtype == torch.float32
    is_float32 &= config.cache_config.cache_dtype not in FP8_CACHES
    sparse_blocks = limits.skips_padded_blocks and is_float32
    # Latent attention expands the blocks of a long chunk, padding and all.
    sparse_prefills = sparse_blocks and not config.model_config.use_mla

    file, per_request = read_bucket_file(config), cdiv(max_len, block_size)
    if file and file.prefill:
        prefill = listed_buckets(file.prefill, min(max_tokens, max_len), per_request, None)
    else:
        prefill = prefill_buckets(
            limits, max_prefills, max_tokens, max_len, block_size, Ranges.read(), sparse_prefills
        )
    if file and file.decode:
        return prefill, listed_buckets(file.decode, max_num_reqs, per_request, widths)
    limits = replace(limits, max_decode_context=_max_decode_context(config, limits))
    sizes = max_num_reqs, widths, max_len, block_size, Ranges.read()
    if config.speculative_config is None:
        return prefill, decode_buckets(limits, *sizes, sparse_blocks=sparse_blocks)
    # Under a fixed k, plain steps are rare.
    sparse_widths = widths if is_adaptive else [1]
    small_widths = widths[2:-1] if is_adaptive else []
    return prefill, decode_buckets(limits, *sizes, sparse_widths, sparse_blocks, small_widths)
