"""Which rows of the pool each image has, and showing them to the target in a prefill."""

from collections.abc import Iterable

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec

from hpu_specdec.config.images import bidirectional_spans
from hpu_specdec.devices import Device
from hpu_specdec.models.decoder import Decoder
from hpu_specdec.runner.batch import Batch, ModelInput, ScheduledRequest
from hpu_specdec.runner.states.requests import RequestState, RequestStates
from hpu_specdec.scheduler.messages import StepPlan


class Images:
    """An image is encoded when a chunk first needs it. By then the scheduler has made room for it.

    So the scheduler's lists only say which rows are stale. Without an encoder no request has an
    image, and none of this does anything.
    """

    def __init__(self, target: Decoder, config: VllmConfig, device: Device) -> None:
        self._target, self._config, self._device = target, config, device
        self._rows: dict[str, Tensor] = {}  # by the image's identifier
        self._free_rows = torch.arange(
            1, 1 + (target.encoder.pool.capacity if target.encoder else 0)
        )

    def add_request(self, state: RequestState) -> None:
        state.spans = bidirectional_spans(state.images, self._config.model_config)
        if state.images and self._target.mrope is not None:
            find_positions = self._target.whole.get_mrope_input_positions
            state.mrope_positions, delta = find_positions(state.prefill_token_ids, state.images)
            state.mrope_delta = int(delta)

    def update_states(self, plan: StepPlan, requests: RequestStates) -> None:
        """vLLM does not list an image as freed if another takes its identifier in the same step."""
        anew = plan.scheduled_encoder_inputs.items()
        self.free(requests[req_id].images[n].identifier for req_id, own in anew for n in own)
        self.free(plan.free_encoder_mm_hashes)

    def free(self, identifiers: Iterable[str] | None = None) -> None:
        """Drop these images, or else all."""
        for key in list(self._rows) if identifiers is None else identifiers:
            if key in self._rows:
                self._free_rows = torch.cat([self._free_rows, self._rows.pop(key)])

    def for_target(self, batch: Batch, inputs: ModelInput) -> ModelInput:
        """Change a prefill's inputs for the target alone. Drafters read the placeholders."""
        if not any(chunk.state.images for chunk in batch.requests):
            return inputs
        input_ids, last_seen, positions = tables = [
            torch.zeros(rows, batch.shape.query_len, dtype=torch.int32) for rows in (1, 1, 3)
        ]
        for start, chunk in zip(batch.query_start_loc, batch.requests, strict=False):
            own = (each[:, start : start + chunk.num_tokens].squeeze(0) for each in tables)
            self._fill(chunk, *own)
        upload, mrope = self._device.upload, self._target.mrope
        return inputs._replace(
            input_ids=upload(input_ids),
            layout=inputs.layout._replace(cache_positions=upload(last_seen[0])),
            mrope_positions=None if mrope is None else mrope.rows_for(positions),
        )

    def _fill(
        self,
        chunk: ScheduledRequest,
        input_ids: Tensor,  # [its tokens]
        last_seen: Tensor,  # [its tokens] the last place in the cache that each attends to
        positions: Tensor,  # [3, its tokens] for M-RoPE
    ) -> None:
        state, start, end = chunk.state, chunk.start, chunk.end
        input_ids[:] = torch.tensor(state.prefill_token_ids[start:end])
        last_seen[:] = positions[:] = torch.arange(start, end)
        if state.mrope_positions is not None:
            positions[:] = state.mrope_positions[:, start:end]
        for span in state.spans:
            last_seen[max(span.start - start, 0) : max(span.stop - start, 0)] = span[-1]
        for image in state.images:
            offset, is_embed = image.mm_position.offset, image.mm_position.is_embed
            places = torch.arange(image.mm_position.length) + offset - start
            places = places if is_embed is None else places[is_embed]
            if (is_here := (places >= 0) & (places < len(input_ids))).any():
                input_ids[places[is_here]] = -self._rows_of(image)[is_here].int()

    def _rows_of(self, image: MultiModalFeatureSpec) -> Tensor:  # [its embeddings]
        key, count = image.identifier, image.mm_position.get_num_embeds()
        if key not in self._rows:
            assert self._target.encoder is not None and image.data is not None
            self._rows[key], self._free_rows = self._free_rows[:count], self._free_rows[count:]
            self._target.encoder.encode(image.data.get_data(), self._rows[key])
        return self._rows[key]
