"""Compiling small loops with Numba, and launching them without Python in between.

A launch is a list of words: its length, the kernel's address, whether the threads share it, and
then its arguments. A table of launches runs in one call, within one of OpenMP's parallel regions.
Each word of a table has a value, and the number of an address that the caller adds to it.
"""

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numba
import numpy as np
import torch
from llvmlite import binding
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from torch import Tensor

from hpu_specdec.config.numba_cache import compile_with_cache
from hpu_specdec.devices.cpu import container

# These are the types that `unpack` takes. None arrives as an array without rows. A matrix whose
# rows lie apart, such as the queries within a fused projection, arrives as wide as its stride.
FLOATS, MATRIX = numba.float32[::1], numba.float32[:, ::1]
INTS, LONGS = numba.int32[::1], numba.int64[::1]
INT, FLOAT = numba.int64, numba.float32

SOURCE_BITS = 16  # the low bits of a table's word, which number the address to add
_HEADER_WORDS = 3
_ALL_THREADS = 0  # as OpenMP takes it
_MOST_SPINS = 1000  # After so many, the other threads may be waiting for this one's core.
_MIN_SHARED_WORK = 2**15  # With fewer operations, waiting for a thread costs more than it saves.
# A kernel raises nothing and allocates nothing, so it need not count references either.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_WORDS = numba.types.CPointer(numba.int64)
_KERNEL = numba.void(_WORDS, numba.int64, numba.int64)


class Address(NamedTuple):
    """An argument that arrives as an `INT`: where a tensor of any shape starts."""

    tensor: Tensor


Argument = Tensor | Address | int | float | None
Launch = list[int | Tensor]  # A tensor stands for its address.


class Recorder(Protocol):
    is_running: bool  # whether a launch also runs

    def allocated(self, tensor: Tensor) -> None: ...

    def launched(self, launch: Launch) -> None: ...


_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)

# We use PyTorch's own threads, since a second pool would spin against them.
_openmp = ctypes.CDLL(torch._C.__file__)
if not os.environ.get("OMP_NUM_THREADS"):
    # After `torch.set_num_threads`, fused attention would be many times slower.
    _openmp.omp_set_num_threads(min(torch.get_num_threads(), container.num_cores()))
# MKL would start threads anew for each product within fused attention's own threads.
_openmp.omp_set_max_active_levels(1)
_openmp.GOMP_parallel.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2

_arrivals, _running = ctypes.c_int64(), threading.Lock()  # as in `_wait_for_threads`
_is_out_of_range = ctypes.c_int64()
OUT_OF_RANGE = ctypes.addressof(_is_out_of_range)  # A kernel reports a bad index here.


def kernel(function: Callable[[Any, int, int], None], reorders: bool = True) -> Any:
    """Compile a function of a launch's arguments, its thread's number and the number of threads."""
    # Each variant gets a cache file of its own, since processes may write theirs at one time.
    function.__qualname__ += "".join(f"-{c.cell_contents}" for c in function.__closure__ or ())
    # Reordering sums lets them vectorise. The other fast-math flags would assume away NaN.
    flags = {"reassoc", "contract"} if reorders else False
    return compile_with_cache(numba.cfunc, _KERNEL, fastmath=flags, **_OPTIONS)(function)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate a kernel's output."""
    if (recording := _recorder.get()) is None:
        return torch.empty(shape, dtype=dtype)
    with torch._C._DisableTorchDispatch():
        tensor = (torch.empty if recording.is_running else torch.zeros)(shape, dtype=dtype)
    recording.allocated(tensor)
    return tensor


def as_rows(tensor: Tensor) -> Tensor:  # [T, ...] -> [T, X] with no gap within a row
    matrix = tensor if tensor.dim() == 2 else tensor.flatten(1)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def float_bits(value: float) -> int:
    return struct.unpack("i", ctypes.c_float(value))[0]


def launch(compiled: Any, work: int, *arguments: Argument) -> None:
    """Run a kernel. Its tensors are contiguous vectors, or come from `as_rows`."""
    words: Launch = []
    for each in arguments:
        if isinstance(each, Tensor):
            shape = each.shape
            words += each, shape[0], each.stride(0) if shape[0] > 1 else shape[-1]
        elif each is None:
            words += 0, 0, 0
        elif isinstance(each, float):
            words.append(float_bits(each))
        else:
            words.append(each.tensor if isinstance(each, Address) else each)
    launch_words(compiled, work >= _MIN_SHARED_WORK, words)


@contextmanager
def recorded_by(recording: Recorder) -> Iterator[None]:
    token = _recorder.set(recording)
    try:
        yield
    finally:
        _recorder.reset(token)


def without_launches() -> AbstractContextManager[None]:
    """Within this, no kernel runs, and the outputs of each are zeros."""
    return recorded_by(SimpleNamespace(is_running=False, allocated=id, launched=id))


def launch_words(compiled: Any, is_shared: bool, arguments: Launch) -> None:
    words = [_HEADER_WORDS + len(arguments), compiled.address, is_shared, *arguments]
    if (recording := _recorder.get()) is not None:
        recording.launched(words)
    if recording is None or recording.is_running:
        values = [each.data_ptr() if isinstance(each, Tensor) else each for each in words]
        table = np.array([len(words), *values, 0]) << SOURCE_BITS
        run([table.ctypes.data], is_shared)


def run(addresses: Sequence[int], is_shared: bool) -> None:
    """Run the table at the first address. Its words refer to the others."""
    packed = struct.pack(f"{len(addresses)}q", *addresses)
    with _running:
        _arrivals.value = 0
        _openmp.GOMP_parallel(_enter.address, packed, _ALL_THREADS if is_shared else 1, 0)
    if _is_out_of_range.value:
        _is_out_of_range.value = 0
        raise IndexError("An index is out of range.")


# What follows runs inside kernels.

inlined = numba.njit(forceinline=True, **_OPTIONS)  # for a kernel's small helpers


@intrinsic
def unpack(_: Any, arguments: Any, kinds: Any) -> Any:
    """Give a kernel's arguments the types in the tuple `kinds`."""
    result = numba.types.Tuple([kind.instance_type for kind in kinds])

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        words = (builder.load(cgutils.gep(builder, values[0], n)) for n in range(3 * len(kinds)))

        def argument(kind: Any) -> Any:
            first = next(words)
            if kind == INT:
                return first
            if kind == FLOAT:
                bits = builder.trunc(first, cgutils.int32_t)
                return builder.bitcast(bits, context.get_value_type(kind))
            data = builder.inttoptr(first, context.get_data_type(kind.dtype).as_pointer())
            return _array(context, builder, kind, data, [next(words), next(words)])

        return context.make_tuple(builder, result, list(map(argument, result)))

    return result(arguments, kinds), generate


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Turn an address, or another pointer, into one to elements of that type."""
    result = numba.types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        cast = builder.inttoptr if isinstance(address, numba.types.Integer) else builder.bitcast
        return cast(values[0], context.get_value_type(result))

    return result(address, dtype), generate


@intrinsic
def on_stack(_: Any, size: Any) -> Any:
    """Return the address of so many bytes, which last until the kernel returns."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        memory = builder.alloca(cgutils.int8_t, values[0])
        memory.align = 64
        return builder.ptrtoint(memory, cgutils.intp_t)

    return INT(INT), generate


@intrinsic
def matrix_on_stack(_: Any, rows: Any, columns: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, shape: Any) -> Any:
        memory = builder.alloca(context.get_value_type(FLOAT), builder.mul(*shape))
        memory.align = 64
        return _array(context, builder, MATRIX, memory, shape)

    return MATRIX(INT, INT), generate


def _array(context: Any, builder: Any, kind: Any, data: Any, shape: Sequence[Any]) -> Any:
    array, size = (
        context.make_array(kind)(context, builder),
        shape[0].type(kind.dtype.bitwidth // 8),
    )
    strides = [builder.mul(shape[1], size), size][-kind.ndim :]
    populate_array(array, data, shape[: kind.ndim], strides, size, meminfo=None)
    return array._getvalue()


@inlined
def share(size: int, thread: int, threads: int) -> Any:
    """This thread's part of `range(size)`."""
    return range(size * thread // threads, size * (thread + 1) // threads)


@intrinsic
def _call(_: Any, *types: Any) -> Any:
    """Call the kernel at an address with the address of its arguments, its thread and all."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, *rest = cgutils.unpack_tuple(builder, values[0])
        function = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [each.type for each in rest])
        builder.call(builder.inttoptr(address, function.as_pointer()), rest)

    return numba.void(numba.types.UniTuple(numba.int64, 4)), generate


def _external(name: str, signature: Any, address: Any = None) -> Any:
    """Cached code cannot hold a function's address, so it finds the function by name."""
    binding.add_symbol(name, address or ctypes.cast(_openmp[name], ctypes.c_void_p).value)
    return numba.types.ExternalFunction(name, signature)


_give_way = _external("sched_yield", numba.int32())
_thread_number = _external("omp_get_thread_num", numba.int32())
_thread_count = _external("omp_get_num_threads", numba.int32())
binding.add_symbol("hpu_specdec_arrivals", ctypes.addressof(_arrivals))


@intrinsic(prefer_literal=True)
def _count_arrivals(_: Any, is_arriving: Any) -> Any:
    """Add this thread and return the count before it, or else pause and return the count."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        module, name = builder.module, "hpu_specdec_arrivals"
        count = module.globals.get(name) or cgutils.add_global_variable(
            module, cgutils.intp_t, name
        )
        if is_arriving.literal_value:
            return builder.atomic_rmw("add", count, cgutils.intp_t(1), "acq_rel")
        kind = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(module, kind, "llvm.x86.sse2.pause"), [])
        return builder.load_atomic(count, "acquire", 8)

    return INT(is_arriving), generate


@inlined
def _wait_for_threads(threads: int) -> None:
    """OpenMP's own barrier makes a system call each time, and a pass has hundreds."""
    wanted, spins = (_count_arrivals(True) // threads + 1) * threads, 0
    while _count_arrivals(False) < wanted:
        spins += 1
        if spins > _MOST_SPINS:
            _give_way()


@kernel
def run_table(addresses: Any, thread: int, threads: int) -> None:
    """A table starts with the length of its longest launch, and ends with a zero.

    This is a kernel like any other, so one table can run another.
    """
    table, start, was_shared = pointer(addresses[0], INT), 1, False
    resolved = on_stack(8 * (table[0] >> SOURCE_BITS))
    words = pointer(resolved, INT)
    while table[start]:
        length, is_shared = table[start] >> SOURCE_BITS, table[start + 2] != 0
        if is_shared or thread == 0:
            for i in range(length):
                source = table[start + i] & (2**SOURCE_BITS - 1)
                words[i] = (table[start + i] >> SOURCE_BITS) + (addresses[source] if source else 0)
        if threads > 1 and start > 1 and (is_shared or was_shared):
            _wait_for_threads(threads)
        if is_shared or thread == 0:
            _call(words[1], resolved + 8 * _HEADER_WORDS, thread, threads if is_shared else 1)
        start, was_shared = start + length, is_shared


_run_table = _external("hpu_specdec_run_table", _KERNEL, run_table.address)


@compile_with_cache(numba.cfunc, numba.void(_WORDS))
def _enter(addresses: Any) -> None:
    _run_table(addresses, _thread_number(), _thread_count())
