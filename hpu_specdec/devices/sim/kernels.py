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


_SDPA = (  # as in bridge 1.24
    "(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, bool is_causal, "
    "bool requires_backward, str softmax_mode, Tensor? valid_seq_len, str seq_padding_type, "
    "SymInt[] window_size=[-1, -1], Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor)"
)


@torch.library.custom_op("hpu::sdpa_recomp_fwd", mutates_args=(), device_types="cpu", schema=_SDPA)
def _sdpa(*args: Any) -> tuple[Tensor, ...]:
    """Return the output, each softmax's peak and inverse sum, and a seed that means nothing."""
    (q, k, v, mask, _, scale, is_causal), sink = args[:7], [*args, None, None][12]
    scores = q.float() @ k.float().mT * scale
    if is_causal:
        mask = torch.full(scores.shape[-2:], -torch.inf).triu(1)
    if mask is not None:
        require(not mask.isneginf().all(-1).any(), "FusedSDPA has a query that sees no key.")
        scores += mask
    results = _empty_results(*args)
    peaks = scores.amax(-1, keepdim=True)
    sums = scores.sub_(peaks).exp_().sum(-1, keepdim=True)
    if sink is not None and CARD.applies_sinks:
        sums += (sink.view(*q.shape[1:-2], 1, 1) - peaks).exp()
    results[0].copy_(scores @ v.float() / sums)
    if len(results[1].shape) > 1:  # The sum suits the peak as it has been rounded.
        results[2].copy_((results[1].copy_(peaks) - peaks).exp() / sums)
    return results


@_sdpa.register_fake
def _empty_results(q: Tensor, k: Tensor, v: Tensor, mask: Any, *options: Any) -> tuple[Tensor, ...]:
    dropout, _, is_causal, has_sums, mode, lengths, *_ = options
    require(k.shape == v.shape and q.dim() == k.dim(), "FusedSDPA's heads differ.")
    require(q.dtype == k.dtype == v.dtype, "FusedSDPA takes one dtype.")
    modes = ("none", "fast", "fp32") if q.dtype == torch.bfloat16 else ("none", "fast")
    require(mode in modes, "FusedSDPA lacks this softmax mode for the dtype.")
    require(lengths is None and not dropout, "Lengths and dropout are not simulated.")
    require(mode != "fast" or k.shape[-2] < 2**15, "FusedSDPA's fast softmax loses far keys.")
    require(mask is None or not is_causal, "FusedSDPA is causal or masked, not both.")
    is_square = not is_causal or q.shape[-2] == k.shape[-2]
    require(is_square, "FusedSDPA is causal only without a context.")
    if mask is not None:
        plane = mask.shape[-2] * mask.shape[-1] * mask.element_size()
        require(plane < 2**31, "FusedSDPA gives NaN for a mask of 2**31 bytes or more.")
        require(mask.dtype == q.dtype, "FusedSDPA's mask is additive, in q's dtype.")
    shape = (*q.shape[:-1], 1) if has_sums else (1,)
    peaks = q.new_empty(shape, dtype=torch.float32 if mode == "fp32" else q.dtype)
    sums = q.new_empty(shape, dtype=torch.float32)
    return q.new_empty(q.shape), peaks, sums, q.new_empty(1, dtype=torch.int32)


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


for _kernel in (_rms_norm, _rotary):
    _kernel.register_fake(lambda first, *_: first.new_empty(first.shape))


class FusedSDPA(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,  # [B, Hq, Tq, D]
        k: Tensor,  # [B, Hkv, Tk, D]
        v: Tensor,  # [B, Hkv, Tk, D]
        attn_mask: Tensor | None = None,  # [B, 1, Tq or 1, Tk]
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
        valid_seq_len: Tensor | None = None,  # [B]
        seq_padding_type: str = "left",
        return_dropout_mask: bool = False,
        return_attn_probs: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        sink: Tensor | None = None,  # [Hq]
    ) -> Tensor:
        require(q.dim() == k.dim() == v.dim() == 4, "FusedSDPA takes 4 dimensions.")
        require(window_size == (-1, -1), "FusedSDPA may silently ignore a window_size.")
        if not (torch.compiler.is_compiling() or CARD.lazy):
            is_whole = k.is_contiguous() and v.is_contiguous()
            require(is_whole, "Outside a graph, FusedSDPA may misread views of keys and values.")
        if attn_mask is not None:
            shapes = ((q.shape[0], 1, rows, k.shape[2]) for rows in (1, q.shape[2]))
            is_known = any(attn_mask.shape == shape for shape in shapes)
            require(is_known, "FusedSDPA's mask is [B, 1, Tq or 1, Tk].")
            attn_mask = attn_mask.unsqueeze(1)
        heads = q.unflatten(1, (k.shape[1], -1)), k.unsqueeze(2), v.unsqueeze(2)
        options = dropout_p, scale or q.shape[3] ** -0.5, is_causal, False, softmax_mode.lower()
        rest = valid_seq_len, seq_padding_type, window_size, sink
        return _sdpa(*heads, attn_mask, *options, *rest)[0].flatten(1, 2)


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
