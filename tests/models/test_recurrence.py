"""A recurrent target: undoing a rejected draft in its state, and snapshots of that state."""

from collections import OrderedDict

import pytest
import torch
from vllm import SamplingParams

from hpu_specdec.devices import device_class
from tests.support import edges
from tests.support.checkpoints.drafters import NextN
from tests.support.checkpoints.families import add_nextn, save_qwen3_5
from tests.support.checkpoints.pairs import Pair
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import not_on_sim, wide_on_sim
from tests.support.engine import BLOCK, Answer, assert_drafts, prompt
from tests.support.learning import settings


@pytest.fixture(scope="module")
def pair(pairs):
    return pairs("qwen3_5+mtp")


@pytest.fixture(scope="module")
def engine(pair):
    return pair.engine(enforce_eager=True, max_num_seqs=3)


def test_the_text_is_wrong_without_rollback(pair, engine, monkeypatch):
    """A prompt of two chunks of the rule, and so the same text that is right with it."""
    assert_greedy(pair.target, engine.run([prompt(90)], 24))
    commit_state = engine.runner.target.commit_state
    monkeypatch.setattr(
        engine.runner.target,
        "commit_state",
        lambda r, _, w: commit_state(r, r.query_lens.clone(), w),
    )
    with pytest.raises(AssertionError):
        assert_greedy(pair.target, engine.run([prompt(90)], 24))


def test_a_slot_keeps_nothing_of_the_request_before(pair, engine):
    with torch.inference_mode():
        for table in engine.runner.target.written_tensors():
            table.fill_(torch.nan if table.is_floating_point() else 2)
    assert_greedy(pair.target, engine.run([prompt(n) for n in (1, 2, 20)], 8))


def test_a_reset_under_running_requests(pair, engine):
    answers = [engine.add(prompt(n), 20) for n in (5, 9)]
    engine.step(4)
    assert engine.llm.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    assert_greedy(pair.target, answers)


@pytest.mark.parametrize("k", range(9))
@not_on_sim
def test_every_k(pair, k):
    engine = pair.engine(k, enforce_eager=True, max_num_seqs=2, async_scheduling=k % 2 == 0)
    answers = engine.run([prompt(2), prompt(21)], 14)
    assert_greedy(pair.target, answers)
    if k:
        assert_drafts(pair.reference, answers, every=2)
        assert answers[0].bursts == pair.reference.bursts(answers[0], k)


@not_on_sim
def test_a_tied_embedding_serves_the_head_too(tmp_path):
    reference = NextN(save_qwen3_5(tmp_path, tied=True))
    add_nextn(tmp_path, reference)
    answers = Pair(tmp_path, None, "mtp", reference).engine(enforce_eager=True).run([prompt(9)], 9)
    assert_greedy(tmp_path, answers)
    assert_drafts(reference, answers)


@wide_on_sim
def test_the_width_may_change_between_steps(pair):
    table = {"num_speculative_tokens_per_batch_size": [(1, 1, 3), (2, 2, 0), (3, 8, 1)]}
    engine = pair.engine(speculative=table, enforce_eager=True)
    answers = [engine.add(prompt(5, n), limit) for n, limit in enumerate((40, 20, 8))]
    engine.drain()
    assert {len(verify.drafts) for verify in answers[0].verifies} == {1, 3}
    assert_greedy(pair.target, answers)


@not_on_sim
def test_more_slots_than_fit_are_refused_with_a_number(pair, monkeypatch):
    monkeypatch.setattr(device_class(), "free_memory", lambda _: 100_000)
    with pytest.raises(ValueError, match="8 do not fit beside a KV cache; set --max-num-seqs 5"):
        pair.engine(0)


@pytest.mark.parametrize("has_snapshots", [False, True])
@wide_on_sim
def test_streamed_input_goes_on_from_the_right_state(pair, engine, caching, has_snapshots):
    engine = caching if has_snapshots else engine
    core, pieces = engine.llm.llm_engine.engine_core, [(prompt(28), 7), (prompt(3), 6)]
    for tokens, limit in pieces:
        rendered = engine.llm.renderer.render_cmpl([{"prompt_token_ids": list(tokens)}])[0]
        params = SamplingParams(temperature=0, max_tokens=limit, ignore_eos=True)
        inputs = engine.llm.llm_engine.input_processor.process_inputs
        core.add_request(inputs("session", rendered, params, ("generate",), resumable=True))
    reply = [t for _ in range(30) for out in core.get_output().outputs for t in out.new_token_ids]
    core.abort_requests(["session"])
    assert len(reply) >= 12
    assert_greedy(pair.target, [Answer("", prompt(28) + reply[:6] + prompt(3), reply[7:])])


@pytest.fixture(scope="module")
def caching(pair):
    options = {"enable_prefix_caching": True, "max_num_seqs": 6, **edges.TIGHT}
    return pair.engine(enforce_eager=True, **options)


def test_a_second_turn_starts_from_a_snapshot(pair, engine, caching):
    [first] = caching.run([prompt(70)], 12)
    # A chat template leaves the last few tokens of a prompt out of the next turn.
    turn = first.prompt[:-4] + first.tokens + prompt(9)
    [second], [uncached] = caching.run([turn], 20), engine.run([turn], 20)
    assert (first.cached, uncached.cached) == (0, 0) and second.cached >= 70 - 2 * BLOCK
    assert second.tokens == uncached.tokens and second.bursts[-5:] == uncached.bursts[-5:]
    assert_greedy(pair.target, [first, second])
    assert_drafts(pair.reference, [second])


def test_a_shared_start_gets_a_snapshot_once_two_prompts_have_had_it(pair, caching):
    shared = prompt(2 * BLOCK + 3, seed=1)
    answers = [caching.run([shared + prompt(30, seed)], 6)[0] for seed in range(3)]
    assert [answer.cached for answer in answers] == [0, 0, 2 * BLOCK]
    assert_greedy(pair.target, answers)


@wide_on_sim
def test_snapshots_under_preemption_and_with_room_for_two(pair, caching, monkeypatch):
    monkeypatch.setattr(caching.scheduler.snapshots, "_snapshots", OrderedDict())
    monkeypatch.setattr(caching.scheduler.snapshots, "_unused", [1, 2])
    monkeypatch.setattr(edges, "prompt", lambda length, seed: prompt(length + 6, seed))
    answers = edges.preemption(caching)
    prompts = [prompt(30, seed) for seed in (0, 1, 0, 2, 0, 1)]
    in_turn = [caching.run([tokens], 4)[0] for tokens in prompts]
    assert [bool(answer.cached) for answer in in_turn] == [False, False, True, False, True, False]
    assert_greedy(pair.target, answers + in_turn)
    assert_drafts(pair.reference, answers, every=4)


@not_on_sim
def test_snapshots_keep_to_their_budget(pair):
    budget = {"enable_prefix_caching": True, **settings(snapshot_mb=1)}
    size = sum(
        table.nbytes for table in pair.engine(0, **budget).runner.snapshots._tables.buffers()
    )
    assert 0.98 * 2**20 < size <= 2**20
