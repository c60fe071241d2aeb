"""The logprobs of sampled tokens, which are read with those tokens, and of prompts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from hpu_specdec.config.limits import MAX_LOGPROBS
from hpu_specdec.devices import Device
from hpu_specdec.ops.layout import RowTable, take
from hpu_specdec.ops.logprobs import packed_logprobs
from hpu_specdec.runner.batches import Batch
from hpu_specdec.runner.slot_tables import SlotTables

# A prompt is scored this many tokens at a time. The logits of a whole chunk would take gigabytes,
# and would need a graph for each of its widths.
_TILE = 32


class Logprobs(nn.Module):
    latest: Tensor  # [slots, k + 1, X] from `packed_logprobs`, in each slot's last step

    def __init__(
        self,
        tables: SlotTables,
        head: Callable[[Tensor], tuple[Tensor, Tensor]],
        count: int,
        device: Device,
    ) -> None:
        super().__init__()
        self.tables, self.count, self._head, self._device = tables, count, head, device
        shape = (*tables.sampled_token_ids.shape, 2 * count + 3 + MAX_LOGPROBS)
        self.register_buffer("latest", device.zeros(shape, torch.float32))

        self.compute = device.graph("logprobs", self._compute, self)
        self.with_token_ids = device.graph("logprobs", self._with_token_ids, self)
        self._tile = device.graph("logprobs", _tile)
        self._packed_logprobs = device.graph("logprobs", packed_logprobs)

    def compute_for_prompts(self, batch: Batch, hidden_states: Tensor) -> None:  # [T, H]
        """Queue the logprobs of the prompt's tokens that follow those of each chunk, if wanted."""
        for row, first_token in zip(batch.rows, batch.first_tokens, strict=False):
            if (reads := row.request.prompt_logprobs) is None:
                continue
            prompt, offset = row.request.prefill_token_ids, first_token - row.start
            # Streamed input may run some tokens again, and those were scored the first time.
            first = max(row.start, row.request.num_cached_tokens)
            for start in range(first, min(row.end, len(prompt) - 1), _TILE):
                following = prompt[start + 1 : min(start + _TILE, row.end) + 1]
                reads.append(self._read_tile(hidden_states, start + offset, following))

    def _read_tile(self, states: Tensor, start: int, tokens: list[int]) -> Callable[[], Tensor]:
        padding = [0] * (_TILE - len(tokens))
        wanted = [[*range(start, start + len(tokens)), *padding], tokens + padding]
        tile, ids = self._tile(states, self._device.upload(torch.tensor(wanted).int()))
        read = self._device.read(self._packed_logprobs(self._head(tile)[0], ids, self.count))
        return lambda: read()[: len(tokens)]

    # What follows runs inside graphs.

    def _compute(self, rows: RowTable, logits: Tensor, sampled: Tensor, path: Tensor) -> None:
        """With `logits` [T, V] of every node, and the other two as in `SamplerOutput`."""
        logits = take(logits.unflatten(0, (rows.size, -1)), path).flatten(0, 1)
        tokens = sampled.flatten().clamp_min(0)  # A failure's mark is no index.
        slots = rows.slots.unsqueeze(1).expand_as(sampled).flatten()
        asked = self.tables.logprob_token_ids.index_select(0, slots)
        packed = packed_logprobs(logits, tokens, self.count, asked).unflatten(0, sampled.shape)
        missing = self.latest.shape[1] - sampled.shape[1]
        self.latest.index_copy_(0, rows.slots.long(), nn.functional.pad(packed, (0, 0, 0, missing)))

    def _with_token_ids(self) -> Tensor:  # [slots, k + 1, 1 + X]
        return torch.cat([self.tables.sampled_token_ids.float().unsqueeze(2), self.latest], dim=2)


def _tile(states: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:  # [W, H], [2, tile]
    indices, token_ids = wanted.unbind()
    return states.index_select(0, indices), token_ids.clone()


def unpack_step(packed: Tensor, params: Sequence[SamplingParams]) -> LogprobsLists:  # [B, k + 1, X]
    """A request's `logprob_token_ids` take the place of the best tokens, and may be more."""
    most, width = max(each.num_logprobs or 0 for each in params), packed.shape[1]
    best, asked = packed.split([packed.shape[2] - MAX_LOGPROBS, MAX_LOGPROBS], 2)
    ids, logprobs, ranks, *_ = unpack(best.unbind(), most)
    ids, logprobs = (nn.functional.pad(t, (0, 1 + most - t.shape[1])) for t in (ids, logprobs))
    for index, each in enumerate(params):
        if count := len(each.logprob_token_ids or ()):
            own = slice(index * width, (index + 1) * width), slice(1, 1 + count)
            ids[own], logprobs[own] = torch.tensor(each.logprob_token_ids), asked[index, :, :count]
    return LogprobsTensors(ids, logprobs, ranks).tolists([*range(0, len(ids), width)])


def unpack(packed: Sequence[Tensor], most: int) -> LogprobsTensors:  # [n, 2 * count + 3] each
    """In vLLM's form, with only the `most` alternatives that were asked for."""
    rows = torch.cat(list(packed))
    ids, logprobs = (half[:, : 1 + most] for half in rows[:, :-1].chunk(2, dim=1))
    # vLLM cannot send a strided tensor, and `contiguous` leaves one of a single element strided.
    parts = (ids.int(), logprobs, rows[:, -1].int())
    ids, logprobs, ranks = (part.clone(memory_format=torch.contiguous_format) for part in parts)
    return LogprobsTensors(ids, logprobs, ranks)
