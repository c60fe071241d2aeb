"""Running a table of launches in one call, within one of OpenMP's parallel regions.

A launch is a list of words: its length, the kernel's address, whether the threads share it, and
then its arguments. Each word has a value, and the number of an address that the caller adds to it.
"""

import ctypes
import os
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numba
import torch
from llvmlite import binding
from numba.core import cgutils
from numba.extending import intrinsic

from hpu_specdec.config.numba_cache import compile_with_cache
from hpu_specdec.devices.cpu import container
from hpu_specdec.devices.cpu.loops.compiling import (
    INT,
    KERNEL,
    WORDS,
    inlined,
    kernel,
    on_stack,
    pointer,
)

SOURCE_BITS = 16  # the low bits of a table's word, which number the address to add
HEADER_WORDS = 3
_ARRIVALS = "hpu_specdec_arrivals"  # the name by which compiled code finds that count
_ALL_THREADS = 0  # as OpenMP takes it
_MOST_SPINS = 1000  # After so many, the other threads may be waiting for this one's core.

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


def run(addresses: Sequence[int], is_shared: bool) -> None:
    """Run the table at the first address. Its words refer to the others."""
    packed = struct.pack(f"{len(addresses)}q", *addresses)
    with _running:
        _arrivals.value = 0
        _openmp.GOMP_parallel(_enter.address, packed, _ALL_THREADS if is_shared else 1, 0)
    if _is_out_of_range.value:
        _is_out_of_range.value = 0
        raise IndexError("An index is out of range.")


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
binding.add_symbol(_ARRIVALS, ctypes.addressof(_arrivals))


@intrinsic(prefer_literal=True)
def _count_arrivals(_: Any, is_arriving: Any) -> Any:
    """Add this thread and return the count before it, or else pause and return the count."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        module = builder.module
        if (count := module.globals.get(_ARRIVALS)) is None:
            count = cgutils.add_global_variable(module, cgutils.intp_t, _ARRIVALS)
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
            _call(words[1], resolved + 8 * HEADER_WORDS, thread, threads if is_shared else 1)
        start, was_shared = start + length, is_shared


_run_table = _external("hpu_specdec_run_table", KERNEL, run_table.address)


@compile_with_cache(numba.cfunc, numba.void(WORDS))
def _enter(addresses: Any) -> None:
    _run_table(addresses, _thread_number(), _thread_count())
