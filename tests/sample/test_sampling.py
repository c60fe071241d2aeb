"""Invariant 6: a token depends on the logits, the seed and the position alone."""

from collections import Counter

import pytest
import torch

from hpu_specdec.config.limits import MAX_DEPTH
from tests.support.checkpoints.reference import assert_greedy, load_target
from tests.support.devices import not_on_sim, wide, wide_on_sim
from tests.support.edges import TIGHT
from tests.support.engine import prompt
from tests.support.goodness_of_fit import fit
from tests.support.options import processed

SEEDED = [(0.7, 42), (1.0, 43), (0.3, -5), (0.5, 2**63 - 1), (2.0, 0), (0.5, 2**32 - 1)]


def seeded(engine, crowd):
    answers = []
    for index, (temperature, seed) in enumerate(SEEDED):
        answers.append(engine.add(prompt(20 + index), 44, temperature=temperature, seed=seed))
        if not crowd:
            engine.drain()
    engine.drain()
    return answers


@pytest.fixture(scope="module")
def solo(engines):
    return [answer.tokens for answer in seeded(engines(0), crowd=False)]


@pytest.mark.parametrize(
    ("k", "asynchronous"), [(1, False), pytest.param(MAX_DEPTH, True, marks=[wide, not_on_sim])]
)
@wide_on_sim
def test_seeded_text_is_the_same_for_any_k(engines, solo, k, asynchronous):
    """Alone, and then in a crowd that is preempted."""
    engine = engines(k, max_num_seqs=3, num_gpu_blocks_override=10, async_scheduling=asynchronous)
    for crowd in (False, True):
        answers = seeded(engine, crowd)
        assert [answer.tokens for answer in answers] == solo
    assert engine.preemptions
    assert any(burst > 1 for answer in answers for burst in answer.bursts)


def test_seeded_text_survives_a_crowd_and_preemption(tight, solo, target):
    before = tight.preemptions
    greedy = tight.add(prompt(7), 40)
    tight.add(prompt(8), 40, temperature=1)
    assert [answer.tokens for answer in seeded(tight, crowd=True)] == solo
    assert tight.preemptions > before
    assert_greedy(target, [greedy])


def test_each_seed_and_each_unseeded_request_differs(engines):
    engine = engines(**TIGHT)
    seeds = [1, 2, 1 + 2**32, None, None]
    answers = [engine.add(prompt(4), 24, temperature=1, seed=seed) for seed in seeds]
    engine.drain()
    assert len({tuple(answer.tokens) for answer in answers}) == len(seeds)


@pytest.mark.parametrize(
    ("options", "bias"),
    [
        pytest.param({"temperature": 0.7}, {"temperature": 0.9}, marks=wide),
        pytest.param({"temperature": 0.8, "top_p": 0.5}, {"top_p": 0.4}, marks=wide),
        ({"temperature": 1.2, "top_k": 8, "top_p": 0.7}, {"top_k": 5}),
    ],
)
@not_on_sim
def test_continuations_follow_the_targets_law(engines, target, options, bias):
    """Drafts compete for the second token and the third. The biased sampler is the same engine."""
    tokens, engine, length = prompt(3), engines(max_num_seqs=32), 3 if len(options) > 1 else 2
    law = {(): 1.0}
    for _ in range(length):
        every = load_target(str(target))(torch.tensor([[*tokens, *said] for said in law])).logits
        law = {
            (*said, token): before * chance
            for (said, before), logits in zip(law.items(), every[:, -1], strict=True)
            for token, chance in enumerate(processed(logits, [], [], options).softmax(0).tolist())
            if chance
        }

    def p_value(options):
        answers = [engine.add(tokens, length + 1, seed=n, **options) for n in range(1000)]
        engine.drain()
        assert len({answer.bursts[1] for answer in answers}) > 1, "drafts go both ways"
        seen = Counter(tuple(answer.tokens[:length]) for answer in answers)
        counts = torch.tensor([seen[said] for said in law])
        return fit(counts, torch.tensor([*law.values()])), len(answers) - counts.sum()

    exact, impossible = p_value(options)
    assert exact > 1e-3 and impossible == 0
    assert p_value(options | bias)[0] < 1e-4, "the test could not see a bias"
