"""The adapters on the host. Threads read them, so that no step waits for a disk or for the Hub."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from os.path import expanduser
from pathlib import Path
from typing import NamedTuple

from vllm.lora.request import LoRARequest

from hpu_specdec.models.lora.checkpoint import Adapter

_MAX_READS = 4  # for waiting requests at one time, since each result takes memory

Stamp = list[tuple[str, int, int]]  # the name, size and time of each of an adapter's files


class _Source(NamedTuple):
    lora_id: int
    name: str
    path: str


class _Loaded(NamedTuple):
    version: int
    stamp: Stamp
    # vLLM's server leaves `load_inplace` set in all the requests that follow such a load.
    was_in_place: bool


class AdapterStore:
    """Only `get` changes what is stored, so ranks that read at different speeds stay alike.

    `is_load` is true for vLLM's `add_lora`, and false for a request that needs the adapter.
    """

    def __init__(self, read: Callable[[LoRARequest], Adapter], capacity: int) -> None:
        self._read_adapter, self._capacity = read, capacity
        self._adapters: OrderedDict[_Source, Adapter] = OrderedDict()  # the least recent first
        self._loaded: dict[_Source, _Loaded] = {}  # with those that have been evicted
        self._pinned: set[int] = set()
        self._reads: dict[tuple[_Source, bool], Future[tuple[Adapter, Stamp]]] = {}
        self._abandoned: set[tuple[_Source, bool]] = set()  # Their requests have been aborted.

    @property
    def ids(self) -> set[int]:
        return {source.lora_id for source in self._adapters}

    def is_ready(self, request: LoRARequest, is_load: bool) -> bool:
        """Whether `get` would return at once. If not, this starts the read that it needs."""
        for key in [key for key in self._abandoned if self._reads[key].done()]:
            self._take_read(key)  # Its result may be old by the time that anyone asks again.
        if not self._needs_read(request, is_load):
            return True
        self._abandoned.discard(key := (_source(request), is_load))
        if key not in self._reads:
            if not is_load and sum(not for_load for _, for_load in self._reads) >= _MAX_READS:
                return False
            self._reads[key] = self._start_read(request, is_load)
        return self._reads[key].done()

    def poll(self, waiting: Sequence[LoRARequest], seconds: float) -> list[bool]:
        """Say which are ready, within so many seconds. The reads of all others are abandoned."""
        wanted = {(_source(request), False) for request in waiting}
        self._abandoned = {key for key in self._reads if not key[1]} - wanted
        wait(self._reads.values(), seconds, FIRST_COMPLETED)
        return [self.is_ready(request, is_load=False) for request in waiting]

    def get(self, request: LoRARequest, is_load: bool) -> Adapter:
        """A refusal changes nothing."""
        source = _source(request)
        read = self._take_read((source, is_load))
        if self._needs_read(request, is_load):
            adapter, stamp = (read or self._start_read(request, is_load)).result()
            if self._takes_new_weights(request, is_load):
                was_in_place = is_load and request.load_inplace
                self._loaded[source] = _Loaded(adapter.version, stamp, was_in_place)
                self._evict(source.lora_id)  # It may have come from another folder.
            elif adapter.version != self._loaded[source].version:
                raise ValueError(
                    f"The adapter {source.name} is refused: it was evicted from memory, and its "
                    "files have changed since it was loaded. Load it again to use the new ones."
                )
            self._adapters[source] = adapter
        self._adapters.move_to_end(source)
        spare = [each for each in self._adapters if each.lora_id not in self._pinned]
        for evicted in spare[: max(len(self._adapters) - self._capacity, 0)]:
            if evicted != source:
                del self._adapters[evicted]
        return self._adapters[source]

    def pin(self, lora_id: int) -> None:
        if lora_id not in self.ids:
            raise ValueError(f"No adapter with the id {lora_id} is loaded.")
        self._pinned.add(lora_id)

    def remove(self, lora_id: int) -> bool:
        was_here = lora_id in self.ids
        self._pinned.discard(lora_id)
        self._evict(lora_id)
        self._loaded = {key: each for key, each in self._loaded.items() if key.lora_id != lora_id}
        return was_here

    def _evict(self, lora_id: int) -> None:
        for source in [each for each in self._adapters if each.lora_id == lora_id]:
            del self._adapters[source]

    def _take_read(self, key: tuple[_Source, bool]) -> Future[tuple[Adapter, Stamp]] | None:
        self._abandoned.discard(key)
        return self._reads.pop(key, None)

    def _takes_new_weights(self, request: LoRARequest, is_load: bool) -> bool:
        loaded = self._loaded.get(_source(request))
        return is_load or loaded is None or (request.load_inplace and not loaded.was_in_place)

    def _needs_read(self, request: LoRARequest, is_load: bool) -> bool:
        asks_again = request.load_inplace and self._takes_new_weights(request, is_load)
        return asks_again or _source(request) not in self._adapters

    def _start_read(self, request: LoRARequest, is_load: bool) -> Future[tuple[Adapter, Stamp]]:
        read: Future[tuple[Adapter, Stamp]] = Future()
        source = _source(request)
        adapter, loaded = self._adapters.get(source), self._loaded.get(source)

        def work() -> None:
            try:
                stamp = _stamp(source.path)
                # Every request of an offline batch may ask for the same files again.
                if adapter and loaded and not is_load and stamp in ([], loaded.stamp):
                    read.set_result((adapter, loaded.stamp))
                else:
                    read.set_result((self._read_adapter(request), stamp))
            except Exception as error:
                read.set_exception(error)

        # A lasting thread would keep a second pool of OpenMP's threads, which slows a CPU's steps.
        threading.Thread(target=work, name="read-adapter", daemon=True).start()
        return read


def _source(request: LoRARequest) -> _Source:
    return _Source(request.lora_int_id, request.lora_name, request.lora_path)


def _stamp(path: str) -> Stamp:
    with suppress(OSError, ValueError):
        files = {file.name: file.stat() for file in Path(expanduser(path)).glob("adapter_*")}
        return sorted((name, each.st_size, each.st_mtime_ns) for name, each in files.items())
    return []
