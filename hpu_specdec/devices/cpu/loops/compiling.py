"""How a kernel is compiled, and how it reaches its arguments and its memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from hpu_specdec.config.numba_cache import compile_with_cache

# These are the types that `unpack` takes. None arrives as an array without rows. A matrix whose
# rows lie apart, such as the queries within a fused projection, arrives as wide as its stride.
FLOATS, MATRIX = numba.float32[::1], numba.float32[:, ::1]
INTS, LONGS = numba.int32[::1], numba.int64[::1]
INT, FLOAT = numba.int64, numba.float32

# A kernel raises nothing and allocates nothing, so it need not count references either.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
WORDS = numba.types.CPointer(numba.int64)
KERNEL = numba.void(WORDS, numba.int64, numba.int64)

inlined = numba.njit(forceinline=True, **_OPTIONS)  # for a kernel's small helpers


def kernel(function: Callable[[Any, int, int], None], reorders: bool = True) -> Any:
    """Compile a function of a launch's arguments, its thread's number and the number of threads."""
    # Each variant gets a cache file of its own, since processes may write theirs at one time.
    function.__qualname__ += "".join(f"-{c.cell_contents}" for c in function.__closure__ or ())
    # Reordering sums lets them vectorise. The other fast-math flags would assume away NaN.
    flags = {"reassoc", "contract"} if reorders else False
    return compile_with_cache(numba.cfunc, KERNEL, fastmath=flags, **_OPTIONS)(function)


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
    array = context.make_array(kind)(context, builder)
    size = shape[0].type(kind.dtype.bitwidth // 8)
    strides = [builder.mul(shape[1], size), size][-kind.ndim :]
    populate_array(array, data, shape[: kind.ndim], strides, size, meminfo=None)
    return array._getvalue()


@inlined
def share(size: int, thread: int, threads: int) -> Any:
    """This thread's part of `range(size)`."""
    return range(size * thread // threads, size * (thread + 1) // threads)
