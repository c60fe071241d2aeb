"""Turning each proposer's scores into chances of acceptance, from what has been accepted.

A head may be sure and wrong, and lookup's score is only a guess. So drafts are put in bins, by
their source and the chance that it claims, and each bin's claims are corrected by its mean error.
C is the number of bins.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_specdec.ops.beams import SOURCES
from hpu_specdec.ops.layout import arange

_BINS_PER_SOURCE = 8
NUM_BINS = len(SOURCES) * _BINS_PER_SOURCE
_PRIOR_DRAFTS = 4  # A claim counts for as much as this many verified drafts.
# The counts fade at each pass, so a bin that is no longer verified is in time believed again.
_DECAY = 0.99


class Claims(NamedTuple):
    chances: Tensor  # [B, W] that each node is accepted, as its proposer says
    bins: Tensor  # [B, W]


def claims_of(scores: Tensor, sources: Tensor) -> Claims:  # [B, W] each, from `best_nodes`
    chances = scores.exp()
    bins = (chances * _BINS_PER_SOURCE).int().clamp_max(_BINS_PER_SOURCE - 1)
    return Claims(chances, sources * _BINS_PER_SOURCE + bins)


def calibrated(claims: Claims, counts: Tensor) -> Tensor:  # [2, C] -> [B, W]
    """For each bin, `counts` has the verified drafts and the sum of their errors."""
    errors = counts[1] / (counts[0] + _PRIOR_DRAFTS)
    return claims.chances + errors.index_select(0, claims.bins.flatten()).view_as(claims.bins)


def counted(
    counts: Tensor,  # [2, C]
    claims: Claims,
    query_lens: Tensor,  # [B] the nodes that were verified
    path: Tensor,  # [B, K] the accepted nodes
    num_committed: Tensor,  # [B] how much of `path` is real
) -> Tensor:  # [2, C]
    """Add a pass's drafts to the counts."""
    nodes = arange(claims.bins.shape[1], path)
    path = torch.where(arange(path.shape[1], path) < num_committed.unsqueeze(1), path, 0)
    accepted = (path.unsqueeze(1) == nodes.unsqueeze(1)).float().amax(2)
    verified = ((nodes >= 1) & (nodes < query_lens.unsqueeze(1))).float()
    added = torch.stack([verified, verified * (accepted - claims.chances)]).flatten(1)
    in_bin = claims.bins.view(-1, 1) == arange(NUM_BINS, path)
    return counts * _DECAY + added @ in_bin.float()
