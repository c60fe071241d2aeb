"""An FP8 cache on the CPU. It holds bytes, since few of the CPU's operators take FP8's dtype."""

import torch
from torch import Tensor

from hpu_specdec.devices.cpu.loops.vectors import FP8_SHORTFALL
from hpu_specdec.devices.kernels import FP8Casts
from hpu_specdec.ops.fp8 import FP8, FP8_MAX


def _encode(values: Tensor, scale: Tensor) -> Tensor:  # any shape, [1]
    return (values / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)


def _decode(codes: Tensor, scale: Tensor) -> Tensor:  # any shape, [1]
    """A code is a float16 with one bit less of exponent. PyTorch's own cast does not vectorise."""
    halves = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return halves.view(torch.float16).float().mul_(scale * FP8_SHORTFALL)


CASTS = FP8Casts(_encode, lambda codes, scale, dtype: _decode(codes, scale).to(dtype), torch.uint8)
