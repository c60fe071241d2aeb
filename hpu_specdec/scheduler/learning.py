"""The scheduler's part in a drafter that learns while it serves."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, StreamingUpdate

from hpu_specdec.compat.streamed_input import StreamedInputScheduler
from hpu_specdec.config.settings import allows_capture, opt_out, settings_of
from hpu_specdec.online.recordings import FinishedRequest
from hpu_specdec.scheduler.messages import HPUModelRunnerOutput, extended


class LearningScheduler(StreamedInputScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._recording = settings_of(self.vllm_config).spool is not None
        self._finished: dict[str, FinishedRequest] = {}

    def on_request_finished(self, request: Request) -> None:
        super().on_request_finished(request)
        if self._recording:
            finished = FinishedRequest(list(request.all_token_ids), request.num_prompt_tokens)
            self._finished[request.request_id] = finished

    def on_streaming_update(self, session: Request, update: StreamingUpdate) -> None:
        super().on_streaming_update(session, update)
        # A sample holds the whole of a stream's text, so one piece opts out for all that follow.
        assert session.sampling_params is not None and update.sampling_params is not None
        if not allows_capture(session.sampling_params):
            opt_out(update.sampling_params)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        ended, self._finished = self._finished, {}
        return extended(super().schedule(*args, **kwargs), finished_requests=ended)

    def update_from_output(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        if isinstance(output, HPUModelRunnerOutput) and output.swapped:
            # A popular prefix would otherwise keep the old weights' draft KV for ever.
            blocks = self.kv_cache_manager.block_pool.blocks
            self.kv_cache_manager.evict_blocks({b.block_id for b in blocks if b.block_hash})
        return super().update_from_output(scheduled, output)
