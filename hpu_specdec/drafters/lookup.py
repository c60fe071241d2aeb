"""Drafting by looking the end of the text up in the text itself, alone or over a learned head."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.devices import Device
from hpu_specdec.drafters.base import Drafter, DrafterSize, DraftInputs, Noise, TargetPass
from hpu_specdec.ops.beams import Beams, add_branch
from hpu_specdec.ops.layout import RowTable
from hpu_specdec.ops.lookup import continue_match, match_scores

# These defaults suit lookup over a head: a match of 3 tokens predicts better than a small head.
_LONG_MATCH, _LONGEST_MATCH = 3, 8


class LookupDrafter(Drafter):
    """Tokens are paged like a KV cache, so a prefix-cache hit brings its own."""

    why_rejected = "the answers do not repeat their prompts or themselves"

    def __init__(self, config: VllmConfig, target: nn.Module, device: Device) -> None:
        super().__init__(config, target, device)
        speculation = config.speculative_config
        assert speculation is not None
        shortest = speculation.prompt_lookup_min or 0
        self._longest = speculation.prompt_lookup_max or max(shortest, _LONGEST_MATCH)
        # The shortest match that counts, [1] each: where no head has drafted, and where one has.
        self._shortest = [
            device.upload(torch.tensor([shortest or default], dtype=torch.int32))
            for default in (1, min(_LONG_MATCH, self._longest))
        ]
        self._pages: Any = nn.Module()  # It holds `tokens` [P * S].
        self._look_up = device.graph("lookup", self._continue, self._pages)
        self._write = device.graph("ingest", self._write_tokens, self._pages)

    @classmethod
    def estimate_size(cls, config: VllmConfig) -> DrafterSize:
        return DrafterSize()

    def allocate(self, blocks: int) -> None:
        tokens = self.device.zeros((blocks * self.block_size,), torch.int32)
        self._pages.register_buffer("tokens", tokens)

    def state(self) -> Iterator[Tensor]:
        return self._pages.buffers()

    def propose(
        self, inputs: DraftInputs, blocks: Tensor, count: int, noise: Noise | None
    ) -> Beams:  # [3, N]
        """A row without a match keeps the drafts that are already in its beams."""
        # This runs even if `count` is 0, since later graphs expect the beams that it widens.
        shortest = self._shortest[count > 0]
        return self._look_up(inputs.beams, inputs.positions, inputs.rows, blocks, shortest)

    def ingest(self, target: TargetPass) -> None:
        self._write(target.input_ids, target.layout.slot_mapping)

    # What follows runs inside graphs.

    def _continue(
        self,
        beams: Beams,
        positions: Tensor,  # [B]
        rows: RowTable,
        blocks: Tensor,  # [3, N]
        shortest: Tensor,  # [1]
    ) -> Beams:
        texts = self._pages.tokens.view(-1, self.block_size).index_select(0, blocks[0])
        last_tokens, count = beams.token_ids[:, 0, 0], self.config.num_speculative_tokens
        drafts, matched = continue_match(
            texts, blocks, rows.first_blocks, positions, last_tokens, self._longest, count
        )
        found = torch.cat([last_tokens.unsqueeze(1), drafts], dim=1)
        num_drafts = torch.where(matched >= shortest, rows.num_drafts, 0)
        return add_branch(beams, found, match_scores(matched, count), num_drafts, rows.is_chain)

    def _write_tokens(self, tokens: Tensor, slot_mapping: Tensor) -> None:  # [B, W], [T]
        self._pages.tokens.index_copy_(0, slot_mapping.long(), tokens.flatten())


class HeadWithLookup(Drafter):
    """The continuation of a long match replaces the head's chain, or joins its tree."""

    def __init__(self, head: Drafter, lookup: LookupDrafter) -> None:
        self.aux_layer_ids, self.aux_hidden_size = head.aux_layer_ids, head.aux_hidden_size
        self.aux_dtype = head.aux_dtype
        self.attention, self.modules, self._drafters = head.attention, head.modules, (head, lookup)

    def allocate(self, blocks: int) -> None:
        for drafter in self._drafters:
            drafter.allocate(blocks)

    def state(self) -> Iterator[Tensor]:
        for drafter in self._drafters:
            yield from drafter.state()

    def stage(self, folder: Path, tensors: dict[str, Tensor]) -> Callable[[], None]:
        return self._drafters[0].stage(folder, tensors)

    def states_of(self, input_ids: Tensor, aux_hidden_states: Tensor) -> Tensor:  # [B, W], [T, F]
        return self._drafters[0].states_of(input_ids, aux_hidden_states)

    def prepare(self, aux_hidden_states: Tensor, beam_width: int) -> Any:  # [B, F]
        return self._drafters[0].prepare(aux_hidden_states, beam_width)

    def propose(
        self, inputs: DraftInputs, blocks: Tensor, count: int, noise: Noise | None
    ) -> Beams:  # [3, N]
        for drafter in self._drafters:
            inputs = inputs._replace(beams=drafter.propose(inputs, blocks, count, noise))
        return inputs.beams

    def ingest(self, target: TargetPass) -> None:
        for drafter in self._drafters:
            drafter.ingest(target._replace(is_as_drafted=False))
