"""Attention's inner loops, in LLVM's vectors. Each takes one `PANEL` of keys."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from hpu_specdec.devices.cpu.loops.vectors import (
    LANES,
    PANEL,
    READ_AGAIN,
    emit_exp,
    emit_prefetch,
    spread,
)

_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_SCORES, _NUMBERS = ir.VectorType(_FLOAT, PANEL), ir.VectorType(_INT, PANEL)


@intrinsic(prefer_literal=True)
def into_panel(_: Any, panel: Any, keys: Any, size: Any, ahead: Any) -> Any:
    """Transpose keys [n, size] into a panel [size, PANEL], where the last key fills what is left.

    With each key, the bytes that lie `ahead` of it are asked for.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, given = (
            context.make_array(signature.args[n])(context, builder, values[n]) for n in (0, 1)
        )
        last = builder.sub(builder.extract_value(given.shape, 0), _LONG(1))
        first, stride = builder.ptrtoint(given.data, _LONG), builder.extract_value(given.strides, 0)

        def square(top: Any, left: Any, width: int) -> None:
            rows = []
            for offset in range(LANES):
                row = builder.add(top, _LONG(offset))
                row = builder.select(builder.icmp_signed("<", row, last), row, last)
                address = builder.add(
                    builder.add(first, builder.mul(row, stride)), builder.mul(left, _LONG(4))
                )
                emit_prefetch(builder, builder.add(address, values[3]), READ_AGAIN)
                loaded = builder.load(
                    builder.inttoptr(address, ir.VectorType(_FLOAT, width).as_pointer()), align=4
                )
                rows.append(_shuffle(builder, loaded, loaded, [n % width for n in range(LANES)]))
            # Interleaving the two halves of the rows, once for each bit of a lane, transposes them.
            half = LANES // 2
            orders = [[start + n // 2 + n % 2 * LANES for n in range(LANES)] for start in (0, half)]
            for _ in range(half.bit_length()):
                rows = [
                    _shuffle(builder, rows[n], rows[half + n], order)
                    for n in range(half)
                    for order in orders
                ]
            for offset, column in enumerate(rows[:width]):
                place = builder.add(
                    builder.mul(builder.add(left, _LONG(offset)), _LONG(PANEL)), top
                )
                builder.store(
                    column,
                    builder.bitcast(builder.gep(out.data, [place]), column.type.as_pointer()),
                    4,
                )

        whole, rest = divmod(size.literal_value, LANES)
        with cgutils.for_range(builder, _LONG(PANEL // LANES)) as outer:
            top = builder.mul(outer.index, _LONG(LANES))
            with cgutils.for_range(builder, _LONG(whole)) as inner:
                square(top, builder.mul(inner.index, _LONG(LANES)), LANES)
            if rest:
                square(top, _LONG(whole * LANES), rest)

    return numba.void(panel, keys, size, numba.int64), generate


@intrinsic
def count_seen(_: Any, bias: Any, count: Any) -> Any:
    """Of the first `count` floats at an address, the number up to the last that is not -inf."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        is_seen = builder.fcmp_ordered(">", _load_bias(builder, *values), _SCORES(float("-inf")))
        bits = builder.zext(builder.bitcast(is_seen, ir.IntType(PANEL)), _LONG)
        return builder.sub(_LONG(64), builder.ctlz(bits, cgutils.false_bit))

    return numba.int64(numba.int64, numba.int64), generate


@intrinsic
def soften(_: Any, scores: Any, bias: Any, count: Any, state: Any) -> Any:
    """One step of a query's running softmax, which turns its first `count` scores into weights.

    The others are addresses. The state has the highest score so far and the weights' total, and
    gets a third float: the factor for all earlier weights.
    """

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        def higher(left: Any, right: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", left, right), left, right)

        row, kept = (
            builder.inttoptr(values[0], _SCORES.as_pointer()),
            builder.inttoptr(values[3], _FLOAT.as_pointer()),
        )
        places = [builder.gep(kept, [_INT(n)]) for n in range(3)]
        biased = builder.fadd(builder.load(row, align=4), _load_bias(builder, values[1], values[2]))
        peak = higher(_fold(builder, biased, higher), before := builder.load(places[0]))
        weights = emit_exp(builder, builder.fsub(biased, spread(builder, peak, _SCORES)))
        factor = emit_exp(builder, builder.fsub(before, peak))
        total = builder.fmul(builder.load(places[1]), factor)
        total = builder.fadd(total, _fold(builder, weights, builder.fadd))
        builder.store(weights, row, align=4)
        for value, place in zip((peak, total, factor), places, strict=True):
            builder.store(value, place)

    return numba.void(*[numba.int64] * 4), generate


def _load_bias(builder: Any, address: Any, count: Any) -> Any:
    """Beyond `count` floats, nothing is read, and the bias is -inf."""
    limit = spread(builder, builder.trunc(count, _INT), _NUMBERS)
    is_read = builder.icmp_signed("<", _NUMBERS(list(range(PANEL))), limit)
    arguments = (
        builder.inttoptr(address, _SCORES.as_pointer()),
        _INT(4),
        is_read,
        _SCORES(float("-inf")),
    )
    kind = ir.FunctionType(_SCORES, [each.type for each in arguments])
    load = cgutils.get_or_insert_function(builder.module, kind, f"llvm.masked.load.v{PANEL}f32.p0")
    return builder.call(load, arguments)


def _shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT, len(order))(order))


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while half := vector.type.count // 2:
        halves = (_shuffle(builder, vector, vector, [*range(n, n + half)]) for n in (0, half))
        vector = combine(*halves)
    return builder.extract_element(vector, _INT(0))
