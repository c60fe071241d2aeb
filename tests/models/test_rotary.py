"""Scaled rotary embeddings give the text that `transformers` gives."""

import json
import math
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT, get_rope

from hpu_specdec.compat.models.rotary import correct_yarn
from tests.support.checkpoints.architectures import assert_equal_to, save_tiny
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


@pytest.mark.parametrize(("original", "length"), [(128, 20), (32, 40)], ids=["short", "long"])
def test_longrope(tmp_path, original, length):
    """As in vLLM, --max-model-len chooses the factors, where `transformers` goes by the text."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
    rope |= {"short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
    options = {"rope_parameters": rope, "original_max_position_embeddings": original}
    model = save_tiny("Phi3ForCausalLM", tmp_path, num_hidden_layers=2, **options)
    with patch.dict(_ROPE_DICT, clear=True):  # vLLM would reuse the other case's embedding.
        engine = Engine(tmp_path, enforce_eager=True)
    assert_equal_to(model, engine.run([prompt(length)], 4, logprobs=3))


def test_yarn_under_the_m_rope_of_models_that_leave_room_for_video():
    """vLLM has mended this only for Qwen3's families. On text, M-RoPE is plain RoPE."""
    rope = YARN | {"rope_theta": 1000.0}
    with set_current_vllm_config(VllmConfig()):
        plain = get_rope(16, 512, rope_parameters=rope).cos_sin_cache
        module = deepcopy(get_rope(16, 512, rope_parameters=rope | {"mrope_section": [2, 3, 3]}))
    assert not torch.allclose(module.cos_sin_cache[:512], plain)
    correct_yarn(module, SimpleNamespace(rope_parameters=rope))
    assert torch.allclose(module.cos_sin_cache, plain)
