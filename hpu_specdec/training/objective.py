"""What a head learns: the target's next token, also from its own earlier drafts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.training.head import Student
from hpu_specdec.training.lessons import Lesson
from hpu_specdec.training.unrolling import Chains

UNROLL = 3
# With little data, the target's whole final state teaches more than its distribution alone.
_REGRESSION_WEIGHT = 4.0
_COPYING_WEIGHT = 0.5
_SHARPNESS = 2.0  # A draft is one token, so the target's best matters most.
# The loss sees only the tokens that could matter in a lesson, which saves most of its cost.
_CANDIDATES = 1024
_SCOUTING_STRIDE = 4


class Score(NamedTuple):
    """Sums over a lesson."""

    loss: Tensor  # []
    right: Tensor  # [UNROLL] chains whose drafts are all right so far
    tried: Tensor  # [UNROLL] chains whose earlier drafts were


def score(student: Student, lesson: Lesson) -> Score:
    wanted = lesson.final.float()
    with torch.no_grad():
        candidates = _candidates(student, lesson, wanted)
        ids, weights, theirs = (t.index_select(0, candidates) for t in student.vocabulary())
        teacher = (F.linear(wanted, theirs) * _SHARPNESS).softmax(1)
        size = (wanted.square().mean(1).sum() / lesson.real[-len(wanted) :].sum()).sqrt()

    chains, alive = Chains(student.head, lesson), torch.ones_like(wanted[:, 0])
    losses, right, tried = [], [], []
    for step in range(UNROLL):
        final, rows, real = chains.draft()
        logits = F.linear(final, weights)
        loss = -(logits.log_softmax(1) * teacher.index_select(0, rows)).sum(1)
        if student.aligned:
            states = final / size, wanted.index_select(0, rows) / size
            loss = loss + _REGRESSION_WEIGHT * F.smooth_l1_loss(*states, reduction="none").mean(1)
        if student.copy_heads:
            loss = loss + _COPYING_WEIGHT * chains.copying(rows, student.copy_heads)
        losses.append((loss * real).sum())

        tried.append((alive * real).sum())
        drafts = ids.index_select(0, logits.argmax(1))
        alive = alive * real * (drafts == lesson.labels.index_select(0, rows))
        right.append(alive.sum())
        if step + 1 < UNROLL:
            # Half of the chains go on: those that serving would go on with, spread evenly.
            order = 4 * alive + 2 * real + (rows * 7 % 16) / 16
            kept = order.topk(len(rows) // 2).indices
            chains.keep(kept)
            alive = alive.index_select(0, kept)
    return Score(torch.stack(losses).sum(), torch.stack(right), torch.stack(tried))


def _candidates(student: Student, lesson: Lesson, wanted: Tensor) -> Tensor:  # wanted: [A, H]
    """Of the draft vocabulary: the lesson's own tokens, then those that the target ranks high."""
    ids, _, theirs = student.vocabulary()
    likely = F.linear(wanted[::_SCOUTING_STRIDE], theirs).log_softmax(1).amax(0)
    own = torch.cat([lesson.tokens, lesson.labels]).long()
    counts = likely.new_zeros(student.target_vocab).scatter_add(0, own, likely.new_ones(len(own)))
    return (likely + 1e3 * counts.index_select(0, ids)).topk(min(_CANDIDATES, len(ids))).indices


@torch.no_grad()
def hits(student: Student, lesson: Lesson, drafts: int) -> Tensor:  # [drafts, A]
    """For the chain from each row: 1 where a draft is right, 0 where wrong, -1 past the end."""
    chains, (ids, weights, _), found = Chains(student.head, lesson), student.vocabulary(), []
    for _ in range(drafts):
        final, rows, real = chains.draft()
        guesses = ids.index_select(0, F.linear(final, weights).argmax(1))
        found.append(real * (guesses == lesson.labels.index_select(0, rows)) + real - 1)
    return torch.stack(found)
