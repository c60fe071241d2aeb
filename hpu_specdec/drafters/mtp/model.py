"""What the MTP heads of all families share: one decoder layer, over a token and a hidden state."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.drafters.heads.layers import Attend
from hpu_specdec.models.attention.paged import AttentionOptions
from hpu_specdec.models.loading.weights import LoadWeights


class MTPHead(nn.Module):
    """Its methods are `EagleHead`'s. A family builds it of vLLM's modules, and says how it attends.

    Like vLLM, we use a checkpoint's first MTP layer for every draft, however many there are.
    """

    embed_tokens: nn.Module  # the target's
    lm_head: nn.Module  # the target's, or its first rows
    kv_scales: list[tuple[float, float]]  # for its one layer
    d2t = None  # It drafts the target's own ids.
    hands_on_normed = True  # whether the next draft reads the state after the final norm
    blanks_first_embedding = True

    def __init__(
        self, enorm: nn.Module, hnorm: nn.Module, eh_proj: nn.Module, layer: Any, norm: nn.Module
    ) -> None:
        super().__init__()
        self.enorm, self.hnorm, self.eh_proj, self.norm = enorm, hnorm, eh_proj, norm
        self.layers: Any = nn.ModuleList([layer])

    @classmethod
    def layer_name(cls, hf_config: Any) -> str:
        """What the checkpoint calls its layer. By default that is the one after the last."""
        return f"model.layers.{hf_config.num_hidden_layers}"

    @classmethod
    def reads(cls, name: str, hf_config: Any) -> bool:
        is_shared = ".embed_tokens." in name or ".shared_head.head." in name
        return name.startswith(f"{cls.layer_name(hf_config)}.") and not is_shared

    @classmethod
    def build(cls, config: VllmConfig) -> tuple["MTPHead", LoadWeights]:
        """Return a head without weights, and what loads the tensors that it `reads` into it."""
        raise NotImplementedError

    @classmethod
    def from_vllm(cls, model_class: Any, config: VllmConfig) -> tuple["MTPHead", LoadWeights]:
        """Take apart one of vLLM's drafters. Its embedding and `lm_head` are never written."""
        config.model_config = copy(config.model_config)
        config.model_config.hf_config = copy(config.model_config.hf_config)
        config.model_config.hf_config.num_nextn_predict_layers = 1
        model = model_class(vllm_config=config)
        [own] = model.model.layers.values()
        parts = own.enorm, own.hnorm, own.eh_proj, own.mtp_block, own.shared_head.norm
        return cls(*parts), model.load_weights

    @property
    def cache_options(self) -> AttentionOptions:
        attention = self.layers[0].self_attn
        return AttentionOptions(attention.num_kv_heads, attention.head_dim, attention.scaling)

    def project(self, normed: Tensor, positions: Tensor) -> Any:  # [T, H], [T]
        """Return the queries, the keys and the values, and then what `project_output` needs."""
        raise NotImplementedError

    def project_output(self, attended: Tensor, *extras: Any) -> Tensor:  # [T, Hq * D] -> [T, H]
        return self.layers[0].self_attn.o_proj(attended)[0]

    def fuse(self, aux_hidden_states: Tensor) -> Tensor:  # [T, H] -> [T, H]
        return aux_hidden_states.clone()

    def forward(
        self, tokens: Tensor, hidden: Tensor, positions: Tensor, attends: Sequence[Attend]
    ) -> tuple[Tensor, Tensor]:  # [T], [T, H], [T] -> [T, H] each
        layer, residual = self.layers[0], self._join(tokens, hidden, positions)
        queries, keys, values, *extras = self.project(layer.input_layernorm(residual), positions)
        attended = self.project_output(attends[0](queries, keys, values), *extras)
        normed, residual = layer.post_attention_layernorm(attended, residual)
        final = self.norm(hidden := residual + layer.mlp(normed))
        return final, final if self.hands_on_normed else hidden

    def last_keys_values(
        self, tokens: Tensor, hidden: Tensor, positions: Tensor, attends: Sequence[Attend]
    ) -> tuple[Tensor, Tensor]:  # [T], [T, H], [T] -> [T, Hkv * D] each
        normed = self.layers[0].input_layernorm(self._join(tokens, hidden, positions))
        return self.project(normed, positions)[1:3]

    def _join(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> Tensor:  # as in `forward`
        embeds = self.embed_tokens(tokens)
        if self.blanks_first_embedding:  # vLLM does so at its position 0, which is our 1.
            embeds = torch.where(positions.unsqueeze(1) == 1, 0.0, embeds)
        return self.eh_proj(torch.cat([self.enorm(embeds), self.hnorm(hidden)], dim=1))
