"""Whether a table keeps its values between the graph that reads it and the one that writes it.

Intel's bridge may use the memory of a graph's input for what that graph computes. Recurrent states
and the sampler's counts would then be overwritten without an error.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpu_specdec.devices import Device

_SHAPE = 64, 8192  # 2 MiB, which is about one layer's recurrent state for one request
_ROUNDS = 3


def check_table(device: Device) -> tuple[str, dict[str, float]]:
    expected = torch.randint(-99, 99, _SHAPE).float()  # Sums of whole numbers are exact.
    state: Any = nn.Module()
    state.register_buffer("table", expected.clone())
    device.load_module(state)
    read = device.graphs.wrap("doctor", partial(_read, state), state)
    write = device.graphs.wrap("doctor", partial(_write, state), state)
    for _ in range(device.graphs.warm_up_runs + _ROUNDS):
        rows = torch.randperm(len(expected))[:4]
        uploaded = device.upload(rows.int())
        write(uploaded, read(uploaded)[0])
        expected[rows] += 1
    if wrong := int((device.read(state.table)() != expected).sum()):
        raise AssertionError(
            f"{wrong:,} of its values were overwritten; set PT_HPU_ENABLE_SYNAPSE_INPUT_REUSE=0"
        )
    return "it keeps its values", {}


def _read(state: Any, rows: Tensor) -> tuple[Tensor, Tensor]:  # [R] -> [R, X], [N, X]
    """The second result is the table's last use, and has its size, so it would fit its memory."""
    return state.table.index_select(0, rows) + 1, state.table * 2 + 1


def _write(state: Any, rows: Tensor, values: Tensor) -> None:  # [R], [R, X]
    state.table.index_copy_(0, rows.long(), values)
