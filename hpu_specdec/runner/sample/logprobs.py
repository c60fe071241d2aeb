"""The logprobs of sampled tokens, which are read with those tokens, and of prompts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from hpu_specdec.config.limits import MAX_LOGPROBS
from hpu_specdec.devices import Device
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.layout import take
from hpu_specdec.ops.sample.logprobs import logprobs_table
from hpu_specdec.runner.batch import Batch
from hpu_specdec.runner.states.slot_tables import SlotTables

# A prompt is scored this many tokens at a time. The logits of a whole chunk would take gigabytes,
# and would need a graph for each of its widths.
_TILE = 32


class Logprobs(nn.Module):
    latest: Tensor  # [slots, k + 1, X] from `logprobs_table`, in each slot's last step

    def __init__(
        self,
        tables: SlotTables,
        logits: Callable[[Tensor], tuple[Tensor, Tensor]],
        count: int,
        device: Device,
    ) -> None:
        super().__init__()
        self.tables, self.count, self._logits, self._device = tables, count, logits, device
        shape = (*tables.sampled_token_ids.shape, 2 * count + 3 + MAX_LOGPROBS)
        self.register_buffer("latest", device.zeros(shape, torch.float32))

        self.compute = device.graphs.wrap("logprobs", self._compute, self)
        self.with_token_ids = device.graphs.wrap("logprobs", self._with_token_ids, self)
        self._tile = device.graphs.wrap("logprobs", _tile)
        self._logprobs_table = device.graphs.wrap("logprobs", logprobs_table)

    def compute_for_prompts(self, batch: Batch, hidden_states: Tensor) -> None:  # [T, H]
        """Queue the logprobs of the prompt's tokens that follow those of each chunk, if wanted."""
        for request, first_token in zip(batch.requests, batch.query_start_loc, strict=False):
            if (reads := request.state.prompt_logprobs) is None:
                continue
            prompt, offset = request.state.prefill_token_ids, first_token - request.start
            # Streamed input may run some tokens again, and those were scored the first time.
            first = max(request.start, request.state.num_cached_tokens)
            for start in range(first, min(request.end, len(prompt) - 1), _TILE):
                following = prompt[start + 1 : min(start + _TILE, request.end) + 1]
                reads.append(self._read_tile(hidden_states, start + offset, following))

    def _read_tile(self, states: Tensor, start: int, tokens: list[int]) -> Callable[[], Tensor]:
        padding = [0] * (_TILE - len(tokens))
        wanted = [[*range(start, start + len(tokens)), *padding], tokens + padding]
        tile, ids = self._tile(states, self._device.upload(torch.tensor(wanted).int()))
        read = self._device.read(self._logprobs_table(self._logits(tile)[0], ids, self.count))
        return lambda: read()[: len(tokens)]

    # What follows runs inside graphs.

    def _compute(
        self, input_batch: InputBatch, logits: Tensor, sampled: Tensor, path: Tensor
    ) -> None:
        """With `logits` [T, V] of every node, and the other two as in `SamplerOutput`."""
        logits = take(logits.unflatten(0, (input_batch.num_reqs, -1)), path).flatten(0, 1)
        tokens = sampled.flatten().clamp_min(0)  # A failure's mark is no index.
        slots = input_batch.slots.unsqueeze(1).expand_as(sampled).flatten()
        asked = self.tables.logprob_token_ids.index_select(0, slots)
        table = logprobs_table(logits, tokens, self.count, asked).unflatten(0, sampled.shape)
        missing = self.latest.shape[1] - sampled.shape[1]
        self.latest.index_copy_(
            0, input_batch.slots.long(), nn.functional.pad(table, (0, 0, 0, missing))
        )

    def _with_token_ids(self) -> Tensor:  # [slots, k + 1, 1 + X]
        return torch.cat([self.tables.sampled_token_ids.float().unsqueeze(2), self.latest], dim=2)


def _tile(states: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:  # [W, H], [2, tile]
    indices, token_ids = wanted.unbind()
    return states.index_select(0, indices), token_ids.clone()


def step_logprobs(
    table: Tensor, params: Sequence[SamplingParams]
) -> LogprobsLists:  # [B, k + 1, X]
    """A request's `logprob_token_ids` take the place of the best tokens, and may be more."""
    most, width = max(each.num_logprobs or 0 for each in params), table.shape[1]
    best, asked = table.split([table.shape[2] - MAX_LOGPROBS, MAX_LOGPROBS], 2)
    ids, logprobs, ranks, *_ = to_logprobs_tensors(best.unbind(), most)
    ids, logprobs = (nn.functional.pad(t, (0, 1 + most - t.shape[1])) for t in (ids, logprobs))
    for index, each in enumerate(params):
        if count := len(each.logprob_token_ids or ()):
            own = slice(index * width, (index + 1) * width), slice(1, 1 + count)
            ids[own], logprobs[own] = torch.tensor(each.logprob_token_ids), asked[index, :, :count]
    return LogprobsTensors(ids, logprobs, ranks).tolists([*range(0, len(ids), width)])


def to_logprobs_tensors(
    tables: Sequence[Tensor], most: int
) -> LogprobsTensors:  # [n, 2 * count + 3] each
    """In vLLM's form, with only the `most` alternatives that were asked for."""
    table = torch.cat(list(tables))
    ids, logprobs = (half[:, : 1 + most] for half in table[:, :-1].chunk(2, dim=1))
    # vLLM cannot send a strided tensor, and `contiguous` leaves one of a single element strided.
    parts = (ids.int(), logprobs, table[:, -1].int())
    ids, logprobs, ranks = (part.clone(memory_format=torch.contiguous_format) for part in parts)
    return LogprobsTensors(ids, logprobs, ranks)
