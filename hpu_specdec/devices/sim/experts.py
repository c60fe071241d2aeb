"""Stand-ins for the forms of the bridge's `mixture_of_experts`.

Each takes the hidden states [T, H], the chosen experts [T, k] and their weights [T, k], and then
lists with a tensor for each expert, first of [2 * I, H] and of [H, I].
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.devices.layers import MXFP4Linear
from hpu_specdec.devices.sim.fp8 import largest, scaled, to_codes, to_values
from hpu_specdec.devices.sim.kernels import require
from hpu_specdec.ops import mxfp4
from hpu_specdec.ops.experts import UNGATED, activate
from hpu_specdec.ops.fp8 import FP8, row_scales

# These are the parts of the schemas of bridge 1.24.
_START = "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, "
_START += "Tensor[] w12, Tensor[] w3"
_BIASES, _SCALES = (
    "Tensor[] w12_bias, Tensor[] w3_bias",
    "Tensor[] d_scale_w12, Tensor[] d_scale_w3",
)
_SPAN, _CHUNKS = "int experts_min, int experts_max", "int chunk_size=0, int total_experts=0"
_OPTIONS = f"bool permuted_weights, str activation, {_SPAN}, *"
_BY_ROW = f"{_CHUNKS}, bool is_gated=True"  # vllm-gaudi 0.30 passes this to these two forms.
_SWIGLU = f"{_CHUNKS}, float alpha=1.702, float limit=7.0"
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu_tanh", "relu2": UNGATED}


def _mix(
    expert: Callable[[int, Tensor], Tensor],  # from its number and its tokens [n, H], to [n, H]
    hidden: Tensor,
    chosen: Tensor,
    weights: Tensor,
    count: int,
    permuted_weights: bool,
    experts_min: int,
    experts_max: int,
) -> Tensor:
    require(hidden.dim() == 2 and chosen.shape == weights.shape, "The experts take flat tokens.")
    require(chosen.dtype == torch.int64, "The experts' routing table is int64.")
    require(count == experts_max - experts_min + 1, "experts_max is the last expert.")
    require(permuted_weights, "Other layouts are not simulated.")
    output = torch.zeros(hidden.shape)
    for number in range(count):
        rows, places = torch.where(chosen == experts_min + number)
        own = expert(number, hidden[rows].float()) * weights[rows, places].unsqueeze(1)
        output.index_add_(0, rows, own)
    return output.to(weights.dtype)


def _plain(hidden: Tensor, chosen: Tensor, weights: Tensor, w12: Any, w3: Any, *rest: Any) -> Any:
    permuted, activation, *span = rest
    dtypes = {tensor.dtype for tensor in (hidden, weights, *w12, *w3)}
    require(len(dtypes) == 1, "The experts and their router's weights take one dtype.")

    def expert(n: int, tokens: Tensor) -> Tensor:
        return activate(tokens @ w12[n].float().T, _ACTIVATIONS[activation]) @ w3[n].float().T

    return _mix(expert, hidden, chosen, weights, len(w3), permuted, *span)


def _biased(hidden: Tensor, chosen: Tensor, weights: Tensor, *lists: Any, **options: Any) -> Any:
    w12, w3, w12_bias, w3_bias = lists

    def expert(n: int, tokens: Tensor) -> Tensor:
        active = activate(F.linear(tokens, w12[n].float(), w12_bias[n].float()), "swigluoai")
        return F.linear(active, w3[n].float(), w3_bias[n].float())

    return _mix(expert, hidden, chosen, weights, len(w3), **options)


def _mxfp4(hidden: Tensor, chosen: Tensor, weights: Tensor, *lists: Any, **options: Any) -> Tensor:
    w12, w3, w12_bias, w3_bias, w12_scales, w3_scales = lists
    require(chosen.dtype == torch.int32, "In MXFP4, the experts' routing table is int32.")
    packed, floats = [*w12, *w3, *w12_scales, *w3_scales], [hidden, weights, *w12_bias, *w3_bias]
    require({each.dtype for each in packed} == {torch.uint8}, "MXFP4 and its scales are bytes.")
    require(
        {each.dtype for each in floats} == {torch.bfloat16}, "With MXFP4, all else is bfloat16."
    )
    form = options.pop("block_size"), options.pop("is_fp4")
    require(form == (mxfp4.GROUP_SIZE, True), "Only gpt-oss's form is simulated.")

    def expert(n: int, tokens: Tensor) -> Tensor:
        active = activate(
            MXFP4Linear(w12[n], w12_scales[n], w12_bias[n].float())(tokens), "swigluoai"
        )
        return MXFP4Linear(w3[n], w3_scales[n], w3_bias[n].float())(active)

    return _mix(expert, hidden, chosen.long(), weights, len(w3), **options)


def _static(codes: Tensor, chosen: Tensor, weights: Tensor, w12: Any, w3: Any, *rest: Any) -> Any:
    scale, inner_scales, w12_scales, w3_scales, permuted, activation, *span = rest
    require(weights.dtype == torch.bfloat16, "In FP8, the router's weights are bfloat16.")

    def expert(n: int, tokens: Tensor) -> Tensor:
        active = activate(tokens @ to_values(w12[n]).T * w12_scales[n], _ACTIVATIONS[activation])
        inner = inner_scales[n] if inner_scales else row_scales(active, largest())
        return to_values(to_codes(active / inner)) @ to_values(w3[n]).T * inner * w3_scales[n]

    return _mix(expert, to_values(codes) * scale, chosen, weights, len(w3), permuted, *span)


def _dynamic(*args: Any) -> Tensor:
    require(args[5].shape == (len(args[0]), 1), "Each token has a scale.")
    return _static(*args[:6], None, *args[6:])


def _blockwise(hidden: Tensor, chosen: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    w12, w3, w12_scales, w3_scales, size, *options = rest
    floats = {each.dtype for each in (hidden, weights, *w12_scales, *w3_scales)}
    require(floats == {torch.bfloat16}, "With scales for blocks, all but the codes is bfloat16.")

    def widened(codes: Tensor, scales: Tensor) -> Tensor:  # [R, C], [R / G, C / G]
        require([n * size for n in scales.shape] == [*codes.shape], "Each block has one scale.")
        return scaled(to_values(codes), scales).bfloat16()

    lists = list(map(widened, w12, w12_scales)), list(map(widened, w3, w3_scales))
    return _plain(hidden, chosen, weights, *lists, *options)


def _checking_gate(kernel: Callable, *args: Any, is_gated: bool = True, **options: Any) -> Tensor:
    is_squared = any(each == "relu2" for each in args if isinstance(each, str))
    require(is_gated != is_squared, "Only relu2 is simulated without a gate, and only so.")
    return kernel(*args, **options)


def _fake(hidden: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden.new_empty(hidden.shape, dtype=torch.bfloat16 if hidden.dtype == FP8 else None)


def register() -> torch.library.Library:
    library = torch.library.Library("hpu", "FRAGMENT")
    scale, inner = "Tensor d_scale_hidden_states", "Tensor[] d_scale_intermediate_hidden_states"
    by_name = f"bool permuted_weights, {_SPAN}"
    forms: dict[str, tuple[str, Callable]] = {
        "fused_weights": (f"{_OPTIONS}, bool? recomp=True, {_CHUNKS}", _plain),
        "bias_fused_weights": (f"{_BIASES}, *, {by_name}, {_SWIGLU}", _biased),
        "bias_mxfp4_fused_weights": (
            f"{_BIASES}, {_SCALES}, *, int block_size, {by_name}, bool is_fp4, {_SWIGLU}",
            _mxfp4,
        ),
        "fp8_fused_weights": (f"{scale}, {inner}, {_SCALES}, {_OPTIONS}, {_BY_ROW}", _static),
        "fp8_fused_weights_dynamic": (f"{scale}, {_SCALES}, {_OPTIONS}, {_BY_ROW}", _dynamic),
        "fp8_fused_weights_blockwise": (
            f"{_SCALES}, int block_size, {_OPTIONS}, {_CHUNKS}",
            _blockwise,
        ),
    }
    for form, (rest, kernel) in forms.items():
        name = f"mixture_of_experts.{form}"
        library.define(f"{name}({_START}, {rest}) -> Tensor")
        library.impl(name, partial(_checking_gate, kernel), "CPU")
        torch.library.register_fake(f"hpu::{name}", _fake, lib=library)
    return library
