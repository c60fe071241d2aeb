"""Block heads draft what their cache-free reference drafts, under all that the engine can do."""

from dataclasses import replace

import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams

from tests.support import edges
from tests.support.checkpoints.block_heads import HEADS, make_block_head
from tests.support.checkpoints.fp8 import FORMATS, change_config, fp8_layers, save_fp8
from tests.support.checkpoints.models import save_target
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import (
    also_lazy,
    not_on_sim,
    on_sim,
    when_compiling,
    wide,
    wide_on_sim,
)
from tests.support.engine import Engine, assert_drafts, prompt, speculation
from tests.support.learning import settings
from tests.support.operators import per_steady_step

SMALL = {"enforce_eager": True, "max_num_seqs": 2}
# Few buckets, since every graph costs time. A decode of one row has another attention than these.
BUCKETS = {"DECODE_BLOCK": 64, "DECODE_BS": 8, "PROMPT_QUERY": 32, "PROMPT_CTX": 8}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("shallow"), num_hidden_layers=4)


def serve(head, folder, k=3, speculative=None, **options):
    config = speculation(head.save(folder), k, head.method, **speculative or {})
    return Engine(head.target, config, **options)


def assert_right_and_wrong(answers):
    bursts = [burst for answer in answers for burst in answer.bursts[1:-1]]
    assert min(bursts) == 1 and max(bursts) > 2


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("dflash", marks=[wide, not_on_sim]),
        pytest.param("dspark", marks=wide),
        pytest.param("dflash2", marks=also_lazy),
    ],
)
def served(request, target, tmp_path_factory):
    head = make_block_head(target, request.param)
    with pytest.MonkeyPatch.context() as patch:
        for name, size in BUCKETS.items():
            patch.setenv(f"VLLM_{name}_BUCKET_MIN", str(size))
        engine = serve(head, tmp_path_factory.mktemp("head"), warm=True, **edges.TIGHT)
    engine.fallbacks_before = engine.stats["cpu_fallbacks"]  # They are the whole process's.
    return head, engine


@pytest.mark.parametrize(
    "edge",
    [
        edge
        if edge in (edges.chunked_prompts, edges.cache_hits, edges.preemption)
        else pytest.param(edge, marks=[wide, not_on_sim])
        for edge in edges.EDGES
    ],
)
def test_every_draft_at_the_edges(served, edge):
    head, engine = served
    answers = edge(engine)
    assert_greedy(head.target, answers)
    assert_drafts(head, answers)


def test_acceptance_is_the_references(served):
    head, engine = served
    answers = engine.run([prompt(11), prompt(4)], 30)
    assert [answer.bursts for answer in answers] == [head.bursts(a, 3) for a in answers]
    assert_right_and_wrong(answers)


@on_sim
@when_compiling
def test_a_step_is_few_launches(served, monkeypatch):
    _, engine = served
    keys = ("launches", "host_reads", "uploads")
    launches, *transfers = per_steady_step(engine, 3, keys, steps=2)
    assert transfers == [1, 1]
    # Here each of the target's 4 layers is a region, and on a card 32 layers make as many.
    assert launches <= 14


def test_nothing_has_compiled(served):
    _, engine = served
    stats = engine.stats
    assert stats["captures_after_warmup"] == stats["compilations_after_warmup"] == 0
    assert stats["cpu_fallbacks"] == engine.fallbacks_before


YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "attention_factor": 1.5}
YARN = tuple((YARN | {"original_max_position_embeddings": 128}).items())
LAYOUTS = {
    "speculators dspark": HEADS["speculators dspark"],
    "speculators dflash": {"publisher": "speculators", "windows": (5, None), "rope": YARN},
    "speculators dflash2": {
        "publisher": "speculators",
        "windows": (5, 5),
        "causal": False,
        "taps": 2,
    },
    "DeepSpec dflash": HEADS["dspark"] | {"markov": None, "layer_outputs": (-1, 1, 3)},
    "a window within the block": HEADS["dflash2"] | {"windows": (3, None), "taps": 3},
    "scaled": HEADS["dflash2"] | {"scales": (3.0, 0.3, 2.0), "bias": True},
    "causal": {"publisher": "z-lab", "causal": True, "rope": YARN, "block": 17},
}
COMBINED = ("speculators dflash", "speculators dflash2")  # Others have each of their parts.


@not_on_sim
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[wide] * (name in COMBINED)) for name in LAYOUTS]
)
def test_a_whole_block_of_each_layout(target, tmp_path, name):
    head = make_block_head(target, steps=0, **LAYOUTS[name])
    engine = serve(head, tmp_path, head.block - (not head.anchor_first), **SMALL)
    assert_drafts(head, engine.run([prompt(40), prompt(1)], 6) + engine.run([prompt(30)], 6))


@not_on_sim
@wide
def test_a_shared_lm_head_is_without_the_targets_scale(tmp_path):
    target = save_target(tmp_path / "t", num_hidden_layers=4, logit_scale=0.1)
    head = make_block_head(target, "dflash2", steps=0)
    assert_drafts(head, serve(head, tmp_path / "head", **SMALL).run([prompt(9)], 8))


@not_on_sim
@pytest.mark.parametrize("name", ["dflash2", pytest.param("speculators dspark", marks=wide)])
def test_drafts_under_the_targets_noise(target, tmp_path, name):
    from hpu_specdec.ops.sample.noise import gumbel

    head, noisy = make_block_head(target, name), {"draft_sample_method": "probabilistic"}
    engine = serve(head, tmp_path, speculative=noisy, **SMALL)
    answer = engine.add(prompt(9), 24, temperature=0.9, seed=5)
    engine.step(2)
    [seeds] = [row for row in engine.runner.tables.seeds if row.any()]
    engine.drain()

    def noise(position):
        ids = torch.arange(100, dtype=torch.int32)
        return 0.9 * gumbel(seeds[None], torch.tensor([position], dtype=torch.int32), ids)[0]

    tokens = answer.prompt + answer.tokens
    noisy, plain = head.drafter(tokens, noise), head.drafter(tokens)
    verifies = [(known, drafts) for known, drafts in answer.verifies if known < len(tokens)]
    assert all(drafts == noisy(known, len(drafts)) for known, drafts in verifies)
    assert any(drafts != plain(known, len(drafts)) for known, drafts in verifies)


@not_on_sim
@wide
@pytest.mark.parametrize("is_async", [True, False])
def test_grammars_lookup_and_adaptive_k_keep_the_text(target, letters, tmp_path, is_async):
    head, options = make_block_head(target, "dspark"), SMALL | {"tokenizer": str(letters)}
    grammar = StructuredOutputsParams(regex="[!-~]{30}")

    def run(engine):
        answers = [engine.add(prompt(9), 24, structured_outputs=grammar, ignore_eos=False)]
        answers += engine.run([prompt(4) * 5], 24, temperature=0.5, seed=1)
        return answers

    expected = [answer.tokens for answer in run(Engine(target, **options))]
    for ours in ({}, {"lookup": True}, {"adaptive": True}):
        engine = serve(head, tmp_path, async_scheduling=is_async, **options, **settings(**ours))
        answers = run(engine)
        assert [answer.tokens for answer in answers] == expected
        if not ours:  # Lookup has drafts of its own, and adaptive k may find that none pay.
            assert max(answers[0].bursts) > 1
            assert_drafts(head, answers[1:])


@not_on_sim
def test_fewer_drafts_for_a_larger_batch(target, tmp_path):
    """A step without drafts must still fill the head's cache."""
    head, table = make_block_head(target, "dspark"), [(1, 1, 3), (2, 2, 1), (3, 3, 0)]
    speculative = {"num_speculative_tokens_per_batch_size": table}
    engine = serve(head, tmp_path, speculative=speculative, enforce_eager=True, max_num_seqs=3)
    answers = [engine.add(prompt(9, seed), limit) for seed, limit in enumerate([5, 12, 30])]
    engine.drain()
    assert_drafts(head, answers)
    assert answers[2].bursts[:4] == [1] * 4
    assert {1, 3} <= {len(drafts) for _, drafts in answers[2].verifies}


@not_on_sim
@wide
def test_a_recurrent_target(pairs, tmp_path):
    head = make_block_head(pairs("qwen3_5+mtp").target, "dflash2")
    options = {"language_model_only": True, "enable_prefix_caching": True, "enforce_eager": True}
    engine = serve(head, tmp_path, **options, **edges.TIGHT)
    [first] = engine.run([prompt(45)], 20)
    [second] = engine.run([first.prompt + first.tokens + prompt(3)], 8)
    answers = [first, second, *edges.preemption(engine)]
    assert second.cached >= 32
    assert_greedy(head.target, answers)
    assert_drafts(head, answers)
    assert_right_and_wrong(answers)


@not_on_sim
@wide
def test_an_fp8_head_drafts_as_its_twin_does(target, tmp_path):
    from safetensors.torch import load_file

    head = make_block_head(target, "dspark")
    covered = r"(_proj|fc|lm_head|markov_w2)\.weight$"
    checkpoint, twin = save_fp8(head.save(tmp_path / "a"), tmp_path, "compressed dynamic", covered)
    change_config(checkpoint, quantization_config=FORMATS["compressed dynamic"][2] | {"ignore": []})
    engine = Engine(target, speculation(checkpoint, 3, "dspark"), **SMALL)
    assert len(fp8_layers(engine.runner.drafter.head)) == 2 * 7 + 4
    twin = replace(head, tensors=load_file(twin / "model.safetensors"))
    assert_drafts(twin, engine.run([prompt(20), prompt(3)]))


@not_on_sim
@wide
def test_only_the_context_is_rounded_in_an_fp8_cache(target, tmp_path):
    head = make_block_head(target, "dflash", steps=0, cache_dtype=torch.float8_e4m3fn)
    engine = serve(head, tmp_path, speculative={"kv_cache_dtype": "fp8"}, **SMALL)
    assert_drafts(head, engine.run([prompt(20), prompt(3)], 12) + engine.run([prompt(30)], 6))


@wide
def test_the_target_the_head_and_the_caches_in_fp8_together(target, tmp_path):
    """Too much is rounded for exact drafts, which the two tests above have for each part."""
    head = make_block_head(target, "dflash2")
    options = {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"}
    engine = serve(head, tmp_path, speculative={"quantization": "fp8"}, max_num_seqs=2, **options)
    answers = engine.run([prompt(20), prompt(3)], 30)
    assert all(cache.keys.itemsize == 1 for cache in engine.runner.drafter.attention.values())
    firsts = [
        drafts[:1] == reference(known, 1)
        for answer in answers
        for reference in [head.drafter(answer.prompt + answer.tokens)]
        for known, drafts in answer.verifies[:-1]
    ]
    assert sum(firsts) > 0.7 * len(firsts)


@wide_on_sim
def test_hot_swap(target, tmp_path):
    old = make_block_head(target, "dflash")
    noise = torch.Generator().manual_seed(0)
    tensors = {n: t * (1 + torch.randn(t.shape, generator=noise)) for n, t in old.tensors.items()}
    new = replace(old, tensors=tensors)
    engine = serve(old, tmp_path / "old", max_num_seqs=1, max_model_len=32)

    def load(head, name):
        folder = str(head.save(tmp_path / name))
        return str(engine.llm.collective_rpc("hpu_specdec_load_draft", args=(folder,)))

    without = {name: t for name, t in tensors.items() if name != "mask_embedding"}
    assert "has a mask_embedding.pt" in load(replace(new, tensors=without), "a")
    assert "(1, 2) for aux_layer_ids" in load(replace(new, layer_outputs=(0, 1)), "b")
    assert_drafts(old, engine.run([prompt(9)], 6))
    graphs = engine.stats["graphs"]
    load(new, "new")
    assert_drafts(new, engine.run([prompt(9, seed=1)], 6))
    assert engine.stats["swaps"] == 1 and engine.stats["graphs"] == graphs
