"""Drafting by looking up the end of a text, in the text itself and then in the corpus."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.config.settings import settings_of
from hpu_specdec.config.widths import is_lookup
from hpu_specdec.devices import Device
from hpu_specdec.drafters.base import Drafter, DrafterSize, DraftInputs, Noise
from hpu_specdec.drafters.corpus import Corpus
from hpu_specdec.ops.beams import FROM_LOOKUP, Beams, lacks_drafts
from hpu_specdec.ops.branches import Branches, add_branches
from hpu_specdec.ops.corpus import LONGEST_MATCH
from hpu_specdec.ops.input_batch import BlockList, InputBatch
from hpu_specdec.ops.layout import TokenLayout, arange
from hpu_specdec.ops.lookup import continue_match, match_scores

# These are the defaults. A match of 3 tokens predicts better than a small head.
_LONG_MATCH, _DEFAULT_MAX = 3, 8


class LookupDrafter(Drafter):
    """Tokens are paged like a KV cache, so a prefix-cache hit brings its own."""

    why_rejected = "the answers do not repeat their prompts or themselves"
    makes_trees = True

    def __init__(self, config: VllmConfig, target: nn.Module, device: Device) -> None:
        super().__init__(config, target, device)
        speculation = config.speculative_config
        assert speculation is not None
        shortest = speculation.prompt_lookup_min or 0
        self._longest = speculation.prompt_lookup_max or max(shortest, _DEFAULT_MAX)
        # The shortest match that counts: where nothing is drafted yet, and against other drafts.
        self._shortest = shortest or 1
        self._shortest_rival = shortest or min(_LONG_MATCH, self._longest)
        if not (settings_of(config).lookup or is_lookup(speculation.method)):
            self._shortest = self._shortest_rival = self._longest + 1  # It is here for history.
        self.bytes_per_block = torch.int32.itemsize * self.block_size
        self._pages: Any = nn.Module()  # It holds `tokens` [P * S].
        self._look_up = device.graphs.wrap("lookup", self._continue, self._pages)
        self.tables = [self._pages]
        self._corpus = corpus = Corpus(config, device)
        self._search_corpus = device.graphs.wrap("lookup", corpus.propose, corpus)
        self._write_corpus = device.graphs.wrap("lookup", corpus.write, corpus)

    @classmethod
    def estimate_size(cls, config: VllmConfig) -> DrafterSize:
        return DrafterSize()

    def allocate(self, blocks: int) -> None:
        tokens = self.device.zeros((blocks * self.block_size,), torch.int32)
        self._pages.register_buffer("tokens", tokens)

    def written_tensors(self) -> Iterator[Tensor]:
        yield from self._pages.buffers()
        yield self._corpus.table

    def write_corpus(self, cells: Tensor) -> None:  # [2, WRITE_SIZE]
        self._write_corpus(self.device.upload(cells))

    def propose(
        self, inputs: DraftInputs, blocks: BlockList, depth: int, noise: Noise | None
    ) -> Beams:
        """A match replaces an earlier proposer's chain, or joins its tree."""
        # This runs even if `depth` is 0, since later graphs expect the beams that it widens.
        positions, input_batch, keys = inputs.positions, inputs.input_batch, inputs.corpus_keys
        beams, endings = self._look_up(inputs.beams, positions, input_batch, blocks)
        if keys is None:
            return beams
        return self._search_corpus(beams, endings, positions, keys, input_batch)

    # What follows runs inside graphs.

    def _continue(
        self,
        beams: Beams,
        positions: Tensor,  # [B]
        input_batch: InputBatch,
        blocks: BlockList,
    ) -> tuple[Beams, Tensor]:  # [B, L] the last tokens, for the corpus
        texts = self._pages.tokens.view(-1, self.block_size).index_select(0, blocks.block_ids)
        last_tokens, count = beams.token_ids[:, 0, 0], self.config.num_speculative_tokens
        ends = input_batch.block_start_loc, positions, last_tokens
        drafts, matched, endings = continue_match(
            texts, blocks, *ends, self._longest, count, LONGEST_MATCH
        )
        is_long = matched >= self._shortest_rival
        is_taken = is_long | (lacks_drafts(beams) & (matched >= self._shortest))
        num_drafts = torch.where(is_taken, input_batch.num_drafts, 0).unsqueeze(1)
        is_wanted = arange(1 + count, matched) <= num_drafts
        branch = Branches(
            torch.cat([last_tokens.unsqueeze(1), drafts], dim=1).unsqueeze(1),
            torch.where(is_wanted, match_scores(matched, count), -torch.inf).unsqueeze(1),
            num_drafts.new_full(num_drafts.shape, FROM_LOOKUP),
        )
        return add_branches(beams, branch, input_batch.is_chain, is_taken), endings

    def commit(self, input_ids: Tensor, layout: TokenLayout) -> None:  # [B, W]
        self._pages.tokens.index_copy_(0, layout.slot_mapping.long(), input_ids.flatten())
