"""The worker: what vLLM's executors call."""

import time
import warnings
from typing import Any

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from hpu_specdec.devices import device_class
from hpu_specdec.runner.model_runner import HPUModelRunner
from hpu_specdec.runner.output import StepOutput
from hpu_specdec.runner.spec_decode_runner import HPUSpecDecodeModelRunner
from hpu_specdec.runner.warmup import capture_graphs, working_memory

# Under vLLM's name, so that its logging settings apply.
logger = init_logger("vllm.hpu_specdec")


class HPUWorker(WorkerBase):
    runner: HPUModelRunner

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")
        self.hardware = device_class()()
        self._output: StepOutput | None = None
        self._warmed_graphs = 0
        self._working_memory = 0

    def runner_class(self) -> type[HPUModelRunner]:
        return HPUModelRunner if self.speculative_config is None else HPUSpecDecodeModelRunner

    def init_device(self) -> None:
        init_distributed_environment(
            self.parallel_config.world_size,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            self.hardware.dist_backend,
        )
        ensure_model_parallel_initialized(self.parallel_config.tensor_parallel_size, 1)
        set_random_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.runner = self.runner_class()(self.vllm_config, self.hardware)

    def get_model(self) -> nn.Module:
        return self.runner.target.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_spec(self) -> dict[str, KVCacheSpec]:
        return {name: layer.spec for name, layer in self.runner.attention.items()}

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        """Bytes for the KV cache: our share of what the weights left, less the widest pass."""
        if (asked := self.cache_config.kv_cache_memory_bytes) is not None:
            return asked
        share = int(self.hardware.free_memory() * self.cache_config.gpu_memory_utilization)
        self._working_memory = working_memory(self.runner)

        tokens = max(self.hardware.limits.max_cache_tokens, self.model_config.max_model_len)
        block_bytes = sum(spec.page_size_bytes for spec in self.get_kv_cache_spec().values())
        useful = (cdiv(tokens, self.runner.block_size) + 1) * block_bytes
        return min(share - self._working_memory, useful)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len
        self.runner.choose_buckets()

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        for layer in self.runner.attention.values():
            layer.allocate(kv_cache_config.num_blocks)

    @torch.inference_mode()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        began = time.perf_counter()
        if not self.model_config.enforce_eager:
            capture_graphs(self.runner)
            graphs = self.hardware.counters.graphs
            self._warmed_graphs = graphs.total()
            logger.info("Captured %d graphs: %s", self._warmed_graphs, dict(graphs))
        return CompilationTimes(language_model=time.perf_counter() - began, encoder=0.0)

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        self._output = self.runner.execute_model(scheduler_output)
        # None tells the engine to collect the result through `sample_tokens`.
        return EMPTY_MODEL_RUNNER_OUTPUT if self._output is None else None

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> StepOutput:
        output, self._output = self._output, None
        assert output is not None, "sample_tokens follows an execute_model that succeeded"
        return output

    def take_draft_token_ids(self) -> DraftTokenIds:
        assert isinstance(self.runner, HPUSpecDecodeModelRunner)
        return self.runner.draft_placeholders()

    def reset_encoder_cache(self) -> None:
        """There is none, but vLLM asks whenever it resets its caches."""

    def hpu_specdec_stats(self) -> dict[str, Any]:
        counters = self.hardware.counters
        return {
            "steps": self.runner.steps,
            "host_reads": counters.host_reads,
            "uploads": counters.uploads,
            "graphs": counters.graphs.total(),
            "graphs_by_family": dict(counters.graphs),
            "captures_after_warmup": counters.graphs.total() - self._warmed_graphs,
            "working_memory_bytes": self._working_memory,
        }
