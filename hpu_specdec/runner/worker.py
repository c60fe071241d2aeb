"""The worker: what vLLM's executors call."""

import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.config.profiler import validate_profile_prefix
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    get_tp_group,
    init_distributed_environment,
)
from vllm.distributed.parallel_state import is_global_first_rank
from vllm.distributed.utils import get_worker_rank_suffix
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest
from vllm.profiler.wrapper import TorchProfilerWrapper
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from hpu_specdec import logger
from hpu_specdec.compat.shutdown import end_with_parent
from hpu_specdec.config.environment import flag, ignored_variables
from hpu_specdec.config.settings import settings_of
from hpu_specdec.devices import Device, device_class
from hpu_specdec.online.swap import Swapper
from hpu_specdec.runner import summary
from hpu_specdec.runner.cache_size import CacheSize
from hpu_specdec.runner.metrics import COUNTERS, ESTIMATES, GAUGES, Samples
from hpu_specdec.runner.model_runner import HPUModelRunner
from hpu_specdec.runner.observers.monitor import Monitor
from hpu_specdec.runner.observers.payoff import PayoffMeter
from hpu_specdec.runner.observers.recorder import HiddenStateRecorder
from hpu_specdec.runner.observers.trace import ShapeTracer
from hpu_specdec.runner.output import AsyncOutput
from hpu_specdec.runner.self_checks import check_all_reduce, check_noise
from hpu_specdec.runner.spec_decode_runner import HPUSpecDecodeModelRunner
from hpu_specdec.runner.warmup import capture_graphs, capture_mrope
from hpu_specdec.scheduler.messages import GrammarMasks, StepPlan, StepResult

_LORA_REFUSALS = ValueError, LoRAAdapterNotFoundError


class HPUWorker(WorkerBase):
    """vLLM gives a worker each step in two calls, and works out the grammars' masks between them.

    A mask decides which drafts are verified. So `execute_model` only takes in the plan, and
    `sample_tokens` runs all of it.
    """

    device: Device  # type: ignore[assignment]  # vLLM's own workers have PyTorch's here.
    runner: HPUModelRunner
    hot_swap: Swapper | None = None
    recorder: HiddenStateRecorder | None = None
    profiler: TorchProfilerWrapper | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")
        end_with_parent()
        # A process's first cosine can be wrong if several threads share it (vllm-gaudi#1954), and
        # it would be that of a rotary table.
        torch.zeros(1, device="cpu").cos()
        self.device = device_class()(self._card())
        self._skip_warm_up = flag("VLLM_SKIP_WARMUP")
        self._taken: Samples = Counter()  # the counts as Prometheus last took them

    def _card(self) -> int | None:
        """Ranks take the cards that the operator listed, in order. With no list, any will do."""
        parallel = self.parallel_config
        visible = os.environ.get("HABANA_VISIBLE_MODULES", "").strip()
        if not (visible or parallel.assigned_physical_gpu_ids):
            # Between hosts, the bridge's network works only for cards that were named.
            return self.local_rank if parallel.nnodes > 1 else None
        # vLLM has already given each data-parallel replica its part of the list.
        cards = parallel.assigned_physical_gpu_ids or visible.split(",")
        if len(cards) < parallel.local_world_size:
            raise ValueError(f"{parallel.local_world_size} ranks cannot run on the cards {cards}.")
        return int(cards[self.local_rank % len(cards)])

    def init_device(self) -> None:
        init_distributed_environment(
            self.parallel_config.world_size,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            self.device.dist_backend,
        )
        if self.model_config.is_moe:  # An earlier engine's groups may lack the one for experts.
            destroy_model_parallel()
        ensure_model_parallel_initialized(self.parallel_config.tensor_parallel_size, 1)
        set_random_seed(self.model_config.seed)
        if (ignored := ignored_variables()) and self.rank == 0:
            logger.warning("hpu-specdec has no use for %s.", ", ".join(ignored))
        check_all_reduce(self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        config, settings = self.vllm_config, settings_of(self.vllm_config)
        runner_class = HPUSpecDecodeModelRunner if self.speculative_config else HPUModelRunner
        with set_current_vllm_config(config):
            self.runner = runner = runner_class(config, self.device)
        self.device.graphs.use_cache(config, self.rank)
        runner.allocate_snapshots()
        self._size = CacheSize(runner)
        if settings.spool_layers is not None:
            runner.target.set_aux_layer_ids(settings.spool_layers)
        if isinstance(runner, HPUSpecDecodeModelRunner):
            self.hot_swap = Swapper(runner.drafter, settings.watch)
            if self.rank == 0:  # vLLM takes the output of no other.
                runner.observers.append(PayoffMeter(config))

        runner.observers.append(Monitor(config, self.device))
        if settings.trace is not None and is_global_first_rank():
            runner.observers.append(ShapeTracer(config, runner.batcher, settings.trace))
        # Every rank of a replica has the same hidden states.
        if settings.spool is not None and get_tp_group().rank_in_group == 0:
            self.recorder = HiddenStateRecorder(config, runner.target.aux_layer_ids, self.device)
            runner.observers.append(self.recorder)

    def get_model(self) -> nn.Module:
        return self.runner.target.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_spec(self) -> dict[str, KVCacheSpec]:
        return {name: layer.spec for name, layer in self.runner.attention.items()}

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        if (asked := self.cache_config.kv_cache_memory_bytes) is not None:
            return asked
        # vLLM divides by the size of a block's keys and values, which is not all that it holds.
        block_bytes = sum(spec.page_size_bytes for spec in self.get_kv_cache_spec().values())
        return (self.cache_config.num_gpu_blocks_override or self._size.measure()) * block_bytes

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len
        self.runner.choose_buckets()

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self._size.num_blocks = kv_cache_config.num_blocks
        self.runner.initialize_kv_cache(self._size.num_blocks)

    @torch.inference_mode()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        began = time.perf_counter()
        self.device.graphs.capturing = not self.model_config.enforce_eager
        check_noise(self.device)
        runner = self.runner
        if self.device.graphs.capturing and not self._skip_warm_up:
            capture_graphs(runner)
            capture_mrope(runner)
        if runner.target.lora is not None:
            runner.target.lora.capture_loading()
        if self.hot_swap is not None:
            self.hot_swap.start()
        for observer in runner.observers:
            observer.on_ready()
        if not self._skip_warm_up:
            self.device.graphs.on_ready()
        self._size.fit_beside_graphs()
        if self.rank == 0:
            logger.info(summary.describe_engine(runner, self._size.num_blocks))
        return CompilationTimes(language_model=time.perf_counter() - began, encoder=0.0)

    @torch.inference_mode()
    def execute_model(self, plan: SchedulerOutput) -> StepResult | None:
        assert isinstance(plan, StepPlan)
        if self.profiler is not None:
            self.profiler.step()
        with self._fatal():
            if self.hot_swap is not None:
                self.hot_swap.between_steps()
            self.runner.update_states(plan)
        # None tells the engine to go on with `sample_tokens`.
        return None if plan.num_scheduled_tokens else StepResult([], {})

    @torch.inference_mode()
    def sample_tokens(self, masks: GrammarOutput | None) -> AsyncOutput:
        assert isinstance(masks, GrammarMasks | None)
        with self._fatal():
            output = self.runner.step(masks)
        output.result.has_new_draft_weights = bool(self.hot_swap and self.hot_swap.take_news())
        return output

    @contextmanager
    def _fatal(self) -> Iterator[None]:
        """vLLM only logs an error on any rank but the first, and then sums ranks out of step."""
        try:
            yield
        except Exception:
            if self.rank == 0:
                raise
            logger.exception("A step has failed on rank %d, so the engine stops.", self.rank)
            sys.exit(1)

    @torch.inference_mode()
    def take_draft_token_ids(self) -> DraftTokenIds:
        assert isinstance(self.runner, HPUSpecDecodeModelRunner)
        with self._fatal():
            return self.runner.take_draft_token_ids()

    def profile(
        self,
        is_start: bool = True,
        profile_prefix: str | None = None,
        profiler_kwargs: dict[str, Any] | None = None,
        **iterations: Any,
    ) -> None:
        if (config := self.vllm_config.profiler_config).profiler is None:
            raise ValueError("To profile, start with --profiler-config and the profiler torch.")
        validate_profile_prefix(profile_prefix)
        name = "_".join(filter(None, [profile_prefix, get_worker_rank_suffix(self.rank)]))
        if self.profiler is None:
            self.profiler = TorchProfilerWrapper(config, name, self.local_rank, ["CPU"])
        self.runner.span.is_profiling = is_start
        if not is_start:
            return self.profiler.stop()
        activities = [torch.profiler.ProfilerActivity.CPU, *self.device.profiler_activities]
        self.profiler.set_output_name(name)
        self.profiler.set_profiler_kwargs({"activities": activities} | (profiler_kwargs or {}))
        self.profiler.start(**iterations)

    def sleep(self, level: int = 1) -> None:
        raise ValueError(
            "hpu-specdec does not support sleep mode, since its graphs hold their memory. "
            "The engine is paused and has freed nothing; wake it up to go on."
        )

    def synchronize_device(self) -> None:
        """vLLM's own would go through `torch.accelerator`, which is not what drives our devices."""
        self.device.read(self.runner.tables.sampled_token_ids)()

    def reset_encoder_cache(self) -> None:
        self.runner.images.free()

    def shutdown(self) -> None:
        if self.profiler is not None:
            self.profiler.shutdown()
        self.device.close()
        if (runner := vars(self).pop("runner", None)) is not None:  # It may never have loaded.
            for observer in runner.observers:
                observer.close()
            runner.target.release()
        vars(self).pop("_size", None)
        if self.hot_swap is not None:
            self.hot_swap.close()
        self.hot_swap = self.recorder = None

    def add_lora(self, lora_request: LoRARequest) -> bool:
        with self._refusing():
            self._lora().store.get(lora_request, is_load=True)
            return True
        return False

    def pin_lora(self, lora_id: int) -> bool:
        with self._refusing():
            self._lora().store.pin(lora_id)
            return True
        return False

    def remove_lora(self, lora_id: int) -> bool:
        return self.runner.lora is not None and self.runner.lora.store.remove(lora_id)

    def list_loras(self) -> set[int]:
        return self.runner.lora.store.ids if self.runner.lora else set()

    def _lora(self) -> Any:
        if self.runner.lora is None:
            raise ValueError("To use adapters, start with --enable-lora.")
        return self.runner.lora

    def _refusing(self) -> AbstractContextManager[None]:
        """Only the last rank raises, since vLLM leaves the answers after an error unread."""
        is_last = self.rank == self.parallel_config.world_size - 1
        return nullcontext() if is_last else suppress(*_LORA_REFUSALS)

    # Our scheduler, our server and users call the rest, through `collective_rpc`.

    def hpu_specdec_read_lora_to_add(self, name: str, key: int, path: str, in_place: bool) -> bool:
        """Tell the server whether `add_lora` would now return without reading anything."""
        request = LoRARequest(name, key, path, load_inplace=in_place)
        return self.runner.lora is None or self.runner.lora.store.is_ready(request, is_load=True)

    def hpu_specdec_read_lora(self, request: LoRARequest) -> bool:
        """Tell the scheduler the same of `hpu_specdec_hold_lora`."""
        return self.runner.lora is None or self.runner.lora.store.is_ready(request, is_load=False)

    def hpu_specdec_poll_loras(self, waiting: list[LoRARequest], seconds: float) -> list[bool]:
        return self._lora().store.poll(waiting, seconds)

    def hpu_specdec_hold_lora(self, request: LoRARequest, in_use: Collection[int]) -> int | str:
        """Give the scheduler the version of a request's adapter, or the reason to refuse it."""
        try:
            return self._lora().hold(request, in_use)
        except _LORA_REFUSALS as refusal:
            return str(refusal)

    def hpu_specdec_num_blocks(self) -> int:
        """The scheduler uses so many, whatever vLLM has planned."""
        return self._size.num_blocks

    def hpu_specdec_load_draft(self, folder: str) -> dict[str, Any]:
        """It reports a refusal and does not raise one, which would leave ranks out of step."""
        error: str | None
        if envs.VLLM_SERVER_DEV_MODE:
            error = "With VLLM_SERVER_DEV_MODE anyone can call this over HTTP, so it is off."
        elif self.hot_swap is None:
            error = "The engine has no drafter."
        else:
            error = self.hot_swap.load(Path(os.path.expanduser(folder)))
        return {"loaded": error is None, "error": error}

    def hpu_specdec_take_metrics(self) -> list[tuple[tuple[str, ...], float]]:
        """Give each gauge, and how much each counter has grown since the last call."""
        stats = self.hpu_specdec_stats()
        totals: Samples = Counter({(name,): stats.get(name, 0) for name in COUNTERS | GAUGES})
        for observer in self.runner.observers:
            totals.update(observer.samples())
        taken, self._taken = self._taken, totals
        gauges = GAUGES | ESTIMATES
        return [(key, n if key[0] in gauges else n - taken[key]) for key, n in totals.items()]

    def hpu_specdec_stats(self) -> dict[str, Any]:
        free_slots, lora, swap = self.runner.requests.free_slots, self.runner.lora, self.hot_swap
        return {
            **({"lora_copies": lora.num_copies} if lora else {}),
            **({"swaps": swap.swaps, "swaps_refused": swap.refusals} if swap else {}),
            **self.device.activity(),
            **{key: value for each in self.runner.observers for key, value in each.stats().items()},
            "cpu_fallbacks": self.device.cpu_fallbacks(),
            "slots_in_use": self.scheduler_config.max_num_seqs - len(free_slots),
            "graphs_by_family": dict(self.device.counters.graphs),
            "traces": self.device.counters.traces,
            "working_memory_bytes": self._size.working_memory,
        }
