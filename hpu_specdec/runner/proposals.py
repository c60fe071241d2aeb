"""The graphs before and after the proposers: from the slot tables to beams, and on to a tree."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.config.widths import verify_widths
from hpu_specdec.drafters.base import Drafter, DraftInputs, Noise
from hpu_specdec.models.parallel import from_first_rank
from hpu_specdec.ops.beams import FROM_GRAMMAR, Beams, best_nodes, start_beams
from hpu_specdec.ops.calibration import NUM_BINS, Claims, calibrated, claims_of, counted
from hpu_specdec.ops.input_batch import BlockList, InputBatch, split_upload
from hpu_specdec.ops.layout import arange
from hpu_specdec.ops.pruning import keep_best, prune
from hpu_specdec.ops.trees import build_tree, chain_parents, lay_out_tree
from hpu_specdec.runner.batch import Batch, ModelInput
from hpu_specdec.runner.inputs import InputBuilder
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.sample.slices import SamplerOutput
from hpu_specdec.runner.states.slot_tables import PLACEHOLDER_TOKEN_ID, SOURCE_UNIT, SlotTables

# A draft that a grammar has allowed or forced is taken to have a chance of 0.8 after the last.
_ALLOWED_SCORE = -0.22


class ProposalBuilder:
    def __init__(
        self, config: VllmConfig, inputs: InputBuilder, tables: SlotTables, drafter: Drafter
    ) -> None:
        assert config.speculative_config is not None
        self._inputs, self._tables, self._drafter = inputs, tables, drafter
        self._max_drafts, self._block_size = config.num_speculative_tokens, drafter.block_size
        self._has_other_ranks = config.parallel_config.tensor_parallel_size > 1
        self._samples_drafts = config.speculative_config.draft_sample_method == "probabilistic"
        self._beam_widths = {each.num_nodes: each.beam_width for each in verify_widths(config)}
        graphs = drafter.device.graphs
        self._start = graphs.wrap("inputs", self._gather_start, tables, *drafter.modules)
        self.calibration: Any = nn.Module()
        self.calibration.register_buffer(
            "counts", drafter.device.zeros((2, NUM_BINS), torch.float32)
        )
        self._finish = graphs.wrap("inputs", self._gather_tree, tables, self.calibration)
        self._count = graphs.wrap("slots", self._count_accepted, self.calibration)

    def has_branches(self, batch: Batch) -> bool:
        return self._beam_widths[batch.shape.query_len] > 1

    def start(self, batch: Batch) -> tuple[DraftInputs, BlockList, Noise | None]:
        """Return what a proposer starts from. There is noise if it is to sample its drafts."""
        beam_width = self._beam_widths[batch.shape.query_len]
        inputs, blocks, noise = self._start(batch.upload, batch.num_reqs, beam_width)
        # A tree's later graphs expect the beams that a search of the corpus widens.
        if beam_width == 1 and not any(any(r.state.corpus_tags) for r in batch.requests):
            inputs = inputs._replace(corpus_keys=None)
        is_random = self._samples_drafts and SamplingFlags.RANDOM in batch.flags
        return inputs, blocks, noise if is_random else None

    def finish(
        self, batch: Batch, draft_inputs: DraftInputs, blocks: BlockList, grammar_drafts: Tensor
    ) -> ModelInput:  # [B, W]
        """Each request's `input_ids` are its last token, and then the best drafts of its beams."""
        input_batch, beams = draft_inputs.input_batch, draft_inputs.beams
        return self._finish(input_batch, blocks, beams, grammar_drafts, batch.num_kept_tokens)

    def calibrate(self, batch: Batch, inputs: ModelInput, sampled: SamplerOutput) -> None:
        """Learn how far to trust each proposer's scores. Only a pruned pass has used them."""
        # A grammar's drafts were made in an earlier pass, and have left their scores behind.
        if inputs.claims is not None and SamplingFlags.GRAMMAR not in batch.flags:
            self._count(inputs.claims, inputs.input_batch, sampled.path, sampled.num_committed)

    # What follows runs inside graphs.

    def _gather_start(
        self, upload: Tensor, num_reqs: int, beam_width: int
    ) -> tuple[DraftInputs, BlockList, Noise]:  # [8, B + N]
        (input_batch, blocks), tables = split_upload(upload, num_reqs), self._tables

        def of_requests(table: Any) -> Tensor:  # [slots, ...] -> [B, ...]
            return table.index_select(0, input_batch.slots)

        limits = input_batch.num_drafts, input_batch.is_chain, self._max_drafts, beam_width
        previous_hidden_states = of_requests(tables.previous_hidden_states)
        inputs = DraftInputs(
            beams=start_beams(tables.last_tokens(input_batch), *limits),
            hidden_states=self._drafter.prepare(previous_hidden_states, beam_width),
            positions=of_requests(tables.num_computed_tokens),
            input_batch=input_batch,
            corpus_keys=of_requests(tables.corpus_keys),
        )
        return inputs, blocks, Noise(of_requests(tables.temperatures), of_requests(tables.seeds))

    def _gather_tree(
        self,
        input_batch: InputBatch,
        blocks: BlockList,
        beams: Beams,
        grammar_drafts: Tensor,  # [B, W]
        num_kept_tokens: int | None,
    ) -> ModelInput:
        input_ids, parents, scores, sources = best_nodes(beams, grammar_drafts.shape[1])
        is_own = grammar_drafts == PLACEHOLDER_TOKEN_ID
        marked_ids = torch.where(is_own, input_ids + sources * SOURCE_UNIT, grammar_drafts)
        parents = torch.where(input_batch.is_chain.unsqueeze(1), chain_parents(input_ids), parents)
        # Ranks that rounded a draft differently would accept different numbers of tokens.
        if self._has_other_ranks:
            marked_ids, parents = from_first_rank(torch.stack([marked_ids, parents], 1)).unbind(1)
            marked_ids = marked_ids.clone(memory_format=torch.contiguous_format)
        input_ids = marked_ids.bitwise_and(SOURCE_UNIT - 1)
        pruning, claims = None, None
        if num_kept_tokens is not None:
            allowed = arange(input_ids.shape[1], input_ids).float() * _ALLOWED_SCORE
            scores = torch.where(is_own, scores, allowed)
            claims = claims_of(scores, torch.where(is_own, sources, FROM_GRAMMAR))
            chances = calibrated(claims, self.calibration.counts)
            counts = keep_best(input_batch, chances, num_kept_tokens)
            counts = from_first_rank(counts) if self._has_other_ranks else counts
            input_batch, pruning = prune(input_batch, counts, input_ids.shape[1], num_kept_tokens)
        tree = build_tree(parents.clone(memory_format=torch.contiguous_format), self._max_drafts)
        inputs = self._inputs.gather(input_batch, blocks, input_ids)
        # A chain is laid out as a prefill is, and so shares the trace of the target's first region.
        if beams.token_ids.shape[2] > 1:
            layout = lay_out_tree(inputs.layout, tree, self._block_size)
            inputs = self._inputs.with_mrope(inputs._replace(layout=layout))
        return inputs._replace(tree=tree, pruning=pruning, claims=claims, marked_ids=marked_ids)

    def _count_accepted(
        self, claims: Claims, input_batch: InputBatch, path: Tensor, num_committed: Tensor
    ) -> None:  # [B, K], [B]
        table, rows = self.calibration.counts, arange(2, path).long()
        counts = table.index_select(0, rows)
        counts = counted(counts, claims, input_batch.query_lens, path, num_committed)
        table.index_copy_(0, rows, counts)
