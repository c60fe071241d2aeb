"""A step's result, on its way to the host."""

from collections.abc import Callable, Sequence

from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput

from hpu_specdec.ops.beams import SOURCES
from hpu_specdec.ops.finite import NOT_FINITE
from hpu_specdec.runner.batch import ScheduledRequest
from hpu_specdec.runner.observers.base import Observer
from hpu_specdec.runner.sample.logprobs import step_logprobs, to_logprobs_tensors
from hpu_specdec.runner.states.slot_tables import (
    PLACEHOLDER_TOKEN_ID,
    SOURCE_UNIT,
    UNVERIFIED_TOKEN_ID,
)
from hpu_specdec.scheduler.messages import StepPlan, StepResult, StepTimes


class AsyncOutput(AsyncModelRunnerOutput):
    """The engine schedules the next step before it asks for this one's output."""

    def __init__(
        self,
        plan: StepPlan,
        requests: Sequence[ScheduledRequest],
        read: Callable[[], Tensor],
        times: Callable[[], StepTimes | None],
        observers: Sequence[Observer],
    ) -> None:
        """`read` comes from `Sampler.read_output`, and `times` from `Spans.end_step`."""
        self._plan = plan
        self._states = states = [request.state for request in requests]
        self._read, self._times, self._observers = read, times, observers
        req_ids = [state.req_id for state in states]
        self.result = StepResult(req_ids, {key: n for n, key in enumerate(req_ids)})

        # These are taken now, because the next step may preempt a request and give its slot away.
        self._slots = [state.slot for state in states]
        self._samples = [request.samples_token for request in requests]
        self._num_drafts = [0 if r.state.is_prefilling else r.num_tokens - 1 for r in requests]
        # A draft that a grammar has refused is in no pass, but was as wrong as any other.
        self._num_made = [len(state.grammar_drafts) for state in states]
        self._prompt_logprobs = []
        for state, samples in zip(states, self._samples, strict=True):
            state.grammar_drafts = ()
            if samples and state.prompt_logprobs:
                self._prompt_logprobs.append((state, state.prompt_logprobs))
                state.prompt_logprobs = None

    def get_kv_connector_output(self) -> None:
        """There is no connector."""

    def get_output(self) -> StepResult:
        result, by_slot = self.result, self._read()
        if by_slot.dim() == 3:
            params = [state.sampling_params for state in self._states]
            result.logprobs = step_logprobs(by_slot[self._slots, :, 1:], params)
            by_slot = by_slot[:, :, 0].int()
        for state, reads in self._prompt_logprobs:
            most = state.sampling_params.prompt_logprobs or 0
            result.prompt_logprobs_dict[state.req_id] = to_logprobs_tensors(
                [read() for read in reads], most
            )

        by_request = by_slot.numpy()[self._slots].tolist()
        for req_id, tokens in zip(result.req_ids, by_request, strict=True):
            if min(tokens) <= NOT_FINITE:
                column = next(n for n, token in enumerate(tokens) if token <= NOT_FINITE)
                result.not_finite[req_id] = NOT_FINITE - tokens[column]
                tokens[column:] = [PLACEHOLDER_TOKEN_ID] * (len(tokens) - column)
        result.sampled_token_ids = [
            [token % SOURCE_UNIT for token in tokens if token >= 0] if samples else []
            for tokens, samples in zip(by_request, self._samples, strict=True)
        ]
        for marked, tokens in zip(by_request, result.sampled_token_ids, strict=True):
            for token in marked[: max(len(tokens) - 1, 0)]:
                result.num_accepted[SOURCES[token // SOURCE_UNIT]] += 1
        verified = []
        counts = self._num_drafts, self._num_made
        for req_id, tokens, drafted, made in zip(result.req_ids, by_request, *counts, strict=True):
            if pruned := tokens[1 : 1 + drafted].count(UNVERIFIED_TOKEN_ID):
                result.num_pruned_drafts[req_id] = pruned
            verified.append(drafted - pruned if pruned else max(drafted, made))
        result.times = self._times()
        for observer in self._observers:
            observer.on_output(self._plan, result, self._states, verified)
        for state, tokens in zip(self._states, result.sampled_token_ids, strict=True):
            state.num_decoded_tokens += len(tokens)
        return result
