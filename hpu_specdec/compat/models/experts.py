"""Two things that vLLM's `MoERunner` was built with, and shows only under private names."""

from typing import Any

from torch import nn


def shared_experts(runner: Any) -> nn.Module | None:
    """The model's own module, without the wrapper that runs it on another CUDA stream."""
    return None if runner.shared_experts is None else runner.shared_experts._layer


def has_hash_routing(runner: Any) -> bool:
    return getattr(runner.router, "_hash_indices_table", None) is not None
