"""Corrections to vLLM's scheduling of streamed input, in which a prompt grows after each answer."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus, StreamingUpdate

from hpu_specdec.compat.lifecycle import LifecycleScheduler


class StreamedInputScheduler(LifecycleScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Streams that are between two answers and hold KV blocks, the longest waiting first.
        self._paused_streams: list[Request] = []

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        # vLLM counts idle streams against `max_num_seqs`, so that enough of them shut everyone
        # else out. Our runner keeps no slot for them.
        idle, self.num_waiting_for_streaming_input = self.num_waiting_for_streaming_input, 0
        output = super().schedule(*args, **kwargs)
        self.num_waiting_for_streaming_input = idle

        # vLLM preempts only running requests, so paused streams can hold the whole cache for ever.
        self._paused_streams = [r for r in self._paused_streams if _is_paused(r)]
        if self._paused_streams and self._short_of_blocks(output):
            self._release_blocks(self._paused_streams.pop(0))
        return output

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        # vLLM raises an error if any block is held once it has preempted the running requests.
        while reset_running_requests and self._paused_streams:
            if _is_paused(stream := self._paused_streams.pop()):
                self._release_blocks(stream)
        return super().reset_prefix_cache(reset_running_requests, reset_connector)

    def _short_of_blocks(self, output: SchedulerOutput) -> bool:
        """Whether a request was left waiting although the step had room for it."""
        ready = self.waiting or any(map(self._needs_only_blocks, self.skipped_waiting))
        return (
            bool(ready)
            and len(self.running) < self.max_num_running_reqs
            and output.total_num_scheduled_tokens < self.max_num_scheduled_tokens
        )

    def _needs_only_blocks(self, request: Request) -> bool:
        return request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)

    def _release_blocks(self, stream: Request) -> None:
        """As after a preemption, the stream will recompute whatever the prefix cache has lost."""
        self._free_request_blocks(stream)
        stream.num_computed_tokens = 0

    def _handle_stopped_request(self, request: Request) -> bool:
        if not request.resumable:
            return super()._handle_stopped_request(request)
        preempted = request.num_computed_tokens == 0  # Its last token was still in flight.

        # vLLM would count the drafts, and the step that ran past the answer, as part of the text.
        request.num_computed_tokens = min(request.num_computed_tokens, request.num_tokens - 1)
        request.num_output_placeholders = 0
        request.async_tokens_to_discard = int(request.num_in_flight_tokens > 0)
        self._evict_uncomputed_blocks(request)
        del request.block_hashes[request.num_computed_tokens // self.block_size :]
        self.reset_preempted_req_ids.add(request.request_id)  # Frees its slot meanwhile.

        finished = super()._handle_stopped_request(request)
        if not preempted:
            self._paused_streams.append(request)
        elif not finished and request.status == RequestStatus.WAITING:
            # vLLM is about to take it out of `waiting`, as it would a request that has ended.
            self.skipped_waiting.add_request(request)
        return finished

    def on_streaming_update(self, session: Request, update: StreamingUpdate) -> None:
        """A hook for subclasses, called before a piece of input is added to its request."""

    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> None:
        self.on_streaming_update(session, update)
        history = session.num_tokens - 1  # vLLM drops the last token of each answer.
        # vLLM checks each piece of input against the context, but not their sum.
        room = max(self.max_model_len - 1 - history, 0)
        if update.prompt_token_ids is not None and len(update.prompt_token_ids) > room:
            update.prompt_token_ids = update.prompt_token_ids[:room]
            self.end_with_error(session, "Its input has outgrown the context.")

        # vLLM keeps only the computed tokens, of which a stream that lost its blocks has none.
        computed, session.num_computed_tokens = session.num_computed_tokens, history
        super()._update_request_as_session(session, update)
        # vLLM asserts that there is a token to compute, even if no input fitted.
        session.num_computed_tokens = min(computed, session.num_tokens - 1)
        session.max_tokens = update.max_tokens  # vLLM would keep the first piece's.


def _is_paused(stream: Request) -> bool:
    return stream.status in (RequestStatus.WAITING, RequestStatus.WAITING_FOR_STREAMING_REQ)
