"""The search for top-k's and top-p's cut-off, with each trial fused as a graph compiler would."""

from typing import Any

import numpy as np
from torch import Tensor

from hpu_specdec.devices.cpu.kernels import empty, launch
from hpu_specdec.devices.cpu.loops.compiling import MATRIX, kernel, share, unpack

# The bits of positive floats are ordered as the floats are.
_SMALLEST = int(np.float32(2.0**-32).view(np.int32))
_BITS = 6 + 23


@kernel
def _search(arguments: Any, thread: int, threads: int) -> None:
    gaps, masses, needed, out = unpack(arguments, (MATRIX, MATRIX, MATRIX, MATRIX))
    for row in share(len(gaps), thread, threads):
        edge = _SMALLEST
        for bit in range(_BITS - 1, -1, -1):
            trial, below = np.int32(edge + (1 << bit)).view(np.float32), np.float32(0)
            for i in range(gaps.shape[1]):
                mass = masses[row, i]
                below += mass if gaps[row, i] < trial else np.float32(0)
            if below < needed[row, 0]:
                edge += 1 << bit
        out[row, 0] = np.int32(edge).view(np.float32)


def cutoff(gaps: Tensor, masses: Tensor, needed: Tensor) -> Tensor:  # [T, V] twice, [T, 1]
    out, inputs = empty(*needed.shape), (each.contiguous() for each in (gaps, masses, needed))
    launch(_search, _BITS * gaps.numel(), *inputs, out)
    return out
