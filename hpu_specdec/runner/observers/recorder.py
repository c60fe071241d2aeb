"""Recording the target's hidden states for a trainer. A step only queues a copy to the host."""

from collections.abc import Sequence

import torch
from torch import Tensor
from vllm.config import VllmConfig

from hpu_specdec.config.settings import allows_capture
from hpu_specdec.devices import Device
from hpu_specdec.online.sample_writer import RecordedTokens, SampleWriter
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.layout import TokenLayout, offsets_in_query
from hpu_specdec.runner.batch import QueuedPass, ScheduledRequest
from hpu_specdec.runner.observers.base import Observer
from hpu_specdec.scheduler.messages import StepPlan

PROMPT_ROWS = 2048  # Chunks that end further than this from the end of a prompt are skipped.


class HiddenStateRecorder(Observer):
    def __init__(self, config: VllmConfig, aux_layer_ids: Sequence[int], device: Device) -> None:
        self.writer = SampleWriter(config, aux_layer_ids)
        self._device, self._has_aux_layers = device, bool(aux_layer_ids)
        self._concatenate = device.graphs.wrap("recorder", _concatenate)

    def warm_up(self, queued: QueuedPass) -> None:
        self._device.read(self._states_of(queued))()

    def on_plan(self, plan: StepPlan) -> None:
        self.writer.finish(plan.finished_requests)

    def on_pass(self, queued: QueuedPass) -> None:
        starts = zip(queued.batch.query_start_loc, queued.batch.requests, strict=False)
        wanted = [_recorded(start, request) for start, request in starts if _is_wanted(request)]
        if admitted := self.writer.admit(wanted):
            states = self._states_of(queued)
            self.writer.add(self._device.read(states), states.nbytes, admitted)

    def stats(self) -> dict[str, int]:
        return {"samples_written": self.writer.written, "samples_dropped": self.writer.dropped}

    def close(self) -> None:
        self.writer.close()

    def _states_of(self, queued: QueuedPass) -> Tensor:  # [T, 1 + F + H]
        aux_hidden_states = queued.output.aux_hidden_states if self._has_aux_layers else None
        places = queued.inputs.input_batch, queued.inputs.layout, queued.num_committed
        return self._concatenate(*places, queued.output.hidden_states, aux_hidden_states)


def _is_wanted(request: ScheduledRequest) -> bool:
    near_the_answer = request.end > request.state.num_prompt_tokens - PROMPT_ROWS
    # The hidden states of any token after an image would tell what it shows.
    is_allowed = allows_capture(request.state.sampling_params) and not request.state.images
    return near_the_answer and is_allowed


def _recorded(first_token: int, request: ScheduledRequest) -> RecordedTokens:
    tokens = slice(first_token, first_token + request.num_tokens)
    if request.state.is_prefilling:
        return RecordedTokens(tokens, request.state.req_id, request.start, has_drafts=False)
    return RecordedTokens(tokens, request.state.req_id, None, has_drafts=request.num_tokens > 1)


def _concatenate(
    input_batch: InputBatch,
    layout: TokenLayout,
    num_committed: Tensor,  # [B]
    hidden_states: Tensor,  # [T, H]
    aux_hidden_states: Tensor | None,  # [T, F]
) -> Tensor:  # [T, 1 + F + H] bfloat16
    """The first column says whether a token was accepted, which the host cannot know."""
    is_accepted = offsets_in_query(layout, input_batch) < num_committed.index_select(
        0, layout.req_indices
    )
    accepted = torch.where(is_accepted, 1.0, 0.0).unsqueeze(1)
    aux = [] if aux_hidden_states is None else [aux_hidden_states]
    return torch.cat([accepted.to(hidden_states.dtype), *aux, hidden_states], 1).bfloat16()
