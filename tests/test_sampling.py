"""Invariant 6: a token depends on the logits, the seed and the position alone."""

from collections import Counter
from itertools import product

import pytest
import torch
from scipy import stats
from vllm import SamplingParams

from hpu_specdec.ops import noise
from hpu_specdec.ops.sampling import sample
from hpu_specdec.runner.slots import seed_words
from tests.support.edges import TIGHT
from tests.support.engine import prompt
from tests.support.models import VOCAB
from tests.support.reference import assert_greedy, load_target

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


@pytest.mark.parametrize("k", range(1, 9))
def test_seeded_text_is_the_same_for_any_k(engines, solo, k):
    answers = seeded(engines(k, max_num_seqs=2), crowd=True)
    assert [answer.tokens for answer in answers] == solo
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


def test_options_that_vllm_applies_itself(engines):
    """`n`, stop ids and stop strings need nothing of the runner, even inside a burst."""
    tokens = {"prompt_token_ids": prompt(6)}
    whole = engines().run([prompt(6)], 20)[0]
    assert max(whole.bursts) > 1
    params = [SamplingParams(n=3, seed=1, temperature=0.5)]
    params += [SamplingParams(temperature=0, stop_token_ids=[t]) for t in whole.tokens]
    params += [SamplingParams(temperature=0, stop=[f" w{t} "]) for t in whole.tokens]
    plain, fast = (
        [
            [(choice.text, choice.finish_reason) for choice in output.outputs]
            for output in engines(k).llm.generate([tokens] * len(params), params, use_tqdm=False)
        ]
        for k in (0, 3)
    )
    assert plain == fast
    assert len(set(fast[0])) == 3 and fast[3][0][1] == fast[23][0][1] == "stop"


def fit(counts, law):
    """The p-value of a chi-square test, with the rare outcomes pooled."""
    expected = law.double() / law.double().sum() * counts.sum()
    common = expected >= 5
    observed, expected = (
        [*x[common].tolist(), *([float(x[~common].sum())] if not common.all() else [])]
        for x in (counts, expected)
    )
    return stats.chisquare(observed, expected).pvalue


def test_verified_tokens_follow_the_targets_law(engines, target):
    """The second token is the one that a draft competes for."""
    tokens, temperature, draws = prompt(3), 0.7, 2500
    every_first = torch.tensor([[*tokens, first] for first in range(VOCAB)])
    logits = load_target(str(target))(every_first).logits

    def law(temperature):
        chances = (logits / temperature).softmax(-1)
        return (chances[0, -2, :, None] * chances[:, -1]).flatten()

    engine = engines()
    answers = [engine.add(tokens, 3, temperature=temperature, seed=n) for n in range(draws)]
    engine.drain()
    seen = Counter(tuple(answer.tokens[:2]) for answer in answers)
    counts = torch.tensor([seen[pair] for pair in product(range(VOCAB), repeat=2)])
    assert {answer.bursts[1] for answer in answers} == {1, 2}
    assert fit(counts, law(temperature)) > 1e-3
    assert fit(counts, law(temperature * 1.15)) < 1e-6, "the test could not see a bias"


def draws(seeds, positions, vocab):
    words = torch.tensor([seed_words(seed) for seed in seeds], dtype=torch.int32)
    return words, torch.tensor(positions, dtype=torch.int32), torch.arange(vocab, dtype=torch.int32)


@pytest.mark.parametrize("varying", ["seed", "high word", "position"])
def test_noise_is_uniform_and_unrelated_to_its_neighbours(varying):
    rows = range(40_000)
    seeds = {"seed": rows, "high word": [n << 32 for n in rows], "position": [7] * len(rows)}
    words, positions, tokens = draws(seeds[varying], rows, 16)
    positions *= varying == "position"

    values = noise.uniform(words, positions, tokens)
    assert stats.kstest(values.flatten(), "uniform").pvalue > 1e-3
    correlations = torch.corrcoef(torch.cat([values[1:], values[:-1]], 1).T) - torch.eye(32)
    assert correlations.abs().max() < 4.5 / len(rows) ** 0.5

    logits = torch.linspace(-4, 2, 16)
    chosen = sample(logits.expand(len(rows), -1), torch.ones(len(rows)), words, positions)
    assert fit(chosen.bincount(minlength=16), logits.softmax(0)) > 1e-3


def test_noise_stays_finite():
    arguments = draws(range(1024), range(1024), 2**16)
    values = noise.uniform(*arguments)
    assert 0 < values.min() < 1e-6 and values.max() == 1 - 2**-24
    assert noise.gumbel(*arguments).isfinite().all()
