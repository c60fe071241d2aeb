"""The kernels that work along a dimension: sums, maxima, top-k, softmax and small products."""

import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, int32
from torch import Tensor

from hpu_specdec.devices.cpu.kernels import Address, empty, launch
from hpu_specdec.devices.cpu.loops.compiling import (
    INT,
    LONGS,
    MATRIX,
    inlined,
    kernel,
    pointer,
    share,
    unpack,
)
from hpu_specdec.devices.cpu.loops.vectors import exp
from hpu_specdec.devices.cpu.operators.elementwise import NoKernel, contiguous, copy_elements

REDUCTIONS = "sum", "amax", "amin", "argmax", "cumsum", "_softmax", "_log_softmax"
_SUM, _MAX, _MIN, _ARGMAX, _CUMSUM, _SOFTMAX, _LOG_SOFTMAX = range(len(REDUCTIONS))
_ARGUMENTS = (INT,) * 8
_HIGHEST = np.int32(2**31 - 1)
_MAX_PRODUCT = 2**22  # With more multiplications, PyTorch's own product is faster.


@inlined
def _flip(bits: Any) -> Any:
    """This turns a float's bits into an integer that is ordered as floats are, and back."""
    return int32(bits ^ (bits >> 31 & _HIGHEST))


@inlined
def _rank(bits: Any, is_float: int, sign: Any) -> Any:
    """The highest of integers can be found in vectors. NaN outranks all, as it does in PyTorch."""
    size = int32(bits & _HIGHEST)
    as_float = _HIGHEST if size > 0x7F800000 else int32((_flip(bits) if size else size) ^ sign)
    return as_float if is_float else int32(bits ^ sign)


@numba.njit(fastmath={"reassoc"})
def _add_up(values: Any, out: Any, size: int, inner: int, zero: Any) -> None:
    if inner == 1:
        for i in range(size):
            zero += values[i]
        out[0] = zero
    else:
        for row in range(size):
            for i in range(inner):
                out[i] = values[row * inner + i] + (out[i] if row else zero)


@kernel
def _reduce(arguments: Any, thread: int, threads: int) -> None:
    code, is_float, values, out, rows, size, inner, width = unpack(arguments, _ARGUMENTS)
    for row in share(rows, thread, threads):
        bits, into = (
            pointer(values + 4 * row * size * inner, int32),
            pointer(out + 4 * row * width, int32),
        )
        floats, results = pointer(bits, float32), pointer(into, float32)
        if code == _SUM and is_float:
            _add_up(floats, results, size, inner, float32(0))
        elif code == _SUM:
            _add_up(bits, into, size, inner, int32(0))
        elif code == _CUMSUM:
            running = 0.0
            for i in range(size):
                running += floats[i]
                results[i] = running
        else:
            sign, best = int32(-(code == _MIN)), int32(-(2**31))
            for i in range(size):
                best = max(best, _rank(bits[i], is_float, sign))
            if code == _ARGMAX:
                first = _HIGHEST
                for i in range(size):
                    first = min(
                        first, int32(i) if _rank(bits[i], is_float, sign) == best else _HIGHEST
                    )
                into[0] = first
            else:
                into[0] = _flip(int32(best ^ sign)) if is_float else best ^ sign
        if code >= _SOFTMAX:
            peak, total = results[0], float32(0)
            for i in range(size):
                results[i] = exp(floats[i] - peak)
                total += results[i]
            shift = np.log(total)
            for i in range(size):
                results[i] = results[i] / total if code == _SOFTMAX else floats[i] - peak - shift


def reduce(name: str, out: Tensor, values: Tensor, dims: Sequence[int]) -> Tensor:
    """Reduce `values` of any shape along those dimensions, or else along all."""
    code, dims = REDUCTIONS.index(name), sorted(dim % max(values.dim(), 1) for dim in dims)
    dims = dims if dims and values.dim() else list(range(values.dim()))
    is_float = values.is_floating_point() or code >= _CUMSUM
    size, inner, into = math.prod(values.shape[dim] for dim in dims), 1, out
    if not values.numel() or (code == _CUMSUM and not values.is_floating_point()):
        raise NoKernel
    if code == _SUM and len(dims) == 1:
        inner = math.prod(values.shape[dims[0] + 1 :])
    else:
        last = list(range(-len(dims), 0))
        values = values.movedim(dims, last)
        into = out.movedim(dims, last) if code >= _CUMSUM else out
    values = contiguous(values, torch.float32 if is_float else torch.int32)
    dtype = torch.int32 if code == _ARGMAX else values.dtype
    is_direct = into.dtype == dtype and into.is_contiguous()
    result = into if is_direct else empty(*into.shape, dtype=dtype)
    rows = values.numel() // (size * inner)
    sizes = rows, size, inner, out.numel() // rows
    work = values.numel() if rows > 1 else 0
    launch(_reduce, work, code, is_float, Address(values), Address(result), *sizes)
    return out if is_direct else copy_elements(into, result)


@kernel
def _find_best(arguments: Any, thread: int, threads: int) -> None:
    values, best, indices, k = unpack(arguments, (MATRIX, MATRIX, LONGS, INT))
    sign = int32(0)
    for row in share(len(values), thread, threads):
        bits, own = pointer(values[row].ctypes.data, int32), indices[row * k :]
        ranks = pointer(best[row].ctypes.data, int32)
        for i in range(values.shape[1]):
            rank = _rank(bits[i], 1, sign)
            if i < k or rank > ranks[k - 1]:
                place = min(i, k - 1)
                while place and ranks[place - 1] < rank:
                    ranks[place], own[place] = ranks[place - 1], own[place - 1]
                    place -= 1
                ranks[place], own[place] = rank, i
        for place in range(k):
            ranks[place] = bits[own[place]]


def topk(
    out: tuple[Tensor, Tensor], values: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> None:  # [..., k] each, [..., n]
    if not (largest and k and values.is_floating_point()) or dim not in (-1, values.dim() - 1):
        raise NoKernel
    rows = contiguous(values, torch.float32).view(-1, values.shape[-1])
    best, indices = empty(len(rows), k), empty(len(rows) * k, dtype=torch.int64)
    launch(_find_best, 4 * rows.numel(), rows, best, indices, k)
    for into, found in zip(out, (best, indices), strict=True):
        copy_elements(into, found.view_as(into))


@kernel
def _multiply(arguments: Any, thread: int, threads: int) -> None:
    left, right, out, height, is_turned = unpack(arguments, (MATRIX, MATRIX, MATRIX, INT, INT))
    depth, width = left.shape[1], out.shape[1]
    for row in share(len(out), thread, threads):
        own, into = left[row], out[row]
        if is_turned:
            for column in range(width):
                other, total = right[row // height * width + column], float32(0)
                for i in range(depth):
                    total += own[i] * other[i]
                into[column] = total
        else:
            into[:] = 0
            for i in range(depth):
                other, factor = right[row // height * depth + i], own[i]
                for column in range(width):
                    into[column] += factor * other[column]


def matmul(out: Tensor, left: Tensor, right: Tensor) -> None:  # [B, M, N], [B, M, K], [B, K, N]
    """Each may lack its first dimension."""
    work, is_turned = out.numel() * left.shape[-1], right.stride(-1) > right.stride(-2)
    if not 0 < work <= _MAX_PRODUCT:
        raise NoKernel
    result = out if out.dtype == torch.float32 and out.is_contiguous() else empty(*out.shape)
    operands = left, right.mT if is_turned else right, result
    matrices = (contiguous(each, torch.float32).flatten(0, -2) for each in operands)
    launch(
        _multiply,
        work // 8,
        *matrices,
        out.shape[-2],
        is_turned,
    )
    if result is not out:
        copy_elements(out, result)
