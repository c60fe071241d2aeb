"""Private names of vLLM's `MoERunner`, and what keeps some models' experts from a graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import unwrap
from types import MethodType
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.platforms import current_platform

from hpu_specdec.compat.callers import nearest_caller
from hpu_specdec.ops.experts import Routing, route


@contextmanager
def admitting_experts_without_gate() -> Iterator[None]:
    """vLLM builds them only on platforms that it knows. To that check alone, ours is an XPU."""
    with patch.object(current_platform, "is_xpu", lambda: bool(nearest_caller(FusedMoEConfig))):
        yield


def shared_experts(runner: Any) -> nn.Module | None:
    """The model's own module, without the wrapper that runs it on another CUDA stream."""
    return None if runner.shared_experts is None else runner.shared_experts._layer


def has_hash_routing(runner: Any) -> bool:
    return getattr(runner.router, "_hash_indices_table", None) is not None


def plain_routing(function: Any) -> Any:
    """A model's own routing function, if it has one, in a form that a graph can hold."""
    if type(router := getattr(function, "__self__", None)).__name__ == "Gemma4Router":
        return MethodType(_route_with_scales, router)
    return unwrap(function, stop=lambda each: not hasattr(each, "get_compiler_config"))


def _route_with_scales(
    router: Any, hidden: Tensor, logits: Tensor, top_k: int, renormalize: bool
) -> tuple[Tensor, Tensor]:  # [T, H], [T, E] -> the weights and the experts, [T, k] each
    """vLLM's function for Gemma 4 needs operators that a Gaudi lacks."""
    chosen, weights = route(logits, Routing(top_k))
    scales = router.per_expert_scale.index_select(0, chosen.flatten())
    return weights * scales.view_as(chosen), chosen
