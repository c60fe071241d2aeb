"""Chunks of several requests share a pass, and each gets what it would get alone."""

import pytest

from tests.support.checkpoints.reference import assert_greedy
from tests.support.edges import TIGHT
from tests.support.engine import BLOCK, assert_drafts, prompt


def passes_of_one_step(engine):
    before = engine.stats["target_passes"]
    engine.step()
    return engine.stats["target_passes"] - before


def test_short_prompts_share_a_pass(engines, target, head):
    engine = engines()
    answers = [engine.add(prompt(length), 12) for length in (20, 1, BLOCK, 7, 3)]
    assert passes_of_one_step(engine) == 1
    engine.drain()
    assert_greedy(target, answers)
    assert_drafts(head, answers)


def test_a_hit_on_a_block_that_the_same_pass_fills(engines, target, head):
    engine, shared = engines(), prompt(2 * BLOCK, seed=1)
    answers = [engine.add(shared + prompt(length), 8) for length in (3, 1)]
    assert passes_of_one_step(engine) == 1
    engine.drain()
    assert answers[1].cached == 2 * BLOCK
    assert_greedy(target, answers)
    assert_drafts(head, answers)


def test_a_cache_hit_and_a_full_chunk_take_one_pass(engines, target, head):
    engine, shared = engines(**TIGHT), prompt(2 * BLOCK, seed=2)
    engine.run([[*shared, 5]], 1)
    answer = engine.add(shared + prompt(TIGHT["max_num_batched_tokens"]), 8)
    assert passes_of_one_step(engine) == 1
    engine.drain()
    assert answer.cached == 2 * BLOCK
    assert_greedy(target, [answer])
    assert_drafts(head, [answer])


def test_options_stay_with_their_rows(engines):
    """The last chunk stops short of its prompt's end, so its penalties must count no token."""
    engine = engines(**TIGHT)
    requests = [
        (prompt(7), {"temperature": 1, "seed": 1, "top_k": 5}),
        (prompt(9), {"prompt_logprobs": 1}),
        (prompt(40), {"frequency_penalty": -2, "logprobs": 1, "prompt_logprobs": 1}),
    ]
    together = [engine.add(tokens, 8, **options) for tokens, options in requests]
    assert passes_of_one_step(engine) == 1
    slot = next(r.slot for r in engine.runner.requests.values() if r.num_prompt_tokens == 40)
    assert not engine.runner.sampler.processors.counts[slot].any()
    engine.drain()
    for (tokens, options), batched in zip(requests, together, strict=True):
        engine.llm.reset_prefix_cache()
        [alone] = engine.run([tokens], 8, **options)
        assert batched.tokens == alone.tokens
        if "prompt_logprobs" in options:
            assert prompt_scores(batched) == pytest.approx(prompt_scores(alone), abs=1e-3)


def prompt_scores(answer):
    scored = zip(answer.prompt[1:], answer.output.prompt_logprobs[1:], strict=True)
    return [scores[token].logprob for token, scores in scored]
