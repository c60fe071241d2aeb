"""PyTorch's operators in terms of our kernels, so that a graph can replay them natively.

Each function here takes what an operator has returned, and then the operator's own arguments. It
launches the kernels that would write the same into that result.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hpu_specdec.devices.cpu.kernels import empty
from hpu_specdec.devices.cpu.operators.elementwise import (
    NAMES,
    NoKernel,
    contiguous,
    copy_elements,
    count_up,
    elementwise,
)
from hpu_specdec.devices.cpu.operators.indexing import ADD, MAX, READ, WRITE, index
from hpu_specdec.devices.cpu.operators.reductions import REDUCTIONS, matmul, reduce, topk
from hpu_specdec.devices.signatures import tensors_in

__all__ = ["NoKernel", "copy_elements", "lower"]

# These say what the result is to look like, which it shows by itself.
_OF_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def lower(operator: Any, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if (function := _lowering(operator)) is None:
        raise NoKernel
    if any(each.numel() for each in tensors_in(result)):
        options = {name: kwargs[name] for name in kwargs.keys() - _OF_THE_RESULT}
        function(result, *args, **options)


@cache
def _lowering(operator: Any) -> Callable[..., Any] | None:
    if operator.namespace != "aten" or any(each.is_out for each in operator._schema.arguments):
        return None
    if operator.is_view:  # It has had to make a copy.
        return _reshape
    name = operator.overloadpacket.__name__
    return _LOWERINGS.get(name.removesuffix("_"))


def _temporary(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return empty(*like.shape, dtype=dtype or like.dtype)


def _plain(name: str, out: Tensor, *operands: Any, **options: Any) -> None:
    """Options such as `alpha` and `rounding_mode` are rare, and have no kernel."""
    if options != ({"approximate": "tanh"} if name == "gelu" else {}):
        raise NoKernel
    if len(operands) > {"add": 2, "sub": 2, "softplus": 1}.get(name, 3):
        raise NoKernel
    elementwise(name, out, *operands)


def _reshape(out: Tensor, values: Tensor, *_: Any, **__: Any) -> None:
    copy_elements(out if out.shape == values.shape else out.view(values.shape), values)


def _arange(out: Tensor, *bounds: Any) -> None:
    start, _, step = (0, 0, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not all(isinstance(each, int) and abs(each) < 2**31 for each in bounds):
        raise NoKernel
    count_up(out, start, step)


def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    parts = [each for each in parts if each.numel()]
    starts = accumulate((each.shape[dim] for each in parts), initial=0)
    for part, start in zip(parts, starts, strict=False):
        copy_elements(out.narrow(dim, start, part.shape[dim]), part)


def _stack(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    for into, part in zip(out.unbind(dim), parts, strict=True):
        copy_elements(into, part)


def _pad(out: Tensor, values: Tensor, pad: Sequence[int], value: float = 0) -> None:
    if min(pad) < 0:
        raise NoKernel
    if any(pad):
        copy_elements(out, value)
    for back, before in enumerate(pad[::2], 1):
        out = out.narrow(-back, before, values.shape[-back])
    copy_elements(out, values)


def _clamp(out: Tensor, values: Tensor, low: Any = None, high: Any = None) -> None:
    if low is not None:
        values = elementwise("maximum", out if high is None else _temporary(out), values, low)
    if high is not None:
        elementwise("minimum", out, values, high)


def _nan_to_num(out: Tensor, values: Tensor, nan: Any = None, *limits: Any) -> None:
    if not out.is_floating_point():
        raise NoKernel
    largest, (high, low) = torch.finfo(out.dtype).max, (*limits, None, None)[:2]
    kept, is_hit = values, _temporary(out, torch.bool)
    for old, new, default in (torch.inf, high, largest), (-torch.inf, low, -largest):
        elementwise("eq", is_hit, values, old)
        kept = elementwise("where", _temporary(out), is_hit, default if new is None else new, kept)
    elementwise("where", out, elementwise("ne", is_hit, values, values), nan or 0.0, kept)


def _pow(out: Tensor, values: Any, exponent: Any) -> None:
    if isinstance(exponent, Tensor) or (exponent != 2 and exponent % 1 == 0):
        raise NoKernel
    if exponent == 2:
        elementwise("mul", out, values, values)
    else:
        logarithm = elementwise("log", _temporary(out, torch.float32), values)
        elementwise("exp", out, elementwise("mul", logarithm, logarithm, exponent))


def _invert(out: Tensor, values: Tensor) -> None:
    elementwise("bitwise_xor", out, values, 1 if out.dtype == torch.bool else -1)


def _reduce(name: str, out: Tensor, values: Tensor, dims: Any = None, *_: Any) -> Tensor:
    return reduce(name, out, values, [dims] if isinstance(dims, int) else dims or ())


def _mean(out: Tensor, values: Tensor, *options: Any) -> None:
    total = _reduce("sum", _temporary(out, torch.float32), values, *options)
    elementwise("div", out, total, values.numel() // out.numel())


def _max(out: Any, values: Tensor, *options: Any) -> None:
    if isinstance(out, Tensor):
        raise NoKernel
    for name, into in zip(("amax", "argmax"), out, strict=True):
        _reduce(name, into, values, *options)


def _layer_norm(out: Any, values: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> None:
    dims, (mean, scale) = range(-len(shape), 0), (_temporary(x, torch.float32) for x in out[1:])
    _mean(mean, values := contiguous(values, torch.float32), dims)
    centred = elementwise("sub", _temporary(values), values, mean)
    _mean(scale, elementwise("mul", _temporary(values), centred, centred), dims)
    elementwise("rsqrt", scale, elementwise("add", scale, scale, eps))
    for name, operand in ("mul", scale), ("mul", weight), ("add", bias):
        if operand is not None:
            elementwise(name, centred, centred, operand)
    for into, found in zip(out, (centred, mean, scale), strict=True):
        copy_elements(into, found)


def _update(
    action: int, out: Tensor, table: Tensor, dim: int, indices: Tensor, new: Tensor, **options: Any
) -> None:
    if options or not out.is_contiguous():
        raise NoKernel
    if out is not table:
        copy_elements(out, table)
    index(action, out, dim, indices, new)


def _index_reduce(out: Tensor, *arguments: Any, **options: Any) -> None:
    if arguments[-1] != "amax":
        raise NoKernel
    _update(MAX, out, *arguments[:-1], **options)


def _addmm(out: Tensor, bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> None:
    if factors:
        raise NoKernel
    matmul(product := _temporary(out, torch.float32), left, right)
    elementwise("add", out, product, bias)


def _same(function: Callable[..., Any], names: str) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), function)


_LOWERINGS: dict[str, Callable[..., Any]] = {
    **{name: partial(_plain, name) for name in NAMES},
    **{name: partial(_reduce, name) for name in REDUCTIONS},
    **_same(lambda *_: None, "empty empty_like empty_strided new_empty"),
    **_same(lambda out, *_: copy_elements(out, 0), "zero zeros zeros_like new_zeros"),
    **_same(lambda out, *_: copy_elements(out, 1), "ones ones_like new_ones"),
    **_same(lambda out, *args: copy_elements(out, args[-1]), "fill full full_like new_full"),
    **_same(copy_elements, "scalar_tensor clone _to_copy"),
    **_same(matmul, "mm bmm"),
    "copy": lambda out, _, values, *__: copy_elements(out, values),
    "arange": _arange,
    "cat": _cat,
    "stack": _stack,
    "constant_pad_nd": _pad,
    "gt": lambda out, left, right: elementwise("lt", out, right, left),
    "ge": lambda out, left, right: elementwise("le", out, right, left),
    "rsub": lambda out, left, right, *rest, **options: _plain(
        "sub", out, right, left, *rest, **options
    ),
    "reciprocal": lambda out, values: elementwise("div", out, 1.0, values),
    "relu": lambda out, values: _clamp(out, values, 0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda out, values, high: _clamp(out, values, None, high),
    "masked_fill": lambda out, values, mask, new: elementwise("where", out, mask, new, values),
    "nan_to_num": _nan_to_num,
    "pow": _pow,
    "bitwise_not": _invert,
    "mean": _mean,
    "max": _max,
    "topk": topk,
    "native_layer_norm": _layer_norm,
    "addmm": _addmm,
    "index_select": lambda out, table, dim, indices: index(READ, table, dim, indices, out),
    "embedding": lambda out, table, indices, *_: index(READ, table, 0, indices, out),
    "gather": lambda out, table, dim, indices, **_: index(READ, table, dim, indices, out, True),
    "index_copy": partial(_update, WRITE),
    "index_add": partial(_update, ADD),
    "index_reduce": _index_reduce,
}
