"""The modules of which EAGLE and block heads are built.

Attention is passed in, so the same network serves from a paged cache and trains without one.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.rotary_embedding.common import yarn_get_mscale

from hpu_specdec.devices.layers import RMSNorm, Rotary
from hpu_specdec.drafters.heads.config import HeadConfig
from hpu_specdec.models.attention.paged import AttentionOptions

# Queries [T, Hq * D], keys and values [T, Hkv * D] -> [T, Hq * D]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class DraftAttention(nn.Module):
    def __init__(self, config: HeadConfig, input_size: int, rotary: Rotary) -> None:
        super().__init__()
        q_size, kv_size = (n * config.head_size for n in (config.num_heads, config.num_kv_heads))
        self.q_proj = nn.Linear(input_size, q_size, bias=config.qkv_bias)
        self.k_proj = nn.Linear(input_size, kv_size, bias=config.qkv_bias)
        self.v_proj = nn.Linear(input_size, kv_size, bias=config.qkv_bias)
        self.o_proj = nn.Linear(q_size, config.hidden_size, bias=config.output_bias)
        self.q_norm = RMSNorm(config.head_size, config.eps) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_size, config.eps) if config.qk_norm else None
        self.rotary = rotary

    def keys_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """From inputs [T, input size] at positions [T], return keys and values [T, Hkv * D]."""
        keys = self._norm_and_rotate(self.k_proj(inputs), self.k_norm, positions)
        return keys, self.v_proj(inputs)

    def forward(
        self,
        inputs: Tensor,  # [T, input size]
        positions: Tensor,  # [T]
        attend: Attend,
    ) -> Tensor:  # [T, H]
        queries = self._norm_and_rotate(self.q_proj(inputs), self.q_norm, positions)
        return self.o_proj(attend(queries, *self.keys_values(inputs, positions)))

    def _norm_and_rotate(
        self,
        projected: Tensor,  # [T, heads * D]
        norm: RMSNorm | None,
        positions: Tensor,  # [T]
    ) -> Tensor:  # [T, heads * D]
        known, _, head_size = self.rotary.table.shape
        if norm is not None:
            projected = norm(projected.unflatten(1, (-1, head_size))).flatten(1)
        # Some scalings fix the table's length. Past it, drafts get worse and nothing else does.
        return self.rotary(positions.clamp_max(known - 1), projected)[0]


class DraftMLP(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.mlp_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:  # [T, H] -> [T, H]
        return self.down_proj(F.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class HeadModel(nn.Module):
    """The base of EAGLE and block heads. Parameters are named as checkpoints name them."""

    layers: Any  # each with a `DraftAttention` and a `DraftMLP`
    lm_head: Callable[[Tensor], Tensor]  # [T, H] -> [T, draft vocabulary]
    d2t: Tensor  # [draft vocabulary] the target's id of a draft token, less its own
    kv_scales: list[tuple[float, float]]  # for each layer's cache, once it is served

    def __init__(self, config: Any) -> None:  # the family's `HeadConfig`
        super().__init__()
        self.config = config
        self.embed_tokens: nn.Module = nn.Embedding(config.vocab_size, config.hidden_size)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.int32))

    @property
    def cache_options(self) -> AttentionOptions:
        size = self.config.head_size
        return AttentionOptions(self.config.num_kv_heads, size, size**-0.5)

    def process_weights_after_loading(self) -> None:
        """Rearrange this rank's weights for serving. A trainer does not call this."""

    def known(self, tokens: Tensor) -> Tensor:  # ids of any shape, and the same
        """A target whose vocabulary is padded further than the head's may emit a larger id."""
        return tokens.clamp_max(self.config.vocab_size - 1)


def build_rotary(config: HeadConfig, max_len: int) -> Rotary:
    """The table has `max_len` positions, whether the head's config claims fewer or far more."""
    scaling = config.rope
    stretch = scaling.factor if scaling.rope_type == "linear" else 1  # vLLM multiplies by it.
    default = yarn_get_mscale(scaling.factor) if scaling.apply_yarn_scaling else 1.0
    yarn_scale = {"attention_factor": default * (scaling.attn_factor or 1)}
    with torch.device("cpu"):
        rope = get_rope(
            config.head_size,
            max_position=math.ceil(max_len / stretch),
            rope_parameters=scaling.model_dump(exclude_none=True) | yarn_scale,
            dtype=torch.float32,
        )
    table = getattr(rope, "cos_sin_cache", None)
    if table is None or table.shape[1] != config.head_size:
        raise ValueError(f"hpu-specdec does not support the drafter's RoPE settings {scaling}.")
    return Rotary(table[:max_len])
