"""The kernels that read or write a table at some indices. They check each index."""

import math
from typing import Any

import numba
import torch
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from hpu_specdec.devices.cpu.kernels import Address, launch
from hpu_specdec.devices.cpu.loops.compiling import INT, kernel, pointer, share, unpack
from hpu_specdec.devices.cpu.loops.tables import OUT_OF_RANGE
from hpu_specdec.devices.cpu.operators.elementwise import NoKernel, contiguous

READ, WRITE, ADD, MAX = range(4)  # The last two are for float32.
_ARGUMENTS = (INT,) * 11


@intrinsic
def _copy_bytes(_: Any, into: Any, values: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        first, second = (builder.inttoptr(each, cgutils.voidptr_t) for each in values[:2])
        cgutils.raw_memcpy(builder, first, second, values[2], 1)

    return numba.void(INT, INT, INT), generate


@kernel
def _index(arguments: Any, thread: int, threads: int) -> None:
    found = unpack(arguments, _ARGUMENTS)
    action, table, listed, indices, index_bytes, apart, outer, length, count, size, fault = found
    items = share(outer * count, thread, threads)
    group, place = divmod(items.start, count)
    for item in items:
        at = indices + (group * apart + place) * index_bytes
        index = pointer(at, INT)[0] if index_bytes == 8 else pointer(at, numba.int32)[0]
        row, own = table + (group * length + index) * size, listed + item * size
        if not 0 <= index < length:
            pointer(fault, INT)[0] = 1
            # The graph runs on to its end, and may use these as indices.
            for i in range(size if action == READ else 0):
                pointer(own, numba.uint8)[i] = 0
        elif action == READ and size == 4:
            pointer(own, numba.int32)[0] = pointer(row, numba.int32)[0]
        elif action == READ:
            _copy_bytes(own, row, size)
        elif action == WRITE:
            _copy_bytes(row, own, size)
        else:
            into, new = pointer(row, numba.float32), pointer(own, numba.float32)
            for i in range(size // 4):
                is_higher = (new[i] > into[i]) | (new[i] != new[i])
                into[i] = into[i] + new[i] if action == ADD else new[i] if is_higher else into[i]
        group, place = (group, place + 1) if place + 1 < count else (group + 1, 0)


def index(
    action: int,
    table: Tensor,  # any shape
    dim: int,
    indices: Tensor,  # [n], or the shape of `listed` if `is_gather`
    listed: Tensor,  # as `table`, with n along `dim`
    is_gather: bool = False,  # If so, each row has indices of its own.
) -> None:
    table, listed = (contiguous(table), listed) if action == READ else (table, contiguous(listed))
    is_known = action < ADD or table.dtype == torch.float32
    if not (is_known and table.dim() and table.is_contiguous() and listed.is_contiguous()):
        raise NoKernel
    dim %= table.dim()
    if is_gather and (dim + 1 < table.dim() or indices.shape[:-1] != table.shape[:-1]):
        raise NoKernel
    count, outer = indices.shape[-1] if is_gather else indices.numel(), math.prod(table.shape[:dim])
    sizes = outer, table.shape[dim], count, math.prod(table.shape[dim + 1 :]) * table.itemsize
    addresses = map(Address, (table, listed, contiguous(indices)))
    # Of writes to one place, the last must win.
    work = listed.numel() if action == READ else 0
    launch(
        _index, work, action, *addresses, indices.itemsize, count * is_gather, *sizes, OUT_OF_RANGE
    )
