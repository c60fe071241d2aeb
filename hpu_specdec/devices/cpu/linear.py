"""Matrix products that are bound by memory at few rows, as they are on a Gaudi.

Speculation pays only if verifying k + 1 rows costs about as much as decoding one. oneDNN gives
that on some processors and not on others, so a few float32 rows go through a small kernel that
streams each weight once. Everything else uses packed oneDNN weights.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from hpu_specdec.devices.cpu.kernels import kernel, operator

_MAX_STREAMED_ROWS = 32

_MATRIX = numba.float32[:, ::1]
_kernel = kernel(_MATRIX, _MATRIX, _MATRIX)


# Both kernels walk the two halves of the weight together, because one stream to a core leaves
# memory idle. With an odd number of outputs the halves overlap by a row, harmlessly.
@_kernel
def _stream_one(x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    half = len(weight) // 2
    for n in numba.prange(len(weight) - half):
        low, high = weight[n], weight[n + half]
        a = b = np.float32(0)
        for i in range(len(low)):
            a += low[i] * x[0, i]
            b += high[i] * x[0, i]
        out[0, n], out[0, n + half] = a, b


@_kernel
def _stream_fours(x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    half, last = len(weight) // 2, len(x) - 1
    for n in numba.prange(len(weight) - half):
        low, high = weight[n], weight[n + half]
        for r0 in range(0, len(x), 4):
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = np.float32(0)
            for i in range(len(low)):
                a0 += low[i] * x[r0, i]
                a1 += low[i] * x[r1, i]
                a2 += low[i] * x[r2, i]
                a3 += low[i] * x[r3, i]
                b0 += high[i] * x[r0, i]
                b1 += high[i] * x[r1, i]
                b2 += high[i] * x[r2, i]
                b3 += high[i] * x[r3, i]
            out[r0, n], out[r0, n + half] = a0, b0
            out[r1, n], out[r1, n + half] = a1, b1
            out[r2, n], out[r2, n + half] = a2, b2
            out[r3, n], out[r3, n + half] = a3, b3


@kernel(_MATRIX, numba.uint16[:, ::1], _MATRIX)
def _stream_halves(x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    """`_stream_one` for bfloat16 weights, which are the high halves of float32 ones."""
    half = len(weight) // 2
    for n in numba.prange(len(weight) - half):
        low, high = weight[n], weight[n + half]
        a = b = np.float32(0)
        for i in range(len(low)):
            a += np.uint32(np.uint32(low[i]) << 16).view(np.float32) * x[0, i]
            b += np.uint32(np.uint32(high[i]) << 16).view(np.float32) * x[0, i]
        out[0, n], out[0, n + half] = a, b


@operator("halved_linear(Tensor x, Tensor halved) -> Tensor")
def halved_linear(x: Tensor, halved: Tensor) -> Tensor:  # [1, in], from `halve` -> [1, out]
    out = np.empty((1, halved.shape[0]), np.float32)
    _stream_halves(x.numpy(), halved.numpy(), out)
    return torch.from_numpy(out)


def halve(weight: Tensor) -> Tensor | None:  # [out, in]
    """A float32 weight in half the bytes, if that loses nothing: if it was stored as bfloat16."""
    halved = weight.bfloat16()
    exact = weight.dtype == torch.float32 and torch.equal(halved.float(), weight)
    return halved.view(torch.uint16) if exact else None


@operator("stream_linear(Tensor x, Tensor weight) -> Tensor")
def _stream(x: Tensor, weight: Tensor) -> Tensor:  # [T, in], [out, in] -> [T, out]
    rows, matrix = x.numpy(), weight.numpy()
    out = np.empty((len(rows), len(matrix)), np.float32)
    (_stream_one if len(rows) == 1 else _stream_fours)(rows, matrix, out)
    return torch.from_numpy(out)


# The tracer cannot record the arguments of oneDNN's own operator.
@operator("packed_linear(Tensor x, Tensor packed, Tensor? bias) -> Tensor", "MkldnnCPU")
def _packed(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:  # [T, in] -> [T, out]
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def pack(weight: Tensor) -> Tensor | None:  # [out, in]
    """The weight in oneDNN's own layout, or None if oneDNN lacks its dtype on this processor."""
    mkldnn = torch.ops.mkldnn
    if weight.dtype == torch.bfloat16 and not mkldnn._is_mkldnn_bf16_supported():
        return None
    return mkldnn._reorder_linear_weight(weight, 2 * _MAX_STREAMED_ROWS)


def linear(
    x: Tensor,  # [T, in]
    weight: Tensor,  # [out, in]
    packed: Tensor | None,  # from `pack`
    bias: Tensor | None,  # [out]
) -> Tensor:  # [T, out]
    if x.dtype == torch.float32 and x.shape[0] <= _MAX_STREAMED_ROWS:
        out = _stream(x.contiguous(), weight)
        return out if bias is None else out + bias
    if packed is None:
        return torch.nn.functional.linear(x, weight, bias)
    return _packed(x, packed, bias)
