"""Compiling small loops with Numba, and launching them without Python in between.

A launch is a row of integers: the kernel's address, whether the threads share it, and then its
arguments. So a whole layer is a table of launches, which `programs.py` records and replays.
"""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol

import numba
import numpy as np
import torch
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from torch import Tensor

from hpu_specdec.config.numba_cache import compile_with_cache
from hpu_specdec.devices.cpu import container

# PyTorch's threads are OpenMP's. A second pool would spin against them.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

# These are the types that `unpack` takes. None arrives as an array without rows. A matrix whose
# rows lie apart, such as the queries within a fused projection, arrives as wide as its stride.
FLOATS, MATRIX = numba.float32[::1], numba.float32[:, ::1]
INTS, LONGS = numba.int32[::1], numba.int64[::1]
INT, FLOAT = numba.int64, numba.float32

Argument = Tensor | int | float | None
HEADER_WORDS, ARGUMENT_WORDS = 2, 3
_MIN_SHARED_WORK = 2**15  # With fewer operations, waking a thread costs more than it saves.
_KERNEL = numba.void(numba.types.CPointer(numba.int64), numba.int64, numba.int64)


class Recorder(Protocol):
    def allocated(self, tensor: Tensor) -> None: ...

    def launched(self, words: list[int], arguments: Sequence[Argument]) -> None: ...


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
recordable: set[Any] = set()  # the operators that do nothing but allocate and launch


def _start_pool() -> None:
    """Starting Numba's pool sets OpenMP to every core, whatever OMP_NUM_THREADS has said."""
    threads = torch.get_num_threads()
    if not os.environ.get("OMP_NUM_THREADS"):
        threads = min(threads, container.num_cores())
    numba.get_num_threads()
    # After `torch.set_num_threads`, fused attention would be many times slower.
    with suppress(OSError):
        openmp = ctypes.CDLL("libgomp.so.1")
        openmp.omp_set_num_threads(threads)
        # MKL would start threads anew for each product within fused attention's own threads.
        openmp.omp_set_max_active_levels(1)


_start_pool()
_library = torch.library.Library("hpu_specdec", "FRAGMENT")


def kernel(function: Callable[[Any, int, int], None]) -> Any:
    """Compile a function of a launch's arguments, its thread's number and the number of threads."""
    # Each variant gets a cache file of its own, since processes may write theirs at one time.
    function.__qualname__ += "".join(f"-{c.cell_contents}" for c in function.__closure__ or ())
    # Reordering sums lets them vectorise. The other fast-math flags would assume away NaN.
    flags = {"reassoc", "contract"}
    return compile_with_cache(numba.cfunc, _KERNEL, fastmath=flags, error_model="numpy")(function)


def operator(schema: str, *other_keys: str, is_recordable: bool = True) -> Callable[..., Any]:
    """Make a function an operator, which a trace can hold."""

    def register(function: Callable[..., Any]) -> Any:
        name = _library.define(schema)
        for key in ("CPU", *other_keys):
            _library.impl(name, function, key)
        made = getattr(torch.ops.hpu_specdec, name).default
        if is_recordable:
            recordable.add(made)
        return made

    return register


def empty(*shape: int) -> Tensor:
    """Allocate a kernel's output, in float32."""
    tensor = torch.empty(shape, dtype=torch.float32)
    if (recording := recorder.get()) is not None:
        recording.allocated(tensor)
    return tensor


def as_rows(tensor: Tensor) -> Tensor:  # [T, ...] -> [T, X] with no gap within a row
    matrix = tensor if tensor.dim() == 2 else tensor.flatten(1)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def launch(compiled: Any, work: int, *arguments: Argument) -> None:
    """Run a kernel, or record it. Its tensors are contiguous vectors, or come from `as_rows`."""
    words = [compiled.address, work >= _MIN_SHARED_WORK]
    for each in arguments:
        if isinstance(each, Tensor):
            shape = each.shape
            words += each.data_ptr(), shape[0], each.stride(0) if shape[0] > 1 else shape[-1]
        elif isinstance(each, float):
            words += *struct.unpack("q", struct.pack("d", each)), 0, 0
        else:
            words += each or 0, 0, 0
    if (recording := recorder.get()) is not None:
        recording.launched(words, arguments)
    else:
        run(np.array([words], np.int64), torch.get_num_threads())


@intrinsic
def unpack(_: Any, arguments: Any, kinds: Any) -> Any:
    """Within a kernel, give its arguments the types in the tuple `kinds`."""
    result = numba.types.Tuple([kind.instance_type for kind in kinds])

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def argument(index: int, kind: Any) -> Any:
            places = range(index * ARGUMENT_WORDS, (index + 1) * ARGUMENT_WORDS)
            first, *shape = (builder.load(cgutils.gep(builder, values[0], n)) for n in places)
            if kind == INT:
                return first
            if kind == FLOAT:
                double = builder.bitcast(first, context.get_value_type(numba.float64))
                return context.cast(builder, double, numba.float64, kind)
            array = context.make_array(kind)(context, builder)
            size = shape[0].type(kind.dtype.bitwidth // 8)
            strides = [builder.mul(shape[1], size), size][-kind.ndim :]
            data = builder.inttoptr(first, array.data.type)
            populate_array(array, data, shape[: kind.ndim], strides, size, meminfo=None)
            return array._getvalue()

        return context.make_tuple(builder, result, [argument(*each) for each in enumerate(result)])

    return result(arguments, kinds), generate


@numba.njit(inline="always")
def share(size: int, thread: int, threads: int) -> Any:
    """Within a kernel, this thread's part of `range(size)`."""
    return range(size * thread // threads, size * (thread + 1) // threads)


@intrinsic
def _call(_: Any, *types: Any) -> Any:
    """Call the kernel at an address with the address of its arguments, its thread and all."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, *rest = cgutils.unpack_tuple(builder, values[0])
        function = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [each.type for each in rest])
        builder.call(builder.inttoptr(address, function.as_pointer()), rest)

    return numba.void(numba.types.UniTuple(numba.int64, 4)), generate


@compile_with_cache(numba.njit, numba.void(numba.int64[:, ::1], numba.int64), parallel=True)
def run(launches: np.ndarray, threads: int) -> None:
    for index in range(len(launches)):
        address, arguments = launches[index, 0], launches[index, HEADER_WORDS:].ctypes.data
        if launches[index, 1] and threads > 1:
            for thread in numba.prange(threads):
                _call(address, np.int64(arguments), np.int64(thread), threads)
        else:
            _call(address, np.int64(arguments), np.int64(0), np.int64(1))


def match_threads() -> None:
    numba.set_num_threads(min(torch.get_num_threads(), numba.get_num_threads()))
