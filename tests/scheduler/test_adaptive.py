"""The number of drafts follows cost and acceptance, on at most four warmed widths."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from hpu_specdec.scheduler.adaptive import AdaptiveK, Choice, StepCosts
from tests.support.checkpoints.reference import assert_greedy
from tests.support.clock import clock_of_graphs
from tests.support.devices import DEVICE, not_on_sim, wide_on_sim
from tests.support.engine import Engine, assert_drafts, prompt, speculation
from tests.support.learning import settings
from tests.support.lookup import assert_lookups, repeating

HEAD, LOOKUP, BOTH = ("eagle3",), ("ngram",), ("eagle3", "ngram")
# Drafts are nearly free for one row, and cost their full share for eight.
COSTS = StepCosts(
    batch_sizes=[1, 2, 8],
    context=128,
    passes={0: [10, 10, 20], 1: [11, 13, 40], 2: [12, 17, 60], 3: [13, 22, 80]},
    per_token={0: 0.001, 1: 0.01, 2: 0.02, 3: 0.03},
)


def accepted(dice, rate, k):
    return [*(dice.random() < rate for _ in range(k)), False].index(False)


def pace(adaptive_k, rate, rows, steps=3000, context=100, most=3, costs=COSTS):
    """The share of steps at each k, and the tokens a second against the best fixed k's."""
    dice, chosen, tokens, seconds = random.Random(0), Counter(), 0, 0
    for _ in range(steps):
        k, _ = choice = adaptive_k.choose(rows, rows * context, most)
        chosen[k] += 1 / steps
        seconds += costs.seconds(k, rows, rows * context)
        tokens += sum(rate**n for n in range(k + 1))
        for _ in range(rows if k else 0):
            adaptive_k.observe(choice, accepted(dice, rate, k))
    best = max(
        sum(rate**n for n in range(k + 1)) / costs.seconds(k, rows, rows * context)
        for k in costs.passes
        if k <= most
    )
    return chosen, tokens / seconds / best


@pytest.fixture
def adaptive_k():
    return AdaptiveK(3, {HEAD: COSTS})


@pytest.mark.parametrize("rate", [0, 0.1, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("rows", [1, 2, 8, 19])
@not_on_sim
def test_close_to_the_best_fixed_k(adaptive_k, rate, rows):
    assert pace(adaptive_k, rate, rows)[1] > 0.98


def test_drafting_comes_back(adaptive_k):
    assert pace(adaptive_k, 0.8, rows=8)[0][0] > 0.99
    assert pace(adaptive_k, 0.8, rows=1, steps=200)[0][3] > 0.8
    assert pace(adaptive_k, 0.0, rows=1)[0][0] > 0.7
    assert pace(adaptive_k, 0.8, rows=1, steps=600)[0][3] > 0.6


def test_drafts_that_pay_only_if_nearly_all_are_right(adaptive_k):
    adaptive_k.costs[HEAD] = costs = StepCosts(
        [4], 128, {0: [10], 1: [18], 3: [32]}, dict.fromkeys([0, 1, 3], 0)
    )
    assert pace(adaptive_k, 0.98, rows=4, costs=costs)[0][3] > 0.85


def test_context_and_vllms_table_hold_it_back(adaptive_k):
    assert pace(adaptive_k, 0.7, rows=1, context=8000)[0][0] > 0.9
    assert max(pace(adaptive_k, 0.9, rows=1, most=1)[0]) == 1


def test_a_large_tree_comes_back_after_load():
    passes = {0: [10, 10], 4: [10, 10], 7: [10, 99]}
    costs = StepCosts([1, 8], 128, passes, dict.fromkeys(passes, 0))
    adaptive_k = AdaptiveK(7, {HEAD: costs}, [0, 4, 7])
    assert pace(adaptive_k, 0.95, rows=8, most=7, costs=costs)[0][4] > 0.99
    assert pace(adaptive_k, 0.95, rows=1, steps=200, most=7, costs=costs)[0][7] > 0.9


@pytest.mark.parametrize(("of_the_best", "wanted"), [(0.9, 1), (0.3, 0)])
def test_a_pruned_pass_is_judged_by_its_own_yield(adaptive_k, of_the_best, wanted):
    passes = {0: [10, 20], 1: [11, 26], 3: [12, 80]}
    adaptive_k.costs[HEAD] = StepCosts([1, 8], 128, passes, dict.fromkeys(passes, 0), {1: 1})
    dice, chosen = random.Random(0), Counter()
    for _ in range(1000):
        for _ in range(3):
            adaptive_k.observe(Choice(3, HEAD), accepted(dice, 0.6, 3))
        k, _ = choice = adaptive_k.choose(8, 800, 3)
        chosen[k] += 1
        for row in range(8 if k else 0):
            adaptive_k.observe(choice, accepted(dice, of_the_best, k if row < 4 else 0), 8)
    assert chosen[wanted] > 900


def test_a_head_that_adds_too_little_to_lookup_rests_until_it_would_pay():
    alone = StepCosts([1], 128, {1: [10.2], 3: [11]}, {1: 0, 3: 0})
    both = StepCosts([1], 128, {0: [10], 1: [12], 3: [16]}, COSTS.per_token)
    adaptive_k = AdaptiveK(3, {BOTH: both, LOOKUP: alone})
    dice = random.Random(0)

    def share_without_head(with_head, lookup_alone):
        choices = []
        for _ in range(2000):
            choices.append(choice := adaptive_k.choose(1, 100, 3))
            rate = lookup_alone if choice.proposers == LOOKUP else with_head
            adaptive_k.observe(choice, accepted(dice, rate, choice.num_drafts))
        return sum(choice.proposers == LOOKUP for choice in choices[500:]) / 1500

    assert share_without_head(0.45, 0.42) > 0.85
    assert share_without_head(0.7, 0.2) < 0.1
    assert share_without_head(0.45, 0.42) > 0.85


@pytest.mark.parametrize("asynchronous", [True, pytest.param(False, marks=pytest.mark.wide)])
@wide_on_sim
def test_lookup_drafts_alone_in_an_engine(target, head, head_folder, asynchronous, few_buckets):
    ours = settings(adaptive=True, lookup=True)
    engine = Engine(target, speculation(head_folder), True, async_scheduling=asynchronous, **ours)
    engine.run([prompt(3)], 1)
    adaptive_k = engine.scheduler.draft_policy.adaptive_k
    assert list(adaptive_k.costs[LOOKUP].passes) == [1, 2, 3]

    def run(with_head, alone):
        costs = [StepCosts([8], 128, {3: [seconds]}, {3: 0}) for seconds in (with_head, alone)]
        adaptive_k.costs = {BOTH: costs[0], LOOKUP: costs[1]}
        answers = engine.run([prompt(9), prompt(30)], 60)
        assert_greedy(target, answers)
        return answers

    before = adaptive_k.expected_tokens(Choice(3, BOTH))
    assert len(assert_lookups(run(99, 1), (1, 8), repeating)) >= 3
    assert (
        adaptive_k.expected_tokens(Choice(3, LOOKUP))
        < before
        == adaptive_k.expected_tokens(Choice(3, BOTH))
    )
    assert_lookups(run(1, 99), (3, 8), head.drafter)  # The head has missed nothing meanwhile.
    assert engine.stats["captures_after_warmup"] == 0


SYNCHRONOUS = [pytest.param(False, marks=pytest.mark.wide)] if DEVICE == "cpu" else []


@pytest.mark.parametrize("asynchronous", [True, *SYNCHRONOUS])
@wide_on_sim
def test_in_an_engine(target, head, head_folder, asynchronous, monkeypatch):
    monkeypatch.setenv("VLLM_DECODE_BLOCK_BUCKET_MIN", "64")
    monkeypatch.setenv("VLLM_DECODE_BS_BUCKET_STEP", "8")
    engine = Engine(
        target,
        speculation(head_folder),
        warm=True,
        additional_config={"hpu_specdec": {"adaptive": True}},
        async_scheduling=asynchronous,
        disable_log_stats=False,
    )
    assert [width.num_nodes for width in engine.runner.widths] == [1, 2, 3, 4]
    assert engine.stats["tokens"] == 0
    engine.scheduler.draft_policy.adaptive_k.costs[HEAD] = COSTS
    answers = [engine.add(prompt(5, n), limit) for n, limit in enumerate([100, 40] + [12] * 6)]
    engine.drain()
    assert_greedy(target, answers)
    assert_drafts(head, answers)
    counts = [len(verify.drafts) for verify in answers[0].verifies]
    assert answers[0].bursts[:12] == [1] * 12 and max(answers[0].bursts[-20:]) > 1
    assert len(set(counts)) > 1
    assert engine.stats["captures_after_warmup"] == 0

    # Steps that were in flight as their request ended are not counted.
    verified = sum(
        len(v.drafts) for a in answers for v in a.verifies if v.known < 5 + len(a.tokens)
    )
    metrics = {metric.name: metric for metric in engine.llm.get_metrics()}
    assert metrics["vllm:spec_decode_num_draft_tokens"].value == verified


def test_start_up_reports_the_times_that_it_measured(target, head_folder, few_buckets, monkeypatch):
    clock_of_graphs(monkeypatch, target=10, draft=1, lookup=0.25)
    engine = Engine(target, speculation(head_folder), **settings(adaptive=True, lookup=True))
    costs, verify = (
        engine.scheduler.draft_policy.adaptive_k.costs,
        10 * len(engine.runner.target.regions),
    )
    assert costs[BOTH].passes == {0: [verify], **{k: [verify + k + 0.25] for k in (1, 2, 3)}}
    assert costs[LOOKUP].passes == {k: [verify + 0.25] for k in (1, 2, 3)}


@not_on_sim
def test_wrong_costs_mislead_it_by_no_more_than_they_are_wrong():
    """Start-up's times are kept for good. If drafts seemed a fifth cheaper, it loses less."""
    passes = {
        k: [seconds * (0.8 if k else 1) for seconds in own] for k, own in COSTS.passes.items()
    }
    adaptive_k = AdaptiveK(3, {HEAD: replace(COSTS, passes=passes)})
    assert 0.8 < pace(adaptive_k, 0.7, rows=8)[1] < 0.95
