"""Deciding which of a request's drafts are accepted."""

import torch
from torch import Tensor, nn
from vllm.config import SpeculativeConfig

from hpu_specdec.devices import Device
from hpu_specdec.ops.finite import mark_failures
from hpu_specdec.ops.layout import arange, take
from hpu_specdec.ops.sample.sampling import accept_synthetic
from hpu_specdec.ops.trees import accepted_path
from hpu_specdec.runner.sample.slices import SamplerInput, SamplerOutput
from hpu_specdec.runner.states.slot_tables import SlotTables


class Acceptance(nn.Module):
    """It runs within the graph that chooses the tokens."""

    rates: Tensor | None  # [k] of synthetic acceptance

    def __init__(
        self, tables: SlotTables, config: SpeculativeConfig | None, device: Device
    ) -> None:
        super().__init__()
        self.tables = tables
        rates = None if config is None else config.synthetic_acceptance_rates
        self.register_buffer("rates", device.upload(torch.tensor(rates).float()) if rates else None)

    def forward(
        self,
        inputs: SamplerInput,
        sampled: Tensor,  # [T]
        are_finite: Tensor,  # [T] bool, of the logits
    ) -> SamplerOutput:
        input_ids, positions = inputs.input_ids, inputs.positions
        input_batch, tree = inputs.input_batch, inputs.tree
        # No draft equals a mark, so a path ends at one. That of a rejected draft is dropped.
        sampled = mark_failures(sampled, are_finite, positions).view_as(input_ids)
        if tree is None:
            return SamplerOutput(sampled, input_batch.query_lens.clone(), sampled * 0)
        length = min(input_ids.shape[1], self.tables.sampled_token_ids.shape[1])
        if self.rates is not None:
            seeds = self.tables.seeds.index_select(0, input_batch.slots)
            draws = self.rates[: length - 1], seeds, positions.view_as(sampled)[:, 0]
            accepted = accept_synthetic(input_ids, sampled, input_batch.query_lens, *draws)
            chain = arange(length, sampled)
            return SamplerOutput(*accepted, sampled * 0 + chain)
        path, num_committed = accepted_path(
            input_ids, sampled, tree, input_batch.query_lens, length
        )
        return SamplerOutput(take(sampled, path), num_committed, path)
