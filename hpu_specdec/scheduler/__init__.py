"""vLLM's schedulers, with our choice of k, our snapshots and our part in online learning."""

from collections import Counter, deque
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from hpu_specdec.compat.drafts import DraftScheduler, GrammarScheduler
from hpu_specdec.compat.lora import LoRAScheduler
from hpu_specdec.compat.stops import StopScheduler
from hpu_specdec.config.settings import settings_of
from hpu_specdec.config.widths import tree_nodes, verify_widths
from hpu_specdec.scheduler import failures
from hpu_specdec.scheduler.adaptive import AdaptiveK, Choice
from hpu_specdec.scheduler.learning import LearningScheduler
from hpu_specdec.scheduler.messages import HPUGrammarOutput, HPUModelRunnerOutput, extended
from hpu_specdec.scheduler.snapshots import SnapshotScheduler

_NOT_FINITE = "The model's numbers for it are not finite."


class HPUScheduler(
    DraftScheduler,
    GrammarScheduler,
    LoRAScheduler,
    StopScheduler,
    LearningScheduler,
    SnapshotScheduler,
):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        adaptive, widths = settings_of(config).adaptive, verify_widths(config)
        tree_depths = [width.num_drafts for width in widths] if tree_nodes(config) else []
        self.adaptive_k = AdaptiveK(self.num_spec_tokens, tree_depths) if adaptive else None
        # A step is chosen as the one before it is scheduled, and its result comes later still.
        self._next_skips_head = self._skipped_head = False
        self._verified_rows = self._num_not_finite = 0
        self._in_flight: deque[list[Request]] = deque()  # each step's, even if they have ended

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        skips_head, num_not_finite = self._next_skips_head, self._num_not_finite
        output, self._num_not_finite = super().schedule(*args, **kwargs), 0
        self._in_flight.append(self.live_requests(output.num_scheduled_tokens))
        return extended(output, skips_head=skips_head, num_not_finite=num_not_finite)

    def num_spec_tokens_after(self, output: SchedulerOutput) -> int:
        max_drafts = super().num_spec_tokens_after(output)
        if self.adaptive_k and (requests := self.live_requests(output.num_scheduled_tokens)):
            context = sum(request.num_tokens for request in requests)
            choice = self.adaptive_k.choose(len(requests), context, max_drafts)
            max_drafts, self._next_skips_head = choice
        return max_drafts

    def make_spec_decoding_stats(self, *args: Any, **counts: Any) -> Any:
        if self.adaptive_k:
            choice = Choice(counts["num_draft_tokens"], self._skipped_head)
            self.adaptive_k.observe(choice, counts["num_accepted_tokens"], self._verified_rows)
        return super().make_spec_decoding_stats(*args, **counts)

    def update_from_output(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        if self.adaptive_k and isinstance(output, HPUModelRunnerOutput):
            self.adaptive_k.costs = output.costs or self.adaptive_k.costs
            # vLLM's metrics leave these out, as they do the drafts that a grammar has refused.
            invalid = Counter(scheduled.num_invalid_spec_tokens) + Counter(
                output.num_dropped_drafts
            )
            scheduled.num_invalid_spec_tokens = invalid
        self._verified_rows = len(scheduled.scheduled_spec_decode_tokens)
        self._skipped_head = getattr(scheduled, "skips_head", False)
        failed = self._fail_requests(self._in_flight.popleft(), output)
        by_client = super().update_from_output(scheduled, output)
        if failed:  # Only now has vLLM cached the last of their blocks.
            block_hashes = {key for request in failed for key in request.block_hashes}
            failures.evict(self.kv_cache_manager, block_hashes)
            self.forget_snapshots(block_hashes)
        return by_client

    def on_error(self, reason: str) -> None:
        self._num_not_finite += reason == _NOT_FINITE

    def _fail_requests(self, requests: list[Request], output: ModelRunnerOutput) -> set[Request]:
        """End those whose numbers are not finite, and those that have read their blocks."""
        failed: set[Request] = set()
        positions = output.not_finite if isinstance(output, HPUModelRunnerOutput) else {}
        for request in requests if positions else ():
            is_dropped = request.num_stale_output_tokens and request.drop_stale_output
            if request.request_id in positions and not is_dropped:
                index = positions[request.request_id] // self.block_size
                others = failures.sharing_block(request, index, self.requests.values())
                failed |= {request, *others}
        for request in failed:
            req_id = request.request_id
            self.end_with_error(request, _NOT_FINITE, may_stop=True)
            output.prompt_logprobs_dict.pop(req_id, None)
            if req_id in output.req_id_to_index and req_id not in positions:
                output.sampled_token_ids[output.req_id_to_index[req_id]] = []
        return failed

    def get_grammar_bitmask(self, output: SchedulerOutput) -> HPUGrammarOutput | None:
        if (masks := super().get_grammar_bitmask(output)) is None:
            return None
        ids, drafts = masks.structured_output_request_ids, output.scheduled_spec_decode_tokens
        return HPUGrammarOutput(**vars(masks), drafts=[drafts.get(key, []) for key in ids])


class AsyncHPUScheduler(HPUScheduler, AsyncScheduler):
    pass
