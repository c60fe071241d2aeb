"""From the target's hidden states to its tokens."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.config.limits import MAX_LOGPROBS
from hpu_specdec.devices import Device
from hpu_specdec.models.decoder import ModelOutput
from hpu_specdec.ops.finite import is_finite
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.pruning import Pruning, gather_kept, scatter_kept
from hpu_specdec.ops.sample.logits_processors import apply_grammar_bitmask
from hpu_specdec.ops.sample.sampling import greedy, with_noise
from hpu_specdec.ops.sample.truncation import (
    LARGE_TOP_P,
    SMALL_TOP_K,
    keep_for_draw,
    truncate,
    truncate_small,
)
from hpu_specdec.runner.batch import Batch, ModelInput, ScheduledRequest
from hpu_specdec.runner.sample.acceptance import Acceptance
from hpu_specdec.runner.sample.chunk_ends import chunk_ends
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.sample.grammar import grammar_bitmask
from hpu_specdec.runner.sample.logits_processors import LogitsProcessors
from hpu_specdec.runner.sample.logprobs import Logprobs
from hpu_specdec.runner.sample.slices import BatchSlicer, SamplerInput, SamplerOutput
from hpu_specdec.runner.states.requests import RequestState
from hpu_specdec.runner.states.slot_tables import SlotTables


class Sampler:
    """A token depends on the logits, its request's options and history, and its position.

    Each stage is a graph of its own, from logits to logits, so that a combination of options
    needs no further graph. A stage changes nothing in a request that does not need it. A batch that
    needs no stage goes from hidden states to accepted tokens in one graph.
    """

    def __init__(
        self, lm_head: nn.Module, tables: SlotTables, config: VllmConfig, device: Device
    ) -> None:
        self._lm_head, self._tables, self._device = lm_head, tables, device
        vocab_size, asked = config.model_config.get_vocab_size(), config.model_config.max_logprobs
        asked = asked if asked > 0 else MAX_LOGPROBS
        self._logits = device.graphs.wrap("head", self._compute_logits, lm_head)
        self.logprobs = Logprobs(tables, self._logits, min(asked, MAX_LOGPROBS, vocab_size), device)
        self.processors = LogitsProcessors(tables, config, device)
        self._accept = Acceptance(tables, config.speculative_config, device)
        self._in_slices = BatchSlicer(device)
        # Top-k and a small top-p share a graph, which a tensor tells which of the two to apply.
        self._is_top_p = {
            flag: device.upload(torch.tensor([flag is SamplingFlags.SMALL_TOP_P]))
            for flag in (SamplingFlags.TOP_K, SamplingFlags.SMALL_TOP_P)
        }

        self._chunk_ends = device.graphs.wrap("inputs", chunk_ends)
        self._apply_grammar = device.graphs.wrap("sampler", apply_grammar_bitmask)
        self._apply_processors = device.graphs.wrap(
            "sampler", self.processors.process, self.processors
        )
        self._truncate = device.graphs.wrap("sampler", self._truncate_each, tables)
        self._truncate_small = device.graphs.wrap("sampler", self._truncate_small_each, tables)
        self._choose = device.graphs.wrap("sampler", self._choose_tokens, self._accept)
        self._greedy = device.graphs.wrap("head", self._choose_greedily, lm_head, self._accept)
        self._update_processors = device.graphs.wrap(
            "sampler", self.processors.update, self.processors
        )
        self._reset_processors = device.graphs.wrap("slots", self.processors.reset, self.processors)

    def add_request(self, request: RequestState) -> None:
        if SamplingFlags.LOGITS_PROCESSORS in request.flags:
            self._reset_processors(*map(self._device.upload, self.processors.to_tensors(request)))

    def written_tensors(self) -> Iterator[Tensor]:
        for tables in (self.processors, self.logprobs):
            yield from tables.buffers(recurse=False)
        if self.processors.thinking is not None:
            yield self.processors.thinking.states

    def __call__(self, batch: Batch, inputs: ModelInput, output: ModelOutput) -> SamplerOutput:
        """Sample a token after each of a decode's inputs, and accept the drafts that are right."""
        nodes = SamplerInput(
            hidden_states=output.head_inputs,
            input_ids=inputs.input_ids,
            positions=inputs.layout.positions,
            input_batch=inputs.input_batch,
            tree=inputs.tree,
            pruning=inputs.pruning,
        )
        return self._in_slices(self._sample, batch, nodes)

    def after_chunks(
        self, batch: Batch, inputs: ModelInput, output: ModelOutput
    ) -> tuple[Tensor, Tensor]:  # [B, 1] the tokens, and [B] the lengths of the chunks
        """Sample a token after each chunk of a prefill that ends its prompt."""
        self.logprobs.compute_for_prompts(batch, output.head_inputs)
        ends, sampled, lengths = self._chunk_ends(
            inputs.input_batch, output.head_inputs, inputs.layout
        )
        if any(request.samples_token for request in batch.requests):
            sampled = self._in_slices(self._sample, batch, ends).token_ids
        return sampled, lengths

    def _sample(self, batch: Batch, inputs: SamplerInput) -> SamplerOutput:
        if not (flags := batch.flags):
            return self._greedy(inputs)
        input_ids, input_batch = inputs.input_ids, inputs.input_batch
        logits, are_finite = self._logits(inputs.hidden_states, inputs.pruning)
        if SamplingFlags.GRAMMAR in flags:
            bitmask = grammar_bitmask(batch.requests, input_ids.shape, logits.shape[1])
            logits = self._apply_grammar(logits, self._device.upload(bitmask))
        raw_logits = logits  # vLLM reports these in logprobs: after a grammar, before all else.

        if SamplingFlags.LOGITS_PROCESSORS in flags:
            nodes = input_ids, inputs.positions, input_batch, inputs.tree
            has_words = SamplingFlags.BAD_WORDS in flags
            logits, history = self._apply_processors(logits, *nodes, has_words)
        if SamplingFlags.SMALL_TOP_K in flags:
            logits = self._truncate_small(logits, input_batch)
        for flag, is_top_p in self._is_top_p.items():
            if flag in flags:
                logits = self._device.graphs.clone_output(
                    self._truncate(logits, input_batch, is_top_p)
                )
        # From here on the graphs need not vary with the budget.
        inputs = inputs._replace(pruning=None)
        is_random = SamplingFlags.RANDOM in flags
        has_top_p = is_random and SamplingFlags.TOP_P in flags
        output = self._choose(logits, are_finite, inputs, is_random, has_top_p)

        if SamplingFlags.LOGITS_PROCESSORS in flags:
            self._update_processors(input_batch, output.token_ids, output.num_committed, history)
        if SamplingFlags.LOGPROBS in flags:
            self.logprobs.compute(input_batch, raw_logits, output.token_ids, output.path)
        return output

    def read_output(self, requests: Sequence[ScheduledRequest]) -> Callable[[], Tensor]:
        """Queue a step's one read: [slots, k + 1] tokens, with logprobs on a third axis if any."""
        if any(SamplingFlags.LOGPROBS in request.state.flags for request in requests):
            return self._device.read(self.logprobs.with_token_ids())
        return self._device.read(self._tables.sampled_token_ids)

    # What follows runs inside graphs.

    def _compute_logits(
        self, hidden_states: Tensor, pruning: Pruning | None = None
    ) -> tuple[Tensor, Tensor]:  # [T, H] -> [T, V], and [T] whether each token's are finite
        # Other strides than a stage's output has would trace the next stage again, and
        # `contiguous` leaves those of a single row as they are.
        logits = scatter_kept(self._lm_head(gather_kept(hidden_states, pruning)), pruning)
        logits = logits.float().flatten().view(len(hidden_states), -1)
        return logits, is_finite(logits)

    def _choose_greedily(self, inputs: SamplerInput) -> SamplerOutput:
        pruning = inputs.pruning
        logits, are_finite = self._compute_logits(gather_kept(inputs.hidden_states, pruning))
        return self._accept(
            inputs, scatter_kept(greedy(logits), pruning), scatter_kept(are_finite, pruning)
        )

    def _truncate_small_each(self, logits: Tensor, input_batch: InputBatch) -> Tensor:  # [T, V]
        return truncate_small(logits, *self._cutoffs(input_batch, logits))

    def _truncate_each(
        self, logits: Tensor, input_batch: InputBatch, is_top_p: Tensor
    ) -> Tensor:  # [T, V]
        temperatures, top_k, top_p, min_p = self._cutoffs(input_batch, logits)
        top_p = torch.where(top_p < LARGE_TOP_P, top_p, math.inf)
        # A request with a small top-k has had its top-p, which a second time would cut it further.
        limits = torch.where(top_k > SMALL_TOP_K, torch.where(is_top_p, top_p, top_k), math.inf)
        return truncate(logits, temperatures, limits, min_p, is_top_p, self._device.kernels.cutoff)

    def _cutoffs(
        self, input_batch: InputBatch, logits: Tensor
    ) -> tuple[Tensor, ...]:  # [T, V] -> [T] each
        """Return each token's temperature, top-k, top-p and min-p."""
        slots, tables = _slot_of_each_token(input_batch, logits), self._tables
        cutoffs = tables.cutoffs.index_select(0, slots).unbind(1)
        return tables.temperatures.index_select(0, slots), *cutoffs

    def _choose_tokens(
        self,
        logits: Tensor,
        are_finite: Tensor,
        inputs: SamplerInput,
        is_random: bool,
        has_top_p: bool,
    ) -> SamplerOutput:  # [T, V], [T]
        if not is_random:
            return self._accept(inputs, greedy(logits), are_finite)
        slots = _slot_of_each_token(inputs.input_batch, logits)
        temperatures = self._tables.temperatures.index_select(0, slots)
        seeds = self._tables.seeds.index_select(0, slots)
        scores = with_noise(logits, temperatures, seeds, inputs.positions)
        if has_top_p:
            _, top_k, top_p, _ = self._cutoffs(inputs.input_batch, logits)
            top_p = torch.where((top_k > SMALL_TOP_K) & (top_p >= LARGE_TOP_P), top_p, math.inf)
            search = self._device.kernels.cutoff_for_draw
            scores = keep_for_draw(logits, scores, temperatures, top_p, search)
        return self._accept(inputs, greedy(scores), are_finite)


def _slot_of_each_token(input_batch: InputBatch, logits: Tensor) -> Tensor:  # [T, V] -> [T]
    return (
        input_batch.slots.unsqueeze(1).expand(-1, logits.shape[0] // input_batch.num_reqs).flatten()
    )
