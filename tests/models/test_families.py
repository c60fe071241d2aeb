"""Recurrent and mixture-of-experts targets, with NextN, EAGLE-3 and a draft model."""

import pytest
import torch

from tests.support import edges
from tests.support.checkpoints.pairs import for_this_device
from tests.support.checkpoints.reference import assert_greedy, load_target
from tests.support.devices import DEVICE, marked, not_on_sim, wide, wide_on_sim
from tests.support.engine import assert_drafts, prompt
from tests.support.operators import gathered_blocks, per_steady_step

pytestmark = wide_on_sim

# One bucket for decodes of several rows, since every graph costs seconds to compile.
BUCKETS = {"DECODE_BLOCK_BUCKET_MIN": "64", "DECODE_BS_BUCKET_MIN": "8"}
# Between them, each list has a recurrent target, experts, and the three drafters.
ON_THE_CPU = ["qwen3_5+mtp", "deepseek_v3+mtp", "qwen3_moe+eagle3", "llama+draft_model"]
ON_SIM = [
    "qwen3_5_moe+mtp",
    "deepseek_v3+mtp",
    "mixtral+eagle3",
    "llama+draft_model",
]
HARDEST_EDGES = [
    edges.short_prompts,
    edges.chunked_prompts,
    edges.preemption,
    edges.to_max_model_len,
]


@pytest.fixture(scope="module", params=for_this_device(ON_THE_CPU, ON_SIM))
def warmed(request, pairs):
    pair = pairs(request.param)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in BUCKETS.items():
            patch.setenv(f"VLLM_{name}", value)
        engine = pair.engine(warm=True, enable_prefix_caching=True, **edges.TIGHT)
    return pair, engine


@pytest.fixture
def served(warmed):
    """Whatever a test does with the engine, nothing may compile, and no slot may stay in use."""
    before = warmed[1].stats
    yield warmed
    stats = warmed[1].stats
    assert stats["steps"] > before["steps"]
    assert stats["captures_after_warmup"] == 0 == stats["slots_in_use"]
    # These two count for the whole process.
    for key in ("compilations_after_warmup", "cpu_fallbacks"):
        assert stats[key] == before[key]


def test_tokens_equal_generate_and_counts_the_reference(served):
    pair, engine = served
    answers = engine.run([prompt(11), prompt(40)], 30)
    expected = load_target(str(pair.target)).generate(
        torch.tensor([prompt(11)]), do_sample=False, max_new_tokens=30, eos_token_id=None
    )[0, 11:]
    assert answers[0].tokens == expected.tolist()
    assert len(set(answers[0].tokens)) > 8, "a looping target would hide faults"
    bursts = [n for answer in answers for n in answer.bursts[1:-1]]
    assert sum(n > 1 for n in bursts) / len(bursts) > 0.1 and min(bursts) == 1
    assert_drafts(pair.reference, answers)
    assert [answer.bursts for answer in answers] == [pair.reference.bursts(a, 3) for a in answers]


@pytest.mark.parametrize("edge", [*HARDEST_EDGES, *marked([wide, not_on_sim], edges.cache_hits)])
def test_edges(served, edge):
    pair, engine = served
    answers = edge(engine)
    assert_greedy(pair.target, answers)
    assert_drafts(pair.reference, answers, every=4)


def test_a_seed_gives_the_same_text_whatever_is_drafted(served, monkeypatch):
    """Against the same engine held to no drafts. test_drafters compares with a plain one."""
    _, engine = served
    [drafted] = engine.run([prompt(9)], 24, temperature=0.5, seed=3)
    monkeypatch.setattr(engine.scheduler, "dynamic_sd_lookup", [0] * 9)
    [plain] = engine.run([prompt(9)], 24, temperature=0.5, seed=3)
    assert plain.tokens == drafted.tokens
    assert max(plain.bursts) == 1 < max(drafted.bursts)


def test_a_second_turn_reuses_the_first(served):
    pair, engine = served
    [first] = engine.run([prompt(45, seed=7)], 4)
    [second] = engine.run([first.prompt + first.tokens + prompt(3)], 8)
    assert second.cached >= 32
    assert_greedy(pair.target, [second])


def test_one_read_and_one_upload_a_step(served):
    _, engine = served
    assert per_steady_step(engine, 3, steps=3) == (1, 1)


@pytest.mark.skipif(DEVICE == "hpu", reason="a card does not show its operators")
def test_verify_gathers_each_block_once(served):
    _, engine = served
    assert gathered_blocks(engine, [17, 2, 3])[1] == 4
