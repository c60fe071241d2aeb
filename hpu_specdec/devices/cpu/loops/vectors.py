"""The kernels' inner loops, in LLVM's vectors, which keep sums in registers as Numba would not."""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from hpu_specdec.devices.cpu.loops.compiling import inlined

_FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
# The floats in a register, and the registers that may hold sums, with AVX-512 and with AVX2.
LANES, _SUM_REGISTERS = (16, 24) if "+avx512bw" in _FEATURES else (8, 12)
PANEL = 2 * LANES  # floats
# What is read once is asked for in a way that leaves the caches to other work.
READ_ONCE, READ_AGAIN = 0, 2
FP8_SHORTFALL = 256  # `multiply` reads an FP8 code as its value divided by this.

_FLOAT, _BYTE, _SHORT, _INT, _LONG = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))


def max_rows(width: int) -> int:
    """The rows of sums of that width which fit in the registers."""
    return max(min(_SUM_REGISTERS * LANES // width, 12), 1)


@intrinsic(prefer_literal=True)
def multiply(_: Any, sums: Any, x: Any, weights: Any, width: Any, ahead: Any, cache: Any) -> Any:
    """Put x [R, K] times weights [K, width] into sums [R, width], for R up to `max_rows(width)`.

    The weights are float32, int8, bfloat16 as uint16, float16 as int16, or FP8 as uint8. In
    bfloat16, the two halves of a row alternate. Each sum is made in the order of K, whatever R is.
    With each row of the weights, the bytes that lie `ahead` of it are asked for, as in `prefetch`.
    """
    floats = ir.VectorType(_FLOAT, width.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        totals, left, right = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], values, strict=False)
        )
        rows, depth = cgutils.unpack_tuple(builder, left.shape)
        stride, step = cgutils.unpack_tuple(builder, left.strides)

        def of_rows(count: int) -> None:
            places = [_vector_at(builder, totals.data, _LONG(r), floats) for r in range(count)]
            held = [cgutils.alloca_once_value(builder, floats(None)) for _ in places]
            starts = [
                cgutils.pointer_add(builder, left.data, builder.mul(stride, _LONG(r)))
                for r in range(count)
            ]
            with cgutils.for_range(builder, depth) as loop:
                row = builder.gep(right.data, [builder.mul(loop.index, _LONG(floats.count))])
                later = builder.add(builder.ptrtoint(row, _LONG), values[4])
                for line in range(0, floats.count * weights.dtype.bitwidth // 8, 64):
                    emit_prefetch(builder, builder.add(later, _LONG(line)), cache.literal_value)
                widened = _load_weights(builder, row, weights.dtype, floats)
                for start, total in zip(starts, held, strict=True):
                    place = cgutils.pointer_add(builder, start, builder.mul(step, loop.index))
                    factor = spread(builder, builder.load(place), floats)
                    product = builder.fmul(factor, widened, flags=["contract"])
                    builder.store(
                        builder.fadd(builder.load(total), product, flags=["contract"]), total
                    )
            for place, total in zip(places, held, strict=True):
                builder.store(builder.load(total), place, align=4)

        for count in range(1, 1 + max_rows(floats.count)):
            with builder.if_then(builder.icmp_signed("==", rows, _LONG(count))):
                of_rows(count)

    return numba.void(sums, x, weights, width, numba.int64, cache), generate


@intrinsic(prefer_literal=True)
def scale_and_add(_: Any, out: Any, values: Any, factors: Any, addends: Any, width: Any) -> Any:
    """Write so many floats. Each argument is an address, or 0 for no factors or no addends.

    A factor may be one number too.
    """
    floats = ir.VectorType(_FLOAT, width.literal_value)

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        def load(address: Any) -> Any:
            return builder.load(builder.inttoptr(address, floats.as_pointer()), align=4)

        result = cgutils.alloca_once_value(builder, load(arguments[1]))
        for operate, operand in (builder.fmul, arguments[2]), (builder.fadd, arguments[3]):
            if operand.type == _FLOAT:
                builder.store(
                    operate(builder.load(result), spread(builder, operand, floats)), result
                )
            else:
                with builder.if_then(cgutils.is_not_null(builder, operand)):
                    builder.store(operate(builder.load(result), load(operand)), result)
        builder.store(builder.load(result), builder.inttoptr(arguments[0], floats.as_pointer()), 4)

    address = numba.int64
    factor = factors if factors == numba.float32 else address
    return numba.void(address, address, factor, address, width), generate


@inlined
def at(matrix: Any, row: int, column: int) -> int:
    """The address of an element of float32, or 0 if the matrix has no rows."""
    return np.int64(matrix.ctypes.data) + row * matrix.strides[0] + 4 * column if len(matrix) else 0


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """This is within two units of the last place. The C library's would not vectorise."""
    return numba.float32(numba.float32), lambda _, builder, __, values: emit_exp(builder, values[0])


@inlined
def log(x: Any) -> Any:
    """This is as exact as `exp`. A number too small for float32's exponent counts as 0."""
    # The number is split into a power of 2, and a factor between the roots of 1/2 and of 2.
    bits = np.float32(x).view(np.int32)
    power = np.int32(bits - 0x3F3504F3) >> 23
    rest = np.int32(bits - (power << 23)).view(np.float32) - np.float32(1)
    ratio = rest / (rest + np.float32(2))
    square, series = ratio * ratio, np.float32(2 / 9)
    for term in (np.float32(2 / 7), np.float32(2 / 5), np.float32(2 / 3)):
        series = series * square + term
    found = rest - ratio * (rest - series * square) + np.float32(power) * np.float32(np.log(2))
    unusual = np.float32(np.nan) if x < 0 else np.float32(-np.inf) if x < 1 else x
    return found if 0x800000 <= bits < 0x7F800000 else unusual


@intrinsic(prefer_literal=True)
def prefetch(_: Any, address: Any, cache: Any) -> Any:
    """Ask for a line of memory. The processor's own prefetching stops at each page."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        emit_prefetch(builder, values[0], cache.literal_value)

    return numba.void(numba.int64, cache), generate


def emit_exp(builder: Any, x: Any) -> Any:
    number, is_vector = x.type, isinstance(x.type, ir.VectorType)
    whole = ir.VectorType(_INT, number.count) if is_vector else _INT

    def times_plus(left: Any, right: Any, addend: Any) -> Any:
        return builder.fadd(
            builder.fmul(left, right, flags=["contract"]), addend, flags=["contract"]
        )

    # A NaN goes through `rest`, and has no part in the power.
    is_usual = builder.fcmp_ordered(">=", x, number(-87.0))
    bounded = builder.select(is_usual, x, number(-87.0))
    is_huge = builder.fcmp_ordered(">", x, number(88.8))
    bounded = builder.select(is_huge, number(88.0), bounded)
    # The power is rounded to the nearest by way of a number that is never negative.
    rounded = builder.fptosi(times_plus(bounded, number(1.442695041), number(127.5)), whole)
    biased = builder.select(builder.icmp_signed(">", rounded, whole(254)), whole(254), rounded)
    power = builder.sub(biased, whole(127))
    # The logarithm of 2 comes in two parts, of which the first multiplies exactly.
    rest = times_plus(builder.sitofp(power, number), number(-0.693359375), x)
    rest = times_plus(builder.sitofp(power, number), number(2.12194440e-4), rest)
    series = number(1 / 5040)
    for divisor in (720, 120, 24, 6, 2, 1, 1):
        series = times_plus(series, rest, number(1 / divisor))
    scale = builder.bitcast(builder.shl(biased, whole(23)), number)
    is_tiny = builder.fcmp_ordered("<", x, number(-87.0))
    return builder.select(is_tiny, number(0.0), builder.fmul(series, scale))


def _vector_at(builder: Any, data: Any, index: Any, vector: ir.VectorType) -> Any:
    first = builder.gep(data, [builder.mul(index, _LONG(vector.count))])
    return builder.bitcast(first, vector.as_pointer())


def spread(builder: Any, value: Any, vector: ir.VectorType) -> Any:
    first = builder.insert_element(vector(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, vector.count)(None))


def emit_prefetch(builder: Any, address: Any, cache: int) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    is_write, is_data = _INT(0), _INT(1)
    builder.call(
        function, [builder.inttoptr(address, kind.args[0]), is_write, _INT(cache), is_data]
    )


def _load_weights(builder: Any, row: Any, dtype: Any, floats: ir.VectorType) -> Any:
    def load(element: ir.Type, count: int) -> Any:
        vector = ir.VectorType(element, count)
        return builder.load(builder.bitcast(row, vector.as_pointer()), align=1)

    if dtype == numba.float32:
        return load(_FLOAT, floats.count)
    if dtype == numba.int16:
        return builder.fpext(load(ir.HalfType(), floats.count), floats)
    if dtype == numba.int8:
        return builder.sitofp(load(_BYTE, floats.count), floats)
    if dtype == numba.uint16:  # A bfloat16 is the high half of a float32.
        pairs = load(_INT, floats.count // 2)
        halves = builder.shl(pairs, pairs.type(16)), builder.and_(pairs, pairs.type(-(2**16)))
        order = ir.VectorType(_INT, floats.count)(list(range(floats.count)))
        return builder.bitcast(builder.shuffle_vector(*halves, order), floats)
    # An FP8 code is a float16 with one bit less of exponent, which holds for small ones too.
    shorts = ir.VectorType(_SHORT, floats.count)
    shifted = builder.shl(builder.sext(load(_BYTE, floats.count), shorts), shorts(7))
    halves = builder.and_(shifted, shorts(~0x4000))
    return builder.fpext(
        builder.bitcast(halves, ir.VectorType(ir.HalfType(), floats.count)), floats
    )
