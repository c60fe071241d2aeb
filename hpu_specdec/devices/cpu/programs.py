"""Replaying a function that only launches our kernels, such as a region of Llama's layers.

Its launches are recorded once, as a table. A replay fills in the addresses of that call's tensors
and runs the whole table in native code.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_specdec.config.limits import cdiv
from hpu_specdec.devices.cpu import kernels
from hpu_specdec.devices.cpu.layers import add, select_rows, side_by_side
from hpu_specdec.devices.signatures import rebuilder, tensors_in

_ALIGNMENT = 64


class NotRecordable(Exception):
    """The function uses an operator that is not ours. Nothing of it has run."""


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Recording(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        if any(each.is_mkldnn or not each.is_contiguous() for each in inputs):
            raise NotRecordable
        storages = [_storage(each) for each in inputs if each.numel()]
        self.inputs = set(storages)
        if len(self.inputs) < len(storages):  # A later call may pass tensors that lie apart.
            raise NotRecordable
        self.scratch: dict[int, Tensor] = {}  # Holding these keeps their addresses apart.
        self.launches: list[list[int]] = []
        self.addresses: list[tuple[int, int, int]] = []  # the launch, the word and the storage

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.is_view or operator in kernels.recordable:
            return operator(*args, **kwargs or {})
        # Models add their residuals themselves, with no module that we could replace.
        if operator is torch.ops.aten.add.Tensor and not kwargs and _are_alike(*args):
            return add(*args)
        if operator is torch.ops.aten.index_select.default and _selects_rows(*args):
            return select_rows(args[0], args[2])
        if operator is torch.ops.aten.cat.default and _joins_columns(*args):
            return side_by_side(args[0])  # These are the aux hidden states.
        raise NotRecordable

    def allocated(self, tensor: Tensor) -> None:
        self.scratch[_storage(tensor)] = tensor

    def is_whole(self, tensor: Tensor) -> bool:
        """Whether a kernel has made it, and it is not just a part of what that kernel made."""
        made = self.scratch.get(_storage(tensor))
        return made is not None and tensor.is_contiguous() and tensor.nbytes == made.nbytes

    def launched(self, words: list[int], arguments: Sequence[kernels.Argument]) -> None:
        for index, each in enumerate(arguments):
            if isinstance(each, Tensor):
                # An operator such as `reshape` may have made a copy where it could make no view.
                if (storage := _storage(each)) not in self.inputs and storage not in self.scratch:
                    raise NotRecordable
                word = kernels.HEADER_WORDS + index * kernels.ARGUMENT_WORDS
                self.addresses.append((len(self.launches), word, storage))
        self.launches.append(words)


def _are_alike(left: Tensor, right: Any) -> bool:
    is_matrix = left.dtype == torch.float32 and left.dim() > 1 and isinstance(right, Tensor)
    return is_matrix and (left.shape, left.dtype) == (right.shape, right.dtype)


def _selects_rows(values: Tensor, dim: int, indices: Tensor) -> bool:
    is_matrix = values.dtype == torch.float32 and values.dim() == 2
    return is_matrix and dim == 0 and indices.dtype == torch.int32 and indices.stride() == (1,)


def _joins_columns(parts: list[Tensor], dim: int = 0) -> bool:
    return dim == 1 and parts[0].dim() == 2 and all(_are_alike(parts[0], each) for each in parts)


class Program:
    def __init__(self, function: Callable[[], Any], inputs: Sequence[Tensor]) -> None:
        """Record a function that touches no tensors but `inputs`, without running it."""
        recording = _Recording(inputs)
        token = kernels.recorder.set(recording)
        try:
            with recording:
                result = function()
        finally:
            kernels.recorder.reset(token)
        if not (outputs := list(tensors_in(result))) or not all(map(recording.is_whole, outputs)):
            raise NotRecordable
        self.output_shapes, self.rebuild = [each.shape for each in outputs], rebuilder(result)

        # Each address is an offset from an input, from an output or from the memory for the rest.
        known = {_storage(each): (n, each.data_ptr()) for n, each in enumerate([*inputs, *outputs])}
        offsets, self._scratch_bytes = _share_memory(recording, known)
        last = len(inputs) + len(outputs)
        known |= {storage: (last, storage - offset) for storage, offset in offsets.items()}
        width = max(map(len, recording.launches))
        self._table = np.array([each + [0] * (width - len(each)) for each in recording.launches])
        launches, words, storages = zip(*recording.addresses, strict=True)
        self._sources, starts = np.array([known[storage] for storage in storages]).T
        self._places = np.array(launches) * width + words
        self._offsets = self._table.take(self._places) - starts

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        outputs = [torch.empty(shape, dtype=torch.float32) for shape in self.output_shapes]
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8)
        tensors = [*(each.contiguous() for each in inputs), *outputs, scratch]
        starts = np.array([each.data_ptr() for each in tensors])
        self._table.put(self._places, starts[self._sources] + self._offsets)
        kernels.run(self._table, torch.get_num_threads())
        return outputs


def _share_memory(recording: _Recording, others: Container[int]) -> tuple[dict[int, int], int]:
    """Return an offset for each temporary, and the bytes of all. One that is dead makes room."""
    uses = [
        (launch, storage) for launch, _, storage in recording.addresses if storage not in others
    ]
    last_use = {storage: launch for launch, storage in uses}
    offsets: dict[int, int] = {}
    latest: dict[tuple[int, int], int] = {}  # the last use of each place, by its size and offset
    total = 0
    for launch, storage in uses:
        if storage not in offsets:
            size = cdiv(recording.scratch[storage].nbytes, _ALIGNMENT) * _ALIGNMENT
            free = (start for (own, start), end in latest.items() if own == size and end < launch)
            offsets[storage] = start = next(free, total)
            latest[size, start], total = last_use[storage], max(total, start + size)
    return offsets, total
