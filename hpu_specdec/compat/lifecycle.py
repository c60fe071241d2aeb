"""Corrections to the size of vLLM's cache, to its counts across a preemption, and to its errors."""

from dataclasses import replace
from typing import Any
from weakref import proxy

import numpy as np
from vllm.config import VllmConfig
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from hpu_specdec import logger
from hpu_specdec.compat.callers import nearest_caller


class LifecycleScheduler(Scheduler):
    def __init__(self, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, **kwargs: Any):
        # A scheduler is given no way to reach the workers. The reference is weak, since ZeroMQ
        # hangs if an executor's sockets are left to the garbage collector.
        core: Any = nearest_caller(EngineCore)
        self._executor: Any = proxy(core.model_executor)
        # vLLM has sized the cache before any graph took memory. And in checking that it holds a
        # whole sequence it forgets the null block, so that a long request could wait for ever.
        num_blocks = min(self._executor.collective_rpc("hpu_specdec_num_blocks"))
        vllm_config.cache_config.num_gpu_blocks = num_blocks
        super().__init__(vllm_config, replace(kv_cache_config, num_blocks=num_blocks), **kwargs)
        self._reasons: dict[str, str] = {}  # of the requests that are about to fail
        self._may_stop: set[str] = set()
        self._failed: dict[str, Request] = {}  # in this step

    def end_with_error(self, request: Request, reason: str, may_stop: bool = False) -> None:
        """vLLM ends it in its next `update_from_output`.

        If it `may_stop`, the error follows that step's tokens, and is void if they end the answer.
        """
        if may_stop:
            self._may_stop.add(request.request_id)
        self._reasons[request.request_id] = reason
        self.grammar_compile_error_reqs.add(request.request_id)

    def on_error(self, reason: str | None) -> None:
        """A hook for subclasses, called once for each request that ends with an error."""

    def live_requests(self, by_id: dict[str, Any]) -> list[Request]:
        return [self.requests[key] for key in by_id if key in self.requests]

    def on_request_finished(self, request: Request) -> None:
        """A hook for subclasses, called once for each request that ends or is aborted."""

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.on_request_finished(request)
        if request.status == RequestStatus.FINISHED_ERROR:
            self._failed[request.request_id] = request
        return super()._free_request(request, *args, **kwargs)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        done = super().reset_prefix_cache(*args, **kwargs)
        # vLLM discards one step for each token in flight, though they all belong to one step.
        for request in self.requests.values():
            request.async_tokens_to_discard = min(request.async_tokens_to_discard, 1)
        return done

    def update_from_output(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        # vLLM discards such a step's token but not its prompt logprobs, and fails on those.
        for request in self.live_requests(output.prompt_logprobs_dict):
            if request.async_tokens_to_discard:
                del output.prompt_logprobs_dict[request.request_id]
        by_client = super().update_from_output(scheduled, output)
        for batch in by_client.values() if self._failed else ():
            for each in batch.outputs:
                if each.finish_reason == FinishReason.ERROR:
                    self._report_error(self._failed.pop(each.request_id), each)
        self._reasons.clear()
        self._may_stop.clear()
        return by_client

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int]
    ) -> tuple[list[int], bool]:
        new_token_ids, stopped = super()._update_request_with_output(request, new_token_ids)
        if stopped and request.request_id in self._may_stop:  # A stream of input lives on.
            self.grammar_compile_error_reqs.discard(request.request_id)
        return new_token_ids, stopped

    def _report_error(self, request: Request, output: EngineCoreOutput) -> None:
        output.stop_reason = reason = self._reasons.get(request.request_id)
        if reason is not None:
            logger.error("Request %s ends with an error. %s", request.request_id, reason)
        self.on_error(reason)
        # vLLM's routes skip a stream's output until it has a token, and so would skip the error.
        # They send the error in place of this token.
        params: Any = request.sampling_params
        is_streamed = params.output_kind == RequestOutputKind.DELTA and not request.resumable
        if is_streamed and not request.num_output_tokens:
            output.new_token_ids = [params.eos_token_id or 0]
            if params.logprobs is not None:
                ids, logprobs = np.array([output.new_token_ids]), np.full((1, 1), -np.inf)
                output.new_logprobs = LogprobsLists(ids, logprobs, np.ones(1, int))

    def _preempt_request(self, request: Request, timestamp: float) -> None:
        # A higher priority can displace a request whose new blocks vLLM has already cached.
        self._evict_uncomputed_blocks(request)
        super()._preempt_request(request, timestamp)

    def _evict_uncomputed_blocks(self, request: Request) -> None:
        blocks = self.kv_cache_manager.get_block_ids(request.request_id)[0]
        computed = request.num_computed_tokens // self.block_size
        self.kv_cache_manager.evict_blocks(set(blocks[computed:]))
