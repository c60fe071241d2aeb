"""vLLM's scheduler, with the parts that make its output a plan for our runner."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from vllm.config import VllmConfig
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus, StreamingUpdate

from hpu_specdec.compat.executors import executor_of
from hpu_specdec.compat.scheduler import (
    limit_prefix_hits,
    make_room_for_drafts,
    stopping_with_its_grammar,
    without_overlaps,
)
from hpu_specdec.compat.structured_output import choose_backend_per_request
from hpu_specdec.config.images import (
    WRONG_IMAGE_REASON,
    bidirectional_spans,
    chunk_end,
    fit_encoder,
)
from hpu_specdec.config.settings import allows_capture, opt_out, settings_of
from hpu_specdec.devices import device_class
from hpu_specdec.online.recordings import FinishedRequest
from hpu_specdec.scheduler.failures import (
    NOT_FINITE_REASON,
    evict_hashes,
    report_errors,
    take_failed,
)
from hpu_specdec.scheduler.grammars import ForcedDrafts
from hpu_specdec.scheduler.history import CorpusTags, History
from hpu_specdec.scheduler.lora import LoRAAdmission
from hpu_specdec.scheduler.messages import GrammarMasks, StepPlan, StepResult
from hpu_specdec.scheduler.policy import DraftPolicy
from hpu_specdec.scheduler.snapshots import SnapshotCache


class HPUScheduler(Scheduler):
    """Each step, `schedule` sends a `StepPlan`, and `update_from_output` gets a `StepResult`.

    Under asynchronous scheduling, the next plan is sent before that result has come. A stream
    is a request with streamed input, whose prompt grows after each answer.
    """

    def __init__(self, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, **kwargs: Any):
        workers = executor_of(vllm_config)
        # vLLM has sized the cache before any graph took memory.
        num_blocks: int = min(workers.collective_rpc("hpu_specdec_num_blocks"))
        vllm_config.cache_config.num_gpu_blocks = num_blocks
        super().__init__(vllm_config, replace(kv_cache_config, num_blocks=num_blocks), **kwargs)
        make_room_for_drafts(self)
        choose_backend_per_request(self.structured_output_manager)

        self.history = History(vllm_config)
        self.forced_drafts = ForcedDrafts(self.structured_output_manager)
        self.draft_policy = DraftPolicy(vllm_config, device_class().limits, self.history)
        self.loras = LoRAAdmission(vllm_config, workers, self._end_with_error)
        self.snapshots = SnapshotCache(vllm_config, self.block_size)
        if self.snapshots.is_enabled:
            limit_prefix_hits(self, self.snapshots.usable_blocks)

        self._in_flight: deque[list[Request]] = deque()  # each step's, even if they have ended
        self._failed: set[Request] = set()  # in the result that is being taken in
        # The next plan tells the workers of these three.
        self._corpus_tags: dict[str, CorpusTags] = {}
        self._finished: dict[str, FinishedRequest] = {}
        self._num_not_finite = 0
        self._is_recording = settings_of(vllm_config).spool is not None

    def schedule(self, throttle_prefills: bool = False) -> StepPlan:
        self.loras.begin_step(is_idle=not self.running)

        # vLLM counts idle streams against `max_num_seqs`, so that enough of them shut everyone
        # else out. Our runner keeps no slot for them.
        idle, self.num_waiting_for_streaming_input = self.num_waiting_for_streaming_input, 0
        output = super().schedule(throttle_prefills)
        self.num_waiting_for_streaming_input = idle
        # vLLM preempts only running requests, so idle streams could hold the whole cache for ever.
        if (streams := self._idle_streams()) and self._is_short_of_blocks(output):
            self._release_blocks(streams[0])

        # The engine shows a grammar its drafts only in a step that waits for the one in flight.
        # vLLM does not make it wait for a request that is not in that step.
        if self._in_flight and output.has_structured_output_requests:
            drafted = self._requests_of(output.scheduled_spec_decode_tokens)
            output.pending_structured_output_tokens |= any(r.use_structured_output for r in drafted)

        requests, policy = self._requests_of(output.num_scheduled_tokens), self.draft_policy
        plan = StepPlan(
            **vars(output),
            drafts=policy.drafts,
            timing=policy.timing,
            next_drafts=policy.next_drafts,
            is_next_timed=policy.is_next_timed,
            snapshots_to_restore=self.snapshots.to_restore(output, self.requests),
            snapshots_to_save=self.snapshots.to_save(requests),
            corpus_tags=self._corpus_tags,
            corpus_cells=self.history.corpus.take_cells(),
            finished_requests=self._finished,
            num_not_finite=self._num_not_finite,
        )
        self._in_flight.append(requests)
        self._finished, self._num_not_finite = {}, 0
        return plan

    def update_draft_token_ids(self, drafts: DraftTokenIds) -> None:
        super().update_draft_token_ids(self._with_forced(drafts))

    def update_draft_token_ids_in_output(
        self, drafts: DraftTokenIds, plan: SchedulerOutput
    ) -> None:
        super().update_draft_token_ids_in_output(self._with_forced(drafts), plan)

    def get_grammar_bitmask(self, plan: SchedulerOutput) -> GrammarMasks | None:
        if (masks := super().get_grammar_bitmask(plan)) is None:
            return None
        ids, drafts = masks.structured_output_request_ids, plan.scheduled_spec_decode_tokens
        return GrammarMasks(**vars(masks), drafts=[drafts.get(key, []) for key in ids])

    def update_from_output(self, plan: SchedulerOutput, result: ModelRunnerOutput) -> Any:
        assert isinstance(plan, StepPlan) and isinstance(result, StepResult)
        manager, requests = self.kv_cache_manager, self.requests.values()
        # After a reset of the cache, vLLM drops the outputs of the steps that were in flight.
        ran = self._in_flight.popleft()
        ran = [r for r in ran if not (r.num_stale_output_tokens and r.drop_stale_output)]
        self._failed = take_failed(result, ran, requests, self.block_size)
        for request in self._failed:
            self._end_with_error(request, NOT_FINITE_REASON)
        self.draft_policy.observe(plan, result)
        if result.num_pruned_drafts:
            # vLLM's metrics leave these out, as they do the drafts that a grammar has refused.
            refused = Counter(plan.num_invalid_spec_tokens)
            plan.num_invalid_spec_tokens = refused + Counter(result.num_pruned_drafts)
        if result.has_new_draft_weights:
            # A popular prefix would otherwise keep the old weights' draft KV for ever.
            manager.evict_blocks({b.block_id for b in manager.block_pool.blocks if b.block_hash})

        by_client = super().update_from_output(plan, result)

        self._num_not_finite += report_errors(by_client).count(NOT_FINITE_REASON)
        if self._failed:  # Only now has vLLM cached the last of their blocks.
            spoiled = {key for request in self._failed for key in request.block_hashes}
            evict_hashes(manager, spoiled)
            self.snapshots.forget(spoiled)
        return by_client

    def _requests_of(self, req_ids: Iterable[str]) -> list[Request]:
        return [self.requests[key] for key in req_ids if key in self.requests]

    def _with_forced(self, drafts: DraftTokenIds) -> DraftTokenIds:
        by_request = dict(zip(drafts.req_ids, drafts.draft_token_ids, strict=True))
        for request in self._requests_of(drafts.req_ids):
            if request.use_structured_output and not request.is_finished():
                key = request.request_id
                by_request[key] = self.forced_drafts.extend(request, by_request[key])
        return DraftTokenIds(drafts.req_ids, list(by_request.values()))

    def _end_with_error(self, request: Request, reason: str, code: str = "failed") -> None:
        """vLLM ends it in `update_from_output`, after that step's tokens."""
        # Despite its name, this is vLLM's only way to fail one request.
        self.grammar_compile_error_reqs[request.request_id] = RequestError(code, reason)

    def _idle_streams(self) -> list[Request]:
        """Those that are between two answers, and hold KV blocks."""
        return [request for request in self.kv_holding_waiting if request.num_computed_tokens]

    def _is_short_of_blocks(self, output: SchedulerOutput) -> bool:
        """Whether a request was left waiting although the step had room for it."""
        needs_only_blocks = (
            request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
            and not request.num_stale_output_tokens
            and not self.loras.holds_back(request, self.running)
            for request in chain(self.kv_holding_waiting, self.waiting)
        )
        return (
            len(self.running) < self.max_num_active_reqs
            and output.total_num_scheduled_tokens < self.max_num_scheduled_tokens
            and any(needs_only_blocks)
        )

    def _release_blocks(self, stream: Request) -> None:
        """As after a preemption, the stream will recompute whatever the prefix cache has lost."""
        self._free_request_blocks(stream)
        stream.num_computed_tokens = 0

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        # vLLM raises an error if any block is held once it has preempted the running requests.
        for stream in self._idle_streams() if reset_running_requests else ():
            self._release_blocks(stream)
        if is_reset := super().reset_prefix_cache(reset_running_requests, reset_connector):
            self.history.reset()
        return is_reset

    def get_num_unfinished_requests(self) -> int:
        if self.pause_state != PauseState.PAUSED_NEW:
            return super().get_num_unfinished_requests()
        # vLLM takes every idle stream to be in this queue, which one without blocks has left.
        idle = RequestStatus.WAITING_FOR_STREAMING_REQ
        return len(self.running) + sum(each.status != idle for each in self.kv_holding_waiting)

    # The rest override private methods. vLLM's `schedule` calls the first five of them.

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        # A higher priority can displace a request whose new blocks vLLM has already cached.
        blocks = self.kv_cache_manager.get_block_ids(request.request_id)[0]
        computed = request.num_computed_tokens // self.block_size
        self.kv_cache_manager.evict_blocks(set(blocks[computed:]))
        super()._preempt_request(request, *args, **kwargs)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Return whether a waiting request may run."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        has_failed = request.request_id in self.grammar_compile_error_reqs
        return self.loras.admit(request, self.running, may_read=not has_failed)

    def _mamba_block_aligned_split(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        """End a chunk of a prefill where a snapshot is to be taken."""
        start = request.num_computed_tokens + num_new_local_computed_tokens
        lengths = (end - start for end in self.snapshots.chunk_ends(request) if end > start)
        return min([num_new_tokens, *lengths])

    def _try_schedule_encoder_inputs(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int, *args: Any, **kw: Any
    ) -> Any:
        """Keep a wrong image from the workers, and end no chunk where a token would look ahead."""
        model, start = self.vllm_config.model_config, num_computed_tokens
        schedule = partial(super()._try_schedule_encoder_inputs, request, start)
        if request.status != RequestStatus.RUNNING:
            request.mm_features = without_overlaps(request.mm_features)
            if not fit_encoder(request.mm_features, request.num_prompt_tokens, model.hf_config):
                self._end_with_error(request, WRONG_IMAGE_REASON, "validation_error")
                return schedule(0, *args, **kw)
        if start < request.num_prompt_tokens:
            end = chunk_end(start + num_new_tokens, bidirectional_spans(request.mm_features, model))
            num_new_tokens = max(end - start, 0)
        return schedule(num_new_tokens, *args, **kw)

    def _update_after_schedule(self, output: SchedulerOutput) -> None:
        """Choose the next step's k, before the asynchronous scheduler makes its placeholders."""
        new = self._requests_of(each.req_id for each in output.scheduled_new_reqs)
        self._corpus_tags = {request.request_id: self.history.admit(request) for request in new}
        requests = self._requests_of(output.num_scheduled_tokens)
        output.num_spec_tokens_to_schedule = self.draft_policy.choose_next(output, requests)
        super()._update_after_schedule(output)

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        with stopping_with_its_grammar(request):
            tokens, stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        if stopped and request in self._failed:  # Its answer ended first, and a stream lives on.
            self.grammar_compile_error_reqs.pop(request.request_id, None)
        return tokens, stopped

    def _handle_stopped_request(self, request: Request) -> bool:
        if request.resumable:  # The runner frees a stream's slot until its next piece of input.
            self.reset_preempted_req_ids.add(request.request_id)
        return super()._handle_stopped_request(request)

    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> None:
        """Add a piece of input to a stream."""
        # It starts anew from a hit, so it rewrites no shared block. Else vLLM would also strip the
        # data from its images, although one may have to be encoded again.
        if self.snapshots.is_enabled or session.mm_features:
            self._release_blocks(session)
        # A sample holds the whole of a stream's text, so one piece opts out for all that follow.
        assert session.sampling_params is not None and update.sampling_params is not None
        if not allows_capture(session.sampling_params):
            opt_out(update.sampling_params)
        # vLLM checks each piece of input against the context, but not their sum.
        room = max(self.max_model_len - session.num_tokens, 0)
        if update.prompt_token_ids is not None and len(update.prompt_token_ids) > room:
            update.prompt_token_ids = update.prompt_token_ids[:room]
            self._end_with_error(session, "Its input has outgrown the context.")
        super()._update_request_as_session(session, update)
        # vLLM asserts that there is a token to compute, even if no input fitted.
        session.num_computed_tokens = min(session.num_computed_tokens, session.num_tokens - 1)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        """A request has ended, or was aborted."""
        self.loras.forget(request)
        self.history.finish(request)
        if self._is_recording:
            finished = FinishedRequest(list(request.all_token_ids), request.num_prompt_tokens)
            self._finished[request.request_id] = finished
        return super()._free_request(request, *args, **kwargs)


class AsyncHPUScheduler(HPUScheduler, AsyncScheduler):
    """vLLM has a class for asynchronous scheduling, whose methods ours then call."""
