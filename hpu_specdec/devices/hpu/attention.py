"""Dense attention with Intel's fused kernel, and trials of what that is said to get wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from torch import Tensor

from hpu_specdec import logger
from hpu_specdec.config.limits import MAX_DEPTH
from hpu_specdec.devices.base import Device
from hpu_specdec.ops.attention.dense import fold_heads, unfused_attention

# The kernel finds its way through a mask by a signed 32-bit offset, and beyond that gives NaN.
_MASK_BYTES_LIMIT = 2**31
_SCALE = 0.125  # of the trials' scores
_exact = partial(unfused_attention, scale=_SCALE)


def fused_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    sinks: Tensor | None = None,  # [Hq]
    fp32: bool = False,
) -> Tensor:  # shapes as in `dense_attention`
    shape = queries.shape
    if mask is not None and sinks is None and shape[2] <= 1 + MAX_DEPTH:
        queries, mask = fold_heads(queries, mask, keys.shape[1])
    if not torch.compiler.is_compiling():  # Outside a graph the kernel may misread a view.
        keys, values = keys.contiguous(), values.contiguous()
    # These are its softmax, `recompute_mode` and `valid_seq_len`, which it takes only by position.
    options: tuple[Any, ...] = scale, _softmax_mode(queries, fp32), True, None
    if sinks is not None:  # Its defaults lie between.
        options += "left", False, False, (-1, -1), sinks.to(queries.dtype)
    return _attend(queries, keys, values, mask, options).reshape(shape)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: tuple
) -> Tensor:  # as above
    if mask is not None and mask.numel() * mask.element_size() >= _MASK_BYTES_LIMIT:
        # Each query has its own softmax, so the halves need only be joined.
        halves = zip(queries.chunk(2, 2), mask.chunk(2), strict=True)
        parts = [_attend(some, keys, values, rows.clone(), options) for some, rows in halves]
        return torch.cat(parts, 2)
    bias, dropout = None if mask is None else mask.view(1, 1, *mask.shape), 0.0
    return FusedSDPA.apply(queries, keys, values, bias, dropout, mask is None, *options)


def fused_encoder_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, fp32: bool
) -> Tensor:  # shapes as in `encoder_attention`
    options = scale, _softmax_mode(queries, fp32), True
    return FusedSDPA.apply(queries, keys, values, mask, 0.0, False, *options)


def fused_attention_with_sums(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, fp32: bool
) -> tuple[Tensor, Tensor]:  # shapes as in `unfused_attention`
    """The operator behind `FusedSDPA` returns each softmax's peak and sum for a backward pass."""
    heads = queries.unflatten(1, (keys.shape[1], -1)), keys.unsqueeze(2), values.unsqueeze(2)
    output, peaks, inverse_sums, _ = torch.ops.hpu.sdpa_recomp_fwd(
        *(each.contiguous() for each in heads),
        None if mask is None else mask.view(1, 1, 1, *mask.shape),
        p=0.0,
        scale=scale,
        is_causal=False,
        requires_backward=True,
        softmax_mode=_softmax_mode(queries, fp32),
        valid_seq_len=None,
        seq_padding_type="right",
    )
    return output.flatten(1, 2), (peaks.float() - inverse_sums.log()).flatten(1, 2)


def _softmax_mode(queries: Tensor, fp32: bool) -> str:  # any shape
    """The mode `fast` is never used, since with it a model misreads long contexts."""
    return "fp32" if fp32 and queries.dtype == torch.bfloat16 else "none"


def takes_sinks(device: Device) -> bool:
    """Gaudi software 1.24.1 is reported to ignore them, without an error."""
    heads, sinks = _heads(), torch.arange(4.0) * 3
    output, log_sums = _exact(*heads)
    expected = output * (log_sums - sinks.view(-1, 1, 1)).sigmoid()

    def attend(*inputs: Tensor) -> Tensor:
        return device.kernels.dense_attention(*inputs[:4], _SCALE, inputs[4])

    return _agrees(device, "apply sinks", attend, [*heads, sinks], expected)


def gives_softmax_sums(device: Device) -> bool:
    """Intel does not say what they are. vllm-gaudi uses them as we do."""
    heads, attend = _heads(), partial(device.kernels.attention_with_sums, scale=_SCALE)
    expected = _exact(*heads)[1]
    return _agrees(device, "return its sums", lambda *inputs: attend(*inputs)[1], heads, expected)


def _heads() -> list[Tensor]:
    """Queries, keys, values and a mask, in float32, with values that bfloat16 holds."""
    dice = torch.Generator("cpu").manual_seed(0)
    heads = [torch.randn(1, n, 128, 64, generator=dice, dtype=torch.bfloat16) for n in (4, 2, 2)]
    return [each.float() for each in (*heads, torch.full((128, 128), -torch.inf).triu(1))]


def _agrees(
    device: Device, task: str, function: Callable, inputs: list[Tensor], expected: Tensor
) -> bool:
    try:
        found = device.read(function(*(device.upload(each.bfloat16()) for each in inputs)))()
        torch.testing.assert_close(found.float(), expected.float(), atol=0.08, rtol=0)
    except (AssertionError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        logger.info("FusedSDPA does not %s here, so hpu-specdec does without: %s", task, cause)
        return False
    return True
