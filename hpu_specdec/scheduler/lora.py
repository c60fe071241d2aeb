"""Admitting a request with a LoRA adapter only once every rank has read that adapter.

Left to vLLM, a worker would first read it within a step, where a bad file stops the engine. And
the prefix cache would know it by its name and path, and so outlive a change of its weights.

So a request waits while the workers read its adapter in a thread. They then answer with a version
that follows from its weights, which from then on is the request's `lora_int_id`.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

from msgspec.structs import replace
from vllm.config import VllmConfig
from vllm.v1.request import Request

_IDLE_SECONDS = 0.005


def salt_of(request: Request) -> str:
    """The salt that its client gave, once it has been admitted. Its adapter's version is before."""
    salt = request.cache_salt or ""
    return salt if request.lora_request is None else salt.partition("/")[2]


class LoRAAdmission:
    def __init__(
        self, config: VllmConfig, workers: Any, refuse: Callable[[Request, str], None]
    ) -> None:
        self._config, self._workers, self._refuse = config.lora_config, workers, refuse
        self._with_version: WeakSet[Request] = WeakSet()
        self._readers: dict[Request, tuple] = {}  # Each waits for the adapter from this source.
        self._ready: set[tuple] = set()  # Every rank had read these as this step began.
        self._is_reading = False
        # These are the versions that run, with their names. They are counted anew in each step.
        self._running_loras: dict[int, set[str]] = {}
        self._num_counted = 0

    def begin_step(self, is_idle: bool) -> None:
        """One call serves all that wait, and tells the workers which reads nobody needs."""
        self._running_loras, self._num_counted = {}, 0
        if not self._is_reading:
            return
        loras = {source: request.lora_request for request, source in self._readers.items()}
        # With nothing to run, the engine would otherwise spin until a read has ended.
        arguments = list(loras.values()), _IDLE_SECONDS if is_idle else 0
        answers = self._workers.collective_rpc("hpu_specdec_poll_loras", args=arguments)
        self._ready = {source for source, *ranks in zip(loras, *answers, strict=True) if all(ranks)}
        self._is_reading = bool(loras)

    def admit(self, request: Request, running: Sequence[Request], may_read: bool) -> bool:
        if request.lora_request is None or request in self._with_version:
            return True
        # An adapter is read only once it may run, so that the waiting ones take no memory.
        if may_read and self._has_place(request, running):
            self._read_adapter(request)
        return request in self._with_version

    def holds_back(self, request: Request, running: Sequence[Request]) -> bool:
        return request in self._readers or not self._has_place(request, running)

    def forget(self, request: Request) -> None:
        self._readers.pop(request, None)

    def _has_place(self, request: Request, running: Sequence[Request]) -> bool:
        if (lora := request.lora_request) is None or self._config is None:
            return True
        loras = self._running_loras
        for each in running[self._num_counted :]:
            if (own := each.lora_request) is not None:
                loras.setdefault(own.lora_int_id, set()).add(own.lora_name)
        self._num_counted = len(running)
        if len(loras) < self._config.max_loras:
            return True
        if request in self._with_version:
            return lora.lora_int_id in loras
        return any(lora.lora_name in names for names in loras.values())

    def _read_adapter(self, request: Request) -> None:
        """Give it a version if every rank has its adapter, and else leave the ranks reading."""
        lora: Any = request.lora_request
        source = lora.lora_int_id, lora.lora_name, lora.lora_path, lora.load_inplace
        if request in self._readers and source not in self._ready:
            return
        self._readers[request] = source
        self._ready.discard(source)
        # It is asked for again, since one adapter of this step may have evicted another.
        if all(self._workers.collective_rpc("hpu_specdec_read_lora", args=(lora,))):
            self._set_version(lora, {each for each, own in self._readers.items() if own == source})
        else:
            self._is_reading = True

    def _set_version(self, lora: Any, requests: set[Request]) -> None:
        holders: Any = [each for each in self._with_version if not each.is_finished()]
        arguments = lora, {each.lora_request.lora_int_id for each in holders}
        answers = self._workers.collective_rpc("hpu_specdec_hold_lora", args=arguments)
        refusals = [answer for answer in answers if isinstance(answer, str)]
        if len(set(answers)) > 1:
            refusals.append(f"The ranks find different files for the adapter {lora.lora_name}.")
        for request in requests:
            self.forget(request)
            if refusals:
                self._refuse(request, refusals[0])
                continue
            request.lora_request = replace(lora, lora_int_id=answers[0])
            request.cache_salt = f"{answers[0]}/{request.cache_salt or ''}"
            request.block_hashes.clear()
            request.update_block_hashes()
            self._with_version.add(request)
