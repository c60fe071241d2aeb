"""The arithmetic of a Llama-style layer, in few operators."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(
    values: Tensor,  # [..., H]
    weight: Tensor,  # [H]
    eps: float,
) -> Tensor:  # [..., H]
    exact = values.float()
    scale = torch.rsqrt((exact * exact).mean(-1, keepdim=True) + eps)
    return (exact * scale).to(values.dtype) * weight


def rotary_table(cos_sin: Tensor) -> Tensor:  # [positions, D] -> [positions, 2, D]
    """Widen vLLM's half-width cosines and sines, with the sign of the rotation built in."""
    cos, sin = cos_sin.chunk(2, dim=1)
    return torch.stack([torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)], 1)


def rotate(
    values: Tensor,  # [T, heads * D]
    angles: Tensor,  # [T, 2, D] rows of a rotary table
) -> Tensor:  # [T, heads * D]
    """NeoX-style rotary embedding."""
    cos, sin = angles.split(1, dim=1)
    by_head = values.unflatten(1, (-1, angles.shape[2]))
    first, second = by_head.chunk(2, dim=2)
    return (by_head * cos + torch.cat([second, first], 2) * sin).flatten(1)


def add_lora(
    output: Tensor,  # [T, out] of a layer, which may be overwritten
    inputs: Tensor,  # [T, in]
    mask: Tensor,  # [T, n] bool: the rows of the matrices that belong to each token's adapter
    matrices: list[tuple[Tensor, Tensor]],  # [n, in] and [n, part of out], for each projection
) -> Tensor:  # [T, out]
    updates = [torch.where(mask, F.linear(inputs, a), 0.0) @ b for a, b in matrices]
    return output + (torch.cat(updates, 1) if len(updates) > 1 else updates[0]).to(output.dtype)
