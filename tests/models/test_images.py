"""Images in each family's tiny checkpoint, against `transformers`."""

from functools import partial

import numpy as np
import pytest
from vllm.exceptions import VLLMValidationError

from hpu_specdec.config.images import WRONG_IMAGE_REASON
from tests.support.checkpoints.architectures import LOOKUP
from tests.support.checkpoints.block_heads import make_block_head
from tests.support.checkpoints.drafters import Distilled, NextN
from tests.support.checkpoints.families import add_nextn
from tests.support.checkpoints.models import make_head, save_head
from tests.support.checkpoints.vision import TILE_TOKENS, make_vision_model, picture
from tests.support.devices import also_lazy, marked, not_on_sim, wide, wide_on_sim
from tests.support.dynamo import dynamo_once, without_dynamo
from tests.support.engine import BLOCK, Engine, assert_drafts, prompt, speculation
from tests.support.learning import settings, take_samples
from tests.support.trees import assert_trees, with_trees

CHUNK = 24
WIDE, TALL, SMALL = picture(56, 24), picture(24, 40, seed=1), picture(9, 9, seed=2)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return partial(make_vision_model, root=tmp_path_factory.mktemp("vision"))


@pytest.fixture(
    scope="module",
    params=[
        "qwen3_vl",
        "gemma3",
        *marked(wide_on_sim, "qwen2_5_vl"),
        *marked(wide, "qwen3_5", "smolvlm"),
        *marked([wide, not_on_sim], "qwen3_vl_moe"),
    ],
)
def warmed(request, models):
    model = models(request.param)
    compiled = {"_embed_patches", "_run_block", "_merge_into_pool", "_read_angles", "_write_angles"}
    is_traced = request.config.getoption("wide") and request.param == "qwen3_vl"
    with pytest.MonkeyPatch.context() as patch, dynamo_once(compiled if is_traced else ()):
        for name in ("PROMPT_QUERY", "DECODE_BS", "DECODE_BLOCK"):
            patch.setenv(f"VLLM_{name}_BUCKET_MIN", "1024")
        options = {"max_num_batched_tokens": CHUNK, "num_gpu_blocks_override": 10}
        options |= {"enable_prefix_caching": True, "max_num_seqs": 4}
        return model, Engine(model.folder, LOOKUP, warm=True, **options)


@pytest.fixture
def served(warmed):
    """Whatever a test does with the engine, nothing may be captured or compiled."""
    engine = warmed[1]
    engine.llm.reset_prefix_cache()
    before = engine.stats
    yield warmed
    assert engine.stats["captures_after_warmup"] == 0 == engine.stats["slots_in_use"]
    for key in ("compilations_after_warmup", "cpu_fallbacks"):
        assert engine.stats[key] == before[key]


def answer(served, *prompts, max_tokens=8):
    model, engine = served
    answers = engine.run([model.prompt(*parts) for parts in prompts], max_tokens, logprobs=3)
    model.assert_equal(answers)
    return answers


def test_one_image(served):
    answer(served, [1, SMALL, 3])


@also_lazy
def test_several_of_different_sizes_beside_text(served):
    answer(served, [2, WIDE, 3, SMALL, TALL, 4], [5], [SMALL, 1, SMALL, 2])


def test_an_image_across_two_chunks(served, monkeypatch):
    """The tokens of Gemma's attend to one another, so its chunk has to end before them."""
    (model, engine), ends = served, []
    run_chunks = engine.runner.run_chunks
    monkeypatch.setattr(
        engine.runner, "run_chunks", lambda b: ends.append(b.requests[0].end) or run_chunks(b)
    )
    [found] = answer(served, [CHUNK - 4, WIDE, 3])
    is_within = found.prompt[ends[0] - 1] == found.prompt[ends[0]]
    assert is_within == (model.folder.name != "gemma3") and len(ends) > 1


def test_a_cached_prefix_that_differs_only_in_its_image(served):
    def ask(image):
        return answer(served, [BLOCK + 10, image, 2 * BLOCK])[0]

    first, again, other = ask(WIDE), ask(WIDE), ask(picture(56, 24, seed=5))
    assert first.prompt == other.prompt and other.cached <= BLOCK < 3 * BLOCK <= again.cached


def test_a_hit_that_ends_within_an_image(served):
    (_, engine), parts = served, [BLOCK - 6, WIDE, 1]
    answer(served, parts)
    pool = engine.scheduler.kv_cache_manager.block_pool
    later = sorted((b for b in pool.blocks if b.block_hash), key=lambda b: b.block_hash_num_tokens)
    pool.evict_blocks({block.block_id for block in later[1:]})
    engine.core.reset_encoder_cache()
    [again] = answer(served, parts)
    assert again.cached == BLOCK or engine.core.vllm_config.model_config.is_hybrid


def test_preemption_and_more_images_than_the_pool_holds(served):
    engine = served[1]
    before, rows = engine.preemptions, engine.runner.target.encoder.pool.capacity
    prompts = [[3, picture(48, 32, n), picture(48, 32, 9 + n), 2] for n in range(4)]
    answers = answer(served, *prompts, max_tokens=50)
    assert engine.preemptions > before and sum(a.prompt.count(81) for a in answers) > rows


@not_on_sim
def test_a_batcher_too_cuts_no_tile(models, monkeypatch):
    monkeypatch.setenv("VLLM_PROMPT_QUERY_BUCKET_MAX", str(TILE_TOKENS))
    model = models("gemma3")
    answer((model, Engine(model.folder, enforce_eager=True)), [5, WIDE, 2, TALL, 1])
    drafter = speculation(model.text, method="draft_model")  # It takes a token of the budget.
    for options in [
        {"long_prefill_token_threshold": TILE_TOKENS - 1},
        {"long_prefill_token_threshold": TILE_TOKENS - 1, "max_model_len": -1},
        {"speculative_config": drafter, "max_num_batched_tokens": TILE_TOKENS, "max_num_seqs": 2},
    ]:
        with pytest.raises(ValueError, match="16 tokens of an image attend to one another"):
            Engine(model.folder, **options)


@not_on_sim
def test_an_identifier_that_another_image_takes_as_the_first_is_evicted(models):
    model, named = models("qwen3_vl"), {"multi_modal_uuids": {"image": ["camera"]}}
    options = {"max_num_batched_tokens": 128, "mm_processor_cache_gb": 0}
    engine = Engine(model.folder, enforce_eager=True, enable_prefix_caching=True, **options)
    engine.run([model.prompt(2, picture(64, 80), 2) | named], 2)
    prompts = [model.prompt(2, picture(64, 80, seed=1), 2), model.prompt(3, SMALL, 2) | named]
    model.assert_equal(engine.run(prompts, 2, logprobs=3))


def drafter_for(model, method, folder):
    if method == "mtp":
        add_nextn(model.folder, head := NextN(model.text))
        return head, {"method": "mtp", "num_speculative_tokens": 3}
    if method == "draft_model":
        return Distilled(model.text, folder), speculation(folder, method=method)
    if method == "dflash":
        head = make_block_head(model.text, method)
        return head, speculation(head.save(folder), method=method)
    head = make_head(model.text, steps=80, eagle_aux_hidden_state_layer_ids=[0, 1, 3])
    return head, speculation(save_head(head, folder))


@wide_on_sim
@pytest.mark.parametrize(
    ("name", "method", "nodes"),
    [
        ("qwen3_vl", "eagle3", 8),
        *(
            pytest.param(*each, marks=[wide, not_on_sim])
            for each in [
                ("qwen3_vl", "eagle3", None),
                ("qwen3_5", "mtp", None),
                ("gemma3", "eagle3", 8),
                ("smolvlm", "dflash", None),
                ("qwen2_5_vl", "draft_model", None),
            ]
        ),
    ],
)
def test_drafts_after_an_image_are_the_references(models, tmp_path, name, method, nodes):
    model = models(name)
    head, config = drafter_for(model, method, tmp_path)
    options = {"max_num_batched_tokens": CHUNK, "max_num_seqs": 2, "enforce_eager": True}
    with without_dynamo():
        engine = Engine(model.folder, config, **options | (with_trees(nodes) if nodes else {}))
    answers = answer((model, engine), [12, WIDE, 3], [2, SMALL, TALL, 1], max_tokens=20)
    for each in answers:
        with model.seeing(each):
            if nodes:
                assert_trees(head, [each], engine.runner.widths[-1].beam_width, every=3)
            else:
                assert_drafts(head, [each], every=2)
    assert name == "gemma3" or max(burst for each in answers for burst in each.bursts) > 1


@not_on_sim
def test_text_takes_the_launches_of_the_language_model_and_only_text_is_captured(models, tmp_path):
    model, counts = models("qwen3_vl"), []
    _, config = drafter_for(model, "eagle3", tmp_path / "head")
    for is_text_only in (True, False):
        spool = tmp_path / str(is_text_only)
        engine = Engine(
            model.folder, config, language_model_only=is_text_only, **settings(spool=spool)
        )
        before, [found] = engine.stats, engine.run([prompt(40)], 12)
        keys = "launches", "uploads", "host_reads"
        counts.append([found.tokens, *(engine.stats[key] - before[key] for key in keys)])
    assert counts[0] == counts[1]
    engine.run([model.prompt(3, WIDE, 2)], 12)
    [sample] = take_samples(engine, spool)
    assert sample.tokens.tolist() == found.prompt + found.tokens


@not_on_sim
def test_what_the_encoder_cannot_take_is_refused_and_harms_nobody(served):
    model, engine = served
    if model.folder.name.startswith("qwen"):
        wrong = {"temporal_patch_size": 1}
    elif model.folder.name == "gemma3":
        wrong = {"size": {"height": 16, "width": 16}}
    else:
        wrong = {"max_image_size": {"longest_edge": 32}}
    good = engine.add(model.prompt(2, TALL, 2), 8, logprobs=3)
    bad = engine.add(model.prompt(2, WIDE) | {"mm_processor_kwargs": wrong})
    engine.drain()
    assert (bad.finish_reason, bad.output.outputs[0].stop_reason) == ("error", WRONG_IMAGE_REASON)
    model.assert_equal([good])


@not_on_sim
def test_video_is_refused(models):
    folder, frames = models("qwen2_5_vl").folder, np.stack([WIDE, WIDE])
    with pytest.raises(VLLMValidationError, match="At most 0 video"):
        Engine(folder).add({"prompt": "w2", "multi_modal_data": {"video": [(frames, {"fps": 1})]}})
    with pytest.raises(ValueError, match="does not support video, only images"):
        Engine(folder, limit_mm_per_prompt={"video": 1})
