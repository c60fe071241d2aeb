"""A step's result, on its way to the host."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from hpu_specdec.ops.finite import NOT_FINITE
from hpu_specdec.runner.batches import Row
from hpu_specdec.runner.observers.base import Observer
from hpu_specdec.runner.sample.logprobs import unpack, unpack_step
from hpu_specdec.runner.slot_tables import PLACEHOLDER_TOKEN_ID, UNVERIFIED_TOKEN_ID
from hpu_specdec.scheduler.messages import HPUModelRunnerOutput


class AsyncOutput(AsyncModelRunnerOutput):
    """The engine schedules the next step before it asks for this one's output."""

    def __init__(
        self, rows: Sequence[Row], read: Callable[[], Tensor], observers: Sequence[Observer]
    ) -> None:
        """`read` comes from `Sampler.read_output`."""
        self._requests = [row.request for row in rows]
        self._read, self._observers = read, observers
        req_ids = [request.req_id for request in self._requests]
        self._output = HPUModelRunnerOutput(req_ids, {key: n for n, key in enumerate(req_ids)})

        # These are taken now, because the next step may preempt a request and give its slot away.
        self._slots = [request.slot for request in self._requests]
        self._samples = [row.samples_token for row in rows]
        self._num_drafts = [0 if row.request.is_prefilling else row.num_tokens - 1 for row in rows]
        # A draft that a grammar has refused is in no row, but was as wrong as any other.
        self._num_made = [row.request.num_grammar_drafts for row in rows]
        self._prompt_logprobs = []
        for row in rows:
            row.request.num_grammar_drafts = 0
            if row.samples_token and row.request.prompt_logprobs:
                self._prompt_logprobs.append((row.request, row.request.prompt_logprobs))
                row.request.prompt_logprobs = None
        for observer in observers:
            observer.on_step(self._output)

    def get_kv_connector_output(self) -> None:
        """There is no connector."""

    def get_output(self) -> ModelRunnerOutput:
        output, by_slot = self._output, self._read()
        if by_slot.dim() == 3:
            params = [request.sampling_params for request in self._requests]
            output.logprobs = unpack_step(by_slot[self._slots, :, 1:], params)
            by_slot = by_slot[:, :, 0].int()
        for request, reads in self._prompt_logprobs:
            most = request.sampling_params.prompt_logprobs or 0
            output.prompt_logprobs_dict[request.req_id] = unpack([read() for read in reads], most)

        token_ids = by_slot.numpy()[self._slots]
        for row, column in reversed(np.argwhere(token_ids <= NOT_FINITE).tolist()):
            output.not_finite[output.req_ids[row]] = NOT_FINITE - int(token_ids[row, column])
            token_ids[row, column:] = PLACEHOLDER_TOKEN_ID
        by_row = token_ids.tolist()
        output.sampled_token_ids = [
            [token for token in tokens if token >= 0] if samples else []
            for tokens, samples in zip(by_row, self._samples, strict=True)
        ]
        verified = []
        counts = self._num_drafts, self._num_made
        for req_id, tokens, drafted, made in zip(output.req_ids, by_row, *counts, strict=True):
            if dropped := tokens[1 : 1 + drafted].count(UNVERIFIED_TOKEN_ID):
                output.num_dropped_drafts[req_id] = dropped
            verified.append(drafted - dropped if dropped else max(drafted, made))
        for observer in self._observers:
            observer.on_output(self._requests, verified, output.sampled_token_ids)
        return output
