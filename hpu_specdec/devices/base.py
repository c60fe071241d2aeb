"""The interface between the runner and a device."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

from hpu_specdec.ops.attention import block_product, dense_attention

Function = TypeVar("Function", bound=Callable)


@dataclass(frozen=True)
class Limits:
    """The sizes that suit a device. A larger batch is split into several passes."""

    block_size: int  # unless the user sets one
    min_prefill_tokens: int
    max_prefill_tokens: int
    max_decode_rows: int
    max_decode_context: int  # tokens that one pass gathers, or one full sequence if that is more
    max_cache_tokens: int  # likewise at least one full sequence
    fine_buckets: bool  # two buckets for each doubling, not one


@dataclass
class Counters:
    host_reads: int = 0
    uploads: int = 0
    graphs: Counter[str] = field(default_factory=Counter)  # captures in each family


class Device(ABC):
    """Memory, transfers, kernels and graph capture.

    A graph is a function of tensors, tuples of tensors and plain scalars. It is captured once
    for each combination of shapes and scalar values, and a replay runs none of its Python. It
    returns None, a tensor or a flat tuple of tensors, which its next replay may overwrite.
    """

    dist_backend: ClassVar[str]
    limits: ClassVar[Limits]

    def __init__(self) -> None:
        self.counters = Counters()
        self.capturing = False  # Until this is set, graphs run as the plain functions they are.

    # Operations for which a device may have a fused kernel.
    dense_attention = staticmethod(dense_attention)
    block_product = staticmethod(block_product)

    @abstractmethod
    def adopt(self, model: nn.Module) -> None:
        """Move a loaded model here and give it this device's kernels."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor of any shape here. The caller must not change it afterwards."""

    @abstractmethod
    def read(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Queue a copy of a tensor as it is now. Calling the result waits for the copy."""

    @abstractmethod
    def graph(self, family: str, function: Function, *state: nn.Module) -> Function:
        """Make a graph. Every tensor it touches is an argument or belongs to `state`."""

    @abstractmethod
    def layered_graph(
        self,
        family: str,
        function: Function,
        layers: nn.ModuleList,
        shared: Callable[[], Iterable[Tensor]],
    ) -> Function:
        """Make a graph of a function that runs a stack of like decoder layers.

        A device may capture one layer and replay it for all. `shared` gives the tensors that a
        layer reads beside its arguments and its own.
        """

    @abstractmethod
    def compile_only(self) -> AbstractContextManager[None]:
        """Within this, graphs are captured but need not run, so their results mean nothing."""

    @abstractmethod
    def free_memory(self) -> int:
        """In bytes."""

    @abstractmethod
    def peak_memory(self, work: Callable[[], None]) -> int:
        """Run `work`, and return the most bytes that it held at once."""
