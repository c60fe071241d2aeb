"""Compiling small loops with Numba, and making them operators that a trace can hold."""

from collections.abc import Callable
from typing import Any

import numba
import torch
from torch import Tensor

# PyTorch's threads are OpenMP's. A second pool would spin against them.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
# Starting Numba's pool sets OpenMP to this many threads, whatever OMP_NUM_THREADS has said. Putting
# that right afterwards, with `torch.set_num_threads`, makes fused attention many times slower.
numba.config.NUMBA_NUM_THREADS = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)

_library = torch.library.Library("hpu_specdec", "FRAGMENT")


def kernel(*argument_types: Any) -> Any:
    # Reordering sums lets them vectorise. The other fast-math flags would assume away NaN.
    flags = {"reassoc", "contract"}
    return numba.njit(numba.void(*argument_types), parallel=True, fastmath=flags, cache=True)


def operator(
    schema: str, dispatch_key: str = "CPU"
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        name = _library.define(schema)
        _library.impl(name, function, dispatch_key)
        return getattr(torch.ops.hpu_specdec, name)

    return register


def match_threads() -> None:
    numba.set_num_threads(min(torch.get_num_threads(), numba.get_num_threads()))
