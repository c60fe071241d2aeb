"""The interface between the runner and a device."""

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hpu_specdec.config.limits import Limits
from hpu_specdec.ops.attention import dense_attention, sum_by_row
from hpu_specdec.ops.truncation import cutoff

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Function = TypeVar("Function", bound=Callable)
Outputs = TypeVar("Outputs", bound=tuple)

NO_GAUDI = "Without a Gaudi, set HPU_SPECDEC_DEVICE=cpu to run the same runner on the CPU."


@dataclass
class Counters:
    host_reads: int = 0
    uploads: int = 0
    launches: int = 0  # graph replays, and operators outside graphs
    graphs: Counter[str] = field(default_factory=Counter)  # captures in each family
    traces: int = 0  # by Dynamo, each of which serves many captures


class FP8Casts(NamedTuple):
    """How a device turns values of any shape into FP8 codes and back, under a scale [1]."""

    encode: Callable[[Tensor, Tensor], Tensor]  # A value that is too large gets the largest code.
    decode: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    storage_dtype: torch.dtype
    widening: float = 1.0  # A checkpoint's scales grow by this where the codes stop short of 448.


class PagedKernels(NamedTuple):
    """Attention that reads a cache's blocks where they lie. The shapes are `PagedAttention`'s."""

    # It takes the cache, new keys or values, `slot_mapping` and `head_rows`.
    write: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    # It takes the queries, both caches, `head_rows`, the metadata's `block_ids`, `mask` and
    # `owners`, a list with any `DraftKeys`, and the sinks, the scale and the soft cap.
    attend: Callable[..., Tensor]
    nan_on_overflow: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # as in `ops.finite`
    max_dense_tokens: int  # A pass of one row that has more tokens goes to `dense_attention`.


class Capacity(NamedTuple):
    name: str
    free_bytes: int  # as `free_memory` would give once the weights are loaded
    max_cache_tokens: int


class Device(ABC):
    """Memory, transfers, kernels and graph capture.

    A graph is a function of tensors, modules, plain scalars and tuples of those. It is captured
    once for each combination of shapes, kinds of module and scalar values, and a replay runs none
    of its Python. It returns tensors, tuples or None, and its next replay may overwrite them.
    Pass it whole tensors, each once: a view or a repeat may count as another combination.
    """

    torch_device: ClassVar[str]
    dist_backend: ClassVar[str]
    communicator: ClassVar[str]  # vLLM's class for collectives
    opaque_collectives: ClassVar[bool]  # whether a graph needs them wrapped in vLLM's operators
    limits: ClassVar[Limits]
    fp8: FP8Casts
    profiler_activities: ClassVar[tuple[Any, ...]] = ()  # beside the host's
    # Whether its memory is the host's: ranks then share it, and a cache takes it only when written.
    has_host_memory = False
    bytes_per_warm_up_pass = 0  # that its graphs take, unless `free_memory` has left room for them
    has_mxfp4 = True  # whether a graph can hold experts in that format
    warm_up_runs = 1  # how often a graph must run until it has nothing left to compile

    def __init__(self, card: int | None = None) -> None:
        """Take a card by its number, or else any that is free."""
        self.counters = Counters()
        self.paged_kernels: dict[torch.dtype, PagedKernels] = {}  # by the dtype of the cache
        self.capturing = False  # Until this is set, graphs run as the plain functions they are.
        # While set, each graph is waited for, and its seconds are added to its family's.
        self.stopwatch: defaultdict[str, float] | None = None

    @classmethod  # noqa: B027
    def configure(cls, config: "VllmConfig") -> None:
        """Prepare the environment that the workers will inherit."""

    @classmethod
    def capacities(cls, weight_bytes: int) -> list[Capacity]:
        """The room beside these weights on each kind of such a device, without taking one."""
        return []

    # A device may replace these operations with fused kernels.
    dense_attention = staticmethod(dense_attention)
    sum_by_row = staticmethod(sum_by_row)
    cutoff = staticmethod(cutoff)

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Say what this device is and how it captures, for logs and bug reports."""

    @abstractmethod
    def adopt(self, model: nn.Module) -> None:
        """Move a loaded model here and give it this device's kernels, where it lacks them."""

    @abstractmethod
    def stage(self, adopted: nn.Module, fresh: nn.Module) -> Callable[[], None]:
        """Prepare to give a model the weights of its twin on the host. Any thread may do this.

        Calling the result puts them in place, where captured graphs will find them.
        """

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor of any shape here. The caller must not change it afterwards."""

    @abstractmethod
    def read(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Queue a copy of a tensor as it is now. Calling the result waits for the copy."""

    def launch(self) -> None:  # noqa: B027
        """Start the operators that were called outside graphs, if they have only been noted."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all that is queued."""

    def timestamp(self) -> Any:
        """Note when all that is queued so far is done, without waiting for it."""
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        """Both are timestamps from before a read that has since been waited for."""
        return end - start

    def graph(self, family: str, function: Function, *state: nn.Module) -> Function:
        """Make a graph. Every tensor it touches is an argument or belongs to `state`."""
        return self._timed(family, self._graph(family, function, state))

    def join_graphs(self, family: str, function: Function) -> Function:
        """Wrap a function that only calls graphs. A device may capture it as one."""
        return function

    def keep(self, output: Tensor) -> Tensor:  # any shape
        """Return a graph's output in a form that outlasts that graph's next replay."""
        return output

    def keep_all(self, outputs: Outputs) -> Outputs:
        """Do as `keep` does, for each tensor in nested tuples."""
        return tree_map_only(Tensor, self.keep, outputs)

    @abstractmethod
    def _graph(self, family: str, function: Callable, state: Sequence[nn.Module]) -> Callable: ...

    def _timed(self, family: str, graph: Callable) -> Any:
        def run(*args: Any) -> Any:
            if self.stopwatch is None:
                return graph(*args)
            self.synchronize()
            began = time.perf_counter()
            result = graph(*args)
            self.synchronize()
            self.stopwatch[family] += time.perf_counter() - began
            return result

        return run

    @abstractmethod
    def compile_only(self, written: Iterable[Tensor]) -> AbstractContextManager[None]:
        """Within this, graphs are captured but need not run, so their results mean nothing.

        `written` are the tables and caches that they write. No garbage is left in those.
        """

    @abstractmethod
    def free_memory(self) -> int:
        """Return the free bytes, less any that are set aside for graphs."""

    @abstractmethod
    def peak_memory(self, work: Callable[[], None]) -> int:
        """Run `work`, and return the most bytes that it held at once."""

    def use_whole_cache(self) -> None:  # noqa: B027
        """No block of the KV cache has been given up, so all of its memory may be written."""

    def on_ready(self) -> None:  # noqa: B027
        """Every graph has been captured."""

    def activity(self) -> dict[str, int]:
        """Count what the host has asked of the device."""
        return {key: getattr(self.counters, key) for key in ("host_reads", "uploads", "launches")}

    def compilations(self) -> int:
        """Count how often the device has compiled, outside graphs too."""
        return self.counters.graphs.total()

    def cpu_fallbacks(self) -> int:
        """Count how often the device has left an operator to the host."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Finish what is queued, and let go of the graphs."""
