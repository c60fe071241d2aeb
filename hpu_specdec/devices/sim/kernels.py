"""Stand-ins for the bridge's fused kernels, which refuse whatever is not known to work."""

from enum import Enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.devices.sim.card import CARD, GaudiError


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise GaudiError(rule)


@torch.library.custom_op("hpu_sim::sdpa", mutates_args=(), device_types="cpu")
def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    if mask is not None:
        require(not mask.isneginf().all(3).any(), "FusedSDPA has a query that sees no key.")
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
        """It has no `sinks` and no `window_size`, which a card takes and may silently ignore."""
        require(q.dim() == k.dim() == v.dim() == 4, "FusedSDPA takes 4 dimensions.")
        require(k.shape == v.shape and q.shape[1] % k.shape[1] == 0, "FusedSDPA's heads differ.")
        require(q.dtype == k.dtype == v.dtype, "FusedSDPA takes one dtype.")
        modes = ("none", "fast", "fp32") if q.dtype == torch.bfloat16 else ("none", "fast")
        require(softmax_mode.lower() in modes, "FusedSDPA lacks this softmax mode for the dtype.")
        require(valid_seq_len is None and not dropout_p, "Lengths and dropout are not simulated.")
        is_fast = softmax_mode.lower() == "fast"
        require(not is_fast or k.shape[2] < 2**15, "FusedSDPA's fast softmax loses far keys.")
        if not (torch.compiler.is_compiling() or CARD.lazy):
            is_whole = k.is_contiguous() and v.is_contiguous()
            require(is_whole, "Outside a graph, FusedSDPA may misread views of keys and values.")
        if is_causal:
            require(attn_mask is None, "FusedSDPA is causal or masked, not both.")
            require(q.shape[2] == k.shape[2], "FusedSDPA is causal only without a context.")
        if attn_mask is not None:
            rows, heads, width, _ = q.shape
            shapes = [(rows, mask_heads, width, k.shape[2]) for mask_heads in (1, heads)]
            require(attn_mask.shape in shapes, "FusedSDPA's mask is [B, 1 or Hq, Tq, Tk].")
            plane = width * k.shape[2] * attn_mask.element_size()
            require(plane < 2**31, "FusedSDPA gives NaN for a mask of 2**31 bytes or more.")
            require(attn_mask.dtype == q.dtype, "FusedSDPA's mask is additive, in q's dtype.")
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
        require(3 <= data_in.dim() <= 5, "FusedRMSNorm takes 3 to 5 dimensions.")
        require(gamma.shape == data_in.shape[-1:], "FusedRMSNorm's gamma is [H].")
        require(gamma.dtype == data_in.dtype, "FusedRMSNorm takes one dtype.")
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
    require(p.dim() == 3, "The rotary kernel takes [T, heads, D].")
    table = (p.shape[0], 1, p.shape[2])
    require(cos.shape == table and sin.shape == table, "The rotary kernel's tables are [T, 1, D].")
    require(position_ids is None and not offset, "Rotary positions are not simulated.")
    if not p.dtype == cos.dtype == sin.dtype:
        p, cos, sin = p.float(), cos.float(), sin.float()
    return _rotary(p, cos, sin, mode.value == 1)
