"""Whatever plans follow each other, the text is the same and the drafter has missed nothing."""

import pytest

from hpu_specdec.config.widths import DraftPlan
from tests.support.checkpoints.reference import assert_greedy
from tests.support.clock import clock_of_graphs
from tests.support.devices import also_lazy, not_on_sim, wide, wide_on_sim
from tests.support.edges import EDGES, TIGHT
from tests.support.engine import BLOCK, Engine, assert_drafts, force_plans, prompt, speculation
from tests.support.learning import settings
from tests.support.lookup import assert_lookups, repeating
from tests.support.operators import per_steady_step

HEAD, LOOKUP, BOTH = ("eagle3",), ("ngram",), ("eagle3", "ngram")
DEFAULTS = settings(adaptive=True, lookup=True)
REST = DraftPlan(0, BOTH)


@pytest.fixture(scope="module", params=["async", pytest.param("sync", marks=[wide, not_on_sim])])
def engine(target, head_folder, request):
    options = TIGHT | DEFAULTS | {"async_scheduling": request.param == "async"}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PROMPT_QUERY", "DECODE_BS", "DECODE_BLOCK"):
            patch.setenv(f"VLLM_{name}_BUCKET_MIN", "1024")
        engine = Engine(target, speculation(head_folder), True, disable_log_stats=False, **options)
    yield engine
    assert engine.stats["captures_after_warmup"] == 0


@wide_on_sim
@pytest.mark.parametrize("edge", EDGES)
def test_a_head_that_rests_drafts_as_if_it_had_not(engine, target, head, edge):
    force_plans(engine, *[REST] * 5, DraftPlan(3, HEAD), REST, DraftPlan(1, HEAD))
    engine.llm.reset_prefix_cache()
    answers = edge(engine)
    assert_greedy(target, answers)
    assert_drafts(head, answers)


@also_lazy
def test_a_block_that_was_filled_at_rest_has_the_heads_keys(engine, target, head):
    force_plans(engine, REST)
    [first] = engine.run([prompt(5, 7)], 3 * BLOCK)
    running = engine.add(prompt(5, 8), 3 * BLOCK)
    engine.step(BLOCK + 2)
    force_plans(engine, DraftPlan(3, HEAD))
    answers = engine.run([[*each.prompt, *each.tokens, 1] for each in (first, running)], 12)
    assert [answer.cached for answer in answers] == [3 * BLOCK, BLOCK]
    assert_drafts(head, [running, *answers])
    assert engine.stats["compilations_after_warmup"] == 0  # Later engines add to the card's count.


@wide_on_sim
def test_lookup_drafts_alone_and_the_head_misses_nothing_meanwhile(engine, target, head):
    force_plans(engine, DraftPlan(3, LOOKUP))
    answers = [engine.add(prompt(9), 70), engine.add(prompt(30), 70)]
    engine.step(16)
    force_plans(engine, DraftPlan(3, BOTH))
    engine.step()  # Its plan was chosen a step ago.
    assert len(assert_lookups(answers, (1, 8), repeating)) >= 3
    for answer in answers:
        answer.verifies.clear()
    engine.drain()
    assert_greedy(target, answers)
    assert assert_lookups(answers, (3, 8), head.drafter)


@also_lazy
def test_a_resting_step_has_the_launches_of_a_plain_one(target, head_folder, few_buckets):
    options = {"max_model_len": 128, "max_num_batched_tokens": 128}
    resting = Engine(target, speculation(head_folder), **options, **DEFAULTS)
    force_plans(resting, REST)
    counts = [
        per_steady_step(each, 4, ("launches", "host_reads", "uploads"), steps=26)
        for each in (Engine(target, **options), resting)
    ]
    assert counts[1] == pytest.approx(counts[0], abs=0.2)


@not_on_sim
def test_its_own_plans_follow_the_clock(target, head, head_folder, monkeypatch, plain_steps):
    clock = clock_of_graphs(monkeypatch, target=1, draft=0)
    options = {"disable_log_stats": False, **settings(adaptive=True)}
    engine = Engine(target, speculation(head_folder), **options)
    free = engine.run([prompt(5)], 120) + engine.run([prompt(6)], 120)
    clock.seconds["draft"] = 50
    dear = engine.run([prompt(7)], 120) + engine.run([prompt(8)], 120)
    assert_greedy(target, free + dear)
    assert_drafts(head, free + dear)
    assert len(free[1].verifies) > 0.9 * len(free[1].bursts) and len(dear[1].verifies) < 4

    # Steps that were in flight as their request ended are not counted.
    verifies = [v for a in free + dear for v in a.verifies if v.known < len(a.prompt + a.tokens)]
    metrics = {metric.name: metric for metric in engine.llm.get_metrics()}
    assert metrics["vllm:spec_decode_num_draft_tokens"].value == sum(
        len(v.drafts) for v in verifies
    )
