"""The interface to a device's memory and transfers. It has graphs and kernels too."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hpu_specdec.config.limits import Limits
from hpu_specdec.devices.graphs import Counters, Graphs
from hpu_specdec.devices.kernels import Kernels

if TYPE_CHECKING:
    from vllm.config import VllmConfig

NO_GAUDI = "Without a Gaudi, set HPU_SPECDEC_DEVICE=cpu to run the same runner on the CPU."


class Capacity(NamedTuple):
    name: str
    free_bytes: int  # as `free_memory` would give once the weights are loaded
    max_cache_tokens: int


class Device(ABC):
    graphs: Graphs

    torch_device: ClassVar[str]
    dist_backend: ClassVar[str]
    communicator: ClassVar[str]  # vLLM's class for collectives
    opaque_collectives: ClassVar[bool]  # whether a graph needs them wrapped in vLLM's operators
    limits: ClassVar[Limits]
    profiler_activities: ClassVar[tuple[Any, ...]] = ()  # beside the host's
    # Whether its memory is the host's: ranks then share it, and a cache takes it only when written.
    has_host_memory = False
    # Whether it computes fastest in float32, with the matrices held in the checkpoint's dtype.
    widens_weights = False
    has_choices = False  # whether it reads the variables that choose between forms of a kernel

    def __init__(self, card: int | None = None) -> None:
        """Take a card by its number, or else any that is free."""
        self.counters, self.kernels = Counters(), Kernels()

    @classmethod  # noqa: B027
    def configure(cls, config: "VllmConfig") -> None:
        """Prepare the environment that the workers will inherit."""

    @classmethod
    def capacities(cls, weight_bytes: int) -> list[Capacity]:
        """The room beside these weights on each kind of such a device, without taking one."""
        return []

    @classmethod
    def warm_up_seconds(cls, num_shapes: int, num_experts: int) -> tuple[float, float] | None:
        """How long a first warm-up may take, and a later one, with so many experts in a layer."""
        return None

    @classmethod
    def mxfp4_bits(cls, dtype: torch.dtype) -> int:
        """The bits in which it holds a weight of MXFP4, in a model of that dtype."""
        return 8

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Say what this device is and how it captures, for logs and bug reports."""

    @abstractmethod
    def load_module(self, model: nn.Module) -> None:
        """Move a loaded model here and give it this device's kernels, where it lacks them."""

    def load_head(self, head: nn.Module) -> None:
        """Load a head as any model. Its weights may be rounded, since drafts change no text."""
        self.load_module(head)

    @abstractmethod
    def stage_weights(self, loaded: nn.Module, fresh: nn.Module) -> Callable[[], None]:
        """Prepare to give a head the weights of its twin on the host. Any thread may do this.

        Calling the result puts them in place, where captured graphs will find them.
        """

    def takes_sinks(self) -> bool:
        """Whether its `dense_attention` takes sinks after the scale, and applies them."""
        return False

    def gives_softmax_sums(self) -> bool:
        """Whether its `attention_with_sums` is right."""
        return True

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeros that take their memory at once. The CPU would count untouched pages as free."""
        return self.zeros(shape, dtype).zero_()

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

    @abstractmethod
    def free_memory(self) -> int:
        """Return the free bytes, less any that are set aside for graphs."""

    @abstractmethod
    def peak_memory(self, work: Callable[[], None]) -> int:
        """Run `work`, and return the most bytes that it held at once."""

    def without_results(self) -> AbstractContextManager[None]:
        """Within this, work is only measured, and nobody looks at the numbers that it gives."""
        return nullcontext()

    def use_whole_cache(self) -> None:  # noqa: B027
        """No block of the KV cache has been given up, so all of its memory may be written."""

    def activity(self) -> dict[str, int]:
        """Count what the host has asked of the device."""
        return {key: getattr(self.counters, key) for key in ("host_reads", "uploads", "launches")}

    def cpu_fallbacks(self) -> int:
        """Count how often the device has left an operator to the host."""
        return 0

    def close(self) -> None:
        self.synchronize()
        self.graphs.clear()
