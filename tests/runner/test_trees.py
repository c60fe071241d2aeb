"""A tree gives the text of plain decoding, in fewer steps than a chain."""

import pytest
import torch

from hpu_specdec.config.limits import MAX_DEPTH
from hpu_specdec.config.widths import DraftPlan, verify_widths
from tests.support import edges
from tests.support.checkpoints.architectures import WINDOW
from tests.support.checkpoints.block_heads import make_block_head
from tests.support.checkpoints.models import make_head, save_head, save_target
from tests.support.checkpoints.reference import assert_greedy, load_target
from tests.support.devices import (
    DEVICE,
    also_lazy,
    marked,
    not_on_sim,
    wide,
    wide_on_sim,
)
from tests.support.dynamo import without_dynamo
from tests.support.engine import Engine, force_plans, prompt, speculation
from tests.support.learning import assert_captured, take_samples
from tests.support.operators import per_steady_step
from tests.support.options import assert_follows
from tests.support.trees import assert_longest_paths, assert_trees, paths_of, with_trees
from tests.support.workloads import VARIANTS, WORDS

pytestmark = wide_on_sim
NODES = 12
# One bucket for decodes of several rows, since every graph costs seconds to compile.
BUCKETS = {"DECODE_BLOCK_BUCKET_MIN": "64", "DECODE_BS_BUCKET_STEP": "8"}


def beam_width(engine):
    return verify_widths(engine.core.vllm_config)[-1].beam_width


@pytest.fixture(scope="module")
def engine(target, head_folder):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in BUCKETS.items():
            patch.setenv(f"VLLM_{name}", value)
        options = edges.TIGHT | with_trees(NODES)
        return Engine(target, speculation(head_folder, 4), warm=True, **options)


@also_lazy
def test_the_best_nodes_and_the_longest_path(engine, target, head):
    answers = engine.run([prompt(11), prompt(40)], 40) + engine.run([prompt(3)], 30)
    assert_greedy(target, answers)
    assert_trees(head, answers, beam_width(engine), every=3)
    assert assert_longest_paths(answers) > 5
    assert {len(verify.drafts) for verify in answers[0].verifies} == {NODES - 1}
    steps = sum(len(answer.bursts) for answer in answers)
    assert steps < 0.9 * sum(len(head.bursts(answer, 4)) for answer in answers)


@pytest.mark.parametrize("edge", edges.EDGES)
def test_edges(engine, target, head, edge):
    answers = edge(engine)
    assert_greedy(target, answers)
    assert_trees(head, answers[:3], beam_width(engine), every=8)


def test_options_follow_a_nodes_ancestors(engine, target):
    prompts = [prompt(20 + n) for n in range(6)]
    free = [answer.tokens for answer in engine.run(prompts, 30)]

    def words(tokens, length):
        return [" ".join(f"w{t}" for t in tokens[n : n + length]) for n in range(0, 25, 3)]

    options = [
        {"frequency_penalty": 1.5},
        {"presence_penalty": -2.0, "repetition_penalty": 1.3},
        {"bad_words": words(free[2], 2)},
        {"bad_words": words(free[3], 4) + words(free[3][1:], 3)[4:]},
        {"min_tokens": 14, "stop_token_ids": free[4][1:30:2]},
        {"temperature": 1.0, "seed": 3, "top_k": 12, "top_p": 0.9, "repetition_penalty": 1.5},
    ]
    answers = [
        engine.add(tokens, 30, logprobs=2, **own)
        for tokens, own in zip(prompts, options, strict=True)
    ]
    engine.drain()
    for answer, own, unchanged in zip(answers, options, free, strict=True):
        assert_follows(target, answer, own)
        assert answer.tokens != unchanged[: len(answer.tokens)], f"{own} change nothing here"
        logits = load_target(str(target))(torch.tensor([answer.prompt + answer.tokens])).logits
        expected = logits[0, len(answer.prompt) - 1 :].log_softmax(1)
        for found, row in zip(answer.output.outputs[0].logprobs, expected, strict=False):
            assert [each.logprob for each in found.values()] == pytest.approx(
                row[list(found)].tolist(), abs=1e-3
            )


def test_a_grammar_gets_a_chain_beside_a_tree(engine, target):
    # After a word of one digit, which starts the pattern too, no token could go on.
    options = {"structured_outputs": WORDS, "allowed_token_ids": [*range(10, 100)]}
    bound = engine.add(prompt(9), 30, **options)
    free = engine.add(prompt(8), 30)
    engine.drain()
    assert_greedy(target, [free])
    assert_follows(target, bound, {"allowed_token_ids": range(10, 90)})
    assert all(parents == list(range(len(parents))) for _, parents in bound.trees)
    assert max(bound.bursts) > 1 and assert_longest_paths([free])
    # Alone it has the dense kernel, and its padding lies deeper than any draft.
    assert engine.run([prompt(9)], 30, **options)[0].tokens == bound.tokens


def test_one_read_and_one_upload_a_step(engine):
    assert per_steady_step(engine, 2, steps=3) == (1, 1)


@also_lazy
def test_nothing_has_compiled(engine):
    for seed, variant in enumerate(VARIANTS):
        engine.add(prompt(20, seed), 6, **variant)
    engine.drain()
    assert engine.stats["captures_after_warmup"] == engine.stats["compilations_after_warmup"] == 0


@pytest.mark.parametrize(
    ("nodes", "depth", "asynchronous"),
    [
        pytest.param(2, 7, True, marks=not_on_sim),
        pytest.param(5, 7, False, marks=not_on_sim),
        (64, 7, True),
    ],
)
@wide
def test_other_sizes_at_every_edge(target, head_folder, nodes, depth, asynchronous):
    config = speculation(head_folder, depth, draft_sample_method="probabilistic")
    options = edges.TIGHT | with_trees(nodes) | {"async_scheduling": asynchronous}
    engine = Engine(target, config, **options)
    for edge in (every_edge := edges.EDGES[2::3] if DEVICE == "sim" else edges.EDGES):
        assert_greedy(target, edge(engine))
    seeded = {"temperature": 1.0, "seed": 5}
    engine.add = lambda *args, add=engine.add, **own: add(*args, **seeded | own)
    for edge in every_edge:
        for answer in (answers := edge(engine)):
            assert_follows(target, answer, seeded)
    assert max(len(verify.drafts) for verify in answers[0].verifies) == nodes - 1
    assert max(burst for answer in answers for burst in answer.bursts) > 1


@not_on_sim
def test_windows_count_positions_and_not_places(tmp_path):
    target = save_target(tmp_path / "target", "mistral", num_hidden_layers=3, sliding_window=WINDOW)
    head = make_head(target, "eagle")
    config = speculation(save_head(head, tmp_path / "head"), method="eagle")
    engine = Engine(target, config, enforce_eager=True, **with_trees(40))
    answers = engine.run([prompt(50), prompt(9)], 30) + engine.run([prompt(30)], 20)
    assert_greedy(target, answers)
    assert assert_longest_paths(answers)


@not_on_sim
@pytest.mark.parametrize("name", ["dspark", *marked(wide, "dflash", "dflash2")])
def test_block_heads_make_trees(tmp_path, name):
    head = make_block_head(save_target(tmp_path / "target", num_hidden_layers=4), name)
    config = speculation(head.save(tmp_path / "head"), 3, head.method)
    engine = Engine(head.target, config, enforce_eager=True, **with_trees(7))
    answers = engine.run([prompt(11), prompt(40)], 40)
    assert_greedy(head.target, answers)
    assert_trees(head, answers, beam_width(engine), every=3)
    assert assert_longest_paths(answers)


@not_on_sim
@wide
def test_a_recurrent_target_gets_chains(pairs):
    pair = pairs("qwen3_5+mtp")
    engine = pair.engine(MAX_DEPTH, enforce_eager=True, **with_trees(10))
    answers = engine.run([prompt(11), prompt(20)], 12)
    assert_greedy(pair.target, answers)
    assert answers[0].bursts == pair.reference.bursts(answers[0], MAX_DEPTH)


@not_on_sim
@wide
def test_nextn_makes_trees(pairs, monkeypatch):
    """Its only targets are recurrent and cannot verify one, so this looks at the first alone."""
    monkeypatch.setattr("hpu_specdec.config.widths.tree_nodes", lambda _: 10)
    pair = pairs("qwen3_5+mtp")
    engine = pair.engine(enforce_eager=True)
    answers = engine.run([prompt(11), prompt(40)], 2)
    assert_trees(pair.reference, answers, beam_width(engine), every=99)


def test_lookup_adds_a_branch_and_the_recorder_sees_the_path(target, head_folder, tmp_path):
    ours = with_trees(8, lookup=True, spool=tmp_path)
    engine = Engine(target, speculation(head_folder), **ours)
    answers = engine.run([prompt(6) * 4, prompt(9)], 50)
    assert_greedy(target, answers)
    assert_captured(target, take_samples(engine, tmp_path), answers)
    assert assert_longest_paths(answers)
    branches = 0
    for answer in answers:
        text = answer.prompt + answer.tokens
        for (known, drafts), (_, parents) in zip(answer.verifies, answer.trees, strict=True):
            paths = paths_of(drafts, parents)
            assert len(set(paths)) == len(paths), "a branch repeats the head's nodes"
            ends = [n for n in range(3, known - 3) if text[n - 3 : n] == text[known - 3 : known]]
            if len(ends) == 1:
                assert tuple(text[ends[0] : ends[0] + 3]) in paths
                branches += 1
    assert branches > 3
    # A pass in which a grammar has fixed every draft has the graphs of any other.
    engine.run([prompt(9)], 8)
    before = engine.stats["graphs_by_family"]["inputs"]
    engine.run([prompt(9)], 8, structured_outputs=WORDS)
    assert engine.stats["graphs_by_family"]["inputs"] == before


@not_on_sim
def test_a_shallower_plan_has_fewer_nodes(target, head_folder):
    ours = with_trees(16, adaptive=True)
    engine = Engine(target, speculation(head_folder, 4), enforce_eager=True, **ours)
    assert [width.num_nodes for width in engine.runner.widths] == [1, 2, 16]
    force_plans(engine, *(DraftPlan(k, ("eagle3",)) for k in (4, 0, 1, 2)))
    answers = engine.run([prompt(5), prompt(9)], 40)
    assert_greedy(target, answers)
    assert [1 + len(verify.drafts) for verify in answers[0].verifies[:3]] == [16, 2, 16]


@wide
@also_lazy
def test_an_fp8_cache(target, head_folder):
    with without_dynamo():
        plain = Engine(target, kv_cache_dtype="fp8").run([prompt(20), prompt(7)], 30)
        engine = Engine(target, speculation(head_folder), kv_cache_dtype="fp8", **with_trees(9))
    answers = engine.run([prompt(20), prompt(7)], 30)
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in plain]
    assert assert_longest_paths(answers)
