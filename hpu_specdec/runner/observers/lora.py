"""Keeping LoRA adapters on the host, and giving the running requests' ones a slot on the device."""

from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from os.path import expanduser
from pathlib import Path
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from hpu_specdec.models.lora.checkpoint import Adapter, read_adapter
from hpu_specdec.models.lora.layers import NO_ADAPTER, LoRA
from hpu_specdec.runner.observers.base import Observer
from hpu_specdec.runner.states import NULL_SLOT, RequestState, RequestStates


class _Entry(NamedTuple):
    adapter: Adapter
    source: tuple[str, str]  # the name and the path that it was asked for by
    stamp: list[tuple[str, int, int]]  # of its files, as they were read


class LoRAManager(Observer):
    def __init__(self, lora: LoRA, requests: RequestStates, config: VllmConfig) -> None:
        assert config.lora_config is not None
        self._lora, self._requests, self._config = lora, requests, config
        self._max_cpu_loras = config.lora_config.max_cpu_loras or lora.num_slots
        self.loaded: OrderedDict[int, _Entry] = OrderedDict()  # by vLLM's id, least recent first
        self._pinned: set[int] = set()
        # A request ends with the weights that it began with, whatever is loaded meanwhile.
        self._held: dict[int, Adapter] = {}  # by version
        self._slots: OrderedDict[int, int] = OrderedDict()  # by version, least recent first
        self._copies = 0

    def add(self, request: LoRARequest, reads_again: bool) -> Adapter:
        """Read an adapter unless it is here already. A refusal changes nothing."""
        lora_id, source = request.lora_int_id, (request.lora_name, request.lora_path)
        entry = self.loaded.get(lora_id)
        if entry is None or entry.source != source or reads_again:
            stamp = _stamp(request.lora_path)
            adapter = read_adapter(request, self._lora.targets, self._lora.mapper, self._config)
            entry = self.loaded[lora_id] = _Entry(adapter, source, stamp)
        self.loaded.move_to_end(lora_id)
        spare = [each for each in self.loaded if each != lora_id and each not in self._pinned]
        for evicted in spare[: max(len(self.loaded) - self._max_cpu_loras, 0)]:
            del self.loaded[evicted]
        return entry.adapter

    def pin(self, lora_id: int) -> None:
        if lora_id not in self.loaded:
            raise ValueError(f"No adapter with the id {lora_id} is loaded.")
        self._pinned.add(lora_id)

    def remove(self, lora_id: int) -> bool:
        self._pinned.discard(lora_id)
        return self.loaded.pop(lora_id, None) is not None

    def hold(self, request: LoRARequest, in_use: Collection[int]) -> int:
        """Keep a request's adapter, and those of the versions `in_use`. Return its version."""
        # vLLM's server leaves `load_inplace` set in all later requests for an adapter.
        entry = self.loaded.get(request.lora_int_id) if request.load_inplace else None
        adapter = self.add(
            request, bool(entry and _stamp(request.lora_path) not in ([], entry.stamp))
        )
        self._held = {version: self._held[version] for version in in_use}
        self._held[adapter.version] = adapter
        return adapter.version

    def on_ready(self) -> None:
        self._lora.capture_loading()

    def on_request(self, request: RequestState) -> None:
        version = request.lora_version
        self._lora.assign(request.slot, NO_ADAPTER if version is None else self._slot_of(version))

    def stats(self) -> dict[str, int]:
        return {"lora_copies": self._copies}

    def _slot_of(self, version: int) -> int:
        if version not in self._slots:
            slot = 1 + len(self._slots)
            if slot > self._lora.num_slots:  # The scheduler runs no more adapters than fit.
                running = {r.lora_version for r in self._requests.values() if r.slot != NULL_SLOT}
                slot = self._slots.pop(next(each for each in self._slots if each not in running))
            self._lora.load(slot, self._held[version].matrices)
            self._slots[version] = slot
            self._copies += 1
        self._slots.move_to_end(version)
        return self._slots[version]


def _stamp(path: str) -> list[tuple[str, int, int]]:
    with suppress(OSError, ValueError):
        files = {file.name: file.stat() for file in Path(expanduser(path)).glob("adapter_*")}
        return sorted((name, each.st_size, each.st_mtime_ns) for name, each in files.items())
    return []
