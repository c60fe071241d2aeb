"""Under adaptive k a large batch verifies only its likeliest drafts, and gives the same text."""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest

from hpu_specdec.config.widths import DraftPlan
from hpu_specdec.devices import device_class
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import wide_on_sim
from tests.support.dynamo import without_dynamo
from tests.support.engine import Engine, assert_drafts, force_plans, prompt, speculation
from tests.support.learning import settings
from tests.support.operators import per_steady_step
from tests.support.workloads import VARIANTS

pytestmark = wide_on_sim
PROMPTS = [prompt(5 + 3 * n, n) for n in range(8)]


def pruning_engine(target, head_folder, warm=False, ours=(), **options):
    """It always chooses 2 drafts, and a batch of 8 has room for 8."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(device_class(), "limits", replace(device_class().limits, free_tokens=8))
        for name in ("PROMPT_QUERY", "DECODE_BS", "DECODE_BLOCK"):
            patches.setenv(f"VLLM_{name}_BUCKET_MIN", "1024")
        options |= settings(adaptive=True, **dict(ours))
        engine = Engine(target, speculation(head_folder, 4), warm, **options)
        engine.runner.device.limits = device_class().limits
    force_plans(engine, DraftPlan(2, tuple(engine.runner.proposers), budget=2))
    return engine


def path_logprobs(head, tokens, known, count):
    logits_after, path, total = head.next_logits(tokens, known), [], 0
    for _ in range(count):
        logprob, token = logits_after(path).log_softmax(0).max(0)
        path, total = [*path, int(token)], total + float(logprob)
        yield total


@pytest.fixture(scope="module")
def engine(target, head_folder):
    return pruning_engine(target, head_folder, warm=True, disable_log_stats=False)


def test_text_drafts_and_metrics(engine, target, head):
    def drafts_in_metrics():
        metrics = {metric.name: metric for metric in engine.llm.get_metrics()}
        return metrics["vllm:spec_decode_num_draft_tokens"].value

    before = drafts_in_metrics()
    with patch.object(engine.runner.proposals, "calibrate"):  # So the head's own chances decide.
        answers = engine.run(PROMPTS, 30)
    assert_greedy(target, answers)
    assert_drafts(head, answers)
    counts = set()
    for step in range(5):
        verifies = [answer.verifies[step] for answer in answers]
        scored = [
            (score, row)
            for row, (answer, verify) in enumerate(zip(answers, verifies, strict=True))
            for score in path_logprobs(head, answer.prompt + answer.tokens, verify.known, 2)
        ]
        best = Counter(row for _, row in sorted(scored)[-8:])
        assert [len(verify.drafts) for verify in verifies] == [best[row] for row in range(8)]
        counts |= {best[row] for row in range(8)}
    assert counts == {0, 1, 2}

    # Steps that were in flight as their request ended are not counted.
    verifies = [v for a in answers for v in a.verifies if v.known < len(a.prompt + a.tokens)]
    assert drafts_in_metrics() - before == sum(len(verify.drafts) for verify in verifies)


def test_every_option_gives_what_it_gives_alone(engine):
    variants = [{"seed": 3} | variant for variant in VARIANTS]
    together = [engine.add(PROMPTS[n % 8], 12, **each) for n, each in enumerate(variants)]
    engine.drain()
    for answer, variant in zip(together, variants, strict=True):
        assert engine.run([answer.prompt], 12, **variant)[0].tokens == answer.tokens
    assert any(not verify.drafts for answer in together for verify in answer.verifies[:3])
    assert per_steady_step(engine, 8, steps=3) == (1, 1)
    assert engine.stats["captures_after_warmup"] == engine.stats["compilations_after_warmup"] == 0


def test_trees_and_lookup_compete_for_the_same_places(target, head_folder):
    with without_dynamo():
        engine = pruning_engine(target, head_folder, ours={"tree_nodes": 25, "lookup": True})
    answers = engine.run([*PROMPTS[:7], prompt(4) * 5], 20)
    assert_greedy(target, answers)
    first_steps = [[len(v.drafts) for v in answer.verifies[:3]] for answer in answers]
    assert {sum(step) for step in zip(*first_steps, strict=True)} == {8}
    assert len({count for own in first_steps for count in own}) > 2


def test_a_request_that_repeats_itself_takes_the_drafts_of_its_neighbours(target, head_folder):
    with without_dynamo():
        engine = pruning_engine(target, head_folder, ours={"lookup": True})
    force_plans(engine, DraftPlan(4, ("ngram",), budget=2))
    copies = [engine.add(prompt(4, n), 40, allowed_token_ids=[n]) for n in range(2)]
    chats = engine.run(PROMPTS[:6], 12, frequency_penalty=2, repetition_penalty=100)
    assert [answer.bursts[-5:-1] for answer in copies] == [[5] * 4] * 2
    assert [len(answer.verifies[8].drafts) for answer in copies + chats] == [4, 4] + [0] * 6
    assert engine.runner.proposals.calibration.counts.cpu()[0].sum() > 8
