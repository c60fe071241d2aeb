"""Under `ignore_eos`, vLLM lets a request run past the end of its grammar, into an error."""

from copy import copy

from vllm.v1.request import Request

from hpu_specdec.compat.lifecycle import LifecycleScheduler


class StopScheduler(LifecycleScheduler):
    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        params = request.sampling_params
        assert params is not None
        if request.use_structured_output and params.ignore_eos:
            stopping = request.sampling_params = copy(params)
            stopping.stop_token_ids = list(params.all_stop_token_ids)
        try:
            return super()._update_request_with_output(request, new_token_ids, is_stale)
        finally:
            request.sampling_params = params
