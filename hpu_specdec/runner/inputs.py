"""Making the target's inputs on the device, which alone knows where each request stands."""

import torch
from torch import Tensor

from hpu_specdec.devices import Device
from hpu_specdec.ops.input_batch import BlockList, InputBatch, split_upload
from hpu_specdec.ops.layout import lay_out_tokens
from hpu_specdec.runner.batch import Batch, ModelInput
from hpu_specdec.runner.states.slot_tables import SlotTables


class InputBuilder:
    def __init__(self, tables: SlotTables, block_size: int, device: Device) -> None:
        self._tables, self._block_size, self._device = tables, block_size, device
        self._decode = device.graphs.wrap("inputs", self._gather_decode, tables)
        self._prefill = device.graphs.wrap("inputs", self._gather_prefill, tables)

    def for_decode(self, batch: Batch) -> ModelInput:
        """Each request has one token, which is the one that it sampled last."""
        return self._decode(batch.upload, batch.num_reqs)

    def for_prefill(self, batch: Batch) -> ModelInput:
        chunks = (r.state.prefill_token_ids[r.start : r.end] for r in batch.requests)
        token_ids = [token for chunk in chunks for token in chunk]
        token_ids += [0] * (batch.shape.query_len - len(token_ids))
        input_ids = self._device.upload(torch.tensor([token_ids], dtype=torch.int32))
        inputs = self._prefill(batch.upload, batch.num_reqs, input_ids)
        # The start of a lone prompt has no context, and needs neither blocks nor a mask.
        first = batch.requests[0]
        is_lone_start = batch.num_reqs == 1 and first.start == 0 and not first.state.spans
        is_lone_start &= not self._device.kernels.paged  # Those kernels read only blocks.
        return inputs._replace(blocks=None) if is_lone_start else inputs

    # What follows runs inside graphs.

    def gather(self, input_batch: InputBatch, blocks: BlockList, input_ids: Tensor) -> ModelInput:
        """Put each request's `input_ids`, of [B, W] or [1, T], after its computed tokens."""
        tables, slots = self._tables, input_batch.slots
        starts = tables.num_computed_tokens.index_select(0, slots)
        layout = lay_out_tokens(input_batch, starts, blocks, input_ids.numel(), self._block_size)
        # Commit needs these, but a Gaudi may copy a whole table that one graph reads and writes.
        table = tables.previous_hidden_states
        previous = None if table is None else table.index_select(0, slots)
        inputs = ModelInput(input_ids.clone(), layout, blocks, input_batch, previous)
        return self.with_mrope(inputs)

    def with_mrope(self, inputs: ModelInput) -> ModelInput:
        """An image has fewer positions in M-RoPE than tokens, which shifts all after it."""
        if (table := self._tables.mrope_deltas) is None:
            return inputs
        slots = inputs.input_batch.slots.index_select(0, inputs.layout.req_indices)
        positions = inputs.layout.positions + table.index_select(0, slots)
        return inputs._replace(mrope_positions=positions.clamp_min(0))  # Padding is at position 0.

    def _gather_decode(self, upload: Tensor, num_reqs: int) -> ModelInput:  # [8, B + N]
        input_batch, blocks = split_upload(upload, num_reqs)
        return self.gather(input_batch, blocks, self._tables.last_tokens(input_batch).unsqueeze(1))

    def _gather_prefill(self, upload: Tensor, num_reqs: int, input_ids: Tensor) -> ModelInput:
        return self.gather(*split_upload(upload, num_reqs), input_ids)  # [8, B + N], [1, T]
