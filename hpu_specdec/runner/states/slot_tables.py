"""The device's record of requests: one row for each slot, in tables that never move."""

import math

import torch
from torch import Tensor, nn

from hpu_specdec.config.limits import MAX_LOGPROBS
from hpu_specdec.devices import Device
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.layout import arange, pick
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.states.requests import NULL_SLOT, RequestState

PLACEHOLDER_TOKEN_ID = -1  # as in vLLM
UNVERIFIED_TOKEN_ID = -2  # This fills a request's output beyond the drafts that were verified.
# A draft is marked by adding so many times its source to its id, which spares the host a read.
SOURCE_UNIT = 2**21


class SlotTables(nn.Module):
    """Positions and last tokens advance here, so the host need not know what was accepted."""

    num_computed_tokens: Tensor  # [slots] which is the position where the next pass starts
    # The target has yet to read these. A failure's mark stays here until the slot is reset.
    last_token_ids: Tensor  # [slots]
    processor_slots: Tensor  # [slots] in `LogitsProcessors`: its own, or else the null slot
    first_stops: Tensor  # [slots] the first position that may sample a stop token
    seeds: Tensor  # [slots, 2]
    corpus_keys: Tensor  # [slots, 3] where its answer starts, and its `CorpusTags`
    logprob_token_ids: Tensor  # [slots, MAX_LOGPROBS] followed by zeros
    temperatures: Tensor  # [slots]
    cutoffs: Tensor  # [slots, 3] top-k, top-p, min-p
    penalties: Tensor  # [slots, 3] repetition, frequency, presence
    sampled_token_ids: Tensor  # [slots, k + 1] of the latest step, followed by placeholders
    previous_hidden_states: Tensor | None  # [slots, F] which only the speculative runner has
    mrope_deltas: Tensor | None  # [slots] from a token's position to that of M-RoPE, after images

    def __init__(self, slots: int, max_tokens: int, has_mrope: bool, device: Device) -> None:
        super().__init__()
        for name in ("num_computed_tokens", "last_token_ids", "processor_slots", "first_stops"):
            self.register_buffer(name, device.zeros((slots,), torch.int32))
        self.register_buffer("seeds", device.zeros((slots, 2), torch.int32))
        self.register_buffer("corpus_keys", device.zeros((slots, 3), torch.int32))
        self.register_buffer("logprob_token_ids", device.zeros((slots, MAX_LOGPROBS), torch.int32))
        self.register_buffer("temperatures", device.zeros((slots,), torch.float32))
        self.register_buffer("cutoffs", device.zeros((slots, 3), torch.float32))
        self.register_buffer("penalties", device.zeros((slots, 3), torch.float32))
        self.register_buffer("sampled_token_ids", device.zeros((slots, max_tokens), torch.int32))
        self.register_buffer("previous_hidden_states", None)
        deltas = device.zeros((slots,), torch.int32) if has_mrope else None
        self.register_buffer("mrope_deltas", deltas)

    @staticmethod
    def to_tensors(request: RequestState) -> tuple[Tensor, Tensor]:  # [10 + MAX_LOGPROBS], [7]
        """The arguments of `reset`, on the host."""
        params, has_processors = request.sampling_params, SamplingFlags.LOGITS_PROCESSORS
        processor_slot = request.slot if has_processors in request.flags else NULL_SLOT
        first_stop = min(request.num_prompt_tokens + params.min_tokens - 1, 2**31 - 1)
        integers = [request.slot, request.first_position, processor_slot, first_stop]
        integers += [*seed_words(request.seed), request.num_prompt_tokens, *request.corpus_tags]
        integers.append(request.mrope_delta)
        scored = params.logprob_token_ids or []
        integers += scored + [0] * (MAX_LOGPROBS - len(scored))
        floats = [
            params.temperature,
            float(params.top_k) if params.top_k > 0 else math.inf,
            params.top_p if params.top_p < 1 else math.inf,
            params.min_p,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        ]
        return torch.tensor(integers, dtype=torch.int32), torch.tensor(floats, dtype=torch.float32)

    def reset(self, integers: Tensor, floats: Tensor) -> None:  # [10 + MAX_LOGPROBS], [7]
        """Give a slot to a request, leaving nothing of the one before."""
        slot = integers[:1].long()
        given = {
            "num_computed_tokens": integers[1:2],
            "processor_slots": integers[2:3],
            "first_stops": integers[3:4],
            "seeds": integers[4:6].unsqueeze(0),
            "corpus_keys": integers[6:9].unsqueeze(0),
            "mrope_deltas": integers[9:10],
            "logprob_token_ids": integers[10:].unsqueeze(0),
            "temperatures": floats[:1],
            "cutoffs": floats[1:4].unsqueeze(0),
            "penalties": floats[4:].unsqueeze(0),
        }
        for name, table in self.named_buffers():
            row = given[name] if name in given else table.new_zeros(1, *table.shape[1:])
            table.index_copy_(0, slot, row)

    def last_tokens(self, input_batch: InputBatch) -> Tensor:  # [B]
        """A request that has failed runs on the token 0 until the host has heard of that."""
        return self.last_token_ids.index_select(0, input_batch.slots).clamp_min(0)

    def advance(
        self,
        input_batch: InputBatch,
        num_committed: Tensor,  # [B]
        sampled: Tensor,  # [B, K or fewer], and [B, 1] in a prefill
        marked_ids: Tensor | None,  # [B, K or fewer] as in `ModelInput`
    ) -> None:
        """Move each request past its accepted tokens, and keep what it sampled for the host."""
        slots = input_batch.slots.long()
        num_computed = self.num_computed_tokens.index_select(0, slots) + num_committed
        self.num_computed_tokens.index_copy_(0, slots, num_computed)
        # The host sees only the last of a step's passes, which must repeat an earlier failure.
        before = self.last_token_ids.index_select(0, slots).unsqueeze(1)
        sampled = torch.where(before < 0, before, sampled)
        self.last_token_ids.index_copy_(0, slots, pick(sampled, num_committed))

        offsets = arange(sampled.shape[1], sampled)
        if marked_ids is not None:  # Each token but the last is the draft that came next.
            is_draft = (offsets + 1 < num_committed.unsqueeze(1)) & (sampled >= 0)
            sampled = torch.where(is_draft, nn.functional.pad(marked_ids[:, 1:], (0, 1)), sampled)
        output = torch.where(offsets < num_committed.unsqueeze(1), sampled, PLACEHOLDER_TOKEN_ID)
        output = torch.where(
            offsets <= input_batch.num_drafts.unsqueeze(1), output, UNVERIFIED_TOKEN_ID
        )
        missing = self.sampled_token_ids.shape[1] - sampled.shape[1]
        output = nn.functional.pad(output, (0, missing), value=UNVERIFIED_TOKEN_ID)
        self.sampled_token_ids.index_copy_(0, slots, output)


def seed_words(seed: int) -> tuple[int, int]:
    """Any integer's low 64 bits, as two that fit int32."""
    low, high = ((word + 2**31) % 2**32 - 2**31 for word in (seed, seed >> 32))
    return low, high
