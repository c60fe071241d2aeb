"""Joining the chains that a proposer has found to the beams that those before it have left.

C is the number of such chains for each request.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_specdec.ops.beams import FROM_DRAFTER, Beams
from hpu_specdec.ops.layout import arange


class Branches(NamedTuple):
    """Each has the last token and then a chain of drafts. The best comes first."""

    token_ids: Tensor  # [B, C, K]
    scores: Tensor  # [B, C, K] as in `Beams`, and -inf beyond the drafts that are on offer
    sources: Tensor  # [B, C]


def is_likelier(branches: Branches, beams: Beams) -> Tensor:  # [B] bool
    """Whether more drafts should be accepted of the best branch than of the beams' chain."""
    chances = beams.scores[:, 1:, 0].exp()
    # Where a head is unsure the text is hard, and a match then fares half as well as it claims.
    chances = torch.where(beams.sources[:, 1:, 0] == FROM_DRAFTER, 2 * chances, chances)
    return branches.scores[:, 0, 1:].exp().sum(1) > chances.sum(1)


def add_branches(
    beams: Beams,
    branches: Branches,
    is_chain: Tensor,  # [B] bool
    replaces: Tensor,  # [B] bool
) -> Beams:
    """They join a tree. Where only a chain fits, the best takes its place if it `replaces` it."""
    if beams.token_ids.shape[2] == 1:
        return _replace_chain(beams, branches, replaces)
    beams = _replace_chain(beams, branches, replaces & is_chain)
    scores = torch.where(is_chain.view(-1, 1, 1), -torch.inf, branches.scores)
    return _join_tree(beams, Branches(branches.token_ids, scores, branches.sources))


def _replace_chain(beams: Beams, branches: Branches, replaces: Tensor) -> Beams:  # [B] bool
    token_ids, scores, sources = (each[:, 0].unsqueeze(-1) for each in branches)
    is_taken = replaces.view(-1, 1, 1) & (beams.scores > -torch.inf)
    return Beams(
        torch.where(is_taken, token_ids, beams.token_ids),
        beams.parents,
        torch.where(is_taken, scores, beams.scores),
        torch.where(is_taken, sources.unsqueeze(1), beams.sources),
    )


def _join_tree(beams: Beams, branches: Branches) -> Beams:
    """Each branch runs along the nodes that exist already, and then in a place of its own."""
    token_ids, scores = branches.token_ids.transpose(1, 2), branches.scores.transpose(1, 2)
    (_, num_depths, beam_width), count = beams.token_ids.shape, token_ids.shape[2]
    places = arange(beam_width + count, token_ids)
    all_token_ids = torch.cat([beams.token_ids, token_ids], 2)
    is_same = token_ids.unsqueeze(3) == all_token_ids.unsqueeze(2)  # [B, K, C, A + C]
    is_same = is_same & (torch.cat([beams.scores, scores], 2) > -torch.inf).unsqueeze(2)

    path, own = [token_ids.new_zeros(len(token_ids), count)], places[beam_width:].unsqueeze(1)
    for depth in range(1, num_depths):
        parents = torch.cat([beams.parents[:, depth], path[-1]], 1)
        is_child = path[-1].unsqueeze(2) == parents.unsqueeze(1)
        path.append(torch.where(is_child & is_same[:, depth], places, own).amin(2))

    # A node that several have takes the best of their scores, and that one's source.
    offers = torch.where(
        torch.stack(path, 1).unsqueeze(3) == places, scores.unsqueeze(3), -torch.inf
    )
    best, earlier = offers.amax(2), torch.cat([beams.scores, scores - torch.inf], 2)
    sources = branches.sources.view(-1, 1, count, 1)
    sources = torch.where(offers == best.unsqueeze(2), sources, 0).amax(2)
    return Beams(
        all_token_ids,
        torch.cat([beams.parents, torch.stack([path[0], *path[:-1]], 1)], 2),
        torch.where(best > earlier, best, earlier),
        torch.where(best > earlier, sources, torch.cat([beams.sources, token_ids * 0], 2)),
    )
