"""vLLM's schedulers, told what a runner that drafts at the start of a step needs."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler


class SpecScheduler(Scheduler):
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


class AsyncSpecScheduler(SpecScheduler, AsyncScheduler):
    pass
