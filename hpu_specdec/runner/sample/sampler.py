"""From the target's hidden states to its tokens."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from vllm.config import VllmConfig

from hpu_specdec.config.limits import MAX_LOGPROBS
from hpu_specdec.devices import Device
from hpu_specdec.models.vocabulary import LMHead
from hpu_specdec.ops.finite import is_finite
from hpu_specdec.ops.layout import RowTable
from hpu_specdec.ops.logits_processors import apply_grammar_bitmask
from hpu_specdec.ops.packing import Packing, pack, spread
from hpu_specdec.ops.sampling import greedy, sample
from hpu_specdec.ops.truncation import SMALL_TOP_K, truncate, truncate_small
from hpu_specdec.runner.batches import Batch, Row
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.sample.grammar import grammar_bitmask
from hpu_specdec.runner.sample.logits_processors import LogitsProcessors
from hpu_specdec.runner.sample.logprobs import Logprobs
from hpu_specdec.runner.sample.rejection_sampler import RejectionSampler
from hpu_specdec.runner.sample.slices import BatchSlicer, SamplerInput, SamplerOutput
from hpu_specdec.runner.slot_tables import SlotTables
from hpu_specdec.runner.states import RequestState


class Sampler:
    """A token depends on the logits, its request's options and history, and its position.

    Each stage is a graph of its own, from logits to logits, so that a combination of options
    needs no further graph. A stage changes nothing in a row that does not need it. A batch that
    needs no stage goes from hidden states to accepted tokens in one graph.
    """

    def __init__(
        self, lm_head: LMHead, tables: SlotTables, config: VllmConfig, device: Device
    ) -> None:
        self._lm_head, self._tables, self._device = lm_head, tables, device
        vocab_size, asked = config.model_config.get_vocab_size(), config.model_config.max_logprobs
        asked = asked if asked > 0 else MAX_LOGPROBS
        self._head = device.graph("head", self._compute_logits, lm_head)
        self.logprobs = Logprobs(tables, self._head, min(asked, MAX_LOGPROBS, vocab_size), device)
        self.processors = LogitsProcessors(tables, config, device)
        self._accept = RejectionSampler(tables, config.speculative_config, device)
        self._in_slices = BatchSlicer(device)
        # Top-k and top-p share a graph, which a tensor tells which of the two to apply.
        self._is_top_p = {
            flag: device.upload(torch.tensor([flag is SamplingFlags.TOP_P]))
            for flag in (SamplingFlags.TOP_K, SamplingFlags.TOP_P)
        }

        self._apply_grammar = device.graph("sampler", apply_grammar_bitmask)
        self._apply_processors = device.graph("sampler", self.processors.process, self.processors)
        self._truncate = device.graph("sampler", self._truncate_rows, tables)
        self._truncate_small = device.graph("sampler", self._truncate_small_rows, tables)
        self._choose = device.graph("sampler", self._choose_tokens, self._accept)
        self._greedy = device.graph("head", self._choose_greedily, lm_head, self._accept)
        self._update_processors = device.graph("sampler", self.processors.update, self.processors)
        self._reset_processors = device.graph("slots", self.processors.reset, self.processors)

    def add_request(self, request: RequestState) -> None:
        if SamplingFlags.LOGITS_PROCESSORS in request.flags:
            self._reset_processors(*map(self._device.upload, self.processors.describe(request)))

    def __call__(self, batch: Batch, inputs: SamplerInput) -> SamplerOutput:
        return self._in_slices(self._sample, batch, inputs)

    def _sample(self, batch: Batch, inputs: SamplerInput) -> SamplerOutput:
        if not (flags := batch.flags):
            return self._greedy(inputs)
        hidden_states, input_ids, positions, rows, tree, packing = inputs
        logits, are_finite = self._head(hidden_states, packing)
        if SamplingFlags.GRAMMAR in flags:
            bitmask = grammar_bitmask(batch.rows, input_ids.shape, logits.shape[1])
            logits = self._apply_grammar(logits, self._device.upload(bitmask))
        raw_logits = logits  # vLLM reports these in logprobs: after a grammar, before all else.

        if SamplingFlags.LOGITS_PROCESSORS in flags:
            nodes, has_words = (input_ids, positions, rows, tree), SamplingFlags.BAD_WORDS in flags
            logits, history = self._apply_processors(logits, *nodes, has_words)
        if SamplingFlags.SMALL_TOP_K in flags:
            logits = self._truncate_small(logits, rows)
        for flag, is_top_p in self._is_top_p.items():
            if flag in flags:
                logits = self._device.keep(self._truncate(logits, rows, is_top_p))
        output = self._choose(logits, are_finite, inputs, SamplingFlags.RANDOM in flags)

        if SamplingFlags.LOGITS_PROCESSORS in flags:
            self._update_processors(rows, output.sampled, output.num_accepted, history)
        if SamplingFlags.LOGPROBS in flags:
            self.logprobs.compute(rows, raw_logits, output.sampled, output.path)
        return output

    def read_output(self, rows: Sequence[Row]) -> Callable[[], Tensor]:
        """Queue a step's one read: [slots, k + 1] tokens, with logprobs on a third axis if any."""
        if any(SamplingFlags.LOGPROBS in row.request.flags for row in rows):
            return self._device.read(self.logprobs.with_token_ids())
        return self._device.read(self._tables.sampled_token_ids)

    # What follows runs inside graphs.

    def _compute_logits(
        self, hidden_states: Tensor, packing: Packing | None = None
    ) -> tuple[Tensor, Tensor]:  # [T, H] -> [T, V], and [T] whether each token's are finite
        # Other strides than a stage's output has would trace the next stage again, and
        # `contiguous` leaves those of a single row as they are.
        logits = spread(self._lm_head(pack(hidden_states, packing)), packing)
        logits = logits.float().flatten().view(len(hidden_states), -1)
        return logits, is_finite(logits)

    def _choose_greedily(self, inputs: SamplerInput) -> SamplerOutput:
        packing = inputs.packing
        logits, are_finite = self._compute_logits(pack(inputs.hidden_states, packing))
        return self._accept(inputs, spread(greedy(logits), packing), spread(are_finite, packing))

    def _truncate_small_rows(self, logits: Tensor, rows: RowTable) -> Tensor:  # [T, V]
        return truncate_small(logits, *self._cutoffs(rows, logits))

    def _truncate_rows(self, logits: Tensor, rows: RowTable, is_top_p: Tensor) -> Tensor:  # [T, V]
        temperatures, top_k, top_p, min_p = self._cutoffs(rows, logits)
        # A row with a small top-k has had its top-p, which a second time would cut it further.
        limits = torch.where(top_k > SMALL_TOP_K, torch.where(is_top_p, top_p, top_k), math.inf)
        return truncate(logits, temperatures, limits, min_p, is_top_p, self._device.cutoff)

    def _cutoffs(self, rows: RowTable, logits: Tensor) -> tuple[Tensor, ...]:  # [T, V] -> [T] each
        """Return each token's temperature, top-k, top-p and min-p."""
        slots, tables = _slot_of_each_token(rows, logits), self._tables
        cutoffs = tables.cutoffs.index_select(0, slots).unbind(1)
        return tables.temperatures.index_select(0, slots), *cutoffs

    def _choose_tokens(
        self, logits: Tensor, are_finite: Tensor, inputs: SamplerInput, is_random: bool
    ) -> SamplerOutput:  # [T, V], [T]
        if not is_random:
            return self._accept(inputs, greedy(logits), are_finite)
        slots = _slot_of_each_token(inputs.rows, logits)
        temperatures = self._tables.temperatures.index_select(0, slots)
        seeds = self._tables.seeds.index_select(0, slots)
        sampled = sample(logits, temperatures, seeds, inputs.positions)
        return self._accept(inputs, sampled, are_finite)


def _slot_of_each_token(rows: RowTable, logits: Tensor) -> Tensor:  # [T, V] -> [T]
    return rows.slots.unsqueeze(1).expand(-1, logits.shape[0] // rows.size).flatten()
