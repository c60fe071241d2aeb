"""Speculative decoding: draft, verify, accept and ingest, all without leaving the device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds

from hpu_specdec.config.widths import verify_widths
from hpu_specdec.devices import Device
from hpu_specdec.drafters import DraftInputs, Noise, TargetPass, load_drafter
from hpu_specdec.models.attention import PagedAttention
from hpu_specdec.models.parallel import from_first_rank
from hpu_specdec.ops.beams import Beams, best_nodes, start_beams
from hpu_specdec.ops.layout import (
    NULL_BLOCK,
    RowTable,
    TokenLayout,
    pick_packed,
    split_schedule,
    steps_in_row,
)
from hpu_specdec.ops.packing import keep_best, pack_rows
from hpu_specdec.ops.trees import build_tree, chain_parents, lay_out_tree
from hpu_specdec.runner.batches import Batch, ModelInput, Row
from hpu_specdec.runner.compaction import PathCompactor
from hpu_specdec.runner.model_runner import HPUModelRunner
from hpu_specdec.runner.observers.base import QueuedPass
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.sample.grammar import grammar_draft_token_ids
from hpu_specdec.runner.slot_tables import PLACEHOLDER_TOKEN_ID
from hpu_specdec.runner.states import RequestState


class HPUSpecDecodeModelRunner(HPUModelRunner):
    """Adds a drafter to the three hooks of `HPUModelRunner.decode`.

    1. `prepare_decode` drafts a tree, k deep, after each row's last token. By default the tree is
       a chain. The target verifies all its nodes in one pass, and the sampler accepts the path of
       drafts that equal its own tokens.
    2. `keep_path` drops the other branches, if there are any.
    3. `commit` stores the target's hidden states at the last accepted position in
       `previous_hidden_states`, and lets the drafter write its KV cache for the pass.

    Unlike vLLM's GPU runner, this one drafts at the start of a step and not at its end. So
    `previous_hidden_states` is all that the target hands over to the drafter between steps, and a
    request that sits out any number of steps finds its row there unchanged.
    """

    def __init__(self, config: VllmConfig, device: Device) -> None:
        super().__init__(config, device)
        self.drafter = load_drafter(config, self.target.model, device)
        self.target.set_aux_layer_ids(self.drafter.aux_layer_ids)

        shape = (len(self.tables.seeds), self.drafter.aux_hidden_size)
        self.previous_hidden_states = device.zeros(shape, self.drafter.aux_dtype)  # [slots, F]
        # As one of the slot tables, it is reset with them.
        self.tables.register_buffer("previous_hidden_states", self.previous_hidden_states)
        # This holds `hidden_states` [P, F], those of each block's last token. After a prefix-cache
        # hit they stand in for `previous_hidden_states`, which the request has not yet computed.
        self._block_ends: Any = nn.Module()
        self._previous_rows: list[Row] = []
        self._next_num_drafts = 0
        self.skips_head = False  # Adaptive k sets this while lookup pays better alone.

        speculation = config.speculative_config
        assert speculation is not None
        self._tp_size = config.parallel_config.tensor_parallel_size
        self._samples_drafts = speculation.draft_sample_method == "probabilistic"
        self._max_drafts, self._verify_widths = config.num_speculative_tokens, verify_widths(config)
        self._beam_widths = {each.num_nodes: each.beam_width for each in self._verify_widths}
        self._no_overrides: dict[tuple[int, ...], Tensor] = {}  # placeholders, for each [B, W]

        modules = self.tables, *self.drafter.modules
        self._draft_inputs = device.graph("inputs", self._gather_draft_inputs, *modules)
        self._verify_inputs = device.graph("inputs", self._gather_verify_inputs, self.tables)
        self._compact = PathCompactor(self.target.attention.values(), self.block_size, device)
        modules = self.tables, self._block_ends, *self.target.tables
        self._hand_over = device.graph("slots", self._advance_and_hand_over, *modules)

    @property
    def attention(self) -> dict[str, PagedAttention]:
        return super().attention | self.drafter.attention

    @property
    def bytes_per_block(self) -> int:
        states = self.previous_hidden_states
        return super().bytes_per_block + states.nbytes // len(states)

    def initialize_kv_cache(self, num_blocks: int) -> None:
        super().initialize_kv_cache(num_blocks)
        shape, dtype = (num_blocks, self.drafter.aux_hidden_size), self.previous_hidden_states.dtype
        self._block_ends.register_buffer("hidden_states", self.device.zeros(shape, dtype))
        self.drafter.allocate(num_blocks)
        # Dynamo would trace anew for a tensor that was not made in the mode of a step's uploads.
        with torch.inference_mode():
            for size in {bucket[:2] for bucket in self.batcher.decode_buckets.shapes}:
                placeholders = torch.full(size, PLACEHOLDER_TOKEN_ID, dtype=torch.int32)
                self._no_overrides[size] = self.device.upload(placeholders)

    def state(self) -> Iterator[Tensor]:
        yield from super().state()
        yield from self.drafter.state()
        yield self._block_ends.hidden_states

    def update_states(self, scheduled: SchedulerOutput) -> None:
        super().update_states(scheduled)
        self._previous_rows = self.scheduled_rows
        self._next_num_drafts = scheduled.num_spec_tokens_to_schedule
        self.skips_head = getattr(scheduled, "skips_head", False)

    def prepare_decode(self, batch: Batch) -> ModelInput:
        if batch.shape.width == 1:  # The scheduler asked for no drafts in this step.
            return super().prepare_decode(batch)
        with self.span("draft"):
            return self._propose(batch)

    def keep_path(self, queued: QueuedPass, path: Tensor) -> QueuedPass:  # [B, K or fewer]
        has_branches = self._beam_widths[queued.batch.shape.width] > 1
        return self._compact(queued, path) if has_branches else queued

    def commit(self, queued: QueuedPass) -> None:
        batch, inputs = queued.batch, queued.inputs
        aux_hidden_states = self.drafter.states_of(
            inputs.input_ids, queued.output.aux_hidden_states
        )
        shifted = self._hand_over(
            inputs.rows,
            queued.sampled,
            queued.num_accepted,
            batch.shape.width,
            inputs.layout,
            inputs.previous_hidden_states,
            aux_hidden_states,
        )
        has_drafts = inputs.tree is not None and any(row.num_tokens > 1 for row in batch.rows)
        is_as_drafted = has_drafts and SamplingFlags.GRAMMAR not in batch.flags
        # This happens in passes without drafts too. The prefix cache may share a block as soon as
        # it is full, so the drafter's KV must have no holes.
        with self.span("ingest"):
            self.drafter.ingest(TargetPass(*inputs[:3], aux_hidden_states, shifted, is_as_drafted))

    def decode_row(self, request: RequestState, start: int, num_tokens: int) -> Row:
        """The scheduler counts a tree's depth, and leaves room in the KV cache for the rest."""
        width = next(each for each in self._verify_widths if each.num_drafts >= num_tokens - 1)
        # A grammar's masks are made for one chain.
        if num_tokens == 1 or width.beam_width == 1 or SamplingFlags.GRAMMAR in request.flags:
            return Row(request, start, num_tokens)
        return Row(request, start, num_tokens, min(width.num_nodes, self._room(request) - start))

    def first_position(self, request: RequestState) -> int:
        # Streamed input may go on from within a block, but only a block's end keeps hidden states.
        return super().first_position(request) // self.block_size * self.block_size

    def take_draft_token_ids(self) -> DraftTokenIds:
        """Only a grammar needs to see its drafts, so only those are made here and read.

        The asynchronous scheduler asks about the step that it has just sent. The synchronous one
        asks about the next step, and learns from placeholders how many drafts each request gets.
        """
        drafts: dict[str, list[int]] = {}
        if not (rows := self.scheduled_rows):
            rows = [self._next_row(row) for row in self._previous_rows if row.samples_token]
            placeholders = [PLACEHOLDER_TOKEN_ID] * self._next_num_drafts
            drafts = {row.request.req_id: list(placeholders) for row in rows}
        rows = [row for row in rows if SamplingFlags.GRAMMAR in row.request.flags]
        drafts |= {row.request.req_id: [] for row in rows}  # A grammar cannot take a placeholder.
        rows = [r for r in rows if r.num_tokens > 1 and r.start >= len(r.request.prefill_token_ids)]
        reads = [(batch, self.read_drafts(batch)) for batch in self.batcher.decodes(rows)]
        for batch, read in reads:
            for row, input_ids in zip(batch.rows, read().tolist(), strict=False):
                drafts[row.request.req_id] = input_ids[1 : row.num_tokens]
                row.request.num_grammar_drafts = row.num_tokens - 1
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def read_drafts(self, batch: Batch) -> Callable[[], Tensor]:  # [B, W]
        with self.span.ahead("draft"):
            return self.device.read(self._propose(batch).input_ids)

    def _next_row(self, row: Row) -> Row:
        room = self._room(row.request) - row.end
        return Row(row.request, row.end, min(1 + self._next_num_drafts, room))

    def _room(self, request: RequestState) -> int:
        return min(len(request.block_ids) * self.block_size, self.config.model_config.max_model_len)

    def _propose(self, batch: Batch) -> ModelInput:
        """Each row of its `input_ids` is the request's last token, and then its drafts."""
        # A row with a grammar's masks got its drafts in `take_draft_token_ids`.
        wanted = [row.num_tokens - 1 for row in batch.rows if row.grammar_bitmask is None]
        is_random = self._samples_drafts and SamplingFlags.RANDOM in batch.flags
        beam_width = self._beam_widths[batch.shape.width]
        start, blocks, noise = self._draft_inputs(batch.schedule, batch.num_rows, beam_width)
        count = 0 if self.skips_head else max(wanted, default=0)
        beams = self.drafter.propose(start, blocks, count, noise if is_random else None)
        overrides = self._overrides(batch)
        return self._verify_inputs(start.rows, blocks, beams, overrides, batch.num_packed)

    def _overrides(self, batch: Batch) -> Tensor:  # [B, W]
        """The drafts that grammars have fixed. Without a grammar, no upload is needed."""
        if SamplingFlags.GRAMMAR in batch.flags:
            return self.device.upload(grammar_draft_token_ids(batch))
        return self._no_overrides[batch.shape[:2]]

    # What follows runs inside graphs.

    def gather_inputs(self, rows: RowTable, blocks: Tensor, input_ids: Tensor) -> ModelInput:
        # A Gaudi would copy the whole table if the graph that writes it also read it.
        previous = self.previous_hidden_states.index_select(0, rows.slots)
        input_ids, layout, *_ = super().gather_inputs(rows, blocks, input_ids)
        return ModelInput(input_ids, layout, blocks, rows, previous)

    def _gather_draft_inputs(
        self, schedule: Tensor, num_rows: int, beam_width: int
    ) -> tuple[DraftInputs, Tensor, Noise]:  # [8, B + N] -> the blocks [3, N] among them
        (rows, blocks), tables = split_schedule(schedule, num_rows), self.tables

        def of_rows(table: Tensor) -> Tensor:  # [slots, ...] -> [B, ...]
            return table.index_select(0, rows.slots)

        limits = rows.num_drafts, rows.is_chain, self._max_drafts, beam_width
        start = DraftInputs(
            beams=start_beams(tables.last_tokens(rows), *limits),
            hidden_states=self.drafter.prepare(of_rows(self.previous_hidden_states), beam_width),
            positions=of_rows(tables.num_computed_tokens),
            rows=rows,
        )
        return start, blocks, Noise(of_rows(tables.temperatures), of_rows(tables.seeds))

    def _gather_verify_inputs(
        self,
        rows: RowTable,
        blocks: Tensor,  # [3, N]
        beams: Beams,
        overrides: Tensor,  # [B, W]
        num_packed: int | None,
    ) -> ModelInput:
        input_ids, parents, scores = best_nodes(beams, overrides.shape[1])
        input_ids = torch.where(overrides == PLACEHOLDER_TOKEN_ID, input_ids, overrides)
        parents = torch.where(rows.is_chain.unsqueeze(1), chain_parents(input_ids), parents)
        # Ranks that rounded a draft differently would accept different numbers of tokens.
        if self._tp_size > 1:
            input_ids, parents = from_first_rank(torch.stack([input_ids, parents], 1)).unbind(1)
        packing = None
        if num_packed is not None:
            counts = keep_best(rows, scores, num_packed)
            counts = from_first_rank(counts) if self._tp_size > 1 else counts
            rows, packing = pack_rows(rows, counts, input_ids.shape[1], num_packed)
        tree = build_tree(parents.clone(memory_format=torch.contiguous_format), self._max_drafts)
        input_ids, layout, _, _, previous, *_ = self.gather_inputs(
            rows, blocks, input_ids.contiguous()
        )
        # A chain is laid out as a prefill is, and so shares the trace of the target's first region.
        if beams.token_ids.shape[2] > 1:
            layout = lay_out_tree(layout, tree, self.block_size)
        return ModelInput(input_ids, layout, blocks, rows, previous, tree, packing)

    def _advance_and_hand_over(
        self,
        rows: RowTable,
        sampled: Tensor,  # [B, K or fewer]
        num_accepted: Tensor,  # [B]
        width: int,
        layout: TokenLayout,
        previous: Any,  # [B, F] from `previous_hidden_states`, as the pass began
        aux_hidden_states: Tensor,  # [T, F]
    ) -> Tensor:  # [T, F]
        """Store the states of each row's last accepted token, and shift all others by a token."""
        self.advance(rows, sampled, num_accepted, width)
        last = pick_packed(aux_hidden_states, rows, num_accepted)
        self.previous_hidden_states.index_copy_(0, rows.slots.long(), last)

        # The write comes first, because a row may have a hit on a block that this pass fills.
        size, block_ends = self.block_size, self._block_ends.hidden_states
        blocks = torch.floor_divide(layout.slot_mapping, size)
        ended = torch.where(layout.slot_mapping % size == size - 1, blocks, NULL_BLOCK)
        block_ends.index_copy_(0, ended.long(), aux_hidden_states)
        cached = block_ends.index_select(0, rows.previous_blocks)
        previous = torch.where(rows.previous_blocks.unsqueeze(1) == NULL_BLOCK, previous, cached)

        # A row's first token takes the row's previous states, and any other those before its own.
        before = torch.arange(blocks.shape[0], dtype=torch.int32, device=blocks.device) - 1
        sources = torch.where(steps_in_row(layout, rows) == 0, layout.rows, rows.size + before)
        return torch.cat([previous, aux_hidden_states]).index_select(0, sources)
