"""LoRA in one kernel, which reads only each token's own adapter."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from hpu_specdec.devices.cpu.kernels import as_rows, launch
from hpu_specdec.devices.cpu.loops.compiling import (
    MATRIX,
    inlined,
    kernel,
    matrix_on_stack,
    share,
    unpack,
)
from hpu_specdec.devices.cpu.loops.vectors import READ_ONCE, prefetch
from hpu_specdec.ops import layers

_MASK = numba.uint8[:, ::1]
_ROWS_AHEAD = 2


@inlined
def _ask_for(row: Any) -> None:
    for offset in range(0, 4 * len(row), 64):
        prefetch(row.ctypes.data + offset, READ_ONCE)


@kernel
def _add_update(arguments: Any, thread: int, threads: int) -> None:
    out, inputs, mask, first, second = unpack(arguments, (MATRIX, MATRIX, _MASK, MATRIX, MATRIX))
    update = matrix_on_stack(1, second.shape[1])[0]
    for token in share(len(out), thread, threads):
        own, into = inputs[token], out[token]
        update[:] = 0
        # Each matrix is too short for the processor to learn to read ahead in it.
        asked, waiting = 0, 0
        for row in range(len(first)):
            while waiting < _ROWS_AHEAD and asked < len(first):
                if mask[token, asked]:
                    _ask_for(first[asked])
                    _ask_for(second[asked])
                    waiting += 1
                asked += 1
            if mask[token, row]:
                down, up, factor = first[row], second[row], np.float32(0)
                for i in range(len(down)):
                    factor += own[i] * down[i]
                for i in range(len(up)):
                    update[i] += factor * up[i]
                waiting -= 1
        for i in range(len(update)):
            into[i] += update[i]


def add_lora(
    output: Tensor, inputs: Tensor, mask: Tensor, matrices: list[tuple[Tensor, Tensor]]
) -> Tensor:  # as in `ops.layers`
    if not output.dtype == inputs.dtype == torch.float32:
        return layers.add_lora(output, inputs, mask, matrices)
    parts = (output := output.contiguous()).split([b.shape[1] for _, b in matrices], 1)
    for part, (a, b) in zip(parts, matrices, strict=True):
        work = (len(inputs) - 1) * (a.numel() + b.numel())
        launch(_add_update, work, part, as_rows(inputs), as_rows(mask), a, b)
    return output
