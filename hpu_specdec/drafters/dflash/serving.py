"""The modules that a block head has only when it is served."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from hpu_specdec.devices.layers import linear_of
from hpu_specdec.drafters.dflash.model import BlockHead
from hpu_specdec.drafters.heads.fp8 import join_scales
from hpu_specdec.models.vocabulary import LMHead
from hpu_specdec.ops.layers import rms_norm


class ContextProjection(nn.Module):
    """`BlockHead.context_keys_values` for all the layers in one product, from a copy of weights."""

    k_norms: Tensor  # [layers, 1, D]

    def __init__(self, head: BlockHead) -> None:
        super().__init__()
        layers = [layer.self_attn for layer in head.layers]
        parts = [each.k_proj for each in layers] + [each.v_proj for each in layers]
        bias = torch.cat([part.bias.data for part in parts]) if head.config.qkv_bias else None
        self.kv_proj = linear_of(torch.cat([part.weight.data for part in parts]), bias)
        join_scales(self.kv_proj, parts)
        norms = torch.stack([each.k_norm.weight.data for each in layers])
        self.register_buffer("k_norms", norms.unsqueeze(1))
        self.rotary, self.eps = layers[0].rotary, head.config.eps

    def forward(
        self,
        context: Tensor,  # [T, H] from `BlockHead.fuse`
        positions: Tensor,  # [T]
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:  # [T, Hkv * D] for each layer, twice
        layers, _, head_size = self.k_norms.shape
        keys, values = self.kv_proj(context).chunk(2, 1)
        keys = rms_norm(keys.unflatten(1, (layers, -1, head_size)), self.k_norms, self.eps)
        # Some scalings fix the table's length. Past it, drafts get worse and nothing else does.
        [keys] = self.rotary(positions.clamp_max(self.rotary.table.shape[0] - 1), keys.flatten(1))
        return keys.chunk(layers, 1), values.chunk(layers, 1)


class UnscaledLMHead(nn.Module):
    """The target's `lm_head` without any scale or cap that the target applies to its logits.

    Block heads are trained on that, and their own configs say what to apply.
    """

    def __init__(self, target: Any, vocab_size: int) -> None:
        super().__init__()
        self.table = LMHead(target).tables[0]
        self.logits_processor = LogitsProcessor(vocab_size)

    def forward(self, hidden_states: Tensor) -> Tensor:  # [T, H] -> [T, V]
        return self.logits_processor(self.table, hidden_states, getattr(self.table, "bias", None))
