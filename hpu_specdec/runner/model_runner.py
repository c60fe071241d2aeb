"""Plain decoding on static shapes. The shape letters are defined in `ops/__init__.py`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from torch import Tensor
from vllm.config import VllmConfig

from hpu_specdec.buckets.choice import buckets_for, prefill_batch_sizes
from hpu_specdec.config.images import check_tiles_fit
from hpu_specdec.config.snapshots import NULL_SNAPSHOT, num_snapshots
from hpu_specdec.config.widths import DraftPlan, prunes_drafts, verify_widths
from hpu_specdec.devices import Device
from hpu_specdec.models.decoder import Decoder, ModelOutput
from hpu_specdec.models.recurrent.snapshots import Snapshots
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.runner.batch import Batch, ModelInput, QueuedPass, ScheduledRequest
from hpu_specdec.runner.batcher import Batcher
from hpu_specdec.runner.inputs import InputBuilder
from hpu_specdec.runner.observers.base import Observer
from hpu_specdec.runner.output import AsyncOutput
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.sample.grammar import with_grammar_bitmasks
from hpu_specdec.runner.sample.sampler import Sampler
from hpu_specdec.runner.spans import Spans
from hpu_specdec.runner.states.images import Images
from hpu_specdec.runner.states.requests import RequestState, RequestStates
from hpu_specdec.runner.states.slot_tables import SlotTables
from hpu_specdec.scheduler.messages import GrammarMasks, StepPlan

if TYPE_CHECKING:
    from hpu_specdec.runner.states.lora import LoRAManager


class PagedState(Protocol):
    """Something other than keys and values that has an entry for each block of the KV cache."""

    bytes_per_block: int

    def allocate(self, blocks: int) -> None: ...

    def written_tensors(self) -> Iterator[Tensor]: ...


class HPUModelRunner:
    """Runs each plan of the scheduler as a few passes of the target, and reads the device once.

    A pass is either the decodes or the prefill chunks of several requests, padded to a bucket.
    The host says only who runs, and in which blocks. Tokens and positions come from the slot
    tables on the device, so a step can start before the host has seen the result of the one before.
    """

    plan: StepPlan  # the latest

    def __init__(self, config: VllmConfig, device: Device) -> None:
        self.config, self.device = config, device
        self.block_size = config.cache_config.block_size
        self.widths = verify_widths(config)
        self.scheduled: list[ScheduledRequest] = []  # in `plan`
        self.has_run = True  # whether `step` has queued them
        self.observers: list[Observer] = []
        self.span = Spans(device)

        self.requests = RequestStates(config)
        self.target = Decoder(config, device)
        sizes = 1 + config.scheduler_config.max_num_seqs, 1 + config.num_speculative_tokens
        self.tables = SlotTables(*sizes, self.target.mrope is not None, device)
        self.images = Images(self.target, config, device)
        self.attention = dict(self.target.attention)  # every layer that has a KV cache, by name
        self.paged_states: list[PagedState] = list(filter(None, [self.target.places]))
        self.lora: LoRAManager | None = None
        if self.target.lora is not None:
            from hpu_specdec.runner.states import lora  # vLLM's LoRA package is slow to import.

            self.lora = lora.LoRAManager(self.target.lora, self.requests, config)
        self.snapshots: Snapshots | None = None

        self.choose_buckets()
        self.inputs = InputBuilder(self.tables, self.block_size, device)
        self.sampler = Sampler(self.target.lm_head, self.tables, config, device)
        # `wrap` takes a name to count a graph under, its function, and the modules that it touches.
        self._reset_slot = device.graphs.wrap("slots", self.tables.reset, self.tables)
        self._advance = device.graphs.wrap("slots", self.advance, self.tables, *self.target.tables)

    def update_states(self, plan: StepPlan) -> None:
        """Take in a plan. `step` runs it once the scheduler has sent the grammars' masks too."""
        for observer in self.observers:
            observer.on_plan(plan)
        for state in self.requests.update_states(plan):
            self.add_request(state)
        self.images.update_states(plan, self.requests)
        counts = plan.num_scheduled_tokens.items()
        self.scheduled = [self._scheduled(self.requests[req_id], n) for req_id, n in counts]
        self.plan, self.has_run = plan, not self.scheduled

    def step(self, masks: GrammarMasks | None) -> AsyncOutput:
        """Queue the plan's passes on the device, without waiting for any of them."""
        scheduled, self.has_run = with_grammar_bitmasks(self.scheduled, masks), True
        decodes, drafts = [r for r in scheduled if not r.state.is_prefilling], self.plan.drafts
        for batch in self.batcher.decodes(decodes, drafts.budget, self.target.places):
            self._notify_observers(self.decode(batch, drafts))
        # Prefills come last and in the scheduler's order, because one may have a prefix-cache hit
        # on blocks that a request scheduled before it fills in this very step.
        for batch in self.batcher.prefills([r for r in scheduled if r.state.is_prefilling]):
            self._notify_observers(self.prefill(batch))
        # This comes before the read, which then waits for the step's timestamps too.
        times = self.span.end_step(self.plan.is_next_timed)
        read = self.sampler.read_output(scheduled)
        if self.snapshots is not None:
            for req_id, snapshot in self.plan.snapshots_to_save.items():
                self.snapshots.save(self.requests[req_id].slot, snapshot)
        for observer in self.observers:
            observer.on_step()
        return AsyncOutput(self.plan, scheduled, read, times, self.observers)

    def decode(self, batch: Batch, drafts: DraftPlan) -> QueuedPass:
        """One token for each request. The subclass's `decode` adds the plan's drafts."""
        self.span.begin_pass()
        inputs = self.inputs.for_decode(batch)
        with self.span("verify"):
            output = self.forward(batch, inputs)
        with self.span("accept"):
            sampled = self.sampler(batch, inputs, output)
        queued = QueuedPass(batch, inputs, output, sampled.token_ids, sampled.num_committed)
        self.commit(queued)
        return queued

    def prefill(self, batch: Batch) -> QueuedPass:
        queued = self.run_chunks(batch)
        self.commit(queued)
        return queued

    def run_chunks(self, batch: Batch) -> QueuedPass:
        """Run the target on a prefill, and sample a token after each prompt that it ends."""
        self.span.begin_pass()
        with self.span("prefill"):
            inputs = self.inputs.for_prefill(batch)
            output = self.forward(batch, self.images.for_target(batch, inputs))
            return QueuedPass(
                batch, inputs, output, *self.sampler.after_chunks(batch, inputs, output)
            )

    def forward(self, batch: Batch, inputs: ModelInput) -> ModelOutput:
        return self.target.forward(
            inputs.input_ids,
            inputs.layout,
            inputs.blocks,
            inputs.input_batch,
            pruning=inputs.pruning,
            num_blocks=batch.shape.blocks,
            is_ordered=batch.is_ordered,
            positions=inputs.mrope_positions,
        )

    def commit(self, queued: QueuedPass) -> None:
        input_batch, query_len = queued.inputs.input_batch, queued.batch.shape.query_len
        self._advance(input_batch, queued.sampled, queued.num_committed, query_len, None)

    def advance(
        self,
        input_batch: InputBatch,
        sampled: Tensor,  # [B, K or fewer]
        num_committed: Tensor,  # [B]
        query_len: int,
        marked_ids: Tensor | None,  # [B, K or fewer]
    ) -> None:
        """Within a graph, move the slot tables and any recurrent state past those tokens."""
        self.tables.advance(input_batch, num_committed, sampled, marked_ids)
        self.target.commit_state(input_batch, num_committed, query_len)

    def add_request(self, state: RequestState) -> None:
        """Write a new or resumed request into its slot on the device."""
        self.images.add_request(state)
        self._reset_slot(*map(self.device.upload, self.tables.to_tensors(state)))
        self.sampler.add_request(state)
        if self.lora is not None:
            self.lora.add_request(state)
        if self.snapshots is not None and state.snapshot != NULL_SNAPSHOT:
            self.snapshots.restore(state.slot, state.snapshot)

    def scheduled_decode(
        self, state: RequestState, start: int, num_tokens: int
    ) -> ScheduledRequest:
        """The scheduler counts a tree's depth, and leaves room in the KV cache for the rest."""
        width = next(each for each in self.widths if each.num_drafts >= num_tokens - 1)
        # A grammar's masks are made for one chain.
        if num_tokens == 1 or width.beam_width == 1 or SamplingFlags.GRAMMAR in state.flags:
            return ScheduledRequest(state, start, num_tokens)
        num_nodes = min(width.num_nodes, self.room_in_cache(state) - start)
        return ScheduledRequest(state, start, num_tokens, num_nodes)

    def room_in_cache(self, state: RequestState) -> int:
        return min(len(state.block_ids) * self.block_size, self.config.model_config.max_model_len)

    def _scheduled(self, state: RequestState, num_tokens: int) -> ScheduledRequest:
        start = state.num_computed_tokens
        if not state.is_prefilling:
            return self.scheduled_decode(state, start, num_tokens)
        # vLLM may count drafts for a prefill too, but none exist yet.
        end = min(start + num_tokens, len(state.prefill_token_ids))
        if start == state.num_cached_tokens:  # A first chunk may have to start earlier.
            start = state.first_position
        return ScheduledRequest(state, start, end - start)

    def _notify_observers(self, queued: QueuedPass) -> None:
        for observer in self.observers:
            observer.on_pass(queued)

    # The worker calls the rest as it starts.

    def allocate_snapshots(self) -> None:
        """They have to fit beside all the weights, so this follows the loading of any drafter."""
        if self.target.recurrence is not None and (count := num_snapshots(self.config)):
            self.snapshots = Snapshots(self.target.recurrence, count, self.device)

    def choose_buckets(self) -> None:
        config, limits = self.config, self.device.limits
        sizes = *buckets_for(config, limits), prefill_batch_sizes(config, limits), self.block_size
        self.batcher = Batcher(*sizes, self.device, prunes_drafts(config))
        check_tiles_fit(config, self.batcher.prefill_buckets.largest.query_len)

    @property
    def bytes_per_block(self) -> int:
        keys_and_values = sum(layer.spec.page_size_bytes for layer in self.attention.values())
        return keys_and_values + sum(each.bytes_per_block for each in self.paged_states)

    def initialize_kv_cache(self, num_blocks: int) -> None:
        for layer in self.attention.values():
            layer.allocate(num_blocks)
        for each in self.paged_states:
            each.allocate(num_blocks)

    def written_tensors(self) -> Iterator[Tensor]:
        """Every tensor that a pass may write."""
        for layer in self.attention.values():
            yield from layer.caches
        yield from self.tables.buffers()
        yield from self.target.written_tensors()
        yield from self.sampler.written_tensors()
        for each in self.paged_states:
            yield from each.written_tensors()
