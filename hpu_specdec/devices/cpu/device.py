"""Memory, transfers and graphs on the CPU."""

import ctypes
import math
import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, chain
from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from hpu_specdec.config.limits import CPU
from hpu_specdec.devices.base import Capacity, Device
from hpu_specdec.devices.cpu import container
from hpu_specdec.devices.cpu.heap import keep_freed_memory, return_freed_memory
from hpu_specdec.devices.cpu.pages import in_huge_pages

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_MEMORY_CHECK_SECONDS, _LOW_MEMORY_BYTES = 0.5, 2**29
_SMALL_BYTES = 2**20


class CPUDevice(Device):
    torch_device = "cpu"
    dist_backend = "gloo"
    communicator = (
        "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    )
    opaque_collectives = True
    limits = CPU
    has_host_memory = widens_weights = True

    def __init__(self, card: int | None = None) -> None:
        super().__init__()
        self._mappings: WeakSet[mmap.mmap] = WeakSet()
        self._checked_at = 0.0
        keep_freed_memory()
        # The kernels are imported late, because only a worker should pay for loading them.
        from hpu_specdec.devices.cpu import attention
        from hpu_specdec.devices.cpu.fp8 import CASTS
        from hpu_specdec.devices.cpu.lora import add_lora
        from hpu_specdec.devices.cpu.replay import NativeGraphs
        from hpu_specdec.devices.cpu.truncation import cutoff

        self.graphs = NativeGraphs(self)
        kernels = self.kernels
        kernels.fp8, kernels.cutoff = CASTS, cutoff
        kernels.paged = {torch.float32: attention.KERNELS}
        # A row stays in the processor's cache, where the whole search is quicker than candidates.
        kernels.cutoff_for_draw = lambda gaps, masses, needed, _: cutoff(gaps, masses, needed)
        kernels.dense_attention = attention.dense_attention
        kernels.encoder_attention = attention.encoder_attention
        kernels.sum_by_request, kernels.add_lora = attention.sum_by_request, add_lora

    @classmethod
    def configure(cls, config: "VllmConfig") -> None:
        _make_forks_safe()

    @classmethod
    def capacities(cls, weight_bytes: int) -> list[Capacity]:
        return [Capacity("this host", container.free_memory() - weight_bytes, CPU.max_cache_tokens)]

    def describe(self) -> dict[str, str]:
        return {"device": f"CPU, {torch.get_num_threads()} threads", "mode": "native replay"}

    def load_module(self, model: nn.Module) -> None:
        from hpu_specdec.devices.cpu.modules import tune

        tune(model)

    def load_head(self, head: nn.Module) -> None:
        from hpu_specdec.devices.cpu.modules import tune_head

        tune_head(head)

    def stage_weights(self, loaded: nn.Module, fresh: nn.Module) -> Callable[[], None]:
        self.load_head(fresh)
        own = dict(chain(loaded.named_parameters(), loaded.named_buffers()))
        pairs = [(own[n], new) for n, new in chain(fresh.named_parameters(), fresh.named_buffers())]

        def commit() -> None:
            for old, new in pairs:
                old.data.copy_(new)

        return commit

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (size := math.prod(shape) * dtype.itemsize) <= _SMALL_BYTES:  # such as LoRA's matrices
            return in_huge_pages(shape, dtype).zero_()
        # New pages are zero already, so cache that is never used costs no memory. NumPy would ask
        # for huge pages, of which the null block alone would take one for each head of each cache.
        self._mappings.add(mapping := mmap.mmap(-1, size + mmap.PAGESIZE, mmap.MAP_PRIVATE))
        # Attention over a long context is a tenth slower if the cache starts on a page's edge.
        memory = np.frombuffer(mapping, np.uint8, size, offset=16)
        return torch.from_numpy(memory).view(dtype).view(shape)

    def use_whole_cache(self) -> None:
        """Huge pages then waste nothing, and make attention over a long context faster."""
        for mapping in self._mappings:
            with suppress(OSError):  # The kernel may have none.
                mapping.madvise(mmap.MADV_HUGEPAGE)

    def upload(self, tensor: Tensor) -> Tensor:
        self.counters.uploads += 1
        # Every pass begins here. Under load, the heap can keep twice what a pass needs.
        if time.monotonic() - self._checked_at > _MEMORY_CHECK_SECONDS:
            if container.free_memory() < _LOW_MEMORY_BYTES:
                return_freed_memory()
            self._checked_at = time.monotonic()
        return tensor

    def read(self, tensor: Tensor) -> Callable[[], Tensor]:
        self.counters.host_reads += 1
        copy = tensor.clone()
        return lambda: copy

    def free_memory(self) -> int:
        return_freed_memory()
        return container.free_memory()

    def peak_memory(self, work: Callable[[], None]) -> int:
        from hpu_specdec.devices.cpu.kernels import without_launches

        # The profiler would otherwise log an error on finding no GPU.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        # A graph would hold on to the caches that are measured with, and it frees no sooner.
        capturing, self.graphs.capturing = self.graphs.capturing, False
        with torch.autograd.profiler.profile(profile_memory=True) as profile, without_launches():
            work()
        self.graphs.capturing = capturing
        return_freed_memory()
        assert profile.kineto_results is not None
        changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        return max(accumulate((event.nbytes() for event in changes), initial=0))


@cache
def _make_forks_safe() -> None:
    """A forked engine would wait for ever for its parent's OpenMP threads, so those end first.

    Spawning would avoid that too, but runs a script again unless it checks `__name__`.
    """
    hard = 2
    with suppress(OSError, AttributeError):  # PyTorch may have been built with another OpenMP.
        pause = ctypes.CDLL("libgomp.so.1").omp_pause_resource_all
        os.register_at_fork(before=partial(pause, hard))
