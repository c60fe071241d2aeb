"""Telling which calls may share one capture of a graph."""

import sys
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from inspect import iscode, isfunction, ismethod, isroutine, unwrap
from itertools import chain
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.devices.base import Device

# vLLM gives each layer its name, which serves only to load its weights and to look it up.
_NAMES = {"prefix", "layer_name"}
_MODULE_BOOKKEEPING = set(vars(nn.Module()))
_kinds: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def signature(value: Any) -> Hashable:
    """Return what tells one capture of a graph from another."""
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, tuple | list):
        return tuple(map(signature, value))
    return kind_of(value) if isinstance(value, nn.Module) else value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def rebuilder(result: Any) -> Callable[[Iterator[Tensor]], Any]:
    """Return a function that gives a trace's flat outputs the structure of `result`."""
    if isinstance(result, Tensor):
        return next
    if not isinstance(result, tuple | list):
        return lambda _: result
    make, parts = getattr(type(result), "_make", tuple), list(map(rebuilder, result))
    return lambda tensors: make([part(tensors) for part in parts])


def kind_of(module: nn.Module) -> str:
    """Describe all of a module but the values of its tensors. Those of one kind compute alike."""
    if module not in _kinds:
        tensors = chain(module.named_parameters(), module.named_buffers())
        parts: list[Any] = [(name, tensor.shape, tensor.dtype) for name, tensor in tensors]
        # Many layers store their number and never read it.
        classes: set[Any] = {type(each) for each in module.modules()}
        is_numbered = any(_reads(each_class, "layer_idx") for each_class in classes)
        ignored = _NAMES | _MODULE_BOOKKEEPING | (set() if is_numbered else {"layer_idx"})
        parts += [
            (name, type(each), _options(each, ignored)) for name, each in module.named_modules()
        ]
        _kinds[module] = sys.intern(repr(parts))
    return _kinds[module]


def _options(module: nn.Module, ignored: set[str]) -> dict[str, Any]:
    return {name: _describe(value) for name, value in vars(module).items() if name not in ignored}


@cache
def _reads(cls: Any, attribute: str) -> bool:
    """Whether any method names the attribute, other than the one that sets it."""

    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in filter(iscode, code.co_consts):  # such as a comprehension
            yield from names(inner)

    members = chain.from_iterable(vars(parent).items() for parent in cls.__mro__)
    methods = (getattr(member, "fget", member) for name, member in members if name != "__init__")
    functions = (unwrap(method) for method in methods if isroutine(method))
    return any(attribute in names(each.__code__) for each in functions if isfunction(each))


def _describe(value: Any, depth: int = 3) -> Any:
    """What cannot be compared is known by its identity, so that doubt makes a new kind."""
    if isinstance(value, bool | int | float | str | range | torch.dtype | None):
        return value
    if ismethod(value) and isinstance(value.__self__, nn.Module):  # as in vLLM's `CustomOp`
        return value.__func__
    if depth == 0 or isinstance(value, Tensor | Device | VllmConfig) or callable(value):
        return f"at {id(value):#x}"
    if isinstance(value, tuple | list):
        return [_describe(item, depth - 1) for item in value]
    if (fields := value if isinstance(value, dict) else getattr(value, "__dict__", None)) is None:
        return f"at {id(value):#x}"
    return type(value), {name: _describe(item, depth - 1) for name, item in fields.items()}
