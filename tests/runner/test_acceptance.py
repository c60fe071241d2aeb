"""Drafts and acceptance equal a cache-free reference.

A wrong hand-over from target to drafter leaves the text right, so only these tests can see one.
"""

import pytest

from hpu_specdec.config.limits import MAX_DEPTH
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import also_lazy, marked, not_on_sim, wide, wide_on_sim
from tests.support.edges import EDGES, TIGHT
from tests.support.engine import BLOCK, Engine, assert_drafts, prompt, speculation

PROMPTS = [prompt(n) for n in (1, 14, 33, 60)]


@not_on_sim
def test_the_tiny_head_is_right_about_half_the_time(engines):
    bursts = [n for answer in engines().run(PROMPTS, 60) for n in answer.bursts[1:-1]]
    assert 0.3 < sum(n > 1 for n in bursts) / len(bursts) < 0.75
    assert set(bursts) == {1, 2, 3, 4}


@pytest.mark.wide
@pytest.mark.parametrize("k", [1, MAX_DEPTH])
def test_counts_for_the_least_and_the_largest_k(engines, head, target, k):
    answers = engines(k, max_num_seqs=2).run(PROMPTS, 30)
    assert_greedy(target, answers)
    assert_drafts(head, answers)
    for answer in answers:
        assert answer.bursts == head.bursts(answer, k)
        assert {len(verify.drafts) for verify in answer.verifies} == {k}


@pytest.mark.parametrize("edge", EDGES)
def test_text_and_drafts_at_the_edges(tight, head, target, edge):
    answers = edge(tight)
    assert_greedy(target, answers)
    assert_drafts(head, answers)


@pytest.mark.parametrize("chunk", [1, 7, 16, 17, 59, 0])
@not_on_sim
def test_counts_do_not_depend_on_chunking(engines, head, chunk, monkeypatch):
    engine = engines()
    answer = engine.add(prompt(60), 40)
    with monkeypatch.context() as patch:
        patch.setattr(engine.scheduler.scheduler_config, "long_prefill_token_threshold", chunk)
        engine.step(60 // chunk if chunk else 0)
    engine.drain()
    assert answer.bursts == head.bursts(answer, 3)
    assert_drafts(head, [answer])


@also_lazy
def test_counts_do_not_depend_on_the_prefix_cache(engines, head):
    engine = engines()
    cold, warm = (engine.run([prompt(70)], 40)[0] for _ in range(2))
    assert (cold.cached, warm.cached) == (0, 64)
    assert cold.bursts == warm.bursts == head.bursts(cold, 3)


def test_a_block_is_shared_by_prompts_that_part_right_after_it(engines, head):
    engine, stem = engines(), prompt(BLOCK)
    answers = [engine.run([stem + prompt(n, seed)], 20)[0] for seed in (1, 2) for n in (1, 20, 20)]
    assert [answer.cached // BLOCK for answer in answers] == [0, 1, 2, 1, 1, 2]
    assert_drafts(head, answers)


@also_lazy
def test_a_hit_never_writes_the_blocks_that_it_shares(engines):
    engine, tokens = engines(), prompt(BLOCK + 1)
    engine.add(tokens, 40)
    engine.step()
    shared = engine.runner.requests[engine.scheduler.running[0].request_id].block_ids[0]

    def contents():
        return [
            cache.unflatten(0, (layer.spec.num_kv_heads, -1, BLOCK))[:, shared].tolist()
            for layer in engine.runner.attention.values()
            for cache in layer.caches
        ]

    before = contents()
    assert engine.run([tokens], 4)[0].cached == BLOCK
    assert contents() == before


@pytest.mark.parametrize("asynchronous", [True, *marked(wide, False)])
@not_on_sim
def test_rows_with_different_numbers_of_drafts(engines, head, target, asynchronous):
    """Eight rows want 32 tokens and get 13 or 14, so some are cut short and some sit steps out."""
    answers = []
    for budget in (13, 14):
        engine = engines(max_num_batched_tokens=budget, async_scheduling=asynchronous)
        answers += engine.run([prompt(1, n) for n in range(8)] + [prompt(40)], 20)
    assert {0, 1, 3} <= {len(verify.drafts) for answer in answers for verify in answer.verifies}
    assert_greedy(target, answers)
    assert_drafts(head, answers)
    for answer in answers:
        tokens = answer.prompt + answer.tokens
        for (known, drafts), burst in zip(answer.verifies, answer.bursts[1:-1], strict=False):
            right = [draft == token for draft, token in zip(drafts, tokens[known:], strict=False)]
            assert burst == 1 + [*right, False].index(False)


@wide_on_sim
def test_drafting_recovers_after_steps_without_drafts(target, head, head_folder):
    table = [(1, 1, 3), (2, 2, 1), (3, 8, 0)]
    config = speculation(head_folder, num_speculative_tokens_per_batch_size=table)
    engine = Engine(target, config, **TIGHT)
    answers = [engine.add(prompt(5, n), limit) for n, limit in enumerate((60, 25, 12))]
    engine.drain()
    counts = [len(verify.drafts) for verify in answers[0].verifies]
    assert counts == sorted(counts) and set(counts) == {1, 3}
    # Fewer drafts make a narrower pass, and with none the drafter only ingests.
    assert [width.num_nodes for width in engine.runner.widths] == [1, 2, 4]
    assert answers[0].bursts[:12] == [1] * 12
    assert_greedy(target, answers)
    assert_drafts(head, answers)
