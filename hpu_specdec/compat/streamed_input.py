"""Corrections to vLLM's scheduling of streamed input, in which a prompt grows after each answer."""

from itertools import chain
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus, StreamingUpdate

from hpu_specdec.compat.lifecycle import LifecycleScheduler


class StreamedInputScheduler(LifecycleScheduler):
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        # vLLM counts idle streams against `max_num_seqs`, so that enough of them shut everyone
        # else out. Our runner keeps no slot for them.
        idle, self.num_waiting_for_streaming_input = self.num_waiting_for_streaming_input, 0
        output = super().schedule(*args, **kwargs)
        self.num_waiting_for_streaming_input = idle

        # vLLM preempts only running requests, so paused streams can hold the whole cache for ever.
        if (paused := self._paused_streams()) and self._short_of_blocks(output):
            self._release_blocks(paused[0])
        return output

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        # vLLM raises an error if any block is held once it has preempted the running requests.
        for stream in self._paused_streams() if reset_running_requests else ():
            self._release_blocks(stream)
        return super().reset_prefix_cache(reset_running_requests, reset_connector)

    def get_num_unfinished_requests(self) -> int:
        if self.pause_state != PauseState.PAUSED_NEW:
            return super().get_num_unfinished_requests()
        # vLLM takes every idle stream to be in this queue, which one without blocks has left.
        idle = RequestStatus.WAITING_FOR_STREAMING_REQ
        return len(self.running) + sum(each.status != idle for each in self.kv_holding_waiting)

    def _paused_streams(self) -> list[Request]:
        """Those that are between two answers, and hold KV blocks."""
        return [request for request in self.kv_holding_waiting if request.num_computed_tokens]

    def _short_of_blocks(self, output: SchedulerOutput) -> bool:
        """Whether a request was left waiting although the step had room for it."""
        return (
            any(map(self._needs_only_blocks, chain(self.kv_holding_waiting, self.waiting)))
            and len(self.running) < self.max_num_active_reqs
            and output.total_num_scheduled_tokens < self.max_num_scheduled_tokens
        )

    def _needs_only_blocks(self, request: Request) -> bool:
        is_ready = request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
        return is_ready and not request.num_stale_output_tokens

    def _release_blocks(self, stream: Request) -> None:
        """As after a preemption, the stream will recompute whatever the prefix cache has lost."""
        self._free_request_blocks(stream)
        stream.num_computed_tokens = 0

    def _handle_stopped_request(self, request: Request) -> bool:
        if request.resumable:
            self.reset_preempted_req_ids.add(request.request_id)  # Frees its slot meanwhile.
        return super()._handle_stopped_request(request)

    def on_streaming_update(self, session: Request, update: StreamingUpdate) -> None:
        """A hook for subclasses, called before a piece of input is added to its request."""

    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> None:
        self.on_streaming_update(session, update)
        # vLLM checks each piece of input against the context, but not their sum.
        room = max(self.max_model_len - session.num_tokens, 0)
        if update.prompt_token_ids is not None and len(update.prompt_token_ids) > room:
            update.prompt_token_ids = update.prompt_token_ids[:room]
            self.end_with_error(session, "Its input has outgrown the context.")
        super()._update_request_as_session(session, update)
        # vLLM asserts that there is a token to compute, even if no input fitted.
        session.num_computed_tokens = min(session.num_computed_tokens, session.num_tokens - 1)
