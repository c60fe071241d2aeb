"""Products in FP8, with Intel's operators. All three of those multiply by the scale they get."""

import torch
from torch import Tensor

from hpu_specdec.devices.kernels import FP8Casts
from hpu_specdec.devices.layers import FP8Linear
from hpu_specdec.ops.fp8 import FP8, FP8_MAX, quantise, row_scales

_GAUDI_2_MAX = 240.0  # It has the same dtype, and reads larger codes as NaN.


def largest_code(device_name: str) -> float:
    """The smaller range is safe on any chip."""
    return FP8_MAX if "GAUDI3" in device_name.upper() else _GAUDI_2_MAX


def casts(largest: float) -> FP8Casts:
    return FP8Casts(_encode, _decode, FP8, 1.0 if largest == FP8_MAX else 2.0)


def _encode(values: Tensor, scale: Tensor) -> Tensor:  # [T, K], and [1] or [T, 1]
    stochastic, with_maximum = False, False
    return torch.ops.hpu.cast_to_fp8_v2(values, scale.reciprocal(), stochastic, with_maximum, FP8)[
        0
    ]


def _decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:  # any shape, [1]
    return torch.ops.hpu.cast_from_fp8(codes, scale, dtype)


class FusedFP8Linear(FP8Linear):
    """Here `weight_scale` is [out]. Scales are tensors, since each number would need a recipe."""

    def __init__(self, plain: FP8Linear, largest: float) -> None:
        codes, scales, input_scale = plain.weight, plain.weight_scale, plain.input_scale
        if scales.shape[1] > 1:  # The kernel takes one scale a row, so blocks are rounded again.
            codes, scales = quantise(plain.dequantised())
        if (widening := casts(largest).widening) != 1:
            # Halving is exact for all but the codes below 0.03.
            codes, scales = codes.bfloat16().div_(widening).to(FP8), scales * widening
            input_scale = None if input_scale is None else input_scale * widening
        super().__init__(codes, scales.flatten().contiguous(), 0, input_scale, plain.bias)
        self.largest = largest

    def encode(self, inputs: Tensor) -> tuple[Tensor, Tensor]:  # [T, in], and [1] or [T, 1]
        scale = row_scales(inputs, self.largest) if self.input_scale is None else self.input_scale
        return _encode(inputs, scale), scale

    def forward(self, inputs: Tensor) -> Tensor:  # [T, in] -> [T, out]
        codes, scale = self.encode(inputs)
        operands, scales = (codes, False, self.weight, True), (scale, self.weight_scale)
        return torch.ops.hpu.fp8_gemm_v2(*operands, None, inputs.dtype, *scales, self.bias, False)
