"""M-RoPE, for layers that know only one position for each token.

A token has three positions, and each frequency follows one of them. In text they are equal. For a
prefill with images we write each token's angles into a spare row at the end of the rotary table,
and give the layers that row for its position.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.config.images import takes_images
from hpu_specdec.devices import Device
from hpu_specdec.devices.layers import Rotary
from hpu_specdec.ops.layout import arange, operand


def spare_rotary_rows(config: VllmConfig) -> int:
    model = config.model_config
    longest = min(config.scheduler_config.max_num_batched_tokens, model.max_model_len)
    return longest if takes_images(model) and model.uses_mrope else 0


class MRope(nn.Module):
    axes: Tensor  # [D] which of the three positions each column of the table follows

    def __init__(self, language_model: nn.Module, config: VllmConfig, device: Device) -> None:
        super().__init__()
        [self.rotary] = (each for each in language_model.modules() if isinstance(each, Rotary))
        rope: Any = config.model_config.hf_text_config.rope_parameters
        sections = torch.tensor(rope["mrope_section"])
        axes = torch.arange(3).repeat_interleave(sections)
        if rope.get("mrope_interleaved"):
            columns = torch.arange(len(axes))
            axes = torch.where(columns // 3 < sections[columns % 3], columns % 3, 0)
        self.register_buffer("axes", device.upload(axes.repeat(2).int()))
        self._device, self._first_row = device, len(self.rotary.table) - spare_rotary_rows(config)
        # One graph reads and another writes, since a Gaudi may copy a table that one does both to.
        self._read = device.graphs.wrap("mrope", self._read_angles, self)
        self._write = device.graphs.wrap("mrope", self._write_angles, self)

    def rows_for(self, positions: Tensor) -> Tensor:  # [3, T] on the host -> [T] on the device
        return self._write(self._read(self._device.upload(positions)))

    # What follows runs inside graphs.

    def _read_angles(self, positions: Tensor) -> Tensor:  # [3, T] -> [T, 2, D]
        time, height, width = (self.rotary.table.index_select(0, row) for row in positions.unbind())
        return torch.where(self.axes == 0, time, torch.where(self.axes == 1, height, width))

    def _write_angles(self, angles: Tensor) -> Tensor:  # [T, 2, D] -> [T]
        rows = arange(angles.shape[0], angles) + operand(self._first_row, angles)
        self.rotary.table.index_copy_(0, rows.long(), angles)
        return rows
