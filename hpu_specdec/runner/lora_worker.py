"""The part of the worker that vLLM's routes for LoRA adapters call."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest
from vllm.v1.worker.worker_base import WorkerBase

if TYPE_CHECKING:
    from hpu_specdec.runner.observers.lora import LoRAManager

_REFUSALS = ValueError, LoRAAdapterNotFoundError


class LoRAWorker(WorkerBase):
    lora_manager: "LoRAManager | None" = None

    def add_lora(self, lora_request: LoRARequest) -> bool:
        with self._refusing():
            self._enabled_manager().store.get(lora_request, is_load=True)
            return True
        return False

    def remove_lora(self, lora_id: int) -> bool:
        return self.lora_manager is not None and self.lora_manager.store.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        with self._refusing():
            self._enabled_manager().store.pin(lora_id)
            return True
        return False

    def list_loras(self) -> set[int]:
        return self.lora_manager.store.ids if self.lora_manager else set()

    def hpu_specdec_read_lora_to_add(self, name: str, key: int, path: str, in_place: bool) -> bool:
        """Tell the server whether `add_lora` would now return without reading anything."""
        request = LoRARequest(name, key, path, load_inplace=in_place)
        return self.lora_manager is None or self.lora_manager.store.is_ready(request, is_load=True)

    def hpu_specdec_read_lora(self, request: LoRARequest) -> bool:
        """Tell the scheduler the same of `hpu_specdec_hold_lora`."""
        return self.lora_manager is None or self.lora_manager.store.is_ready(request, is_load=False)

    def hpu_specdec_poll_loras(self, waiting: list[LoRARequest], seconds: float) -> list[bool]:
        return self._enabled_manager().store.poll(waiting, seconds)

    def hpu_specdec_hold_lora(self, request: LoRARequest, in_use: Collection[int]) -> int | str:
        """Give the scheduler the version of a request's adapter, or the reason to refuse it."""
        try:
            return self._enabled_manager().hold(request, in_use)
        except _REFUSALS as refusal:
            return str(refusal)

    def _enabled_manager(self) -> "LoRAManager":
        if self.lora_manager is None:
            raise ValueError("To use adapters, start with --enable-lora.")
        return self.lora_manager

    def _refusing(self) -> AbstractContextManager[None]:
        """Only the last rank raises, since vLLM leaves the answers after an error unread."""
        is_last = self.rank == self.parallel_config.world_size - 1
        return nullcontext() if is_last else suppress(*_REFUSALS)
