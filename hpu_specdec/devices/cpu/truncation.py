"""The search for top-k's and top-p's cut-off, with each trial fused as a graph compiler would."""

import numba
import numpy as np
from torch import Tensor

from hpu_specdec.devices.cpu.kernels import kernel, operator

_MATRIX = numba.float32[:, ::1]
# The bits of positive floats are ordered as the floats are.
_SMALLEST = int(np.float32(2.0**-32).view(np.int32))
_BITS = 6 + 23


@kernel(_MATRIX, _MATRIX, _MATRIX, _MATRIX)
def _search(gaps: np.ndarray, masses: np.ndarray, needed: np.ndarray, out: np.ndarray) -> None:
    for row in numba.prange(len(gaps)):
        edge = _SMALLEST
        for bit in range(_BITS - 1, -1, -1):
            trial, below = np.int32(edge + (1 << bit)).view(np.float32), np.float32(0)
            for i in range(gaps.shape[1]):
                mass = masses[row, i]
                below += mass if gaps[row, i] < trial else np.float32(0)
            if below < needed[row, 0]:
                edge += 1 << bit
        out[row, 0] = np.int32(edge).view(np.float32)


@operator("cutoff(Tensor gaps, Tensor masses, Tensor needed) -> Tensor")
def cutoff(gaps: Tensor, masses: Tensor, needed: Tensor) -> Tensor:  # [T, V] twice, [T, 1]
    out = needed.new_empty(needed.shape)
    _search(*(tensor.contiguous().numpy() for tensor in (gaps, masses, needed, out)))
    return out
