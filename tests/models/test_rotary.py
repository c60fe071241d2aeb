"""Scaled rotary embeddings give the text that `transformers` gives."""

import json
import math
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope

from hpu_specdec.compat.models.rotary import correct_yarn
from tests.support.checkpoints.families import save_qwen3_5
from tests.support.checkpoints.models import save_target
from tests.support.checkpoints.reference import assert_greedy
from tests.support.engine import Engine, prompt

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("save", "scaling"),
    # At the usual theta, so small a head has the same ramp for the length and for four times it.
    [
        (save_qwen3_5, YARN | {"rope_theta": 1000.0}),
        (save_target, YARN | {"attention_factor": 0.6}),
        (save_target, YARN | {"attn_factor": 0.5}),
    ],
    ids=["with M-RoPE", "with attention_factor", "with attn_factor"],
)
def test_yarn(tmp_path, save, scaling):
    path = save(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    config.get("text_config", config)["rope_parameters"] |= scaling
    path.write_text(json.dumps(config))
    engine = Engine(tmp_path, max_model_len=512, language_model_only=True, enforce_eager=True)
    answers = engine.run([prompt(n) for n in range(80, 500, 80)], 24)
    if factor := scaling.get("attn_factor"):  # `transformers` takes only the product.
        config["rope_parameters"]["attention_factor"] = factor * (1 + 0.1 * math.log(4))
        path.write_text(json.dumps(config))
    assert_greedy(tmp_path, answers)


def test_yarn_under_the_m_rope_of_models_that_leave_room_for_video():
    """vLLM has mended this only for Qwen3's families. On text, M-RoPE is plain RoPE."""
    rope = YARN | {"rope_theta": 1000.0}
    with set_current_vllm_config(VllmConfig()):
        plain = get_rope(16, 512, rope_parameters=rope).cos_sin_cache
        module = deepcopy(get_rope(16, 512, rope_parameters=rope | {"mrope_section": [2, 3, 3]}))
    assert not torch.allclose(module.cos_sin_cache[:512], plain)
    correct_yarn(module, SimpleNamespace(rope_parameters=rope))
    assert torch.allclose(module.cos_sin_cache, plain)
