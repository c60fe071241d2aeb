"""Corrections to how vLLM's scheduler makes room for drafts, and shows them to a grammar."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from hpu_specdec.compat.lifecycle import LifecycleScheduler
from hpu_specdec.compat.structured_output import choose_backend_per_request
from hpu_specdec.config.widths import verify_widths


class DraftScheduler(LifecycleScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM reserves blocks for the next step's drafts, but we draft in the step that verifies.
        # Only under synchronous scheduling does a grammar have to see its drafts a step ahead.
        ahead = self.num_spec_tokens and not self.scheduler_config.async_scheduling
        self.num_lookahead_tokens = 1 + self.num_spec_tokens if ahead else 0
        # vLLM counts only a tree's depth, and its other nodes need places too.
        spare = (each.num_nodes - 1 - each.num_drafts for each in verify_widths(self.vllm_config))
        self.num_lookahead_tokens = max(self.num_lookahead_tokens, *spare)
        # vLLM drops the last block of a cache hit, but our draft KV depends on no later token.
        self.kv_cache_manager.coordinator.drop_eagle_group_ids.clear()
        self.num_prefill_lookahead = 0
        # Without a table of k by batch size, vLLM pads a one-token prefill with drafts that
        # nobody made, and then counts them as rejected.
        if self.dynamic_sd_lookup is None:
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)

    def num_spec_tokens_after(self, output: SchedulerOutput) -> int:
        """A hook that chooses the number of drafts for the step that follows this one."""
        return output.num_spec_tokens_to_schedule

    def _update_after_schedule(self, output: SchedulerOutput) -> None:
        output.num_spec_tokens_to_schedule = self.num_spec_tokens_after(output)
        super()._update_after_schedule(output)


class GrammarScheduler(LifecycleScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        choose_backend_per_request(self.structured_output_manager)
        self._steps_in_flight = 0

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        # The engine fetches drafts only for a step that waits behind the one in flight. vLLM does
        # not make it wait for a request that is not in that step, whose grammar then sees none.
        if self._steps_in_flight and output.has_structured_output_requests:
            drafted = self.live_requests(output.scheduled_spec_decode_tokens)
            output.pending_structured_output_tokens |= any(r.use_structured_output for r in drafted)
        self._steps_in_flight += 1
        return output

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        self._steps_in_flight -= 1
        return super().update_from_output(*args, **kwargs)
