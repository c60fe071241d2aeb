"""The EAGLE and EAGLE-3 networks."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from hpu_specdec.devices.layers import RMSNorm, Rotary
from hpu_specdec.drafters.eagle.config import EagleConfig
from hpu_specdec.drafters.heads.layers import (
    Attend,
    DraftAttention,
    DraftMLP,
    HeadModel,
    build_rotary,
)
from hpu_specdec.ops.layers import rms_norm


class EagleLayer(nn.Module):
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


class EagleHead(HeadModel):
    def __init__(self, config: EagleConfig, max_len: int) -> None:
        super().__init__(config)
        size, eps = config.hidden_size, config.eps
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
            EagleLayer(config, index == 0, rotary) for index in range(config.layers)
        )
        self.norm = RMSNorm(size, eps) if config.final_norm else nn.Identity()
        self.lm_head = nn.Linear(size, config.draft_vocab_size, bias=False)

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
        last = self.layers[-1]
        inputs, _ = last.enter(*self._run_layers(tokens, hidden, positions, attends))
        return last.self_attn.keys_values(inputs, positions)

    def _run_layers(
        self, tokens: Tensor, hidden: Tensor, positions: Tensor, attends: Sequence[Attend]
    ) -> tuple[Tensor, Tensor]:  # [T], [T, H], [T] -> [T, H] each
        """Return the embeddings, and the hidden state after one layer for each of `attends`."""
        embeds = self.embed_tokens(self.known(tokens))
        if not self.config.eagle3:
            hidden = self.fc(torch.cat([embeds, hidden], dim=1))
        for layer, attend in zip(self.layers, attends, strict=False):
            hidden = layer(embeds, hidden, positions, attend)
        return embeds, hidden
