"""NextN, Medusa and draft models: their options, their checkpoints, and what is refused."""

import json
import shutil
from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

from tests.support.drafters import Smaller
from tests.support.engine import assert_drafts, prompt, speculation
from tests.support.learning import settings
from tests.support.pairs import Pair
from tests.support.reference import assert_greedy, load_target
from tests.support.workloads import WORDS

ONE_EACH = ["qwen3_5+mtp", "qwen3_moe+medusa", "llama+draft_model"]
SMALL = {"enforce_eager": True, "max_num_seqs": 2}
ONE_RANK = {"draft_tensor_parallel_size": 1}
WATCHING = {"additional_config": {"hpu_specdec": {"watch": "heads"}}}


@pytest.mark.parametrize("name", ONE_EACH)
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


def test_medusa_runs_only_the_heads_that_are_wanted(pairs):
    pair = pairs("qwen3_moe+medusa")
    engine = pair.engine(4, {"num_speculative_tokens_per_batch_size": [(1, 2, 2)]}, **SMALL)
    heads = []
    engine.runner.drafter.heads.register_forward_pre_hook(lambda _, args: heads.append(args[1]))
    assert_drafts(pair.reference, engine.run([prompt(9)], 12))
    assert set(heads) == {0, 1}


@pytest.mark.parametrize("name", ["qwen3_5_moe+mtp", "mixtral+medusa"])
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


def test_medusa_heads_stored_beside_their_target(pairs, tmp_path):
    pair = pairs("qwen3_moe+medusa")
    folder = shutil.copytree(pair.drafter, tmp_path / "a")
    heads = {f"medusa_head.{name}": t for name, t in pair.reference.state_dict().items()}
    save_file(heads | load_file(pair.target / "model.safetensors"), folder / "model.safetensors")
    answers = pair._replace(drafter=folder).engine(**SMALL).run([prompt(9)], 12)
    assert_drafts(pair.reference, answers)


@pytest.mark.parametrize("layout", ["blocks", "vllm"])
def test_medusa_heads_that_share_one_lm_head(pairs, tmp_path, layout):
    """The target's, as Medusa's trainer has it, or the first head's, under `original_lm_head`."""
    pair = pairs("qwen3_moe+medusa")
    heads = deepcopy(pair.reference)
    folder = heads.save(tmp_path / "a", layout)
    shared = load_target(str(pair.target)).lm_head if layout == "blocks" else heads[0][-1]
    if layout == "vllm":
        config = json.loads((folder / "config.json").read_text()) | {"original_lm_head": True}
        (folder / "config.json").write_text(json.dumps(config))
    for head in heads:
        head[-1] = shared
    assert_drafts(heads, pair._replace(drafter=folder).engine(**SMALL).run([prompt(9)], 12))


def test_medusa_heads_for_another_model(pairs, tmp_path):
    pair = pairs("qwen3_moe+medusa")
    (tmp_path / "config.json").write_text('{"model_type": "medusa", "hidden_size": 96}')
    arguments = EngineArgs(str(pair.target), speculative_config=speculation(tmp_path, 3, "medusa"))
    with pytest.raises(ValueError, match=r"for another model.* size 96.* size 64"):
        arguments.create_engine_config()


def test_medusa_with_a_reduced_vocabulary(pairs, tmp_path):
    pair, order = pairs("qwen3_moe+medusa"), torch.randperm(100)
    folder = changed(pair.drafter, tmp_path / "a", lambda t: t.update(token_map=order[:99]))
    [answer] = pair._replace(drafter=folder).engine(**SMALL).run([prompt(9)], 30)
    drafts = pair.reference.drafter(answer.prompt + answer.tokens)
    for known, found in answer.verifies[:-1]:
        assert found == drafts(known, 3) or order[99] in drafts(known, 3)


@pytest.mark.parametrize(
    ("name", "lost", "k", "message"),
    [
        ("qwen3_5+mtp", "mtp.", 3, "has no MTP head"),
        ("qwen3_5+mtp", "mtp.layers.0.self_attn.k_proj", 3, "qkv_proj.weight is missing in part"),
        ("qwen3_moe+medusa", "blocks.1.layers.0.bias", 3, "lacks the tensor blocks.1"),
        ("qwen3_moe+medusa", "nothing", 5, "is 5, but the drafter has 4 Medusa heads"),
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


def test_refusals(pairs):
    qwen, sparse, dense = (pairs(name) for name in ONE_EACH)
    two = {"tensor_parallel_size": 2}
    for target, options, message in [
        (qwen, {"language_model_only": False}, "images, video or audio; set --language-model-only"),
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
