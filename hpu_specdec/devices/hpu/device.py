"""Bring-up, memory and transfers on a Gaudi."""

import os
import time
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

import habana_frameworks.torch as htorch
import torch
from habana_frameworks.torch.hpu.metrics import metric_global
from torch import Tensor, nn

from hpu_specdec.compat.empty_cache import disable_empty_cache
from hpu_specdec.config.environment import flag
from hpu_specdec.config.limits import GAUDI
from hpu_specdec.config.validation import MXFP4_FORMAT
from hpu_specdec.devices.base import NO_GAUDI, Capacity, Device
from hpu_specdec.devices.hpu import attention, environment, fp8
from hpu_specdec.devices.hpu.experts import has_native_mxfp4
from hpu_specdec.devices.hpu.graphs import CompiledGraphs, GaudiGraphs, HPUGraphs
from hpu_specdec.devices.hpu.kernels import fuse

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_POLL_SECONDS = 5e-5
_CARD_BYTES = {"a Gaudi 2": 96 * 2**30, "a Gaudi 3": 128 * 2**30}


class HPUDevice(Device):
    """The bridge has no call that gives a card back. That happens as the process ends."""

    graphs: GaudiGraphs
    torch_device = "hpu"
    dist_backend = "hccl"
    communicator = "hpu_specdec.devices.hpu.communicator.HCCLCommunicator"
    opaque_collectives = False
    limits = GAUDI
    has_choices = True
    profiler_activities: ClassVar[tuple[Any, ...]] = (torch.profiler.ProfilerActivity.HPU,)

    @classmethod
    def configure(cls, config: "VllmConfig") -> None:
        environment.graph_memory_share()  # Fail before a model is loaded.
        is_compiled = not (htorch.utils.internal.is_lazy() or config.model_config.enforce_eager)
        is_mxfp4 = config.model_config.quantization == MXFP4_FORMAT
        if is_mxfp4 and has_native_mxfp4() and not is_compiled:
            raise ValueError(
                "Intel's operator for MXFP4 runs only under torch.compile, so unset "
                "HPU_MXFP4_NATIVE, or leave out --enforce-eager and set PT_HPU_LAZY_MODE=0."
            )
        # vllm-gaudi makes this exception too, since that family's scores are very large.
        if config.model_config.hf_config.model_type in ("qwen2", "qwen2_5_vl"):
            os.environ.setdefault("VLLM_FP32_SOFTMAX", "1")
        # A forked process that has used the bridge can hang at exit.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        if "PT_HPU_RECIPE_CACHE_CONFIG" not in os.environ and (
            recipes := environment.recipe_cache(config, htorch.utils.internal.is_lazy())
        ):
            os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = recipes
        disable_empty_cache()

    @classmethod
    def capacities(cls, weight_bytes: int) -> list[Capacity]:
        share = 1 - environment.graph_memory_share()
        return [
            Capacity(name, int((size - weight_bytes) * share), GAUDI.max_cache_tokens)
            for name, size in _CARD_BYTES.items()
        ]

    @classmethod
    def warm_up_seconds(cls, num_shapes: int, num_experts: int) -> tuple[float, float]:
        """Tracing is timed on a slow core, and a shape's recipes are as reported from a card."""
        tracing = 660 + 3 * num_experts  # An expert's tensors are inputs to each region's traces.
        return tracing + 3 * num_shapes, 0.3 * tracing + 0.3 * num_shapes

    @classmethod
    def mxfp4_bits(cls, dtype: torch.dtype) -> int:
        return 4 if has_native_mxfp4() else 8 * dtype.itemsize

    def __init__(self, card: int | None = None) -> None:
        super().__init__()
        self._lazy = htorch.utils.internal.is_lazy()
        if not self._lazy:
            environment.set_compile_defaults()
        if card is not None:
            os.environ["HLS_MODULE_ID"] = str(card)
        if not htorch.hpu.is_available():
            raise ValueError(f"Intel's bridge finds no Gaudi. {NO_GAUDI}")
        try:
            htorch.hpu.init()
        except RuntimeError as error:
            which = "any Gaudi" if card is None else f"the Gaudi {card}, and tries no other"
            raise ValueError(
                f"Intel's bridge cannot take {which}: {error}. If another process has it, list "
                "only free cards in HABANA_VISIBLE_MODULES; hl-smi shows which are."
            ) from error
        self.graphs = HPUGraphs(self) if self._lazy else CompiledGraphs(self)
        self._copy_stream = htorch.hpu.Stream()
        self._snapshot = self.graphs.clone_output if self._lazy else self.graphs.wrap("read", _copy)

        self._try = cache(lambda trial: trial(self))
        self._largest_fp8_code = fp8.largest_code(htorch.hpu.get_device_name())
        kernels, fp32 = self.kernels, flag("VLLM_FP32_SOFTMAX")
        kernels.fp8, kernels.fp32_softmax = fp8.casts(self._largest_fp8_code), fp32
        kernels.has_mxfp4 = not (self._lazy and has_native_mxfp4())
        kernels.dense_attention = partial(attention.fused_attention, fp32=fp32)
        kernels.attention_with_sums = partial(attention.fused_attention_with_sums, fp32=fp32)
        kernels.encoder_attention = partial(attention.fused_encoder_attention, fp32=fp32)
        kernels.reads_in_place = flag("VLLM_CONTIGUOUS_PA", True)

    def describe(self) -> dict[str, str]:
        return {
            "device": htorch.hpu.get_device_name(),
            "mode": "lazy, with HPU graphs" if self._lazy else "eager, with torch.compile",
            "bridge": environment.bridge_version(),
        }

    def load_module(self, model: nn.Module) -> None:
        fuse(model, self._largest_fp8_code, self.torch_device)
        moved: dict[Tensor, Tensor] = {}  # Tied weights stay tied.
        for module in model.modules():
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, tensor in own:
                if tensor not in moved:
                    moved[tensor] = fp8.moved(tensor.data, self.torch_device)
                # It becomes a plain tensor, or Dynamo would have to trace vLLM's parameter classes.
                delattr(module, name)
                module.register_buffer(name, moved[tensor])

    def stage_weights(self, loaded: nn.Module, fresh: nn.Module) -> Callable[[], None]:
        fuse(fresh, self._largest_fp8_code, "cpu")  # Only the step's thread may use the card.
        pairs = [(loaded.get_buffer(name), new) for name, new in fresh.state_dict().items()]
        if any(old.shape != new.shape for old, new in pairs):
            raise ValueError("It differs from the served head in the blocks of its FP8 scales.")

        def commit() -> None:
            htorch.hpu.synchronize()  # The step before may still be reading them.
            for old, new in pairs:
                old.copy_(new)
            htorch.hpu.synchronize()

        return commit

    def takes_sinks(self) -> bool:
        return self._try(attention.takes_sinks)

    def gives_softmax_sums(self) -> bool:
        return self._try(attention.gives_softmax_sums)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype, device=self.torch_device)
        htorch.core.mark_step()  # Else it would become part of the first graph that uses it.
        return tensor

    def upload(self, tensor: Tensor) -> Tensor:
        self.counters.uploads += 1
        return tensor.to(self.torch_device, non_blocking=True)

    def read(self, tensor: Tensor) -> Callable[[], Tensor]:
        self.counters.host_reads += 1
        # The copy runs beside the next step, which may write the tensor. Flat, all shapes of one
        # dtype share a trace.
        shape, snapshot = tensor.shape, [self._snapshot(tensor.flatten())]
        htorch.core.mark_step()
        done = htorch.hpu.Event()
        self._copy_stream.wait_stream(htorch.hpu.current_stream())
        with htorch.hpu.stream(self._copy_stream):
            copy = snapshot[0].to("cpu", non_blocking=True)
            done.record()

        def wait() -> Tensor:
            # Waiting for an event holds a lock, without which no thread can queue the next step.
            while not done.query():
                time.sleep(_POLL_SECONDS)
            done.synchronize()
            snapshot.clear()
            return copy.view(shape)

        return wait

    def launch(self) -> None:
        htorch.core.mark_step()

    def synchronize(self) -> None:
        htorch.hpu.synchronize()

    def timestamp(self) -> Any:
        htorch.core.mark_step()
        event = htorch.hpu.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000

    def free_memory(self) -> int:
        htorch.hpu.synchronize()
        return int(htorch.hpu.mem_get_info()[0] * (1 - environment.graph_memory_share()))

    def peak_memory(self, work: Callable[[], None]) -> int:
        htorch.hpu.synchronize()
        htorch.hpu.reset_peak_memory_stats()
        allocated, free = htorch.hpu.memory_allocated(), htorch.hpu.mem_get_info()[0]
        with self.without_results():
            work()
        htorch.hpu.synchronize()
        # The recipes' workspace is in no tensor, and shows only as memory that is no longer free.
        peak = max(
            htorch.hpu.max_memory_allocated() - allocated, free - htorch.hpu.mem_get_info()[0]
        )
        self.graphs.forget_shapes()  # The KV cache is about to be replaced.
        self.counters.graphs.clear()
        return peak

    def cpu_fallbacks(self) -> int:
        return dict(metric_global("cpu_fallback").stats())["TotalNumber"]


def _copy(tensor: Tensor) -> Tensor:  # any shape
    return tensor.clone()
