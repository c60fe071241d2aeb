"""Corrections to vLLM's scheduler that need no override. See `scheduler/scheduler.py` too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from itertools import pairwise
from typing import Any

from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from hpu_specdec.config.widths import verify_widths


def make_room_for_drafts(scheduler: Scheduler) -> None:
    config, k = scheduler.vllm_config, scheduler.num_spec_tokens
    # vLLM reserves blocks for the next step's drafts, but we draft in the step that verifies.
    # Only under synchronous scheduling does a grammar have to see its drafts a step ahead.
    ahead = 1 + k if k and not config.scheduler_config.async_scheduling else 0
    # vLLM counts only a tree's depth, and its other nodes need places too.
    spare = (each.num_nodes - 1 - each.num_drafts for each in verify_widths(config))
    scheduler.num_lookahead_tokens = max(ahead, *spare)
    # vLLM drops the last block of a cache hit, but our draft KV depends on no later token.
    scheduler.kv_cache_manager.coordinator.drop_eagle_group_ids.clear()
    scheduler.num_prefill_lookahead = 0
    # Without a table of k by batch size, vLLM pads a one-token prefill with drafts that nobody
    # made, and then counts them as rejected.
    if scheduler.dynamic_sd_lookup is None:
        scheduler.dynamic_sd_lookup = [k] * (scheduler.max_num_running_reqs + 1)


def limit_prefix_hits(scheduler: Scheduler, usable: Callable[[list[BlockHash]], int]) -> None:
    """Cut each hit to its `usable` leading blocks, and let the scheduler say where chunks end.

    vLLM does both only for recurrent states that are in its own KV blocks.
    """
    coordinator: Any = scheduler.kv_cache_manager.coordinator
    find, block_size = coordinator.find_longest_cache_hit, scheduler.block_size

    def find_usable_hit(block_hashes: list[BlockHash], longest: int) -> Any:
        groups, num_tokens, _ = find(block_hashes, longest)
        count = usable(block_hashes[: num_tokens // block_size])
        kept = count * block_size
        # From the last of these, vLLM sets the request's `shared_prefix_boundary`.
        return tuple(blocks[:count] for blocks in groups), kept, num_tokens - kept

    coordinator.find_longest_cache_hit = find_usable_hit
    scheduler.need_mamba_block_aligned_split = True


@contextmanager
def stopping_with_its_grammar(request: Request) -> Iterator[None]:
    """Under `ignore_eos`, vLLM lets a request run past the end of its grammar, into an error."""
    params = request.sampling_params
    assert params is not None
    if request.use_structured_output and params.ignore_eos:
        stopping = request.sampling_params = copy(params)
        stopping.stop_token_ids = list(params.all_stop_token_ids)
    try:
        yield
    finally:
        request.sampling_params = params


def without_overlaps(images: list[MultiModalFeatureSpec]) -> list[MultiModalFeatureSpec]:
    """In vLLM's Gemma 3, adjacent images share the token of a line break.

    vLLM keeps each image in its cache until that token is computed, which needs the next there too.
    With room for only one of them, the request would wait for ever.
    """
    trimmed = []
    for image, following in pairwise(images):
        own = image.mm_position
        length = min(own.length, following.mm_position.offset - own.offset)
        is_embed = None if own.is_embed is None else own.is_embed[:length]
        trimmed.append(replace(image, mm_position=PlaceholderRange(own.offset, length, is_embed)))
    return trimmed + images[-1:]
