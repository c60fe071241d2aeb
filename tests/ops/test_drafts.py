"""Finding, choosing, pruning and accepting drafts, each against a plain loop or a worked case."""

import random

import pytest
import torch

from hpu_specdec.ops.beams import (
    FROM_DRAFTER,
    FROM_LOOKUP,
    best_nodes,
    extend_beams,
    lacks_drafts,
    start_beams,
)
from hpu_specdec.ops.branches import Branches, add_branches
from hpu_specdec.ops.calibration import NUM_BINS, calibrated, claims_of, counted
from hpu_specdec.ops.input_batch import block_list, new_upload, split_upload
from hpu_specdec.ops.lookup import continue_match
from hpu_specdec.ops.pruning import gather_kept, keep_best, prune, scatter_kept
from hpu_specdec.ops.trees import accepted_path, build_tree


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_the_accepted_path_is_the_one_that_plain_decoding_takes():
    dice, lengths = random.Random(0), set()
    for _ in range(300):
        parents, tokens = [0], [9]
        while len(parents) < 8:
            parent, token = dice.randrange(len(parents)), dice.randrange(2)
            if (parent, token) not in zip(parents[1:], tokens[1:], strict=True):
                parents, tokens = [*parents, parent], [*tokens, token]
        sampled, real, path = dice.choices(range(2), k=8), dice.randint(1, 8), [0]
        for node in range(1, real):
            if parents[node] == path[-1] and tokens[node] == sampled[path[-1]]:
                path.append(node)
        tree = build_tree(ints(parents), 7)
        found, count = accepted_path(ints(tokens), ints(sampled), tree, ints(real), 8)
        assert found[0, : count[0]].tolist() == path
        lengths.add(len(path))
    assert lengths >= {1, 2, 3, 4}


def beams_of_two_depths():
    beams = start_beams(ints(9), ints(2), torch.tensor([False]), 2, 2)
    assert lacks_drafts(beams)
    beams = extend_beams(beams, 0, torch.tensor([[[0.6, 0.3, 0.1]] * 2]).log(), None)
    after_each = torch.tensor([[[0.1, 0.3, 0.6], [0.9, 0.05, 0.05]]])
    return extend_beams(beams, 1, after_each.log(), None)


def test_the_likeliest_nodes_come_first_and_make_a_tree():
    tokens, parents, scores, _ = best_nodes(beams := beams_of_two_depths(), 5)
    assert (tokens.tolist(), parents.tolist()) == ([[9, 0, 2, 1, 0]], [[0, 0, 1, 0, 3]])
    assert scores[0].exp().tolist() == pytest.approx([1, 0.6, 0.36, 0.3, 0.27])
    assert not lacks_drafts(beams)


def test_branches_share_the_nodes_that_the_tree_or_another_branch_has():
    chances = torch.tensor([[[1, 0.9, 0.8], [1, 0.5, 0.1], [1, 0.55, 0.45]]])
    offer = ints([[9, 1, 7], [9, 5, 6], [9, 5, 8]]), chances.log(), ints([FROM_LOOKUP, 2, 3])
    no = torch.tensor([False])
    beams = add_branches(beams_of_two_depths(), Branches(*offer), no, no)
    tokens, parents, _, sources = best_nodes(beams, 7)
    assert (tokens.tolist(), parents.tolist()) == ([[9, 1, 7, 0, 5, 8, 2]], [[0, 0, 1, 0, 0, 4, 3]])
    assert sources[0, 1:].tolist() == [FROM_LOOKUP, FROM_LOOKUP, FROM_DRAFTER, 3, 3, FROM_DRAFTER]


@pytest.mark.parametrize(
    ("text", "drafts", "matched"),
    [
        ([1, 2, 3, 4, 5, 2, 6, 1, 2], [3, 4, 5], 2),
        ([2, 3, 4, 2, 5, 6, 7, 2], [5, 6, 7], 1),
        ([4, 1, 2, 1, 2], [1, 2, 1], 2),
    ],
    ids=["the longest match", "the latest of them", "a loop"],
)
def test_lookup(text, drafts, matched):
    pages = ints(*text[:-1], *[text[-1]] * (13 - len(text))).view(3, 4)  # The rest is stale.
    blocks = block_list(ints(1, 2, 3), ints(0, 0, 0), ints(0, 4, 8))
    found = continue_match(pages, blocks, ints(0), ints(len(text) - 1), ints(text[-1]), 4, 3, 2)
    assert [each[0].tolist() for each in found] == [drafts, matched, text[:-3:-1]]


@pytest.mark.parametrize(
    ("room", "expected"), [(4, [1, 2, 1, 0]), (6, [1, 3, 2, 0]), (10, [3, 3, 2, 0])]
)
def test_pruning_keeps_the_best_drafts(room, expected):
    upload, on_host, _ = new_upload(4, 1)
    on_host.query_lens[:], on_host.num_drafts[:] = [3, 3, 2, 0], [2, 2, 1, 0]
    input_batch, _ = split_upload(upload, 4)
    # The last score of the third request, and all of the fourth, belong to padding.
    scores = torch.tensor([[0, -3, -4], [0, -1, -2], [0, -2.5, 0], [0, 0, 0]])
    input_batch, pruning = prune(input_batch, keep_best(input_batch, scores, room), 3, room)
    assert input_batch.query_lens.tolist() == expected
    assert input_batch.num_drafts.tolist() == [max(count - 1, 0) for count in expected]
    kept = [3 * index + node for index, count in enumerate(expected) for node in range(count)]
    assert scatter_kept(gather_kept(torch.arange(12), pruning), pruning)[kept].tolist() == kept


def test_chances_are_corrected_by_what_is_accepted():
    """The drafter claims 0.9 and is right one time in five. Lookup claims 0.3 and always is."""
    scores = torch.tensor([[1, 0.9, 0.8], [1, 0.3, 0.1]]).log()
    claims = claims_of(scores, ints([FROM_DRAFTER] * 3, [FROM_LOOKUP] * 3))
    counts, path = torch.zeros(2, NUM_BINS), ints([0, 1, 2], [0, 1, 2])
    for step in range(400):
        counts = counted(counts, claims, ints(2, 2), path, ints(1 + (step % 5 == 0), 2))
    chances = calibrated(claims, counts)
    assert chances[:, 1].tolist() == pytest.approx([0.2, 1], abs=0.04)
    assert chances[:, 2].tolist() == pytest.approx([0.8, 0.1])  # Those were never verified.
