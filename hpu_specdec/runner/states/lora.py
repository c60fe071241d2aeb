"""Giving the LoRA adapters of the running requests a slot on the device."""

from collections import OrderedDict
from collections.abc import Collection

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from hpu_specdec.models.lora.checkpoint import Adapter, read_adapter
from hpu_specdec.models.lora.layers import NO_ADAPTER, LoRA
from hpu_specdec.models.lora.store import AdapterStore
from hpu_specdec.runner.states.requests import NULL_SLOT, RequestState, RequestStates


class LoRAManager:
    def __init__(self, lora: LoRA, requests: RequestStates, config: VllmConfig) -> None:
        assert config.lora_config is not None
        self._lora, self._requests = lora, requests
        self.store = AdapterStore(
            lambda request: read_adapter(request, lora.targets, lora.mapper, config),
            config.lora_config.max_cpu_loras or lora.num_slots,
        )
        # A request ends with the weights that it began with, whatever is loaded meanwhile.
        self._held: dict[int, Adapter] = {}  # by version
        self._slots: OrderedDict[int, int] = OrderedDict()  # by version, least recent first
        self.num_copies = 0

    def hold(self, request: LoRARequest, in_use: Collection[int]) -> int:
        """Keep a request's adapter, and those of the versions `in_use`. Return its version."""
        adapter = self.store.get(request, is_load=False)
        self._held = {version: self._held[version] for version in in_use}
        self._held[adapter.version] = adapter
        return adapter.version

    def add_request(self, request: RequestState) -> None:
        version = request.lora_version
        self._lora.assign(request.slot, NO_ADAPTER if version is None else self._slot_of(version))
        if self._lora.has_experts:
            running = self._running_versions() & self._slots.keys()
            self._lora.choose_graphs({self._slots[version] for version in running})

    def _running_versions(self) -> set[int]:
        running = (each for each in self._requests.values() if each.slot != NULL_SLOT)
        return {each.lora_version for each in running if each.lora_version is not None}

    def _slot_of(self, version: int) -> int:
        if version not in self._slots:
            slot = 1 + len(self._slots)
            if slot > self._lora.num_slots:  # The scheduler runs no more adapters than fit.
                running = self._running_versions()
                slot = self._slots.pop(next(each for each in self._slots if each not in running))
            self._lora.load(slot, self._held[version].matrices)
            self._slots[version] = slot
            self.num_copies += 1
        self._slots.move_to_end(version)
        return self._slots[version]
