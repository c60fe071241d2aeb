"""Drafting with a smaller language model that has the target's vocabulary."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig

from hpu_specdec.config.validation import unsupported_in_model
from hpu_specdec.devices import Device
from hpu_specdec.drafters import base
from hpu_specdec.drafters.base import (
    Drafter,
    DraftInputs,
    Noise,
    TargetPass,
    draft_steps,
    put_drafts,
)
from hpu_specdec.drafters.vocabulary import draft_lm_head
from hpu_specdec.drafters.weights import draft_config, draft_quant_config
from hpu_specdec.models.decoder import Decoder
from hpu_specdec.ops.beams import Beams, at_depth
from hpu_specdec.ops.input_batch import BlockList, InputBatch
from hpu_specdec.ops.layout import TokenLayout, arange, place_tokens


class ModelDrafter(Drafter):
    """It caches each token at the place of the next, as a head does.

    The last draft, which drafting never reads, then belongs to the next step, so drafting leaves
    nothing to ingest. In place of hidden states, the runner keeps the id of the token before.
    """

    def __init__(self, config: VllmConfig, target: nn.Module, device: Device) -> None:
        super().__init__(config, target, device)
        assert config.speculative_config is not None
        own = draft_config(config)
        own.model_config = _text_only(config.speculative_config.draft_model_config)
        # vLLM's layers take a window from here, if all of them have it.
        is_mixed = len(set(getattr(own.model_config.hf_text_config, "layer_types", ()) or ())) > 1
        own.cache_config.sliding_window = (
            None if is_mixed else own.model_config.get_sliding_window()
        )
        own.quant_config = draft_quant_config(config)
        self.decoder = Decoder(own, device, "draft", is_shifted=True)
        self.aux_hidden_size, self.aux_dtype = 1, torch.int32
        self.attention = self.decoder.attention
        self._lm_head = draft_lm_head(config, self.decoder.model, own.model_config, device)
        self._steps = draft_steps(config, device)
        self._as_states = device.graphs.wrap("draft_input", _as_states)
        self._first_inputs = device.graphs.wrap("draft_input", self._gather_first_inputs)
        self._next_inputs = device.graphs.wrap("draft_input", self._gather_next_inputs)
        self._ingest_inputs = device.graphs.wrap("draft_input", _gather_ingest_inputs)
        self._choose = device.graphs.wrap("draft", self._put_draft, self._lm_head)

    @classmethod
    def unsupported(cls, config: VllmConfig) -> Iterator[str]:
        speculation = config.speculative_config
        assert speculation is not None
        draft = _text_only(speculation.draft_model_config)
        if draft.is_hybrid or draft.is_moe:
            yield "a draft model with recurrent layers or experts"
        yield from (f"a draft model with {fault}" for fault in unsupported_in_model(draft))
        if draft.max_model_len < config.model_config.max_model_len:
            yield (
                "a draft model with a shorter context than the target's; "
                f"set --max-model-len {draft.max_model_len}"
            )
        if speculation.use_heterogeneous_vocab:
            yield "use_heterogeneous_vocab"
        yield from base.unsupported_tp_size(config)

    def states_of(self, input_ids: Tensor, aux_hidden_states: Tensor) -> Tensor:  # [B, W], [T, F]
        return self._as_states(input_ids)

    def prepare(self, aux_hidden_states: Tensor, beam_width: int) -> Tensor:  # [B, 1]
        return aux_hidden_states

    def propose(
        self, inputs: DraftInputs, blocks: BlockList, depth: int, noise: Noise | None
    ) -> Beams:
        beams, positions, input_batch = inputs.beams, inputs.positions, inputs.input_batch
        previous_ids = inputs.hidden_states
        for index, step in enumerate(self._steps[:depth]):
            gather, own = (self._next_inputs, step) if index else (self._first_inputs, previous_ids)
            tokens, layout = gather(beams.token_ids, positions, input_batch, blocks, own)
            hidden = self.decoder.forward(tokens, layout, blocks, None, len(tokens)).hidden_states
            beams = self.device.graphs.clone_output(
                self._choose(hidden, beams, step, positions, noise)
            )
        return beams

    def ingest(self, target: TargetPass) -> None:
        if not target.is_as_drafted:
            shifted = target.input_ids, target.states_before, target.layout
            inputs = *self._ingest_inputs(*shifted), target.blocks
            self.decoder.forward(*inputs, num_blocks=target.num_blocks)

    # What follows runs inside graphs.

    def _gather_first_inputs(
        self,
        token_ids: Tensor,  # [B, K, 1]
        positions: Tensor,  # [B] of each request's last token
        input_batch: InputBatch,
        blocks: BlockList,
        previous_ids: Tensor,  # [B, 1] the token before that
    ) -> tuple[Tensor, TokenLayout]:  # [B, 2]
        layout = self._lay_out(positions, input_batch, blocks, arange(2, positions))
        return torch.cat([previous_ids, at_depth(token_ids, 0)], 1), layout

    def _gather_next_inputs(
        self,
        token_ids: Tensor,
        positions: Tensor,
        input_batch: InputBatch,
        blocks: BlockList,
        step: Tensor,
    ) -> tuple[Tensor, TokenLayout]:  # as above, with a step of [1] -> [B, 1]
        return at_depth(token_ids, step), self._lay_out(positions, input_batch, blocks, step + 1)

    def _lay_out(
        self, positions: Tensor, input_batch: InputBatch, blocks: BlockList, steps: Tensor
    ) -> TokenLayout:  # as above, with the steps [W] from each request's position to its places
        places = positions.unsqueeze(1) + steps
        req_indices = arange(input_batch.num_reqs, positions).unsqueeze(1) + steps * 0
        # The cache has room for no more drafts than the request wants.
        is_real = steps < input_batch.query_lens.unsqueeze(1)
        tokens = req_indices.flatten(), places.flatten(), is_real.flatten()
        return _shifted(place_tokens(*tokens, input_batch, blocks, self.block_size))

    def _put_draft(
        self,
        hidden: Tensor,  # [B * W, H]
        beams: Beams,
        step: Tensor,  # [1]
        positions: Tensor,  # [B] of step 0
        noise: Noise | None,
    ) -> Beams:
        last = hidden.unflatten(0, (len(positions), -1))[:, -1]
        return put_drafts(beams, step, self._lm_head(last).unsqueeze(1), positions, noise)


def _as_states(input_ids: Tensor) -> Tensor:  # [B, W] -> [T, 1]
    return input_ids.flatten().unsqueeze(1).clone()


def _gather_ingest_inputs(
    input_ids: Tensor, previous_ids: Tensor, layout: TokenLayout
) -> tuple[Tensor, TokenLayout]:  # [B, W], [T, 1] -> [B, W]
    copies: Any = (None if each is None else each.clone() for each in layout)
    return previous_ids.view_as(input_ids).clone(), _shifted(TokenLayout(*copies))


def _shifted(layout: TokenLayout) -> TokenLayout:
    positions = (layout.positions - 1).clamp_min(0)
    return TokenLayout(layout.req_indices, positions, layout.cache_positions, layout.slot_mapping)


def _text_only(draft: ModelConfig) -> ModelConfig:
    """A draft model is shown no image."""
    draft = copy(draft)
    if draft.multimodal_config is not None:
        draft.multimodal_config = replace(draft.multimodal_config, language_model_only=True)
    return draft
