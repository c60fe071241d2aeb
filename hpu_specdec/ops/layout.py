"""Where the tokens of a pass stand. They are flattened into one list of T, request by request.

In a decode the requests' tokens start W apart. In a prefill they follow one another without a gap.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_specdec.ops.input_batch import NULL_BLOCK, BlockList, InputBatch


class TokenLayout(NamedTuple):
    """Where each token of a pass stands. Padding stands at position 0 of request 0.

    The two kinds of position are equal in a chain of tokens. They are kept apart because drafts
    that are alternatives to each other have one position, and each needs a place in the cache.
    The tokens of a tile of Gemma's all have the last one's `cache_positions`, and so see the whole.
    """

    req_indices: Tensor  # [T] the request that it belongs to
    positions: Tensor  # [T] in its text, which RoPE reads
    cache_positions: Tensor  # [T] in its request's blocks, which the mask compares
    slot_mapping: Tensor  # [T] block * S + offset, in the null block for padding
    # This is `Tree.ancestors`. Without it, a token attends to all that precede it in its request.
    ancestors: Tensor | None = None  # [B, W, W]


def arange(size: int, like: Tensor) -> Tensor:  # [size] in int32, on the device of `like`
    return torch.arange(size, dtype=torch.int32, device=like.device)


def operand(size: int, like: Tensor) -> Tensor | int:  # [] in int32, on the device of `like`
    """Prepare a size to be added to a tensor, or to multiply or divide one.

    Under `torch.compile` sizes are symbolic, and Intel's bridge would upload such an operand at
    every call, and wait for it. This way it is a constant of each recipe.
    """
    if not torch.compiler.is_compiling():
        return size
    return torch.scalar_tensor(size, dtype=torch.int32, device=like.device)


def lay_out_tokens(
    input_batch: InputBatch,
    starts: Tensor,  # [B] the position of each request's first token
    blocks: BlockList,
    num_tokens: int,  # T
    block_size: int,
) -> TokenLayout:
    """Lay out a pass in which the tokens of each request are a chain."""
    indices = arange(num_tokens, starts)
    req_indices = (input_batch.query_start_loc <= indices.unsqueeze(1)).sum(
        1, dtype=torch.int32
    ) - 1
    steps = indices - input_batch.query_start_loc.index_select(0, req_indices)
    is_real = steps < input_batch.query_lens.index_select(0, req_indices)
    positions = starts.index_select(0, req_indices) + steps
    return place_tokens(req_indices, positions, is_real, input_batch, blocks, block_size)


def place_tokens(
    req_indices: Tensor,  # [T] each token's request
    positions: Tensor,  # [T]
    is_real: Tensor,  # [T] false for padding
    input_batch: InputBatch,
    blocks: BlockList,
    block_size: int,
) -> TokenLayout:
    """Give each token the place in the cache that has the number of its position."""
    positions = torch.where(is_real, positions, 0)
    size = operand(block_size, positions)
    listed_at = input_batch.block_start_loc.index_select(0, req_indices)
    listed_at = listed_at + torch.floor_divide(positions, size)
    token_blocks = blocks.block_ids.index_select(0, listed_at)
    slot_mapping = torch.where(is_real, token_blocks, NULL_BLOCK) * size
    return TokenLayout(
        req_indices=torch.where(is_real, req_indices, 0),
        positions=positions,
        cache_positions=positions.clone(),
        slot_mapping=slot_mapping + positions % block_size,
    )


def offsets_in_query(layout: TokenLayout, input_batch: InputBatch) -> Tensor:  # [T]
    """Number the tokens of each request from 0. Padding counts on, past the end of request 0."""
    indices = arange(len(layout.req_indices), layout.req_indices)
    return indices - input_batch.query_start_loc.index_select(0, layout.req_indices)


def take(
    values: Tensor,  # [B, W, ...]
    indices: Tensor,  # [B, n]
) -> Tensor:  # [B, n, ...]
    """Gather along the second axis. A Gaudi's own `gather` takes only floats."""
    row_starts = arange(values.shape[0], values).unsqueeze(1) * operand(values.shape[1], values)
    taken = values.flatten(0, 1).index_select(0, (row_starts + indices).flatten())
    return taken.unflatten(0, indices.shape)


def pick(
    values: Tensor,  # [B, W, ...]
    counts: Tensor,  # [B]
) -> Tensor:  # [B, ...]
    """Return each request's value at index `counts - 1`, which is clamped to W."""
    return take(values, (counts - 1).clamp(0, values.shape[1] - 1).unsqueeze(1)).squeeze(1)


def pick_flattened(
    values: Tensor,  # [T, ...]
    input_batch: InputBatch,
    counts: Tensor,  # [B]
) -> Tensor:  # [B, ...]
    """Do as `pick` does, among flattened tokens. Padding gets the value of any token."""
    return values.index_select(0, (input_batch.query_start_loc + counts - 1).clamp_min(0))
