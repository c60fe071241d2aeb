"""Corrections to vLLM's scheduling of requests with LoRA adapters. It has three faults.

- A worker first reads a request's adapter within a step, where a bad file stops the engine.
- The prefix cache knows an adapter only by its name, and so outlives a change of its weights.
- `max_loras` counts only the requests of this step. One that sits a step out, as it may near the
  end of the context, comes back to find its adapter's place taken, and the engine stops.

So the workers read an adapter just before its request is first scheduled, and answer with a
version that follows from its weights. From then on that version is the request's `lora_int_id`.
"""

from typing import Any
from weakref import WeakSet, proxy

from msgspec.structs import replace
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from hpu_specdec import logger
from hpu_specdec.compat.callers import nearest_caller
from hpu_specdec.compat.streamed_input import StreamedInputScheduler


class LoRAScheduler(StreamedInputScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A scheduler is given no way to reach the workers. The reference is weak, since ZeroMQ
        # hangs if an executor's sockets are left to the garbage collector.
        core = nearest_caller(EngineCore)
        self._executor: Any = core and proxy(core.model_executor)
        self._with_version: WeakSet[Request] = WeakSet()
        self._refusals: dict[str, str] = {}  # by request
        # While scheduling, these are the versions that run or may be about to, with their names.
        self._running_loras: dict[int, set[str]] | None = None

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self.lora_config is not None:
            self._running_loras = {}
            for request in self.running if self.waiting or self.skipped_waiting else ():
                self._take_place(request)
        output = super().schedule(*args, **kwargs)
        self._running_loras = None
        return output

    def update_from_output(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        by_client = super().update_from_output(scheduled, output)
        for batch in by_client.values() if self._refusals else ():
            for each in batch.outputs:
                each.stop_reason = self._refusals.get(each.request_id, each.stop_reason)
        self._refusals.clear()
        return by_client

    def _is_blocked_waiting_status(self, status: RequestStatus) -> bool:  # type: ignore[override]
        """With this, vLLM puts each waiting request to the next method before it schedules it."""
        return self._running_loras is not None or super()._is_blocked_waiting_status(status)

    def _try_promote_blocked_waiting_request(self, request: Request) -> bool:
        is_blocked = super()._is_blocked_waiting_status(request.status)
        if is_blocked and not super()._try_promote_blocked_waiting_request(request):
            return False
        if request.lora_request is not None and request not in self._with_version:
            # An adapter is read only once it may run, so that the waiting ones take no memory.
            may_run = self._has_place(request) and request.request_id not in self._refusals
            if not (may_run and self._set_version(request)):
                return False
        if fits := self._has_place(request):
            self._take_place(request)
        return fits

    def _needs_only_blocks(self, request: Request) -> bool:
        return super()._needs_only_blocks(request) and self._has_place(request)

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

    def _set_version(self, request: Request) -> bool:
        lora: Any = request.lora_request
        holders: Any = [each for each in self._with_version if not each.is_finished()]
        arguments = lora, {each.lora_request.lora_int_id for each in holders}
        answers = self._executor.collective_rpc("hpu_specdec_hold_lora", args=arguments)
        refusals = [answer for answer in answers if isinstance(answer, str)]
        if refusals or len(set(answers)) > 1:
            refusals.append(f"The ranks find different files for the adapter {lora.lora_name}.")
            logger.error("Request %s ends with an error. %s", request.request_id, refusals[0])
            self._refusals[request.request_id] = refusals[0]
            self.grammar_compile_error_reqs.add(request.request_id)  # Ends it with an error.
            return False
        request.lora_request = replace(lora, lora_int_id=answers[0])
        request.cache_salt = f"{answers[0]}/{request.cache_salt or ''}"
        request.block_hashes.clear()
        request.update_block_hashes()
        self._with_version.add(request)
        return True
