"""Gaudi's fused kernels. Those under `hpex` take their arguments by position only."""

import torch
from habana_frameworks.torch.hpex.kernels import (
    FusedSDPA,
    RotaryPosEmbeddingMode,
    apply_rotary_pos_emb,
)
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor, nn

from hpu_specdec.config.limits import MAX_DEPTH
from hpu_specdec.devices.hpu.fp8 import FusedFP8Linear
from hpu_specdec.devices.layers import (
    Experts,
    FP8Linear,
    MXFP4Linear,
    RMSNorm,
    Rotary,
    our_layer,
    swap_modules,
)
from hpu_specdec.ops import mxfp4
from hpu_specdec.ops.attention import fold_heads
from hpu_specdec.ops.experts import SWIGLU_ALPHA, SWIGLU_LIMIT

_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu"}  # Gaudi's GELU is the one with tanh.
# The kernel finds its way through a mask by a signed 32-bit offset, and beyond that gives NaN.
_MASK_BYTES_LIMIT = 2**31


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, fp32: bool
) -> Tensor:  # shapes as in `ops.attention.dense_attention`
    """`fp32` asks for the softmax that flat attention takes, and not for one in the model's dtype.

    The kernel's `fast` softmax is never used, since with it a model misreads long contexts.
    """
    shape = queries.shape
    if mask is not None and shape[2] <= 1 + MAX_DEPTH:
        queries, mask = fold_heads(queries, mask, keys.shape[1])
    if not torch.compiler.is_compiling():  # Outside a graph the kernel may misread a view.
        keys, values = keys.contiguous(), values.contiguous()
    softmax_mode = "fp32" if fp32 and queries.dtype == torch.bfloat16 else "None"
    return _attend(queries, keys, values, mask, scale, softmax_mode).reshape(shape)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, mode: str
) -> Tensor:  # as above
    if mask is not None and mask.numel() * mask.element_size() >= _MASK_BYTES_LIMIT:
        # Each query has its own softmax, so the halves need only be joined.
        halves = zip(queries.chunk(2, 2), mask.chunk(2), strict=True)
        parts = [_attend(some, keys, values, rows.clone(), scale, mode) for some, rows in halves]
        return torch.cat(parts, 2)
    bias = None if mask is None else mask.view(1, 1, *mask.shape)
    dropout, is_causal, recompute, lengths = 0.0, mask is None, True, None
    return FusedSDPA.apply(
        queries, keys, values, bias, dropout, is_causal, scale, mode, recompute, lengths
    )


class _FusedNorm(RMSNorm):
    def __init__(self, plain: RMSNorm) -> None:
        super().__init__(len(plain.weight), plain.eps)
        self.weight = plain.weight

    def normalise(self, values: Tensor) -> Tensor:  # [..., H] -> [..., H]
        rows = values.reshape(1, -1, values.shape[-1])  # Only 3 to 5 dimensions are tested.
        return FusedRMSNorm.apply(rows, self.weight, self.eps).view(values.shape)


class _FusedRotary(Rotary):
    def __init__(self, plain: Rotary) -> None:
        nn.Module.__init__(self)
        # The kernel applies the sign itself, so both halves get the one that has none.
        unsigned = plain.table.chunk(2, dim=2)[1]
        self.register_buffer("table", unsigned.repeat(1, 1, 2))

    def rotate(self, values: Tensor, angles: Tensor) -> Tensor:  # [T, heads * D], [T, 2, D]
        cos, sin = angles.split(1, dim=1)
        by_head = values.unflatten(1, (-1, angles.shape[2]))
        mode = RotaryPosEmbeddingMode.BLOCKWISE
        return apply_rotary_pos_emb(by_head, cos, sin, None, 0, mode).flatten(1)


class _FusedExperts(Experts):
    """The kernels take a list of weights, since slicing one tensor in a graph could copy it."""

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # as in `Experts`
        def lists(name: str) -> list[list[Tensor]]:
            return [[getattr(p, name) for p in each] for each in (self.gate_ups, self.downs)]

        kernels, first = torch.ops.hpu.mixture_of_experts, self.gate_ups[0]
        as_in_linear, span = True, (self.first_expert, self.first_expert + len(self.downs) - 1)
        if isinstance(first, MXFP4Linear):
            return kernels.bias_mxfp4_fused_weights(
                hidden.bfloat16(),
                chosen.int(),
                weights.bfloat16(),
                *lists("weight"),
                *([bias.bfloat16() for bias in each] for each in lists("bias")),
                *lists("weight_scale"),
                block_size=mxfp4.GROUP_SIZE,
                permuted_weights=as_in_linear,
                experts_min=span[0],
                experts_max=span[1],
                is_fp4=True,
                chunk_size=0,
                total_experts=0,
                alpha=SWIGLU_ALPHA,
                limit=SWIGLU_LIMIT,
            ).to(hidden.dtype)
        if self.activation == "swigluoai":  # The kernel with biases has gpt-oss's built in.
            (w12, w3), (w12_bias, w3_bias) = lists("weight"), lists("bias")
            return kernels.bias_fused_weights(
                hidden,
                chosen,
                weights,
                w12=w12,
                w3=w3,
                w12_bias=w12_bias,
                w3_bias=w3_bias,
                permuted_weights=as_in_linear,
                experts_min=span[0],
                experts_max=span[1],
            )
        options = as_in_linear, _ACTIVATIONS[self.activation], *span
        if not isinstance(first, FusedFP8Linear):
            return kernels.fused_weights(hidden, chosen, weights, *lists("weight"), *options)

        codes, scale = first.encode(hidden)  # All experts have the same input scale, or none.
        inputs = codes, chosen, weights.bfloat16(), *lists("weight"), scale
        if first.input_scale is None:
            output = kernels.fp8_fused_weights_dynamic(*inputs, *lists("weight_scale"), *options)
        else:
            scales = lists("input_scale")[1], *lists("weight_scale")
            output = kernels.fp8_fused_weights(*inputs, *scales, *options)
        return output.to(hidden.dtype)


def fuse(model: nn.Module, largest_fp8_code: float) -> None:
    def fused(module: nn.Module) -> nn.Module | None:
        module = our_layer(module) or module
        if type(module) is Experts:
            return _FusedExperts(
                module.gate_ups, module.downs, module.activation, module.first_expert
            )
        if type(module) is RMSNorm:
            return _FusedNorm(module)
        return _FusedRotary(module) if type(module) is Rotary else None

    # Each weight is converted in its place, so that the host never holds the model twice.
    for module in model.modules():
        if type(module) is FP8Linear:
            vars(module).update(vars(FusedFP8Linear(module, largest_fp8_code)))
            module.__class__ = FusedFP8Linear
    swap_modules(model, fused)
