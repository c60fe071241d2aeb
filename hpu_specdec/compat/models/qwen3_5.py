"""Qwen3.5's attention has no public method that stops before its own KV cache.

The NextN head has a cache of ours, so it calls the private method that vLLM's `forward` calls.
"""

from typing import Any

from torch import Tensor


def project_qkv_gate(attention: Any, hidden: Tensor, positions: Tensor) -> Any:  # [T, H], [T]
    """Return the queries, keys and values, and the gate on attention's output or None."""
    return attention._project_qkv_gate(attention.qkv_proj(hidden)[0], positions)
