"""vLLM's schedulers, adjusted to a runner whose state advances on the device."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


class HPUScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Drafts are made in the step that verifies them, so they fit in that step's blocks.
        self.num_lookahead_tokens = 0
        # A drafter's block depends on no later token, so a hit need not give up its last one.
        self.kv_cache_manager.coordinator.eagle_group_ids.clear()
        # Without a table of k by batch size, vLLM pads a one-token prefill with drafts that
        # nobody made, and then counts them as rejected.
        if self.dynamic_sd_lookup is None:
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        done = super().reset_prefix_cache(*args, **kwargs)
        # vLLM discards one step for each token in flight, though they all belong to one step.
        for request in self.requests.values():
            request.async_tokens_to_discard = min(request.async_tokens_to_discard, 1)
        return done

    def _preempt_request(self, request: Request, timestamp: float) -> None:
        # A request can lose its place to a higher priority after its new blocks were published.
        self._unpublish_uncomputed(request)
        super()._preempt_request(request, timestamp)

    def _handle_stopped_request(self, request: Request) -> bool:
        if request.resumable:
            # More input will follow the answer. Forget the drafts and the step that ran past it.
            request.num_computed_tokens = min(request.num_computed_tokens, request.num_tokens - 1)
            request.num_output_placeholders = 0
            request.async_tokens_to_discard = int(request.num_in_flight_tokens > 0)
            self._unpublish_uncomputed(request)
            del request.block_hashes[request.num_computed_tokens // self.block_size :]
            self.reset_preempted_req_ids.add(request.request_id)  # Frees its slot meanwhile.
        return super()._handle_stopped_request(request)

    def _unpublish_uncomputed(self, request: Request) -> None:
        blocks = self.kv_cache_manager.get_block_ids(request.request_id)[0]
        computed = request.num_computed_tokens // self.block_size
        self.kv_cache_manager.evict_blocks(set(blocks[computed:]))


class AsyncHPUScheduler(HPUScheduler, AsyncScheduler):
    pass
