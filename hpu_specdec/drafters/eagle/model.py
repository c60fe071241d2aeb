"""The EAGLE and EAGLE-3 networks. Parameters are named as published checkpoints name them.

Attention is passed in, so the same network serves from a paged cache and trains without one.
"""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.rotary_embedding.common import yarn_get_mscale

from hpu_specdec.devices.layers import RMSNorm, Rotary
from hpu_specdec.drafters.eagle.config import EagleConfig, LayersConfig
from hpu_specdec.ops.layers import rms_norm

# Queries [T, Hq * D], keys and values [T, Hkv * D] -> [T, Hq * D]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class DraftAttention(nn.Module):
    def __init__(self, config: LayersConfig, input_size: int, rotary: Rotary) -> None:
        super().__init__()
        q_size, kv_size = config.heads * config.head_size, config.kv_heads * config.head_size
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
        heads: Tensor,  # [T, heads * D]
        norm: RMSNorm | None,
        positions: Tensor,  # [T]
    ) -> Tensor:  # [T, heads * D]
        known, _, head_size = self.rotary.table.shape
        if norm is not None:
            heads = norm(heads.unflatten(1, (-1, head_size))).flatten(1)
        # Some scalings fix the table's length. Past it, drafts get worse and nothing else does.
        return self.rotary(positions.clamp_max(known - 1), heads)[0]


class DraftMLP(nn.Module):
    def __init__(self, config: LayersConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.mlp_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:  # [T, H] -> [T, H]
        return self.down_proj(F.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class DraftLayer(nn.Module):
    """A Llama layer. Only the first differs: EAGLE's has no input norm, and EAGLE-3's attends
    from the token's embedding and the hidden state side by side."""

    def __init__(self, config: EagleConfig, first: bool, rotary: Rotary) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.eps
        joins = first and config.eagle3
        self.input_layernorm = nn.Identity() if first and not joins else RMSNorm(size, eps)
        self.hidden_norm = RMSNorm(size, eps) if joins else None
        self.self_attn = DraftAttention(config, 2 * size if joins else size, rotary)
        self.post_attention_layernorm = RMSNorm(size, eps)
        self.mlp = DraftMLP(config)
        self.norm_before_residual = config.norm_before_residual

    def enter(self, embeds: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:  # [T, H] each
        """Return what attention reads, and the residual [T, H]."""
        if self.hidden_norm is None:
            return self.input_layernorm(hidden), hidden
        normed = self.hidden_norm(hidden)
        inputs = torch.cat([self.input_layernorm(embeds), normed], dim=1)
        return inputs, normed if self.norm_before_residual else hidden

    def forward(
        self,
        embeds: Tensor,  # [T, H]
        hidden: Tensor,  # [T, H]
        positions: Tensor,  # [T]
        attend: Attend,
    ) -> Tensor:  # [T, H]
        inputs, residual = self.enter(embeds, hidden)
        hidden = residual + self.self_attn(inputs, positions, attend)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class EagleHead(nn.Module):
    d2t: Tensor  # [draft vocabulary] the target's id of a draft token, less its own
    kv_scales: list[tuple[float, float]]  # for each layer's cache, once it is served

    def __init__(self, config: EagleConfig, max_len: int) -> None:
        super().__init__()
        self.config = config
        size, eps = config.hidden_size, config.eps
        self.embed_tokens: nn.Module = nn.Embedding(config.vocab_size, size)
        self.input_norm = RMSNorm(config.aux_hidden_size, eps) if config.norm_before_fc else None
        self.fc_norm = nn.ModuleList(
            RMSNorm(config.target_hidden_size, eps) for _ in config.aux_layer_ids if config.fc_norm
        )
        if config.aux_layer_ids:
            self.fc = nn.Linear(config.aux_hidden_size, size, bias=config.fc_bias)
        elif not config.eagle3:
            self.fc = nn.Linear(2 * size, size, bias=config.fc_bias)
        rotary = build_rotary(config, max_len)
        self.layers = nn.ModuleList(
            DraftLayer(config, index == 0, rotary) for index in range(config.layers)
        )
        self.norm = RMSNorm(size, eps) if config.final_norm else nn.Identity()
        self.lm_head: Callable[[Tensor], Tensor] = nn.Linear(size, config.draft_vocab_size, False)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.int32))

    def fuse(self, aux_hidden_states: Tensor) -> Tensor:  # [T, F] -> [T, H]
        """Turn the target's aux hidden states into the head's own hidden state."""
        if not self.config.aux_layer_ids:
            return aux_hidden_states.clone()
        if self.input_norm is not None:
            aux_hidden_states = self.input_norm(aux_hidden_states)
        if self.fc_norm:
            scales = torch.stack([cast(Tensor, norm.weight) for norm in self.fc_norm])
            by_layer = aux_hidden_states.unflatten(1, scales.shape)
            aux_hidden_states = rms_norm(by_layer, scales, self.config.eps).flatten(1)
        return self.fc(aux_hidden_states)

    def forward(
        self,
        tokens: Tensor,  # [T]
        hidden: Tensor,  # [T, H]
        positions: Tensor,  # [T]
        attends: Sequence[Attend],  # one for each layer
    ) -> tuple[Tensor, Tensor]:  # [T, H] each: for `lm_head`, and for the next draft
        _, hidden = self._run_layers(tokens, hidden, positions, attends)
        last_hidden = self.norm(hidden)
        return last_hidden, last_hidden if self.config.norm_output else hidden

    def last_keys_values(
        self,
        tokens: Tensor,  # [T]
        hidden: Tensor,  # [T, H]
        positions: Tensor,  # [T]
        attends: Sequence[Attend],  # one for each layer but the last
    ) -> tuple[Tensor, Tensor]:  # [T, Hkv * D] each
        """First-step reduce: to fill its cache, the last layer needs only two projections.

        Only a request's last token goes through `forward`, as its next step's first draft.
        """
        last = cast(DraftLayer, self.layers[-1])
        inputs, _ = last.enter(*self._run_layers(tokens, hidden, positions, attends))
        return last.self_attn.keys_values(inputs, positions)

    def _run_layers(
        self, tokens: Tensor, hidden: Tensor, positions: Tensor, attends: Sequence[Attend]
    ) -> tuple[Tensor, Tensor]:  # [T], [T, H], [T] -> [T, H] each
        """Return the embeddings, and the hidden state after one layer for each of `attends`."""
        # A target whose vocabulary is padded further than the head's may emit a larger id.
        embeds = self.embed_tokens(tokens.clamp_max(self.config.vocab_size - 1))
        if not self.config.eagle3:
            hidden = self.fc(torch.cat([embeds, hidden], dim=1))
        for layer, attend in zip(self.layers, attends, strict=False):
            hidden = layer(embeds, hidden, positions, attend)
        return embeds, hidden


def build_rotary(config: LayersConfig, max_len: int) -> Rotary:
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
