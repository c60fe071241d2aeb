"""Corrections to vLLM's scheduling of requests with LoRA adapters. It has three faults.

- A worker first reads a request's adapter within a step, where a bad file stops the engine.
- The prefix cache knows an adapter only by its name, and so outlives a change of its weights.
- `max_loras` counts only the requests of this step. One that sits a step out, as it may near the
  end of the context, comes back to find its adapter's place taken, and the engine stops.

So a request waits while the workers read its adapter in a thread. They then answer with a version
that follows from its weights, which from then on is the request's `lora_int_id`.
"""

from typing import Any
from weakref import WeakSet

from msgspec.structs import replace
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from hpu_specdec.compat.streamed_input import StreamedInputScheduler

_IDLE_SECONDS = 0.005


class LoRAScheduler(StreamedInputScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._with_version: WeakSet[Request] = WeakSet()
        self._readers: dict[Request, tuple] = {}  # Each waits for the adapter from this source.
        self._ready: set[tuple] = set()  # Every rank had read these as this step began.
        self._is_reading = False
        # While scheduling, these are the versions that run or may be about to, with their names.
        self._running_loras: dict[int, set[str]] | None = None

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self._is_reading:
            self._poll_reads()
        if self.lora_config is not None:
            self._running_loras = {}
            for request in self.running if self.waiting or self.skipped_waiting else ():
                self._take_place(request)
        output = super().schedule(*args, **kwargs)
        self._running_loras = None
        return output

    def on_request_finished(self, request: Request) -> None:
        super().on_request_finished(request)
        self._readers.pop(request, None)

    def _is_blocked_waiting_status(self, status: RequestStatus) -> bool:  # type: ignore[override]
        """With this, vLLM puts each waiting request to the next method before it schedules it."""
        return self._running_loras is not None or super()._is_blocked_waiting_status(status)

    def _try_promote_blocked_waiting_request(self, request: Request) -> bool:
        is_blocked = super()._is_blocked_waiting_status(request.status)
        if is_blocked and not super()._try_promote_blocked_waiting_request(request):
            return False
        if request.lora_request is not None and request not in self._with_version:
            # An adapter is read only once it may run, so that the waiting ones take no memory.
            if self._has_place(request) and request.request_id not in self._reasons:
                self._read_adapter(request)
            if request not in self._with_version:
                return False
        if fits := self._has_place(request):
            self._take_place(request)
        return fits

    def _needs_only_blocks(self, request: Request) -> bool:
        is_ready = request not in self._readers and self._has_place(request)
        return is_ready and super()._needs_only_blocks(request)

    def _has_place(self, request: Request) -> bool:
        lora, running = request.lora_request, self._running_loras
        if lora is None or running is None or self.lora_config is None:
            return True
        if len(running) < self.lora_config.max_loras:
            return True
        if request in self._with_version:
            return lora.lora_int_id in running
        return any(lora.lora_name in names for names in running.values())

    def _take_place(self, request: Request) -> None:
        if (lora := request.lora_request) is not None and self._running_loras is not None:
            self._running_loras.setdefault(lora.lora_int_id, set()).add(lora.lora_name)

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
