"""NextN and draft models: their options, their checkpoints, and what is refused."""

import shutil
from unittest.mock import patch

import pytest
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

from tests.support.checkpoints.drafters import Smaller
from tests.support.checkpoints.pairs import Pair
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import wide
from tests.support.engine import assert_drafts, prompt, speculation
from tests.support.learning import settings
from tests.support.workloads import WORDS

SMALL = {"enforce_eager": True, "max_num_seqs": 2}
ONE_RANK = {"draft_tensor_parallel_size": 1}
WATCHING = {"additional_config": {"hpu_specdec": {"watch": "heads"}}}


@pytest.mark.parametrize("name", ["qwen3_5+mtp", pytest.param("llama+draft_model", marks=wide)])
def test_seeded_text_is_that_of_a_plain_engine(pairs, name):
    pair, noisy = pairs(name), {"draft_sample_method": "probabilistic"}
    lookup = {"additional_config": {"hpu_specdec": {"lookup": True}}}
    plain, drafted = (
        engine.run([prompt(6), prompt(4) * 5], 30, temperature=0.7, seed=5)
        for engine in (pair.engine(0, **SMALL), pair.engine(3, noisy, **SMALL, **lookup))
    )
    assert [answer.tokens for answer in drafted] == [answer.tokens for answer in plain]
    assert max(drafted[0].bursts) > 1


def test_a_draft_model_that_is_the_target_is_always_right_under_shared_noise(pairs):
    pair = pairs("llama+draft_model")
    noisy = {"draft_sample_method": "probabilistic"}
    engine = pair._replace(drafter=pair.target).engine(3, noisy, async_scheduling=True, **SMALL)
    assert engine.run([prompt(6)], 21, temperature=1, seed=1)[0].bursts == [1, 4, 4, 4, 4, 4]


def test_a_draft_model_runs_once_for_each_draft_and_leaves_no_holes(pairs):
    pair = pairs("llama+draft_model")
    engine = pair.engine(**SMALL)
    decoder = engine.runner.drafter.decoder
    with patch.object(decoder, "forward", wraps=decoder.forward) as forward:
        [answer] = engine.run([prompt(9)], 40)
    assert max(answer.bursts) == 4
    assert forward.call_count == 1 + sum(len(verify.drafts) or 1 for verify in answer.verifies)

    # Neither request may leave a hole in the blocks that a later one finds in the cache.
    bound = engine.run([prompt(8)], 40, structured_outputs=WORDS)
    for earlier in (answer, *bound):
        later = engine.run([earlier.prompt + earlier.tokens], 20)
        assert later[0].cached >= 32
        assert_drafts(pair.reference, later)


def test_a_draft_model_stored_in_bfloat16_is_held_so_and_drafts_the_same(pairs, tmp_path):
    target = pairs("llama+draft_model").target
    smaller = Smaller(target, tmp_path / "a", layers=2)
    for parameter in smaller.model.parameters():
        parameter.copy_(parameter.bfloat16())
    smaller.model.save_pretrained(smaller.folder)
    engine = Pair(target, smaller.folder, "draft_model", smaller).engine(max_num_seqs=2)
    assert_drafts(smaller, engine.run([prompt(50), prompt(3)], 12))
    assert engine.runner.drafter.decoder.model.lm_head.tuned.panels.itemsize == 2


@pytest.mark.parametrize("name", ["qwen3_5+mtp", "llama+draft_model"])
def test_a_pruned_vocabulary(pairs, name):
    pair = pairs(name)
    [answer] = pair.engine(max_num_seqs=2, **settings(draft_vocab_size=70)).run([prompt(9)], 40)
    assert_greedy(pair.target, [answer])
    unpruned = pair.reference.drafter(answer.prompt + answer.tokens)
    firsts = [(drafts[0], *unpruned(known, 1)) for known, drafts in answer.verifies[:-1]]
    assert all(found == whole for found, whole in firsts if whole < 70)
    assert max(found for found, _ in firsts) < 70 <= max(whole for _, whole in firsts)
    assert max(answer.bursts) > 1


@wide
@pytest.mark.parametrize("name", ["qwen3_5_moe+mtp", "mixtral+eagle3"])
def test_bfloat16(pairs, name):
    pair = pairs(name)
    [answer] = pair.engine(dtype="bfloat16", **SMALL).run([prompt(20)], 24)
    assert_greedy(pair.target, [answer], share=0.8)


def changed(source, folder, change):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "lost", "k", "message"),
    [
        ("qwen3_5+mtp", "mtp.", 3, "has no MTP head"),
        ("qwen3_5+mtp", "mtp.layers.0.self_attn.k_proj", 3, "qkv_proj.weight is missing in part"),
    ],
)
def test_broken_checkpoints(pairs, tmp_path, name, lost, k, message):
    def lose(tensors):
        for key in [key for key in tensors if key.startswith(lost)]:
            del tensors[key]

    pair = pairs(name)
    part = "drafter" if pair.drafter else "target"
    pair = pair._replace(**{part: changed(getattr(pair, part), tmp_path / "a", lose)})
    with pytest.raises(ValueError, match=message):
        pair.engine(k, **SMALL)


@wide
def test_refusals(pairs):
    qwen, sparse, dense = map(pairs, ["qwen3_5+mtp", "qwen3_moe+eagle3", "llama+draft_model"])
    two = {"tensor_parallel_size": 2}
    for target, options, message in [
        (qwen, {"language_model_only": False, "limit_mm_per_prompt": {"video": 1}}, "video, only"),
        (qwen, {"enable_mm_embeds": True}, "embeddings of images"),
        (
            qwen,
            {"speculative_config": speculation(pairs("qwen3_5_moe+mtp").target, 2, "draft_model")},
            "a draft model that has an MTP head of its own",
        ),
        (sparse, {"data_parallel_size": 2}, "expert parallelism across data-parallel ranks"),
        (
            sparse,
            {"data_parallel_size": 2, "enable_expert_parallel": True},
            "expert parallelism across data-parallel ranks",
        ),
        (
            dense,
            {"speculative_config": speculation(sparse.target, 2, "draft_model")},
            "a draft model with recurrent layers or experts",
        ),
        (
            dense,
            two | {"speculative_config": speculation(dense.drafter, 2, "draft_model", **ONE_RANK)},
            "a draft_tensor_parallel_size other than the target's",
        ),
        (
            dense,
            {"speculative_config": speculation(dense.drafter, 2, "draft_model")} | WATCHING,
            "the settings spool and watch with the method draft_model",
        ),
        (dense, settings(draft_vocab_size=50), "the setting draft_vocab_size with a method other"),
        (
            dense,
            {"speculative_config": dense.speculation()} | settings(draft_vocab_size=101),
            "a draft_vocab_size above the target's vocabulary of 100",
        ),
    ]:
        arguments = {"skip_tokenizer_init": True, "language_model_only": True} | options
        with pytest.raises(ValueError, match=f"hpu-specdec does not support {message}"):
            EngineArgs(str(target.target), **arguments).create_engine_config()
