"""Launching a kernel from Python, which runs it, or records it for a graph, or both."""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hpu_specdec.devices.cpu.loops.tables import HEADER_WORDS, SOURCE_BITS, run

_MIN_SHARED_WORK = 2**15  # With fewer operations, waiting for a thread costs more than it saves.


class Address(NamedTuple):
    """An argument that arrives as an `INT`: where a tensor of any shape starts."""

    tensor: Tensor


Argument = Tensor | Address | int | float | None
Launch = list[int | Tensor]  # A tensor stands for its address.


class Recorder(Protocol):
    is_running: bool  # whether a launch also runs

    def allocated(self, tensor: Tensor) -> None: ...

    def launched(self, launch: Launch) -> None: ...


_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate a kernel's output."""
    if (recording := _recorder.get()) is None:
        return torch.empty(shape, dtype=dtype)
    with torch._C._DisableTorchDispatch():
        tensor = (torch.empty if recording.is_running else torch.zeros)(shape, dtype=dtype)
    recording.allocated(tensor)
    return tensor


def as_rows(tensor: Tensor) -> Tensor:  # [T, ...] -> [T, X] with no gap within a row
    matrix = tensor if tensor.dim() == 2 else tensor.flatten(1)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def float_bits(value: float) -> int:
    return struct.unpack("i", ctypes.c_float(value))[0]


def launch(compiled: Any, work: int, *arguments: Argument) -> None:
    """Run a kernel. Its tensors are contiguous vectors, or come from `as_rows`."""
    words: Launch = []
    for each in arguments:
        if isinstance(each, Tensor):
            shape = each.shape
            words += each, shape[0], each.stride(0) if shape[0] > 1 else shape[-1]
        elif each is None:
            words += 0, 0, 0
        elif isinstance(each, float):
            words.append(float_bits(each))
        else:
            words.append(each.tensor if isinstance(each, Address) else each)
    launch_words(compiled, work >= _MIN_SHARED_WORK, words)


@contextmanager
def recorded_by(recording: Recorder) -> Iterator[None]:
    token = _recorder.set(recording)
    try:
        yield
    finally:
        _recorder.reset(token)


def without_launches() -> AbstractContextManager[None]:
    """Within this, no kernel runs, and the outputs of each are zeros."""
    return recorded_by(SimpleNamespace(is_running=False, allocated=id, launched=id))


def is_running() -> bool:
    """Whether anybody will look at what is computed now."""
    return (recording := _recorder.get()) is None or recording.is_running


def launch_words(compiled: Any, is_shared: bool, arguments: Launch) -> None:
    words = [HEADER_WORDS + len(arguments), compiled.address, is_shared, *arguments]
    if (recording := _recorder.get()) is not None:
        recording.launched(words)
    if is_running():
        values = [each.data_ptr() if isinstance(each, Tensor) else each for each in words]
        table = np.array([len(words), *values, 0]) << SOURCE_BITS
        run([table.ctypes.data], is_shared)
