"""Corrections to vLLM's scheduling of requests with LoRA adapters. It has two faults.

- A worker first reads a request's adapter within a step, where a bad file stops the engine.
- The prefix cache knows an adapter by its name and path, and so outlives a change of its weights.

So a request waits while the workers read its adapter in a thread. They then answer with a version
that follows from its weights, which from then on is the request's `lora_int_id`.
"""

from typing import Any
from weakref import WeakSet

from msgspec.structs import replace
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from hpu_specdec.compat.streamed_input import StreamedInputScheduler

_IDLE_SECONDS = 0.005


class LoRAScheduler(StreamedInputScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._with_version: WeakSet[Request] = WeakSet()
        self._readers: dict[Request, tuple] = {}  # Each waits for the adapter from this source.
        self._ready: set[tuple] = set()  # Every rank had read these as this step began.
        self._is_reading = False
        # These are the versions that run, with their names. They are counted anew in each step.
        self._running_loras: dict[int, set[str]] = {}
        self._num_counted = 0

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self._is_reading:
            self._poll_reads()
        self._running_loras, self._num_counted = {}, 0
        return super().schedule(*args, **kwargs)

    def on_request_finished(self, request: Request) -> None:
        super().on_request_finished(request)
        self._readers.pop(request, None)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if not super()._handle_blocked_waiting_request(request):
            return False
        if request.lora_request is None or request in self._with_version:
            return True
        # An adapter is read only once it may run, so that the waiting ones take no memory.
        if self._has_place(request) and request.request_id not in self.grammar_compile_error_reqs:
            self._read_adapter(request)
        return request in self._with_version

    def _needs_only_blocks(self, request: Request) -> bool:
        is_ready = request not in self._readers and self._has_place(request)
        return is_ready and super()._needs_only_blocks(request)

    def _has_place(self, request: Request) -> bool:
        if (lora := request.lora_request) is None or self.lora_config is None:
            return True
        running = self._running_loras
        for each in self.running[self._num_counted :]:
            if (own := each.lora_request) is not None:
                running.setdefault(own.lora_int_id, set()).add(own.lora_name)
        self._num_counted = len(self.running)
        if len(running) < self.lora_config.max_loras:
            return True
        if request in self._with_version:
            return lora.lora_int_id in running
        return any(lora.lora_name in names for names in running.values())

    def _read_adapter(self, request: Request) -> None:
        """Give it a version if every rank has its adapter, and else leave the ranks reading."""
        lora: Any = request.lora_request
        source = lora.lora_int_id, lora.lora_name, lora.lora_path, lora.load_inplace
        if request in self._readers and source not in self._ready:
            return
        self._readers[request] = source
        self._ready.discard(source)
        # It is asked for again, since one adapter of this step may have evicted another.
        if all(self._executor.collective_rpc("hpu_specdec_read_lora", args=(lora,))):
            self._set_version(lora, {each for each, own in self._readers.items() if own == source})
        else:
            self._is_reading = True

    def _poll_reads(self) -> None:
        """One call serves all that wait, and tells the workers which reads nobody needs."""
        loras = {source: request.lora_request for request, source in self._readers.items()}
        # With nothing to run, the engine would otherwise spin until a read has ended.
        arguments = list(loras.values()), 0 if self.running else _IDLE_SECONDS
        answers = self._executor.collective_rpc("hpu_specdec_poll_loras", args=arguments)
        self._ready = {source for source, *ranks in zip(loras, *answers, strict=True) if all(ranks)}
        self._is_reading = bool(loras)

    def _set_version(self, lora: Any, requests: set[Request]) -> None:
        holders: Any = [each for each in self._with_version if not each.is_finished()]
        arguments = lora, {each.lora_request.lora_int_id for each in holders}
        answers = self._executor.collective_rpc("hpu_specdec_hold_lora", args=arguments)
        refusals = [answer for answer in answers if isinstance(answer, str)]
        if len(set(answers)) > 1:
            refusals.append(f"The ranks find different files for the adapter {lora.lora_name}.")
        for request in requests:
            self._readers.pop(request, None)
            if refusals:
                self.end_with_error(request, refusals[0])
                continue
            request.lora_request = replace(lora, lora_int_id=answers[0])
            request.cache_salt = f"{answers[0]}/{request.cache_salt or ''}"
            request.block_hashes.clear()
            request.update_block_hashes()
            self._with_version.add(request)
