"""Published head layouts load unchanged, and broken ones say what is wrong."""

import re
from dataclasses import replace

import pytest
import torch

from tests.support.engine import Engine, assert_drafts, prompt, speculation
from tests.support.models import VOCAB, make_head, save_head
from tests.support.reference import assert_greedy

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
OWN_SETTINGS = {
    "own": ["embed_tokens", "lm_head"],
    "hidden_size": 48,
    "target_hidden_size": 64,
    "num_key_value_heads": 1,
    "draft_vocab_size": 80,
    "rope_parameters": LLAMA3_ROPE,
    "eagle_aux_hidden_state_layer_ids": [0, 3, 6, 8],
    "norm_before_residual": True,
}
LAYOUTS = {
    "eagle, all shared": ("safetensors", {"method": "eagle"}),
    "eagle, own embedding, two layers": (
        "bin",
        {
            "method": "eagle",
            "own": ["embed_tokens", "fc.bias"],
            "num_hidden_layers": 2,
            "bias": True,
        },
    ),
    "eagle, qwen2": (
        "safetensors",
        {
            "method": "eagle",
            "own": [f"layers.0.self_attn.{part}_proj.bias" for part in "qkv"],
            "model_type": "qwen2",
            "architectures": ["Qwen2ForCausalLM"],
        },
    ),
    "eagle3, all shared, few positions": (
        "bin",
        {"draft_vocab_size": VOCAB, "max_position_embeddings": 32},
    ),
    "eagle3, own settings": ("safetensors", OWN_SETTINGS),
    "speculators, own settings": ("speculators", OWN_SETTINGS),
    "eagle3, qwen3, two layers, more norms": (
        "safetensors",
        {
            "own": ["lm_head"],
            "model_type": "qwen3",
            "architectures": ["Eagle3Qwen3ForCausalLM"],
            "num_hidden_layers": 2,
            "fc_norm": True,
            "norm_before_fc": True,
            "norm_output": True,
        },
    ),
}


@pytest.mark.parametrize(("layout", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_layout(target, tmp_path, layout, options, monkeypatch):
    for name, least in {"PROMPT_QUERY": 48, "DECODE_BLOCK": 28}.items():  # A shorter warm-up.
        monkeypatch.setenv(f"VLLM_{name}_BUCKET_MIN", str(least))
    head = make_head(target, steps=100, **options)
    config = speculation(save_head(head, tmp_path / "head", layout), method=head.method)
    engine = Engine(
        target, config, True, max_model_len=448, max_num_seqs=2, max_num_batched_tokens=48
    )
    answers = engine.run([prompt(3), prompt(30), prompt(400)], 24)
    assert_greedy(target, answers)
    assert_drafts(head, answers)
    for answer in answers:
        assert answer.bursts == head.bursts(answer, 3)
    assert {1, 2} <= {burst for answer in answers for burst in answer.bursts[1:-1]}
    assert engine.stats["captures_after_warmup"] == 0


def test_taps_under_eagle_config(target, tmp_path):
    head = make_head(target, steps=0, eagle_aux_hidden_state_layer_ids=[1, 7])
    config = dict(head.config)
    config["eagle_config"] = {key: config.pop(key) for key in ["eagle_aux_hidden_state_layer_ids"]}
    folder = save_head(replace(head, config=config), tmp_path / "head")
    assert_drafts(head, Engine(target, speculation(folder), enforce_eager=True).run([prompt(9)]))


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"fc.weight": None}, {}, "lacks the tensor fc.weight"),
        ({"lm_head.weight": None}, {}, "lacks the tensor lm_head.weight"),
        ({"d2t": None}, {}, "lacks the tensor d2t"),
        ({"layers.0.self_attn.k_proj.weight": None}, {}, "layers.0.self_attn.k_proj.weight"),
        ({"fc.weight": torch.ones(64, 128)}, {}, "fc.weight has shape [64, 128], but its"),
        ({"norm.weight": torch.full([64], torch.nan)}, {}, "norm.weight holds values that are"),
        ({"d2t": torch.full([90], 50)}, {}, "d2t points outside"),
        ({"fc_norm.0.weight": torch.ones(64)}, {}, "has a tensor fc_norm.0.weight"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [2, 4, 9]}, "[2, 4, 9] must be distinct layers"),
        ({}, {"target_hidden_size": 32}, "reads hidden states of size 32"),
    ],
)
def test_broken_checkpoint(target, head, tmp_path, tensors, config, message):
    kept = {name: t for name, t in (head.tensors | tensors).items() if t is not None}
    folder = save_head(replace(head, tensors=kept, config=head.config | config), tmp_path / "head")
    with pytest.raises(ValueError, match=re.escape(message)):
        Engine(target, speculation(folder))
