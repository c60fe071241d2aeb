"""The shape of each request's drafts, as data. A chain is the tree whose every node has one child.

Node 0 of a request is its last token, and a parent comes before its children.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_specdec.ops.layout import TokenLayout, arange, take


class Tree(NamedTuple):
    parents: Tensor  # [B, W] and 0 for node 0
    ancestors: Tensor  # [B, W, W] bool: the nodes on the path to each node, itself included

    @property
    def depths(self) -> Tensor:  # [B, W]
        return self.ancestors.sum(2, dtype=torch.int32) - 1


def chain_parents(input_ids: Tensor) -> Tensor:  # [B, W] -> [B, W]
    nodes = arange(input_ids.shape[1], input_ids)
    return input_ids.new_zeros(input_ids.shape) + (nodes - 1).clamp_min(0)


def build_tree(parents: Tensor, max_depth: int) -> Tree:  # [B, W]
    nodes = arange(parents.shape[1], parents)
    reached = ((parents.unsqueeze(2) == nodes) | (nodes.unsqueeze(1) == nodes)).float()
    # Each product doubles how far up the tree a node reaches.
    for _ in range(max(max_depth - 1, 0).bit_length()):
        reached = (reached @ reached).clamp_max(1.0)
    # Padding may lie deeper than any draft, and must still see its request's context.
    return Tree(parents, (reached > 0) | (nodes == 0))


def lay_out_tree(chain: TokenLayout, tree: Tree, block_size: int) -> TokenLayout:
    """Each node keeps its place in the cache, and takes the position that its depth gives it."""
    starts = chain.positions.view_as(tree.parents)[:, :1]
    is_padding = chain.slot_mapping < block_size
    positions = torch.where(is_padding, 0, (starts + tree.depths).flatten())
    places = chain.cache_positions, chain.slot_mapping
    return TokenLayout(chain.req_indices, positions, *places, tree.ancestors.clone())


def accepted_path(
    input_ids: Tensor,  # [B, W] each request's last token, then its drafts
    sampled: Tensor,  # [B, W] the target's token after each of those
    tree: Tree,
    query_lens: Tensor,  # [B] tokens of each request that are not padding
    length: int,  # that no path exceeds
) -> tuple[Tensor, Tensor]:  # [B, length] its nodes, followed by zeros; [B] how many it has
    """Find the longest path on which each draft is the token that was sampled after its parent."""
    nodes = arange(input_ids.shape[1], input_ids)
    is_real = nodes < query_lens.unsqueeze(1)
    is_right = is_real & ((input_ids == take(sampled, tree.parents)) | (nodes == 0))
    depths = tree.depths
    num_right = (tree.ancestors & is_right.unsqueeze(1)).sum(2, dtype=torch.int32)
    lengths = torch.where(num_right == depths + 1, num_right, 0)
    is_on_path = take(tree.ancestors, lengths.argmax(1, keepdim=True).int())
    is_at_depth = depths.unsqueeze(1) == nodes[:length].unsqueeze(1)
    return torch.where(is_on_path & is_at_depth, nodes, 0).amax(2), lengths.amax(1)
