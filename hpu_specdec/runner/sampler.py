"""From the target's final states to its tokens."""

from typing import Any

from torch import Tensor

from hpu_specdec.devices import Device
from hpu_specdec.ops.sampling import greedy, sample
from hpu_specdec.runner.batches import Batch
from hpu_specdec.runner.slots import SlotTables


class Sampler:
    """A token depends on the logits, the seed and the position, and on nothing else."""

    def __init__(self, model: Any, tables: SlotTables, device: Device) -> None:
        self._model = model
        self._tables = tables
        self._logits = device.graph("head", model.compute_logits, model.lm_head)
        self._choose = device.graph("sampler", self._choose_tokens, tables)

    def __call__(
        self,
        final: Tensor,  # [B * w, H]
        positions: Tensor,  # [B * w]
        batch: Batch,
    ) -> Tensor:  # [B, w]
        logits = self._logits(final)
        if not batch.members:  # Warm-up must reach both variants.
            self._choose(logits, positions, batch.rows, True)
        noisy = any(row.request.params.temperature > 0 for row in batch.members)
        return self._choose(logits, positions, batch.rows, noisy)

    def _choose_tokens(
        self,
        logits: Tensor,  # [B * w, V]
        positions: Tensor,  # [B * w]
        rows: Tensor,  # [3, B]
        noisy: bool,
    ) -> Tensor:  # [B, w]
        by_row = positions.view(rows.shape[1], -1)
        if not noisy:
            return greedy(logits).view_as(by_row)
        slots = rows[0].unsqueeze(1).expand_as(by_row).flatten()
        temperatures = self._tables.temperatures.index_select(0, slots)
        seeds = self._tables.seeds.index_select(0, slots)
        return sample(logits, temperatures, seeds, positions).view_as(by_row)
