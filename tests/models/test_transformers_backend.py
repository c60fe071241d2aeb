"""Architectures that vLLM has only through its Transformers back end."""

import pytest

from hpu_specdec.config.validation import THROUGH_TRANSFORMERS
from tests.support.checkpoints.architectures import (
    answer_prompts,
    assert_equal_to,
    save_tiny,
    small_engine,
)
from tests.support.checkpoints.fp8 import fp8_layers
from tests.support.checkpoints.lora import merged, save_adapter
from tests.support.checkpoints.models import make_head, save_head
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import not_on_sim, wide, wide_on_sim
from tests.support.engine import assert_drafts, prompt, speculation

pytestmark = wide_on_sim
ONE = "HunYuanMoEV1ForCausalLM"


@pytest.fixture(autouse=True)
def _leave_transformers_as_it_is(monkeypatch):
    """vLLM would alter the classes that the references need. `scripts/sweep` lets it."""
    base = "vllm.model_executor.models.transformers.base.Base"
    monkeypatch.setattr(f"{base}._decorate_for_torch_compile", lambda _: None)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[wide, not_on_sim] * (name != ONE)) for name in THROUGH_TRANSFORMERS],
)
def test_tokens_and_logprobs_equal_transformers(name, tmp_path):
    model = save_tiny(name, tmp_path)
    engine = small_engine(tmp_path, max_num_seqs=3)
    assert_equal_to(model, answer_prompts(engine))


@wide
@not_on_sim
def test_with_a_head_an_adapter_and_fp8(tmp_path):
    save_tiny("SeedOssForCausalLM", target := tmp_path / "target")
    head = make_head(target, steps=40, eagle_aux_hidden_state_layer_ids=[0, 1, 3])
    adapter = save_adapter(target, tmp_path / "lora", 1)
    adapted = merged(adapter)
    config = speculation(save_head(head, tmp_path / "head"))

    engine = small_engine(target, config, enable_lora=True)
    with_adapter = engine.add(prompt(9), 20, lora=adapter)
    [plain] = engine.run([prompt(9)], 20)
    assert_greedy(target, [plain])
    assert_drafts(head, [plain])
    assert_greedy(adapted, [with_adapter])
    assert with_adapter.tokens != plain.tokens

    engine = small_engine(target, config, quantization="fp8")
    assert fp8_layers(engine.runner.target.model)
    assert_greedy(target, engine.run([prompt(9)], 40), share=0.6)
