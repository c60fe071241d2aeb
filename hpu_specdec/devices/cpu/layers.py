"""One kernel for each small layer, since at few tokens an operator costs more than its sums."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpu_specdec.devices.cpu.kernels import as_rows, empty, launch
from hpu_specdec.devices.cpu.loops.compiling import (
    FLOAT,
    FLOATS,
    INTS,
    MATRIX,
    kernel,
    share,
    unpack,
)
from hpu_specdec.devices.cpu.operators.elementwise import sigmoid
from hpu_specdec.devices.layers import RMSNorm, Rotary
from hpu_specdec.ops.experts import activate


@kernel
def _normalise(arguments: Any, thread: int, threads: int) -> None:
    values, weight, out, eps = unpack(arguments, (MATRIX, FLOATS, MATRIX, FLOAT))
    for token in share(len(out), thread, threads):
        for start in range(0, out.shape[1], len(weight)):
            own, into, squares = values[token, start:], out[token, start:], np.float32(0)
            for i in range(len(weight)):
                squares += own[i] * own[i]
            scale = np.float32(1) / np.sqrt(squares / np.float32(len(weight)) + eps)
            for i in range(len(weight)):
                into[i] = own[i] * scale * weight[i]


def _rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:  # [T, ..., H], [H]
    out = empty(*values.shape)
    launch(_normalise, out.numel(), as_rows(values), weight, as_rows(out), eps)
    return out


class FusedRMSNorm(RMSNorm):
    def __init__(self, plain: RMSNorm) -> None:
        super().__init__(len(plain.weight), plain.eps)
        self.weight = plain.weight

    def normalise(self, values: Tensor) -> Tensor:  # [T, ..., H] -> the same
        if values.dtype == self.weight.dtype == torch.float32:
            return _rms_norm(values, self.weight, self.eps)
        return super().normalise(values)


@kernel
def _turn(arguments: Any, thread: int, threads: int) -> None:
    values, positions, table, out = unpack(arguments, (MATRIX, INTS, MATRIX, MATRIX))
    half = table.shape[1] // 4
    for token in share(len(out), thread, threads):
        angles = table[min(positions[token], len(table) - 1)]
        cos, sin = angles[:half], angles[3 * half :]
        for start in range(0, out.shape[1], 2 * half):
            first, second = values[token, start:], values[token, start + half :]
            low, high = out[token, start:], out[token, start + half :]
            for i in range(half):
                low[i] = first[i] * cos[i] - second[i] * sin[i]
                high[i] = second[i] * cos[i] + first[i] * sin[i]


def _rotate(values: Tensor, positions: Tensor, table: Tensor) -> Tensor:  # as in `Rotary`
    out, positions = empty(*values.shape), positions.int().contiguous()
    launch(_turn, out.numel(), as_rows(values), positions, as_rows(table), as_rows(out))
    return out


class FusedRotary(Rotary):
    def __init__(self, plain: Rotary) -> None:
        nn.Module.__init__(self)
        self.register_buffer("table", plain.table, persistent=False)

    def turn(self, positions: Tensor, *projections: Tensor) -> tuple[Tensor, ...]:  # as above
        if projections[0].dtype == self.table.dtype == torch.float32:
            return tuple(_rotate(each, positions, self.table) for each in projections)
        return super().turn(positions, *projections)


@kernel
def _gate(arguments: Any, thread: int, threads: int) -> None:
    values, out = unpack(arguments, (MATRIX, MATRIX))
    for token in share(len(out), thread, threads):
        gates, ups, into = values[token], values[token, out.shape[1] :], out[token]
        for i in range(len(into)):
            into[i] = gates[i] * sigmoid(gates[i]) * ups[i]


def _silu_and_mul(values: Tensor) -> Tensor:  # [T, 2 * I] -> [T, I]
    out = empty(len(values), values.shape[1] // 2)
    launch(_gate, 4 * out.numel(), as_rows(values), out)
    return out


class FusedSiluAndMul(nn.Module):
    def forward(self, values: Tensor) -> Tensor:  # [T, 2 * I] -> [T, I]
        return _silu_and_mul(values) if values.dtype == torch.float32 else activate(values, "silu")
