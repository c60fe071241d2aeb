"""Invariant 11: a request whose numbers are not finite ends with an error, and harms no other."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints.lora import save_adapter
from tests.support.checkpoints.models import VOCAB
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import also_lazy, not_on_sim, wide, wide_on_sim
from tests.support.engine import BLOCK, Engine, prompt, speculation
from tests.support.streams import Client

EVERYTHING = {"temperature": 1, "top_p": 0.5, "frequency_penalty": 1, "logprobs": 1}


@contextmanager
def poisoned(engine, token, poison=torch.nan):
    """The token's embedding is the poison, as the input of the target and of its drafter."""
    embedding = engine.runner.target.model.model.embed_tokens.weight
    sound = embedding.cpu().clone()
    embedding.copy_(sound.index_fill(0, torch.tensor(token), poison))
    try:
        yield
    finally:
        embedding.copy_(sound)


def unspoken(answers):
    return max(set(range(VOCAB)) - {t for answer in answers for t in answer.prompt + answer.tokens})


def without(token, length):
    return [5 if each == token else each for each in prompt(length, seed=7)]


def assert_failed(answers, tokens=()):
    for answer in answers:
        assert (answer.finish_reason, answer.tokens) == ("error", list(tokens))
        assert "not finite" in answer.output.outputs[0].stop_reason


def cached_blocks(engine):
    return sum(bool(b.block_hash) for b in engine.scheduler.kv_cache_manager.block_pool.blocks)


@also_lazy
@pytest.mark.parametrize("poison", [torch.nan, pytest.param(torch.inf, marks=wide_on_sim)])
def test_it_harms_neither_its_neighbours_nor_those_who_get_its_blocks(tight, target, poison):
    others = [prompt(n) for n in (3, 9, 17)]
    rare, before = unspoken(tight.run(others, 20)), tight.stats
    with poisoned(tight, rare, poison):
        broken = [tight.add([5, rare] * n, 20, prompt_logprobs=1, **EVERYTHING) for n in (2, 20)]
        answers = tight.run(others, 20) + tight.run(others, 20)
    assert_greedy(target, answers)
    assert_failed(broken)
    assert tight.stats["requests_not_finite"] == before["requests_not_finite"] + 2
    assert tight.stats["slots_in_use"] == tight.scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("place", [0, 31, 40, 69])
def test_one_token_anywhere_in_a_chunked_prompt(tight, place):
    tokens = without(99, 70)
    tokens[place] = 99
    with poisoned(tight, 99):
        assert_failed(tight.run([tokens], 4))
    assert cached_blocks(tight) == 0


@not_on_sim
def test_a_failure_in_an_early_pass_of_a_step(target, monkeypatch):
    monkeypatch.setenv("VLLM_PROMPT_QUERY_BUCKET_MAX", "16")
    engine = Engine(target, enforce_eager=True)
    with poisoned(engine, 99):
        assert_failed(engine.run([[99, *without(99, 50)]], 4))


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"k": 0}, marks=not_on_sim), pytest.param({"tree": 8}, marks=not_on_sim)],
    ids=str,
)
def test_an_answer_ends_where_plain_decoding_would_fail(engines, options):
    """The poison may be a draft, accepted or not. As the last token it is never read."""
    tree = {"additional_config": {"hpu_specdec": {"tree_nodes": 8}}} if "tree" in options else {}
    engine = engines(options.get("k", 3), **tree)
    [sound] = engine.run([prompt(9)], 12)
    drafts = {draft for verify in sound.verifies for draft in verify.drafts}
    rejected = drafts - {*sound.prompt, *sound.tokens}
    assert rejected or not engine.k
    for token in sorted(rejected)[:3]:
        with poisoned(engine, token):
            assert engine.run([sound.prompt], 12)[0].tokens == sound.tokens
    for token in sorted({*sound.tokens[:7]} - {*sound.prompt}):
        length = sound.tokens.index(token) + 1
        with poisoned(engine, token):
            short, long = (engine.add(sound.prompt, n, logprobs=1) for n in (length, 12))
            engine.drain()
        assert (short.tokens, short.finish_reason) == (sound.tokens[:length], "length")
        assert_failed([long], sound.tokens[:length])


@pytest.mark.parametrize("is_aborted", [False, True])
def test_those_who_hit_its_blocks_before_the_host_knows(engines, target, is_aborted):
    """Only a hit that includes the poison fails. The block before it is sound."""
    engine, tokens = engines(), without(99, 2 * BLOCK + 3)
    tokens[BLOCK + 4] = 99
    with poisoned(engine, 99):
        first, twin = engine.add(tokens, 1), engine.add([*tokens, 6], 1)
        branch = engine.add([*tokens[:BLOCK], 6], 1)
        engine.step()
        if is_aborted:
            engine.abort(first)
        late = engine.add([*tokens, 7], 1)
        engine.drain()
    assert_failed([twin, late] if is_aborted else [first, twin, late])
    assert branch.cached == BLOCK
    [again] = engine.run([tokens], 4)
    assert again.cached == 0
    assert_greedy(target, [branch, again])


@not_on_sim
def test_a_failure_in_a_step_that_is_discarded(engines):
    engine = engines()
    with poisoned(engine, 99):
        answer = engine.add([5, 99, 6], 8)
        engine.step()
        engine.llm.reset_prefix_cache(reset_running_requests=True)
        engine.drain()
    assert_failed([answer])


@not_on_sim
@pytest.mark.parametrize("is_stop", [False, True])
def test_a_stream_of_input_survives_a_poison_that_ends_its_answer(engines, is_stop):
    engine = engines()
    [sound] = engine.run([prompt(9)], 8)
    token = next(each for each in sound.tokens[1:] if each not in sound.prompt + sound.tokens[:1])
    client = Client(engine)
    with poisoned(engine, token):
        length = sound.tokens.index(token) + 1
        client.send("stream", sound.prompt, length + 9 * is_stop, stop_token_ids=[token] * is_stop)
        client.run()
    client.pieces["stream"] = [(sound.prompt, length)]
    client.send("stream", [5, 6], 3)
    client.run()
    client.assert_answered()
    client.close()


@wide_on_sim
@pytest.mark.parametrize(
    ("layer", "size"), [("k_proj", 2e18), ("k_proj", 1e30), ("v_proj", 1e30), ("q_proj", 1e30)]
)
def test_projections_that_overflow_in_a_prefill_beside_the_base(target, lora_engine, layer, size):
    """The hidden states that go into the layer are finite, and so are the adapter's weights."""
    engine, folder = lora_engine
    lora = save_adapter(target, folder / f"{layer}{size}", 1, covered=rf"3\.self_attn\.{layer}")
    file = Path(lora.lora_path, "adapter_model.safetensors")
    save_file({name: each.sign() * size for name, each in load_file(file).items()}, file)
    engine.core.add_lora(lora)
    tokens, passes = prompt(2 * BLOCK + 3, seed=lora.lora_name), engine.stats["target_passes"]
    broken, base = engine.add(prompt(20), 1, lora=lora), engine.add(tokens, 1, logprobs=1)
    engine.drain()
    assert engine.stats["target_passes"] == passes + 1
    [later] = engine.run([tokens], 8)
    assert later.cached == 2 * BLOCK
    assert_greedy(target, [base, later])
    assert_failed([broken])


@pytest.fixture(scope="module")
def lora_engine(target, tmp_path_factory):
    engine = Engine(target, enable_lora=True, max_lora_rank=8)
    return engine, tmp_path_factory.mktemp("adapters")


@not_on_sim
def test_synthetic_acceptance_hides_no_failure(target, head_folder):
    always = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [1.0] * 3}
    engine = Engine(target, speculation(head_folder, **always), enforce_eager=True)
    [sound] = engine.run([without(99, 5)], 6)
    assert sound.tokens[0] not in sound.prompt
    with poisoned(engine, sound.tokens[0]):
        assert_failed(engine.run([sound.prompt], 3), sound.tokens[:1])


@wide
@not_on_sim
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5_moe+mtp", {"enable_prefix_caching": True}),
        ("deepseek_v3+mtp", {}),
        ("llama+draft_model", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("llama+draft_model", {"dtype": "bfloat16"}),
    ],
)
def test_other_targets(pairs, name, options):
    engine = pairs(name).engine(enforce_eager=True, **options)
    others = [prompt(n) for n in (3, 17)]
    rare = unspoken(sound := engine.run(others, 8))
    tokens = [5, rare, *without(rare, 3 * BLOCK)]
    [expected] = engine.run([tokens], 4)
    engine.llm.reset_prefix_cache()
    engine.scheduler.snapshots.forget(set(engine.scheduler.snapshots._snapshots))
    with poisoned(engine, rare):
        broken = engine.add(tokens, 4)
        answers = engine.run(others, 8)
    assert_failed([broken])
    assert options.get("dtype") or [a.tokens for a in answers] == [a.tokens for a in sound]
    for _ in range(2):  # The second starts from the prefix cache, and from any snapshot.
        [again] = engine.run([tokens], 4)
        assert options.get("dtype") or again.tokens == expected.tokens
    assert again.cached
