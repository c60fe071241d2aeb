"""What a graph becomes: a table of launches, which native code replays.

An operator for which we have no kernel is a `Fallback`. It cuts the table in two.
"""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_specdec.config.limits import cdiv
from hpu_specdec.devices.cpu import kernels
from hpu_specdec.devices.cpu.loops.tables import SOURCE_BITS, run, run_table
from hpu_specdec.devices.signatures import rebuilder, tensors_in

_ALIGNMENT = 64
_HOT_BYTES = 2**20


class _Hot(threading.local):
    """Small programs share their scratch memory, which spares each replay an allocation."""

    def __init__(self) -> None:
        self.scratch = torch.empty(_HOT_BYTES, dtype=torch.uint8)


_hot = _Hot()


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Fallback:
    """A call of PyTorch's own operator, on the memory at the addresses that it is given."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.operator, self._names = operator, list(kwargs)
        self._rebuild = rebuilder((args, tuple(kwargs.values())))
        self._layouts = [
            (each.dtype, each.shape, each.stride()) for each in tensors_in((args, kwargs, result))
        ]
        self._number = result if isinstance(result, int | float) else None

    def __call__(self, addresses: list[int]) -> None:
        tensors = iter(list(map(_tensor_at, addresses, self._layouts)))
        args, values = self._rebuild(tensors)
        result = self.operator(*args, **dict(zip(self._names, values, strict=True)))
        pairs = list(zip(tensors, tensors_in(result), strict=True))
        is_changed = self._number is not None and result != self._number
        if is_changed or any(into.shape != new.shape for into, new in pairs):
            raise RuntimeError(f"A graph cannot hold {self.operator}, which depends on the data.")
        for into, new in pairs:
            if into.data_ptr() != new.data_ptr():
                into.copy_(new)


def _tensor_at(address: int, layout: tuple[torch.dtype, torch.Size, tuple[int, ...]]) -> Tensor:
    dtype, shape, strides = layout
    if not shape.numel():
        return torch.empty(shape, dtype=dtype)
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_byte * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


class Step(NamedTuple):
    values: list[Any]  # the words of a launch, or the offsets of a fallback's tensors
    sources: list[int]  # for each of those
    fallback: Fallback | None


class _Part(NamedTuple):
    words: np.ndarray
    address: int  # of the words
    is_shared: bool
    fallback: Fallback | None


class Program:
    """A replay gives it the addresses of its inputs, its outputs and its scratch memory."""

    def __init__(
        self,
        steps: Sequence[Step],
        num_inputs: int,
        sizes: Sequence[int],  # the bytes of each source after the inputs
        outputs: dict[int, Tensor],  # by their sources
        constants: Sequence[Tensor],
    ) -> None:
        self.outputs = [(each.shape, each.dtype) for each in outputs.values()]
        self._constants = constants
        scratch = {
            source: size
            for source, size in enumerate(sizes, num_inputs + 1)
            if source not in outputs
        }
        offsets, self._scratch_bytes = _share_memory(steps, scratch)
        # All the scratch memory becomes one source, which follows the outputs.
        numbers = np.arange(1 + num_inputs + len(sizes))
        starts = np.zeros_like(numbers)
        numbers[list(outputs)] = num_inputs + 1 + np.arange(len(outputs))
        numbers[list(offsets)] = num_inputs + 1 + len(outputs)
        starts[list(offsets)] = list(offsets.values())
        self._parts = []
        for fallback, group in groupby(steps, lambda step: step.fallback):
            own = list(group)
            values = np.fromiter(chain.from_iterable(step.values for step in own), int)
            sources = np.fromiter(chain.from_iterable(step.sources for step in own), int)
            words = (values + starts[sources]) << SOURCE_BITS | numbers[sources]
            if fallback is None:
                longest = max(len(step.values) for step in own)
                words = np.concatenate([[longest << SOURCE_BITS], words, [0]])
            is_shared = fallback is None and any(step.values[2] for step in own)
            self._parts.append(_Part(words, words.ctypes.data, is_shared, fallback))

    @property
    def fallbacks(self) -> Iterator[Any]:
        return (part.fallback.operator for part in self._parts if part.fallback)

    def __call__(self, addresses: list[int]) -> list[Tensor]:
        outputs = [torch.empty(shape, dtype=dtype) for shape, dtype in self.outputs]
        scratch = _hot.scratch if self._scratch_bytes <= _HOT_BYTES else self.new_scratch()
        addresses = [0, *addresses, *map(Tensor.data_ptr, outputs), scratch.data_ptr()]
        for words, address, is_shared, fallback in self._parts:
            if fallback is None:
                addresses[0] = address
                run(addresses, is_shared)
            else:
                addresses[0], places = 0, (divmod(word, 2**SOURCE_BITS) for word in words.tolist())
                fallback([addresses[source] + offset for offset, source in places])
        return outputs

    def launch(self, tensors: Sequence[Tensor]) -> None:
        """Become one launch of the program that is being recorded. It must have no fallback."""
        for part in self._parts:
            kernels.launch_words(run_table, part.is_shared, [part.address, *tensors])

    def new_scratch(self) -> Tensor:
        return torch.empty(self._scratch_bytes, dtype=torch.uint8)


def _share_memory(steps: Sequence[Step], sizes: dict[int, int]) -> tuple[dict[int, int], int]:
    """Return an offset for each temporary, and the bytes of all. One that is dead makes room."""
    uses = [sizes.keys() & set(step.sources) for step in steps]
    last_use = {source: index for index, sources in enumerate(uses) for source in sources}
    offsets: dict[int, int] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)  # by size
    total = 0
    for index, sources in enumerate(uses):
        lines = {source: cdiv(sizes[source], _ALIGNMENT) for source in sources}
        for source in lines.keys() - offsets.keys():
            offsets[source] = free[lines[source]].pop() if free[lines[source]] else total
            total = max(total, offsets[source] + lines[source] * _ALIGNMENT)
        for source, size in lines.items():
            if last_use[source] == index:
                free[size].append(offsets[source])
    return offsets, total
