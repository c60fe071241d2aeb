"""Snapshots of a request's recurrent state, from which a hit in the prefix cache can go on."""

from typing import Any

import torch
from torch import Tensor, nn

from hpu_specdec.devices import Device
from hpu_specdec.models.recurrent.states import Recurrence, padded, reserve_tables


class Snapshots(nn.Module):
    """These are tables of their own, since a graph may not read and write the same large one."""

    def __init__(self, recurrence: Recurrence, count: int, device: Device) -> None:
        super().__init__()
        self._device, self._recurrence = device, recurrence
        self._layers: Any = nn.ModuleList(recurrence.layers)
        self._tables: Any = nn.ModuleList(nn.Module() for _ in self._layers)
        layer = recurrence.layers[0]
        history = len(layer.conv_weight) - 1, layer.conv_weight.shape[1]
        shapes = {"states": layer.states.shape[1:], "histories": torch.Size(history)}
        size = 4 * count * len(self._layers) * sum(shape.numel() for shape in shapes.values())
        if size > (free := device.free_memory()):
            raise ValueError(
                f"Snapshots of the recurrent state would take {size >> 20} MiB, and only "
                f"{free >> 20} are free; lower the setting snapshot_mb."
            )
        reserve_tables(self._tables, count, shapes, device)
        self._save = device.graphs.wrap("slots", self._copy_out, self)
        self._restore = device.graphs.wrap("slots", self._copy_in, self)

    def save(self, slot: int, snapshot: int) -> None:
        self._save(self._device.upload(torch.tensor([slot, snapshot], dtype=torch.int32)))

    def restore(self, slot: int, snapshot: int) -> None:
        self._restore(self._device.upload(torch.tensor([slot, snapshot], dtype=torch.int32)))

    # What follows runs inside graphs. `indices`, [2], holds a slot and a snapshot.

    def _copy_out(self, indices: Tensor) -> None:
        slot, snapshot = indices.split(1)
        num_committed = self._recurrence.num_committed.index_select(0, slot)
        is_fresh = slot.view(1, 1, 1) < 0  # No state that is saved is at position 0.
        for layer, tables in zip(self._layers, self._tables, strict=True):
            state, history = layer.gather_state(slot, num_committed, is_fresh)
            tables.states.index_copy_(0, snapshot.long(), state)
            tables.histories.index_copy_(0, snapshot.long(), history)

    def _copy_in(self, indices: Tensor) -> None:
        slot, snapshot = indices.split(1)
        self._recurrence.num_committed.index_copy_(0, slot.long(), slot * 0)
        for layer, tables in zip(self._layers, self._tables, strict=True):
            history = tables.histories.index_select(0, snapshot)
            layer.inputs.index_copy_(0, slot.long(), padded(history, layer.inputs))
            layer.states.index_copy_(0, slot.long(), tables.states.index_select(0, snapshot))
