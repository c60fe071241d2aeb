"""Drafts that share the target's noise, acceptance by chance, and the warning when none is."""

from collections import Counter
from copy import copy
from types import SimpleNamespace

import pytest
import torch
from vllm import envs

from hpu_specdec.config.widths import DraftPlan
from hpu_specdec.runner.observers.monitor import Monitor
from tests.support.checkpoints.models import make_head, save_head
from tests.support.checkpoints.reference import assert_greedy
from tests.support.engine import Engine, prompt, speculation
from tests.support.options import assert_follows, noise


def test_probabilistic_drafts(engines, target, head, head_folder, request):
    plain = engines()  # Other tests share this one, so it must have the usual buckets.
    request.getfixturevalue("few_buckets")
    config = speculation(head_folder, draft_sample_method="probabilistic")
    shared, steps = Engine(target, config, warm=True), {}
    for engine in (plain, shared):
        greedy = engine.add(prompt(5), 40)
        options = [{"temperature": 1.0, "seed": seed} for seed in range(12)]
        answers = [engine.add(prompt(9), 60, **own) for own in options]
        engine.drain()
        assert_greedy(target, [greedy])
        assert greedy.bursts == head.bursts(greedy, 3)
        for answer, own in zip(answers, options, strict=True):
            assert_follows(target, answer, own)
        steps[engine] = sum(len(answer.bursts) for answer in answers)
    assert steps[shared] < 0.9 * max(steps.values())
    assert shared.stats["captures_after_warmup"] == 0

    # The head's vocabulary is reduced, so its own ids would key the wrong noise.
    for seed, answer in enumerate(answers[:2]):
        reference = head.drafter(
            answer.prompt + answer.tokens, lambda at, seed=seed: noise(seed, at, head.token_ids)
        )
        for known, drafts in answer.verifies[:-1]:
            assert drafts == reference(known, len(drafts))


def test_synthetic_acceptance(target, head_folder, few_buckets):
    rates = [0.9, 0.5, 0.1]
    config = speculation(
        head_folder, rejection_sample_method="synthetic", synthetic_acceptance_rates=rates
    )
    engine = Engine(target, config, warm=True)
    answers = engine.run([prompt(4, n) for n in range(24)], 120)
    bursts = torch.tensor([n for answer in answers for n in answer.bursts[1:-1]])
    reached = [float((bursts > 1 + place).float().mean()) for place in range(3)]
    assert reached == pytest.approx(rates, abs=0.05)
    assert engine.stats["captures_after_warmup"] == 0

    # What was accepted is what the cache holds, so the text is the drafts.
    answer = answers[0]
    tokens = answer.prompt + answer.tokens
    for (known, drafts), burst in zip(answer.verifies, answer.bursts[1:-1], strict=False):
        assert tokens[known : known + burst - 1] == drafts[: burst - 1]


def test_a_useless_head_is_reported_once_with_its_cause(engines, target, tmp_path, log):
    untrained = save_head(make_head(target, own=["lm_head"], steps=0), tmp_path)
    engine = Engine(target, speculation(untrained, 1), enforce_eager=True, max_num_seqs=32)
    engine.run([prompt(4, n) for n in range(32)], 40)
    engines().run([prompt(4, n) for n in range(16)], 100)
    [warning] = [message for message in log.messages if "first drafts" in message]
    assert f"{untrained} was not trained for {target}" in warning
    assert (engine.stats["low_acceptance"], engines().stats["low_acceptance"]) == (1, 0)


@pytest.mark.parametrize(
    ("options", "temperature", "cause"),
    [
        ({}, 1.5, 'try "draft_sample_method": "probabilistic"'),
        ({"method": "ngram"}, 0, "do not repeat"),
        ({"rejection_sample_method": "synthetic"}, 0, "synthetic acceptance rates"),
    ],
)
def test_other_causes(engines, log, options, temperature, cause):
    config = copy(engines().runner.config.speculative_config)
    vars(config).update(options)
    monitor = Monitor(SimpleNamespace(speculative_config=config, additional_config={}), None)
    request = SimpleNamespace(sampling_params=SimpleNamespace(temperature=temperature))
    plan = SimpleNamespace(drafts=DraftPlan(3, (config.method,)))
    result = SimpleNamespace(sampled_token_ids=[[7]] * 500)
    monitor.on_output(plan, result, [request] * 500, [3] * 500)
    assert cause in log.messages[-1]


def test_the_periodic_line(engines, log, monkeypatch):
    engine = engines()
    monkeypatch.setitem(vars(envs), "VLLM_LOG_STATS_INTERVAL", 0)
    engine.run([prompt(3)], 1)
    log.clear()
    before = Counter({k: v for k, v in engine.stats.items() if isinstance(v, int)})
    engine.run([prompt(20)], 1)
    assert engine.stats["padded_tokens"] - before["padded_tokens"] == 24
    assert log.messages == [
        "hpu-specdec: padding is 16.7% of tokens and 75.0% of KV blocks; "
        f"{before['graphs']} graphs; 0 captures and 0 compilations after ready"
    ]
