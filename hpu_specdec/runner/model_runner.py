"""Plain decoding on static shapes. The shape letters are defined in `ops/__init__.py`."""

from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from hpu_specdec.buckets.choice import buckets_for, prefill_row_counts
from hpu_specdec.config.snapshots import NULL_SNAPSHOT
from hpu_specdec.config.widths import packed_widths, verify_widths
from hpu_specdec.devices import Device
from hpu_specdec.models.attention import PagedAttention
from hpu_specdec.models.decoder import Decoder
from hpu_specdec.ops.finite import is_finite, mark_failures
from hpu_specdec.ops.layout import (
    AFTER_ALL_QUERIES,
    RowTable,
    TokenLayout,
    arange,
    lay_out_tokens,
    pick_packed,
    split_schedule,
    steps_in_row,
)
from hpu_specdec.runner.batches import Batch, Batcher, ModelInput, Row
from hpu_specdec.runner.observers.base import Observer, QueuedPass
from hpu_specdec.runner.output import AsyncOutput
from hpu_specdec.runner.sample.grammar import with_grammar_bitmasks
from hpu_specdec.runner.sample.sampler import Sampler
from hpu_specdec.runner.sample.slices import SamplerInput
from hpu_specdec.runner.slot_tables import SlotTables
from hpu_specdec.runner.spans import Spans
from hpu_specdec.runner.states import RequestState, RequestStates
from hpu_specdec.scheduler.messages import HPUGrammarOutput


class HPUModelRunner:
    """Runs each step of the scheduler as a few passes of the target, and reads the device once.

    A pass is either the decodes or the prefill chunks of several requests, padded to a bucket.
    The host sends only the schedule. Tokens and positions come from the slot tables on the
    device, so a step can start before the host has seen the result of the one before.
    """

    def __init__(self, config: VllmConfig, device: Device) -> None:
        self.config = config
        self.device = device
        self.block_size = config.cache_config.block_size
        # A row of a decode pass holds the last token and its drafts. These widths are warmed up.
        self.widths = [width.num_nodes for width in verify_widths(config)]
        self.scheduled_rows: list[Row] = []  # from `update_states` until `step`
        self.observers: list[Observer] = []
        self.span = Spans(device)

        max_num_reqs = config.scheduler_config.max_num_seqs
        seed = f"{config.model_config.seed}/{config.parallel_config.data_parallel_index}"
        self.requests = RequestStates(max_num_reqs, seed)
        self.tables = SlotTables(1 + max_num_reqs, 1 + config.num_speculative_tokens, device)
        self.target = Decoder(config, device)
        self.sampler = Sampler(self.target.lm_head, self.tables, config, device)
        self.choose_buckets()

        self._reset_slot = device.graph("slots", self.tables.reset, self.tables)
        self._decode_inputs = device.graph("inputs", self._gather_decode_inputs, self.tables)
        self._prefill_inputs = device.graph("inputs", self._gather_prefill_inputs, self.tables)
        self._chunk_ends = device.graph("inputs", _chunk_ends)
        self._advance = device.graph("slots", self.advance, self.tables, *self.target.tables)

    @property
    def attention(self) -> dict[str, PagedAttention]:
        """Every layer that has a KV cache, by name."""
        return self.target.attention

    @property
    def bytes_per_block(self) -> int:
        return sum(layer.spec.page_size_bytes for layer in self.attention.values())

    def initialize_kv_cache(self, num_blocks: int) -> None:
        for layer in self.attention.values():
            layer.allocate(num_blocks)

    def state(self) -> Iterator[Tensor]:
        """Every tensor that a pass may write."""
        for layer in self.attention.values():
            yield from layer.caches
        yield from self.target.state()
        for tables in (self.tables, self.sampler.processors, self.sampler.logprobs):
            yield from tables.buffers(recurse=False)
        if (thinking := self.sampler.processors.thinking) is not None:
            yield thinking.states

    def choose_buckets(self) -> None:
        rows = prefill_row_counts(self.config, self.device.limits)
        prefill, decode = buckets_for(self.config, self.device.limits)
        packed = packed_widths(self.config)
        self.batcher = Batcher(prefill, decode, rows, self.block_size, self.device, packed)

    def update_states(self, scheduled: SchedulerOutput) -> None:
        """Take in a step. It runs only once the scheduler has sent its grammar bitmasks too."""
        for observer in self.observers:
            observer.on_schedule(scheduled)
        for request in self.requests.follow(scheduled):
            self.add_request(request)
        counts = scheduled.num_scheduled_tokens.items()
        self.scheduled_rows = [self._row(self.requests[req_id], n) for req_id, n in counts]

    def add_request(self, request: RequestState) -> None:
        """Write a new or resumed request into its slot on the device."""
        description = self.tables.describe(request, self.first_position(request))
        self._reset_slot(*map(self.device.upload, description))
        self.sampler.add_request(request)
        for observer in self.observers:
            observer.on_request(request)

    def step(self, grammar_output: HPUGrammarOutput | None) -> AsyncOutput:
        """Queue the scheduled step on the device, without waiting for any of it."""
        rows, self.scheduled_rows = with_grammar_bitmasks(self.scheduled_rows, grammar_output), []
        for queued in self._passes(rows):
            for observer in self.observers:
                observer.on_pass(queued)
        return AsyncOutput(rows, self.sampler.read_output(rows), self.observers)

    def _passes(self, rows: list[Row]) -> Iterator[QueuedPass]:
        # Prefills come last and in the scheduler's order, because one may have a prefix-cache hit
        # on blocks that a row scheduled before it fills in this very step.
        decodes = [row for row in rows if not row.request.is_prefilling]
        yield from map(self.decode, self.batcher.decodes(decodes))
        chunks = [row for row in rows if row.request.is_prefilling]
        yield from map(self.prefill, self.batcher.prefills(chunks))

    def decode(self, batch: Batch) -> QueuedPass:
        self.span.begin_pass()
        inputs = self.prepare_decode(batch)
        input_ids, layout, blocks, rows, _, tree, packing = inputs
        with self.span("verify"):
            output = self.target.forward(input_ids, layout, blocks, rows, packing=packing)
        with self.span("accept"):
            drafts = input_ids, layout.positions, rows, tree, packing
            *accepted, path = self.sampler(batch, SamplerInput(output.hidden_states, *drafts))
            queued = self.keep_path(QueuedPass(batch, inputs, output, *accepted), path)
        self.commit(queued)
        return queued

    def prefill(self, batch: Batch) -> QueuedPass:
        self.span.begin_pass()
        with self.span("prefill"):
            inputs = self.prepare_prefill(batch)
            input_ids, layout, blocks, rows, *_ = inputs
            output = self.target.forward(input_ids, layout, blocks, rows)
            self.sampler.logprobs.compute_for_prompts(batch, output.hidden_states)
            ends, sampled, num_tokens = self._chunk_ends(rows, output.hidden_states, layout)
            if any(row.samples_token for row in batch.rows):
                sampled = self.sampler(batch, ends).sampled
        queued = QueuedPass(batch, inputs, output, sampled, num_tokens)
        self.commit(queued)
        return queued

    def prepare_decode(self, batch: Batch) -> ModelInput:
        """What the target reads in a decode: here, the token that each row sampled last."""
        return self._decode_inputs(batch.schedule, batch.num_rows)

    def prepare_prefill(self, batch: Batch) -> ModelInput:
        token_ids = [t for r in batch.rows for t in r.request.prefill_token_ids[r.start : r.end]]
        token_ids += [0] * (batch.shape.width - len(token_ids))
        input_ids = self.device.upload(torch.tensor([token_ids], dtype=torch.int32))
        inputs = self._prefill_inputs(batch.schedule, batch.num_rows, input_ids)
        # The start of a lone prompt has no context, and needs neither blocks nor a mask.
        is_lone_start = batch.num_rows == 1 and batch.rows[0].start == 0
        return inputs._replace(blocks=None) if is_lone_start else inputs

    def keep_path(self, queued: QueuedPass, path: Tensor) -> QueuedPass:  # [B, K or fewer]
        """Bring each row's accepted tokens to its front. Without drafts, they are there."""
        return queued

    def commit(self, queued: QueuedPass) -> None:
        """Move the state on the device past the accepted tokens."""
        width = queued.batch.shape.width
        self._advance(queued.inputs.rows, queued.sampled, queued.num_accepted, width)

    def first_position(self, request: RequestState) -> int:
        """Where a request that has just been given its slot starts."""
        # A recurrent state is in no KV block, so streamed input cannot go on from the cache.
        is_lost = self.target.recurrence and request.snapshot == NULL_SNAPSHOT
        return 0 if is_lost else request.num_cached_tokens

    def decode_row(self, request: RequestState, start: int, num_tokens: int) -> Row:
        return Row(request, start, num_tokens)

    def _row(self, request: RequestState, num_tokens: int) -> Row:
        start = request.num_computed_tokens
        if not request.is_prefilling:
            return self.decode_row(request, start, num_tokens)
        # vLLM may count drafts for a prefill too, but none exist yet.
        end = min(start + num_tokens, len(request.prefill_token_ids))
        if start == request.num_cached_tokens:  # This is its first chunk.
            start = self.first_position(request)
        return Row(request, start, end - start)

    # What follows runs inside graphs.

    def gather_inputs(self, rows: RowTable, blocks: Tensor, input_ids: Tensor) -> ModelInput:
        """Put each row of `input_ids`, [B, W] or [1, T], at its position in `blocks` [3, N]."""
        starts = self.tables.num_computed_tokens.index_select(0, rows.slots)
        layout = lay_out_tokens(rows, starts, blocks[0], input_ids.numel(), self.block_size)
        return ModelInput(input_ids.clone(), layout, blocks, rows)

    def _gather_decode_inputs(self, schedule: Tensor, num_rows: int) -> ModelInput:
        rows, blocks = split_schedule(schedule, num_rows)  # [8, B + N]
        return self.gather_inputs(rows, blocks, self.tables.last_tokens(rows).unsqueeze(1))

    def _gather_prefill_inputs(self, schedule: Tensor, num_rows: int, ids: Tensor) -> ModelInput:
        return self.gather_inputs(*split_schedule(schedule, num_rows), ids)  # [8, B + N], [1, T]

    def advance(self, rows: RowTable, sampled: Tensor, num_accepted: Tensor, width: int) -> None:
        """With `sampled` and `num_accepted` as in `QueuedPass`."""
        self.tables.advance(rows, num_accepted, sampled)
        self.target.commit_state(rows, num_accepted, width)


def _chunk_ends(
    rows: RowTable,
    hidden_states: Tensor,  # [T, H]
    layout: TokenLayout,
) -> tuple[SamplerInput, Tensor, Tensor]:
    """Return each chunk's last token as a row of width 1, any failures [B, 1] and the lengths [B].

    A chunk ends at its first token that is not finite, since no later one would show the failure.
    """
    lengths, are_finite = rows.num_tokens.clone(), is_finite(hidden_states)
    is_own = layout.rows == arange(rows.size, lengths).unsqueeze(1)
    stops = torch.where(are_finite, AFTER_ALL_QUERIES, steps_in_row(layout, rows) + 1)
    counts = torch.minimum(torch.where(is_own, stops, AFTER_ALL_QUERIES).amin(1), lengths)
    # The sampler reads only a row's slot and length. A chunk that stops short of its prompt's end
    # gets the null slot, so that its penalties do not count the token that is thrown away.
    ends = RowTable(
        torch.stack([rows.sampled_slots, lengths.clamp_max(1), *rows.packed[2:].unbind()])
    )
    blank_ids = lengths.new_zeros(rows.size, 1)  # There are no drafts to compare.
    by_token = hidden_states, are_finite, layout.positions
    hidden_states, are_finite, positions = (pick_packed(each, rows, counts) for each in by_token)
    marks = mark_failures(lengths * 0, are_finite, positions).unsqueeze(1)
    return SamplerInput(hidden_states, blank_ids, positions, ends), marks, lengths
