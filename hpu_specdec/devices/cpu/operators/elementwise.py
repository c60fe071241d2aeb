"""One kernel for every operator that works element by element, whatever its strides and dtypes.

It takes a stretch of elements at a time. It gathers each operand's into a buffer, applies the
function to the buffers, and scatters the result. All arithmetic is in float32 or in int32, which
holds every integer of a graph, as it must on a Gaudi.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, int32
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from hpu_specdec.devices.cpu.kernels import Launch, empty, float_bits, launch_words
from hpu_specdec.devices.cpu.loops.compiling import INT, inlined, kernel, on_stack, pointer, share
from hpu_specdec.devices.cpu.loops.vectors import exp, log


class NoKernel(Exception):
    """We have none for this operator, or not for these arguments."""


_ZERO, _ONE = np.float32(0), np.float32(1)
_GELU = np.float32(2 * (2 / np.pi) ** 0.5), np.float32(0.044715)


@inlined
def sigmoid(x: Any) -> Any:
    small = exp(-abs(x))
    return (small if x < 0 else _ONE) / (_ONE + small)


@inlined
def _log1p(x: Any) -> Any:
    """The factor makes up for the rounding of the sum."""
    total = _ONE + x
    factor = x / (total - _ONE) if abs(x) < 2**24 else _ONE
    return x if total == _ONE else log(total) * factor


# They have PyTorch's names, and take three operands whether they need them or not.
_OF_NUMBERS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "add": lambda a, b, _: a + b,
    "sub": lambda a, b, _: a - b,
    "mul": lambda a, b, _: a * b,
    "neg": lambda a, _, __: -a,
    "abs": lambda a, _, __: abs(a),
    "minimum": lambda a, b, _: b if (b < a) | (b != b) else a,
    "maximum": lambda a, b, _: b if (b > a) | (b != b) else a,
    "eq": lambda a, b, _: a == b,
    "ne": lambda a, b, _: a != b,
    "lt": lambda a, b, _: a < b,
    "le": lambda a, b, _: a <= b,
    "where": lambda a, b, c: b if a else c,
}
_OF_FLOATS = _OF_NUMBERS | {
    "div": lambda a, b, _: a / b,
    "floor": lambda a, _, __: np.floor(a),
    "sqrt": lambda a, _, __: np.sqrt(a),
    "rsqrt": lambda a, _, __: _ONE / np.sqrt(a),
    "exp": lambda a, _, __: exp(a),
    "log": lambda a, _, __: log(a),
    "log1p": lambda a, _, __: _log1p(a),
    "tanh": lambda a, _, __: np.tanh(a),
    "sigmoid": lambda a, _, __: sigmoid(a),
    "silu": lambda a, _, __: a * sigmoid(a),
    "gelu": lambda a, _, __: a * sigmoid(_GELU[0] * (a + _GELU[1] * a * a * a)),  # with tanh
    "softplus": lambda a, _, __: (_ZERO if a < 0 else a) + _log1p(exp(-abs(a))),
}
_OF_INTEGERS = _OF_NUMBERS | {
    "floor_divide": lambda a, b, _: a // b,
    "remainder": lambda a, b, _: a % b,
    "bitwise_and": lambda a, b, _: a & b,
    "bitwise_or": lambda a, b, _: a | b,
    "bitwise_xor": lambda a, b, _: a ^ b,
    "bitwise_left_shift": lambda a, b, _: a << (b & 31) if b < 32 else 0,
    "bitwise_right_shift": lambda a, b, _: a >> (min(b, 31) & 31),
}
NAMES = [*_OF_FLOATS | _OF_INTEGERS]
_COPY = -1  # in place of an index into `NAMES`

# An operand is of one of these dtypes. Or else it is `_COUNTED`: its address plus its offset.
_DTYPES = torch.float32, torch.bfloat16, torch.int32, torch.int64, torch.bool, torch.uint8
_FLOAT32, _BFLOAT16, _INT32, _INT64, _BOOL, _BYTE, _COUNTED = range(7)
_KINDS = {dtype: kind for kind, dtype in enumerate(_DTYPES)}
_EXACT = _KINDS.keys() - {torch.int64}
_DIMS, _STRETCH = 4, 512
_FIRST_OPERAND, _OPERAND_WORDS = 3 + _DIMS, 2 + _DIMS
_MIN_SHARED_ELEMENTS = 2**14


@intrinsic
def _apply(_: Any, code: Any, dtype: Any, buffers: Any, count: Any) -> Any:
    """Fill the first of four buffers from the others. Each function gets a loop of its own."""
    number = dtype.instance_type

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        first = builder.inttoptr(values[2], context.get_value_type(number).as_pointer())
        out, *operands = (cgutils.gep(builder, first, n * _STRETCH) for n in range(4))
        for name, function in (_OF_FLOATS if number == float32 else _OF_INTEGERS).items():
            (jitted := inlined(function)).compile((number,) * 3)
            [compiled] = jitted.overloads.values()
            context.add_linking_libs([compiled.library])
            is_chosen = builder.icmp_signed("==", values[0], values[0].type(NAMES.index(name)))
            with builder.if_then(is_chosen), cgutils.for_range(builder, values[3]) as loop:
                own = [builder.load(builder.gep(each, [loop.index])) for each in operands]
                result = context.call_internal(builder, compiled.fndesc, compiled.signature, own)
                result = context.cast(builder, result, compiled.signature.return_type, number)
                builder.store(result, builder.gep(out, [loop.index]))

    return numba.void(INT, dtype, INT, INT), generate


@inlined
def _move_row(memory: Any, step: int, buffer: Any, count: int, is_store: bool) -> None:
    if is_store and step == 1:
        for i in range(count):
            memory[i] = buffer[i]
    elif is_store:
        for i in range(count):
            memory[i * step] = buffer[i]
    elif step == 1:
        for i in range(count):
            buffer[i] = memory[i]
    elif step == 0:
        value = memory[0]
        for i in range(count):
            buffer[i] = value
    else:
        for i in range(count):
            buffer[i] = memory[i * step]


@numba.njit(error_model="numpy")
def _move(words: Any, operand: int, start: int, count: int, buffer: int) -> None:
    """Bring a stretch of an operand's bits into its buffer, or take the result's out of it."""
    at, is_store = _FIRST_OPERAND + operand * _OPERAND_WORDS, operand == 0
    address, kind, step = words[at], words[at + 1], words[at + 5]
    planes, rows, columns = words[4], words[5], words[6]
    block, plane, row, column = 0, 0, 0, start
    if start >= columns:
        row, column = divmod(start, columns)
        plane, row = divmod(row, rows)
        block, plane = divmod(plane, planes)
    while count:
        offset = block * words[at + 2] + plane * words[at + 3] + row * words[at + 4] + column * step
        size, own = min(count, columns - column), pointer(buffer, int32)
        if kind in (_FLOAT32, _INT32):
            _move_row(pointer(address + 4 * offset, int32), step, own, size, is_store)
        elif kind in (_BOOL, _BYTE):
            _move_row(pointer(address + offset, numba.uint8), step, own, size, is_store)
        elif kind == _INT64:
            _move_row(pointer(address + 8 * offset, INT), step, own, size, is_store)
        elif kind == _BFLOAT16:
            _move_row(pointer(address + 2 * offset, numba.uint16), step, own, size, is_store)
        else:
            for i in range(size):
                own[i] = address + offset + i * step
        buffer, count, column, row = buffer + 4 * size, count - size, 0, row + 1
        if row == rows:
            row, plane = 0, plane + 1
            if plane == planes:
                plane, block = 0, block + 1


@numba.njit(error_model="numpy")
def _convert(buffer: int, count: int, kind: int, wanted: int) -> None:
    bits, floats = pointer(buffer, int32), pointer(buffer, float32)
    if kind == _BFLOAT16:
        for i in range(count):
            bits[i] <<= 16
    if wanted == _BOOL:
        mask = 2**31 - 1 if kind == _FLOAT32 else -1
        for i in range(count):
            bits[i] = bits[i] & mask != 0
    elif kind <= _BFLOAT16 < wanted:
        for i in range(count):
            bits[i] = int32(floats[i])
    elif wanted <= _BFLOAT16 < kind:
        for i in range(count):
            floats[i] = bits[i]
    if wanted == _BFLOAT16:  # A tie goes to the even neighbour.
        for i in range(count):
            rounded = (bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) >> 16
            bits[i] = rounded if floats[i] == floats[i] else 0x7FC0


@partial(kernel, reorders=False)
def _map(words: Any, thread: int, threads: int) -> None:
    """The words are the function, its kind of number, the count of operands, and then the sizes.

    The result and each operand follow: an address, a kind, and strides.
    """
    code, kind, total = words[0], words[1], words[3] * words[4] * words[5] * words[6]
    buffers = on_stack(4 * 4 * _STRETCH)
    for stretch in share((total + _STRETCH - 1) // _STRETCH, thread, threads):
        start = stretch * _STRETCH
        count = min(_STRETCH, total - start)
        for operand in range(1, 1 + words[2]):
            buffer = buffers if code == _COPY else buffers + 4 * operand * _STRETCH
            _move(words, operand, start, count, buffer)
            own = words[_FIRST_OPERAND + operand * _OPERAND_WORDS + 1]
            if own != _COUNTED:
                _convert(buffer, count, own, kind)
        if kind == _FLOAT32:
            _apply(code, float32, buffers, count)
        else:
            _apply(code, int32, buffers, count)
        _convert(buffers, count, kind, words[_FIRST_OPERAND + 1])
        _move(words, 0, start, count, buffers)


def elementwise(name: str | None, out: Tensor, *operands: Tensor | float) -> Tensor:
    """Write a function of the operands, which broadcast, into `out`. Without one, copy."""
    is_float = name not in (None, *_OF_INTEGERS) or any(map(_is_float, operands))
    if name and name not in (_OF_FLOATS if is_float else _OF_INTEGERS):
        raise NoKernel
    if out.dtype == torch.int64 and name in ("mul", "bitwise_left_shift"):  # It may be a hash.
        raise NoKernel
    heads = [_operand(each, is_float) for each in (out, *operands)]
    layouts = ((x.shape, x.stride()) if isinstance(x, Tensor) else ((), ()) for x in operands)
    sizes, *strides = _merged(out.shape, ((out.shape, out.stride()), *layouts))
    words: Launch = [NAMES.index(name) if name else _COPY, _FLOAT32 if is_float else _INT32]
    words += len(operands), *sizes
    for head, own in zip(heads, strides, strict=True):
        words += *head, *own
    launch_words(_map, out.numel() >= _MIN_SHARED_ELEMENTS, words)
    return out


def copy_elements(out: Tensor, values: Tensor | float) -> Tensor:  # any shape, as they broadcast
    if isinstance(values, Tensor) and out.dtype == values.dtype and out.dtype not in _EXACT:
        unit = torch.uint8 if out.itemsize < 4 else torch.int32
        elementwise(None, out.unsqueeze(-1).view(unit), values.unsqueeze(-1).view(unit))
        return out
    return elementwise(None, out, values)


def count_up(out: Tensor, start: int, step: int) -> None:  # [n]
    sizes, unit = (1,) * (_DIMS - 1), (0,) * (_DIMS - 1)
    result, counted = (*_operand(out, False), *unit, 1), (start, _COUNTED, *unit, step)
    launch_words(_map, False, [_COPY, _INT32, 1, *sizes, len(out), *result, *counted])


def contiguous(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:  # any shape
    if values.is_contiguous() and dtype in (None, values.dtype):
        return values
    return copy_elements(empty(*values.shape, dtype=dtype or values.dtype), values)


def _is_float(operand: Tensor | float) -> bool:
    return operand.is_floating_point() if isinstance(operand, Tensor) else type(operand) is float


def _operand(operand: Tensor | float, is_float: bool) -> tuple[Tensor | int, int]:
    if isinstance(operand, Tensor):
        if operand.dtype in _KINDS:
            return operand, _KINDS[operand.dtype]
    elif is_float:
        return float_bits(operand), _COUNTED
    elif -(2**31) <= operand < 2**31:
        return int(operand), _COUNTED
    raise NoKernel


@lru_cache(4096)
def _merged(shape: torch.Size, layouts: tuple[Any, ...]) -> tuple[tuple[int, ...], ...]:
    """Merge the dimensions that every operand steps through alike. Return sizes, then strides."""
    dims: list[tuple[int, ...]] = []  # from the last
    for back in range(1, len(shape) + 1):
        steps = [
            strides[-back] if back <= len(sizes) and sizes[-back] > 1 else 0
            for sizes, strides in layouts
        ]
        if dims and steps == [dims[-1][0] * step for step in dims[-1][1:]]:
            dims[-1] = dims[-1][0] * shape[-back], *dims[-1][1:]
        elif shape[-back] != 1:
            dims.append((shape[-back], *steps))
    if len(dims) > _DIMS:
        raise NoKernel
    dims += [(1, *[0] * len(layouts))] * (_DIMS - len(dims))
    return tuple(zip(*reversed(dims), strict=True))
