"""Corrections to the size and the contents of vLLM's cache, and a way to fail one request."""

from dataclasses import replace
from typing import Any
from weakref import proxy

from vllm.config import VllmConfig
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from hpu_specdec import logger
from hpu_specdec.compat.callers import nearest_caller


class LifecycleScheduler(Scheduler):
    def __init__(self, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, **kwargs: Any):
        # A scheduler is given no way to reach the workers. The reference is weak, since ZeroMQ
        # hangs if an executor's sockets are left to the garbage collector.
        core: Any = nearest_caller(EngineCore)
        self._executor: Any = proxy(core.model_executor)
        # vLLM has sized the cache before any graph took memory.
        num_blocks = min(self._executor.collective_rpc("hpu_specdec_num_blocks"))
        vllm_config.cache_config.num_gpu_blocks = num_blocks
        super().__init__(vllm_config, replace(kv_cache_config, num_blocks=num_blocks), **kwargs)
        self._may_stop: set[str] = set()

    def end_with_error(self, request: Request, reason: str, may_stop: bool = False) -> None:
        """vLLM ends it in its next `update_from_output`.

        If it `may_stop`, the error follows that step's tokens, and is void if they end the answer.
        """
        if may_stop:
            self._may_stop.add(request.request_id)
        self.grammar_compile_error_reqs[request.request_id] = RequestError("failed", reason)

    def on_error(self, reason: str) -> None:
        """A hook for subclasses, called once for each request that ends with an error."""

    def live_requests(self, by_id: dict[str, Any]) -> list[Request]:
        return [self.requests[key] for key in by_id if key in self.requests]

    def on_request_finished(self, request: Request) -> None:
        """A hook for subclasses, called once for each request that ends or is aborted."""

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.on_request_finished(request)
        return super()._free_request(request, *args, **kwargs)

    def update_from_output(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        by_client = super().update_from_output(scheduled, output)
        for each in (each for batch in by_client.values() for each in batch.outputs if each.error):
            assert each.error is not None
            # An offline caller gets no exception, and so finds the cause here.
            each.stop_reason = reason = each.error.message
            logger.error("Request %s ends with an error. %s", each.request_id, reason)
            self.on_error(reason)
        self._may_stop.clear()
        return by_client

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        tokens, stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        if stopped and request.request_id in self._may_stop:  # A stream of input lives on.
            self.grammar_compile_error_reqs.pop(request.request_id, None)
        return tokens, stopped

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        # A higher priority can displace a request whose new blocks vLLM has already cached.
        self._evict_uncomputed_blocks(request)
        super()._preempt_request(request, *args, **kwargs)

    def _evict_uncomputed_blocks(self, request: Request) -> None:
        blocks = self.kv_cache_manager.get_block_ids(request.request_id)[0]
        computed = request.num_computed_tokens // self.block_size
        self.kv_cache_manager.evict_blocks(set(blocks[computed:]))
