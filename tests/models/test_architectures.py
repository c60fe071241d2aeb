"""Architectures of which our code knows nothing. `scripts/sweep` tries all that vLLM has."""

import pytest
import torch
from torch.testing import assert_close

from hpu_specdec.ops.attention.metadata import Window, blocks_in_window
from hpu_specdec.ops.input_batch import block_list
from hpu_specdec.ops.layout import TokenLayout
from tests.support.checkpoints.architectures import (
    SPARSE_GEMMA4,
    WINDOW,
    answer_prompts,
    assert_equal_to,
    save_tiny,
    small_engine,
)
from tests.support.checkpoints.models import make_head, save_head, save_target
from tests.support.checkpoints.reference import assert_greedy, greedy_choices
from tests.support.devices import marked, not_on_sim, wide, wide_on_sim
from tests.support.dynamo import dynamo_once
from tests.support.engine import BLOCK, assert_drafts, prompt, speculation
from tests.support.operators import gathered_blocks


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param("GptOssForCausalLM", marks=wide_on_sim),
        "Gemma2ForCausalLM",
        *marked(not_on_sim, "GraniteMoeForCausalLM"),
        *marked(wide, "GPT2LMHeadModel", "Gemma3ForCausalLM", "Llama4ForCausalLM"),
        *(
            pytest.param(f"{name}ForCausalLM", marks=[wide, not_on_sim])
            for name in ("Mistral", "Granite", "Phi3", "MiniMaxM2", "Glm4Moe")
        ),
    ],
)
def test_tokens_and_logprobs_equal_transformers(architecture, tmp_path):
    model = save_tiny(architecture, tmp_path)
    answers = answer_prompts(small_engine(tmp_path))
    assert_equal_to(model, answers)
    assert any(verify.drafts for answer in answers for verify in answer.verifies)


@wide_on_sim
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Gemma4", {}),
        ("NemotronH", {}),
        pytest.param("Gemma4", SPARSE_GEMMA4, marks=wide),
        *(pytest.param(name, {}, marks=wide) for name in ("GraniteMoeHybrid", "Qwen3Next")),
        *(pytest.param(name, {}, marks=wide) for name in ("Cohere", "Cohere2Moe")),
        *(pytest.param(name, {}, marks=[wide, not_on_sim]) for name in ("Cohere2", "FalconH1")),
    ],
)
def test_shared_caches_recurrent_layers_and_cohere_equal_transformers(name, options, tmp_path):
    """The second round starts from cached blocks, and in a recurrent model from snapshots."""
    model = save_tiny(f"{name}ForCausalLM", tmp_path, **options)
    with dynamo_once(only={"_run_region"} if name == "NemotronH" else ()):
        engine = small_engine(tmp_path, enable_prefix_caching=True)
    answers = answer_prompts(engine)
    [again] = engine.run([answers[0].prompt + answers[0].tokens], 4, logprobs=3)
    assert_equal_to(model, [*answers, again])
    assert again.cached >= 3 * BLOCK
    assert any(verify.drafts for answer in answers for verify in answer.verifies)


@not_on_sim
@wide
def test_a_head_drafts_across_a_window_and_only_its_blocks_are_read(tmp_path):
    target = save_target(tmp_path / "target", "mistral", num_hidden_layers=3, sliding_window=WINDOW)
    head = make_head(target, "eagle")
    engine = small_engine(target, speculation(save_head(head, tmp_path / "head"), method="eagle"))
    answers = engine.run([prompt(70), prompt(9), prompt(70)[:66]], 40)
    assert_greedy(target, answers)
    assert_drafts(head, answers, every=4)
    assert any(burst > 1 for answer in answers for burst in answer.bursts)

    # The drafts after 27 tokens reach back into block 0, and those after 110 into block 5.
    engine.scheduler.max_num_scheduled_tokens = 200
    engine.scheduler.scheduler_config.max_num_batched_tokens = 200
    assert gathered_blocks(engine, [110, 27]) == (7, 5)
    assert gathered_blocks(engine, [111]) == (3, 3)


@not_on_sim
@pytest.mark.parametrize(
    "window", [Window(1), Window(BLOCK), Window(21), Window(40, True)], ids=str
)
@pytest.mark.parametrize("width", [1, 4, 19])
def test_a_window_lists_exactly_the_blocks_that_it_reaches(window, width):
    for start in range(6 * BLOCK):
        positions = (start + torch.arange(width)).repeat(2).int()
        rows = torch.arange(2).repeat_interleave(width).int()
        layout = TokenLayout(rows, positions, positions, positions + BLOCK)
        listed = torch.arange(16).int()
        blocks = block_list(listed + 1, listed // 8, listed % 8 * BLOCK)
        found = blocks_in_window(layout, blocks, 2, BLOCK, window)

        first = start - (start % window.size if window.is_chunked else window.size - 1)
        own = range(max(first, 0) // BLOCK, (start + width - 1) // BLOCK + 1)
        assert_close(
            found.data[:, found.block_ids > 0], blocks.data[:, [*own, *(8 + n for n in own)]]
        )


@not_on_sim
def test_a_gemma_style_norm_adds_its_one_in_float32(tmp_path):
    save_tiny("Gemma2ForCausalLM", tmp_path, num_hidden_layers=1)
    norm = small_engine(tmp_path, None, dtype="bfloat16").runner.target.model.model.norm
    [weight] = norm.parameters()
    assert weight.dtype == torch.float32 and (weight != weight.bfloat16()).sum() > len(weight) / 2
    assert norm(torch.randn(2, len(weight)).bfloat16()).dtype == torch.bfloat16


@not_on_sim
def test_a_draft_model_keeps_its_own_window(target, tmp_path):
    draft = save_target(tmp_path, "mistral", num_hidden_layers=1, sliding_window=WINDOW)
    engine = small_engine(target, speculation(draft, method="draft_model"), enforce_eager=True)
    [answer] = engine.run([prompt(60)], 12)
    for known, drafts in answer.verifies:
        tokens = (answer.prompt + answer.tokens)[:known]
        assert drafts == greedy_choices(draft, tokens + drafts)[known - 1 : -1]
    assert len(answer.verifies) > 5
