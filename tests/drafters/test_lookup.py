"""Lookup drafts equal a search in plain Python, alone and over a head."""

import pytest

from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import not_on_sim, wide, wide_on_sim
from tests.support.edges import EDGES, TIGHT
from tests.support.engine import Engine, prompt, speculation
from tests.support.lookup import assert_lookups, repeating
from tests.support.options import assert_follows
from tests.support.workloads import WORDS


def ngram(method, k=3):
    lengths = {"prompt_lookup_min": 1, "prompt_lookup_max": 4}
    return {"method": method, "num_speculative_tokens": k, **lengths}


@pytest.fixture(
    scope="module", params=[pytest.param("ngram", marks=[wide, not_on_sim]), "ngram_gpu"]
)
def engine(target, request):
    is_async = request.param == "ngram_gpu"
    return Engine(target, ngram(request.param), warm=is_async, async_scheduling=is_async, **TIGHT)


@wide_on_sim
def test_at_every_edge(engine, target):
    answers = []
    for edge in EDGES:
        engine.llm.reset_prefix_cache()
        answers += edge(engine)
    # In a few tokens, matches are long and some are loops shorter than the window.
    few = engine.run([prompt(40, vocab=3), [7, 8] * 9], 30, allowed_token_ids=[0, 2, 7, 8])
    assert_greedy(target, answers)
    assert assert_lookups(answers + few, (1, 4), repeating) >= {(True, True), (True, False)}
    assert any(answer.cached for answer in answers) and max(few[0].bursts) == 4
    if engine.scheduler.scheduler_config.async_scheduling:
        before = engine.stats["compilations_after_warmup"]
        engine.run([prompt(9)], structured_outputs=WORDS)
        assert engine.stats["compilations_after_warmup"] == before
        assert engine.stats["captures_after_warmup"] == 0


@not_on_sim
def test_seeded_text_is_unchanged(engine, engines):
    options = {"temperature": 0.5, "seed": 1}
    [plain], [fast] = (e.run([prompt(9)], 110, **options) for e in (engines(0), engine))
    assert plain.tokens == fast.tokens and max(fast.bursts) > 1


@not_on_sim
def test_beside_a_head(target, head, head_folder):
    settings = {"hpu_specdec": {"lookup": True}}
    engine = Engine(target, speculation(head_folder), additional_config=settings, **TIGHT)
    answers = engine.run([prompt(n) for n in (1, 9, 30)], 90)
    answers += engine.run([answer.tokens[:70] for answer in answers], 30)
    assert_greedy(target, answers)
    assert len(assert_lookups(answers, (3, 8), head.drafter)) == 4


@not_on_sim
@pytest.mark.parametrize(
    ("asked", "lengths"),
    [({"min": 1, "max": 4}, (1, 4)), ({"max": 2}, (2, 2)), ({"min": 9}, (9, 9))],
    ids=["both", "a short maximum", "a long minimum"],
)
def test_the_lengths_of_a_match_beside_a_head(target, head, head_folder, asked, lengths):
    config = speculation(head_folder, **{f"prompt_lookup_{end}": n for end, n in asked.items()})
    settings = {"hpu_specdec": {"lookup": True}}
    engine = Engine(target, config, additional_config=settings, enforce_eager=True)
    answers = engine.run([prompt(40, vocab=3), [7, 8] * 9], 30, allowed_token_ids=[0, 2, 7, 8])
    assert_lookups(answers, lengths, head.drafter)


@not_on_sim
def test_penalties_count_the_drafts_before_each_position(target):
    """Among three tokens, a window repeats one, which a head's drafts seldom do."""
    options = {"allowed_token_ids": [4, 5, 6], "frequency_penalty": 2.0}
    [answer] = Engine(target, ngram("ngram_gpu", 6)).run([prompt(9)], 60, **options)
    assert_follows(target, answer, options)
    assert max(answer.bursts) > 3
