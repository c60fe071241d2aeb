"""Stand-ins for the bridge's fused kernels, which refuse whatever is not known to work."""

from enum import Enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.devices.sim.card import GaudiError


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise GaudiError(rule)


@torch.library.custom_op("hpu_sim::sdpa", mutates_args=(), device_types="cpu")
def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    if mask is not None:
        _require(not mask.isneginf().all(3).any(), "FusedSDPA has a query that sees no key.")
        mask = mask.float()
    exact = (tensor.float() for tensor in (q, k, v))
    output = F.scaled_dot_product_attention(*exact, mask, 0.0, causal, scale=scale, enable_gqa=True)  # type: ignore
    return output.to(q.dtype).contiguous()


@torch.library.custom_op("hpu_sim::rms_norm", mutates_args=(), device_types="cpu")
def _rms_norm(data: Tensor, gamma: Tensor, eps: float) -> Tensor:
    return F.rms_norm(data.float(), gamma.shape, gamma.float(), eps).to(data.dtype).contiguous()


@torch.library.custom_op("hpu_sim::rotary", mutates_args=(), device_types="cpu")
def _rotary(p: Tensor, cos: Tensor, sin: Tensor, pairwise: bool) -> Tensor:
    if pairwise:
        turned = torch.stack([-p[..., 1::2], p[..., ::2]], -1).flatten(-2)
    else:
        first, second = p.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return (p * cos + turned * sin).contiguous()


for _kernel in (_sdpa, _rms_norm, _rotary):
    _kernel.register_fake(lambda first, *_: first.new_empty(first.shape))


_bridge = torch.library.Library("hpu", "FRAGMENT")
_bridge.define(
    "mixture_of_experts.fused_weights(Tensor hidden_states, Tensor expert_routing_table, "
    "Tensor router_weights, Tensor[] w12, Tensor[] w3, bool permuted_weights, str activation, "
    "int experts_min, int experts_max) -> Tensor"
)


def _experts(
    hidden: Tensor,  # [T, H]
    chosen: Tensor,  # [T, k]
    weights: Tensor,  # [T, k]
    gate_ups: list[Tensor],  # [2 * I, H] each
    downs: list[Tensor],  # [H, I] each
    permuted: bool,
    activation: str,
    first: int,
    last: int,
) -> Tensor:  # [T, H]
    _require(hidden.dim() == 2 and chosen.shape == weights.shape, "The experts take flat tokens.")
    _require(chosen.dtype == torch.int64, "The experts' routing table is int64.")
    dtypes = {tensor.dtype for tensor in (hidden, weights, *gate_ups, *downs)}
    _require(len(dtypes) == 1, "The experts and their router's weights take one dtype.")
    _require(len(gate_ups) == len(downs) == last - first + 1, "experts_max is the last expert.")
    _require(permuted and activation == "silu", "Other layouts and activations are not simulated.")
    output = torch.zeros(hidden.shape)
    for expert, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True), first):
        rows, places = torch.where(chosen == expert)
        gate, up = F.linear(hidden[rows].float(), gate_up.float()).chunk(2, 1)
        own = F.linear(F.silu(gate) * up, down.float()) * weights[rows, places].unsqueeze(1)
        output.index_add_(0, rows, own)
    return output.to(hidden.dtype)


_bridge.impl("mixture_of_experts.fused_weights", _experts, "CPU")
torch.library.register_fake(
    "hpu::mixture_of_experts.fused_weights", lambda first, *_: first.new_empty(first.shape)
)


class FusedSDPA(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,  # [B, Hq, Tq, D]
        k: Tensor,  # [B, Hkv, Tk, D]
        v: Tensor,  # [B, Hkv, Tk, D]
        attn_mask: Tensor | None = None,  # [B, 1 or Hq, Tq, Tk]
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
        valid_seq_len: Tensor | None = None,  # [B]
        seq_padding_type: str = "left",
    ) -> Tensor:
        _require(q.dim() == k.dim() == v.dim() == 4, "FusedSDPA takes 4 dimensions.")
        _require(k.shape == v.shape and q.shape[1] % k.shape[1] == 0, "FusedSDPA's heads differ.")
        _require(q.dtype == k.dtype == v.dtype, "FusedSDPA takes one dtype.")
        modes = ("none", "fast", "fp32") if q.dtype == torch.bfloat16 else ("none", "fast")
        _require(softmax_mode.lower() in modes, "FusedSDPA lacks this softmax mode for the dtype.")
        _require(valid_seq_len is None and not dropout_p, "Lengths and dropout are not simulated.")
        if is_causal:
            _require(attn_mask is None, "FusedSDPA is causal or masked, not both.")
            _require(q.shape[2] == k.shape[2], "FusedSDPA is causal only without a context.")
        if attn_mask is not None:
            rows, heads, width, _ = q.shape
            shapes = [(rows, mask_heads, width, k.shape[2]) for mask_heads in (1, heads)]
            _require(attn_mask.shape in shapes, "FusedSDPA's mask is [B, 1 or Hq, Tq, Tk].")
            _require(attn_mask.dtype == q.dtype, "FusedSDPA's mask is additive, in q's dtype.")
        return _sdpa(q, k, v, attn_mask, is_causal, q.shape[3] ** -0.5 if scale is None else scale)


class FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        data_in: Tensor,  # [..., H]
        gamma: Tensor,  # [H]
        eps: float,
        use_stages: bool = True,
        bwd_mode: int = 0,
        fast_math: bool = False,
    ) -> Tensor:
        _require(3 <= data_in.dim() <= 5, "FusedRMSNorm takes 3 to 5 dimensions.")
        _require(gamma.shape == data_in.shape[-1:], "FusedRMSNorm's gamma is [H].")
        _require(gamma.dtype == data_in.dtype, "FusedRMSNorm takes one dtype.")
        return _rms_norm(data_in, gamma, eps)


class RotaryPosEmbeddingMode(Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(
    p: Tensor,  # [T, heads, D]
    cos: Tensor,  # [T, 1, D]
    sin: Tensor,  # [T, 1, D]
    position_ids: None = None,
    offset: int = 0,
    mode: RotaryPosEmbeddingMode = RotaryPosEmbeddingMode.BLOCKWISE,
    /,
) -> Tensor:
    _require(p.dim() == 3, "The rotary kernel takes [T, heads, D].")
    table = (p.shape[0], 1, p.shape[2])
    _require(cos.shape == table and sin.shape == table, "The rotary kernel's tables are [T, 1, D].")
    _require(position_ids is None and not offset, "Rotary positions are not simulated.")
    if not p.dtype == cos.dtype == sin.dtype:
        p, cos, sin = p.float(), cos.float(), sin.float()
    return _rotary(p, cos, sin, mode.value == 1)
