"""Drafting by looking the end of the text up in the text itself, alone or over a learned head."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.devices import Device
from hpu_specdec.drafters.base import Drafter, DrafterSize, DraftInputs, Noise
from hpu_specdec.ops.beams import Beams, add_branch, lacks_drafts
from hpu_specdec.ops.input_batch import BlockList, InputBatch
from hpu_specdec.ops.layout import TokenLayout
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
        # The shortest match that counts: where nothing is drafted yet, and against other drafts.
        self._shortest = shortest or 1
        self._shortest_rival = shortest or min(_LONG_MATCH, self._longest)
        self.bytes_per_block = torch.int32.itemsize * self.block_size
        self._pages: Any = nn.Module()  # It holds `tokens` [P * S].
        self._look_up = device.graphs.wrap("lookup", self._continue, self._pages)
        self.tables = [self._pages]

    @classmethod
    def estimate_size(cls, config: VllmConfig) -> DrafterSize:
        return DrafterSize()

    def allocate(self, blocks: int) -> None:
        tokens = self.device.zeros((blocks * self.block_size,), torch.int32)
        self._pages.register_buffer("tokens", tokens)

    def written_tensors(self) -> Iterator[Tensor]:
        return self._pages.buffers()

    def propose(
        self, inputs: DraftInputs, blocks: BlockList, depth: int, noise: Noise | None
    ) -> Beams:
        """A match replaces an earlier proposer's chain, or joins its tree."""
        # This runs even if `depth` is 0, since later graphs expect the beams that it widens.
        return self._look_up(inputs.beams, inputs.positions, inputs.input_batch, blocks)

    # What follows runs inside graphs.

    def _continue(
        self,
        beams: Beams,
        positions: Tensor,  # [B]
        input_batch: InputBatch,
        blocks: BlockList,
    ) -> Beams:
        texts = self._pages.tokens.view(-1, self.block_size).index_select(0, blocks.block_ids)
        last_tokens, count = beams.token_ids[:, 0, 0], self.config.num_speculative_tokens
        drafts, matched = continue_match(
            texts, blocks, input_batch.block_start_loc, positions, last_tokens, self._longest, count
        )
        found = torch.cat([last_tokens.unsqueeze(1), drafts], dim=1)
        is_long = matched >= self._shortest_rival
        is_taken = is_long | (lacks_drafts(beams) & (matched >= self._shortest))
        num_drafts = torch.where(is_taken, input_batch.num_drafts, 0)
        return add_branch(
            beams, found, match_scores(matched, count), num_drafts, input_batch.is_chain
        )

    def commit(self, input_ids: Tensor, layout: TokenLayout) -> None:  # [B, W]
        self._pages.tokens.index_copy_(0, layout.slot_mapping.long(), input_ids.flatten())
