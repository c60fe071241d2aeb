"""vLLM's schedulers, adjusted to a runner whose state advances on the device."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from hpu_specdec.adaptive import OutputWithCosts, Pacer
from hpu_specdec.settings import settings_of


@dataclass
class Grammars(GrammarOutput):
    """With the drafts that the masks were made for. From a -1 on, a mask constrains nothing."""

    drafts: dict[str, list[int]]


class HPUScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Drafts are made in the step that verifies them, so they fit in that step's blocks. But
        # the synchronous scheduler has to see a grammar's drafts a step ahead.
        ahead = self.num_spec_tokens and not self.scheduler_config.async_scheduling
        self.num_lookahead_tokens = 1 + self.num_spec_tokens if ahead else 0
        # A drafter's block depends on no later token, so a hit need not give up its last one.
        self.kv_cache_manager.coordinator.eagle_group_ids.clear()
        # Without a table of k by batch size, vLLM pads a one-token prefill with drafts that
        # nobody made, and then counts them as rejected.
        if self.dynamic_sd_lookup is None:
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
        adaptive = settings_of(self.vllm_config).adaptive
        self.pacer = Pacer(self.num_spec_tokens) if adaptive else None

    def _update_after_schedule(self, output: SchedulerOutput) -> None:
        # Choose the next step's drafts. The number from vLLM's table stays the most.
        if self.pacer is not None and (requests := self._known(output.num_scheduled_tokens)):
            context = sum(request.num_tokens for request in requests)
            most = output.num_spec_tokens_to_schedule
            output.num_spec_tokens_to_schedule = self.pacer.choose(len(requests), context, most)
        super()._update_after_schedule(output)

    def make_spec_decoding_stats(self, *args: Any, **counts: Any) -> Any:
        if self.pacer is not None:
            self.pacer.observe(counts["num_draft_tokens"], counts["num_accepted_tokens"])
        return super().make_spec_decoding_stats(*args, **counts)

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> Grammars | None:
        if scheduler_output.has_structured_output_requests:
            for request in self._known(scheduler_output.scheduled_spec_decode_tokens):
                self._cut_drafts_at_end_of_reasoning(request, scheduler_output)
        if (masks := super().get_grammar_bitmask(scheduler_output)) is None:
            return None
        ids, drafts = (
            masks.structured_output_request_ids,
            scheduler_output.scheduled_spec_decode_tokens,
        )
        return Grammars(ids, masks.grammar_bitmask, {key: drafts.get(key, []) for key in ids})

    def _cut_drafts_at_end_of_reasoning(self, request: Request, output: SchedulerOutput) -> None:
        """vLLM starts a grammar rightly only if the reasoning ends on a burst's last token."""
        manager = self.structured_output_manager
        if not request.use_structured_output or manager.should_fill_bitmask(request):
            return
        reasoner, text = manager._get_reasoner(request), list(request.all_token_ids)
        drafts = output.scheduled_spec_decode_tokens[request.request_id]
        for index, draft in enumerate(drafts):
            text.append(draft)
            if draft < 0 or (reasoner and reasoner.is_reasoning_end_streaming(text, [draft])):
                cut = len(drafts) - index
                output.scheduled_spec_decode_tokens[request.request_id] = (
                    drafts[:index] + [-1] * cut
                )
                output.num_invalid_spec_tokens = (output.num_invalid_spec_tokens or {}) | {
                    request.request_id: cut
                }
                return

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self.pacer is not None and isinstance(model_runner_output, OutputWithCosts):
            self.pacer.costs = model_runner_output.costs or self.pacer.costs
        scores = model_runner_output.prompt_logprobs_dict
        for request in self._known(scores):
            if request.async_tokens_to_discard:  # vLLM would drop the token and trip over these.
                del scores[request.request_id]
        # The front end finds a stop string, but would keep the ids and logprobs that follow it.
        careful = {
            request.request_id
            for request in self._known(scheduler_output.scheduled_spec_decode_tokens)
            if request.sampling_params is not None and request.sampling_params.stop
        }

        by_client = super().update_from_output(scheduler_output, model_runner_output)
        for batch in by_client.values() if careful else ():
            batch.outputs = [
                piece
                for output in batch.outputs
                for piece in (_one_by_one(output) if output.request_id in careful else [output])
            ]
        return by_client

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int]
    ) -> tuple[list[int], bool]:
        # vLLM lets nothing stop before `min_tokens`, not even a complete grammar or a full
        # context, and under `ignore_eos` it runs past a grammar's end into an error. The sampler
        # holds stop tokens back by itself for as long as it can.
        params = request.sampling_params
        assert params is not None
        too_many = request.num_prompt_tokens + params.min_tokens > self.max_model_len
        if request.use_structured_output or too_many:
            lenient = request.sampling_params = copy(params)
            lenient.min_tokens = 0
            if request.use_structured_output:
                lenient.stop_token_ids = list(params.all_stop_token_ids)
        try:
            return super()._update_request_with_output(request, new_token_ids)
        finally:
            request.sampling_params = params

    def _update_request_as_session(self, session: Request, update: Any) -> None:
        # vLLM checks each piece of streamed input against the context, but not their sum.
        room = self.max_model_len - 1 - session.num_computed_tokens
        if len(update.prompt_token_ids or ()) > room:
            update.prompt_token_ids = update.prompt_token_ids[: max(room, 0)]
            self.grammar_compile_error_reqs.add(session.request_id)  # Ends it with an error.
        super()._update_request_as_session(session, update)

    def _known(self, by_id: dict[str, Any]) -> list[Request]:
        return [self.requests[key] for key in by_id if key in self.requests]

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
    _steps_in_flight = 0

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        # The engine fetches drafts only for a step that it holds back, which it can do only
        # behind another. vLLM does not ask that for a request that sat the other one out.
        if self._steps_in_flight and output.has_structured_output_requests:
            drafted = self._known(output.scheduled_spec_decode_tokens)
            output.pending_structured_output_tokens |= any(r.use_structured_output for r in drafted)
        self._steps_in_flight += 1
        return output

    def update_from_output(self, *args: Any, **kwargs: Any) -> dict[int, EngineCoreOutputs]:
        self._steps_in_flight -= 1
        return super().update_from_output(*args, **kwargs)


def _one_by_one(output: EngineCoreOutput) -> Iterator[EngineCoreOutput]:
    """A burst as the outputs that plain decoding would have given. The last is the original."""
    tokens, logprobs = output.new_token_ids, output.new_logprobs
    for index, token in enumerate(tokens[:-1]):
        own = logprobs and logprobs.slice_request(index, 1)
        yield EngineCoreOutput(output.request_id, [token], own)
    last = logprobs and logprobs.slice_request(len(tokens) - 1, 1)
    yield replace(output, new_token_ids=tokens[-1:], new_logprobs=last)
