"""Latent attention. test_families.py takes DeepSeek-V3 and its MTP head through the edges."""

import pytest
import torch

from hpu_specdec.config.widths import DraftPlan
from tests.support.checkpoints.architectures import (
    answer_prompts,
    assert_equal_to,
    change_config,
    small_engine,
)
from tests.support.checkpoints.families import save_routed_in_groups
from tests.support.checkpoints.fp8 import fp8_layers, save_fp8
from tests.support.checkpoints.reference import assert_greedy, load_target
from tests.support.devices import DEVICE, marked, not_on_sim, wide
from tests.support.engine import BLOCK, assert_drafts, force_plans, prompt
from tests.support.trees import with_trees

DEEPSEEK = "deepseek_v3+mtp"
# Like DeepSeek's own, this leaves `eh_proj` and the routers as they are.
IN_FP8 = r"(?<!eh)_proj\w*\.weight$"


@pytest.mark.parametrize(
    "options",
    [{}, *marked([wide, not_on_sim], {"q_lora_rank": None}, {"rope_interleave": False})],
    ids=str,
)
def test_logprobs_equal_transformers_in_both_forms(tmp_path, options):
    save_routed_in_groups(tmp_path, "deepseek_v3", num_hidden_layers=2, **options)
    engine = small_engine(tmp_path)
    assert_equal_to(load_target(str(tmp_path)), answer_prompts(engine))
    for layer in engine.runner.attention.values():
        [cache] = layer.caches
        assert (
            cache.shape == (256 * BLOCK, 64 + 8)
            and cache.nbytes == 256 * layer.spec.page_size_bytes
        )


@not_on_sim
def test_block_fp8_equals_its_dequantised_twin_and_so_does_its_head(pairs, tmp_path):
    pair = pairs(DEEPSEEK)
    checkpoint, twin = save_fp8(pair.target, tmp_path, "fp8 block", IN_FP8)
    engines = [pair._replace(target=each).engine(enforce_eager=True) for each in (checkpoint, twin)]
    found, expected = (engine.run([prompt(30), prompt(5)], 20, logprobs=3) for engine in engines)
    assert_equal_to(load_target(str(twin)), found)
    assert [answer.verifies for answer in found] == [answer.verifies for answer in expected]
    assert len(fp8_layers(engines[0].runner.drafter.head)) == 3 + 2 + (
        2 if DEVICE == "cpu" else 2 * 8
    )
    assert max(found[0].bursts) > 1


@wide
def test_weights_and_cache_in_fp8(pairs, tmp_path):
    pair = pairs(DEEPSEEK)
    checkpoint, twin = save_fp8(pair.target, tmp_path, "fp8 block", IN_FP8)
    pair = pair._replace(target=checkpoint)
    engine, plain = (pair.engine(k, kv_cache_dtype="fp8") for k in (3, 0))
    answers, expected = (each.run([prompt(30), prompt(5)], 24) for each in (engine, plain))
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    # The twin's cache is not rounded, and nor are its activations, as they are on a Gaudi.
    assert_greedy(twin, answers, share=0.85 if DEVICE == "cpu" else 0.75)
    assert all(layer.keys.itemsize == 1 for layer in engine.runner.attention.values())
    assert max(answers[0].bursts) > 1


@wide
@not_on_sim
@pytest.mark.parametrize("name", [DEEPSEEK, "glm4_moe+mtp"])
def test_an_mtp_head_with_trees_and_adaptive_k(pairs, name):
    pair, settings = pairs(name), with_trees(12)
    trees = pair.engine(enforce_eager=True, **settings).run([prompt(20)], 40)
    assert len(trees[0].bursts) < len(pair.reference.bursts(trees[0], 3))
    adaptive = pair.engine(
        enforce_eager=True, additional_config={"hpu_specdec": {"adaptive": True}}
    )
    force_plans(adaptive, *(DraftPlan(k, ("mtp",)) for k in (3, 0, 0, 1, 2)))
    chains = adaptive.run([prompt(20)], 40)
    assert_greedy(pair.target, trees + chains)
    assert_drafts(pair.reference, chains)


@wide
@not_on_sim
def test_llama_4_scaling_multiplies_the_queries(tmp_path):
    """Mistral-Large-3 has it. `transformers` lacks it here, so a hook scales the same queries."""
    save_routed_in_groups(tmp_path, "deepseek_v3", num_hidden_layers=2)
    model = load_target(str(tmp_path))
    change_config(tmp_path, llama_4_scaling={"original_max_position_embeddings": 8, "beta": 0.5})

    def scale(module, inputs, queries):
        return queries * (1 + 0.5 * (torch.arange(queries.shape[1]) // 8).log1p()).unsqueeze(1)

    for layer in model.model.layers:
        layer.self_attn.q_b_proj.register_forward_hook(scale)
    assert_equal_to(model, answer_prompts(small_engine(tmp_path, enforce_eager=True)))
