"""Keeping weights in huge pages. With small ones, a pass waits for the processor's page tables."""

import math
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# NumPy asks the kernel for huge pages for a large array. Most weights are too small for one of
# their own, so they share such arrays, each of which is freed with the last weight in it.
_ARRAY_BYTES = 2**26
_ALIGNMENT = 64


class _Arena:
    def __init__(self) -> None:
        self._array: Callable[[], np.ndarray | None] = lambda: None
        self._used, self._lock = 0, threading.Lock()  # A hot swap is staged in another thread.

    def take(self, size: int) -> np.ndarray:
        with self._lock:
            array = self._array()
            if array is None or self._used + size + _ALIGNMENT > len(array):
                array = np.empty(max(size + _ALIGNMENT, _ARRAY_BYTES), np.uint8)
                self._array, self._used = weakref.ref(array), 0
            start = self._used + -(array.ctypes.data + self._used) % _ALIGNMENT
            self._used = start + size
        return array[start : start + size]


_arena = _Arena()


def in_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate a tensor, whose contents are undefined."""
    return torch.from_numpy(_arena.take(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)
