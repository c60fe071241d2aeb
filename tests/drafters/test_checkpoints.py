"""Published head layouts load unchanged, and broken ones say what is wrong."""

import json
import logging
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs
from vllm.config import set_current_vllm_config

from hpu_specdec import logger
from hpu_specdec.devices import device_class
from hpu_specdec.drafters.eagle.checkpoint import EagleCheckpoint
from hpu_specdec.online.tensorfiles import write_tensors
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data.samples import Sample, micro_batches
from hpu_specdec.training.recipes.attention import Chains
from hpu_specdec.training.run import open_head
from tests.support.checkpoints.models import VOCAB, make_head, save_head
from tests.support.checkpoints.reference import assert_greedy, run_target
from tests.support.devices import wide
from tests.support.engine import Engine, assert_drafts, prompt, speculation

IDS = "eagle_aux_hidden_state_layer_ids"
WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention"]}
SPECFORGE = {"architectures": ["LlamaForCausalLMEagle3"]}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 40.0,
    "original_max_position_embeddings": 32,
}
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
    "eagle3, qwen3, two layers, one sliding, more norms": (
        "safetensors",
        {
            "own": ["lm_head"],
            "model_type": "qwen3",
            "architectures": ["Eagle3Qwen3ForCausalLM"],
            "num_hidden_layers": 2,
            "fc_norm": True,
            "norm_before_fc": True,
            "norm_output": True,
            "use_sliding_window": True,
            "sliding_window": 16,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
}


# The others repeat or combine options.
NOT_WIDE = ("eagle, qwen2", "speculators, own settings")


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        pytest.param(*case, id=name, marks=[wide] * (name not in NOT_WIDE))
        for name, case in LAYOUTS.items()
    ],
)
def test_layout(target, tmp_path, layout, options, monkeypatch):
    for name, least in {"PROMPT_QUERY": 48, "DECODE_BLOCK": 28}.items():  # A shorter warm-up.
        monkeypatch.setenv(f"VLLM_{name}_BUCKET_MIN", str(least))
    head = make_head(target, steps=100, **options)
    config = speculation(save_head(head, tmp_path / "head", layout), method=head.method)
    # A warm-up takes seconds, and only a second layer gives a head other graphs than the usual.
    warm = head.config["num_hidden_layers"] > 1
    engine = Engine(
        target, config, warm, max_model_len=448, max_num_seqs=2, max_num_batched_tokens=48
    )
    answers = engine.run([prompt(3), prompt(30), prompt(400)], 24)
    assert_greedy(target, answers)
    assert_drafts(head, answers)
    for answer in answers:
        assert answer.bursts == head.bursts(answer, 3)
    assert {1, 2} <= {burst for answer in answers for burst in answer.bursts[1:-1]}
    assert not (warm and engine.stats["captures_after_warmup"])


def publish(head, folder, layout="safetensors", **keys):
    """The head's tensors, beside a config with other keys. None takes a key away."""
    path = save_head(head, folder, layout) / "config.json"
    config = json.loads(path.read_text())
    config.get("transformer_layer_config", config).update(keys)
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return folder


def nested(*ids):
    return {IDS: None, "eagle_config": {IDS: list(ids)}}


def serve(target, folder, method="eagle3", **options):
    config = speculation(folder, method=method)
    return Engine(target, config, enforce_eager=True, max_num_seqs=2, **options)


@pytest.mark.parametrize(
    ("trained", "published", "logged"),
    [
        pytest.param({}, nested(1, 3, 4), "[1, 3, 4] to name layers' outputs", id="outputs"),
        pytest.param({}, nested(2, 4, 5), "[2, 4, 5] to name layers' inputs", id="nested inputs"),
        pytest.param(
            {IDS: [4, 8]}, nested(4, 8), "layers' inputs", id="after the last layer", marks=wide
        ),
        pytest.param(
            {IDS: [1, 3, 4]}, {"eagle_config": {IDS: [1, 2, 3]}}, "layers' inputs", id="top level"
        ),
        pytest.param(
            {},
            SPECFORGE
            | {"num_hidden_layers": 8, "attention_bias": True}
            | {"sliding_window": 4, "use_sliding_window": True},
            "inputs of the layers [2, 4, 5]",
            id="keys copied from the target",
        ),
        pytest.param(
            {"method": "eagle", "rms_norm_eps": 1e-6, "num_key_value_heads": 4},
            {"model_type": "mixtral", "rms_norm_eps": None, "num_key_value_heads": None},
            "",
            id="absent keys are Llama's",
        ),
        pytest.param(
            {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
            SPECFORGE,
            "",
            id="YaRN's mscale",
        ),
        pytest.param(
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}},
            {"max_position_embeddings": 10**9, "partial_rotary_factor": 1.0, "logit_scale": 1},
            "",
            id="a billion positions",
        ),
    ],
)
def test_a_head_drafts_as_it_was_trained(
    target, tmp_path, caplog, monkeypatch, trained, published, logged
):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, logger.name)
    head = make_head(target, steps=0, **trained)
    engine = serve(target, publish(head, tmp_path, **published), head.method)
    assert_drafts(head, engine.run([prompt(40)], 8))
    assert logged in caplog.text


def test_a_sliding_window(target, tmp_path):
    """As speculators writes it. Requests run together and alone, which attend in two ways."""
    head = make_head(target, steps=0, norm_before_residual=True, **WINDOW)
    folder = publish(head, tmp_path, "speculators", **WINDOW)
    engine = Engine(target, speculation(folder), max_model_len=320, max_num_seqs=2)
    answers = engine.run([prompt(64), prompt(300)], 6) + engine.run([prompt(12)], 8)
    assert_greedy(target, answers)
    assert_drafts(head, answers)


def start_training(target, draft, output):
    config = TrainConfig(
        target=str(target), output=output, with_decode=True, draft=str(draft), method="eagle3"
    )
    return open_head(config, EngineArgs(str(target)).create_model_config())


@pytest.mark.parametrize("size", [2, 5])
def test_training_keeps_to_the_sliding_window(target, tmp_path, size):
    """The smaller window is shorter than the chain of drafts."""
    window = {"sliding_window": size, "layer_types": ["sliding_attention"] * 2}
    head = make_head(target, steps=0, num_hidden_layers=2, **window)
    model = start_training(target, save_head(head, tmp_path / "draft"), tmp_path / "out")
    model.load(head.tensors)  # Not rounded, as they were for the output folder.
    tokens, device = torch.tensor(prompt(40)), device_class()()
    states, final = (
        run_target(target, tokens[None, :-1], ids)[0][0] for ids in (head.aux_layer_ids, ())
    )
    [inputs] = micro_batches([Sample(10, tokens, states, final)], device)
    chains = Chains(model.to(device.torch_device).head, inputs)

    hidden = head.fuse(states)[None, :11]
    for step in range(4):
        found = model.head.lm_head(chains.draft()[0])[1].cpu()
        logits, out = head.forward(tokens[None, 1 : 12 + step], hidden)
        torch.testing.assert_close(found, logits[0, -1], atol=1e-3, rtol=1e-3)
        hidden = torch.cat([hidden, out[:, -1:]], 1)


def exact_in_bfloat16(head):
    return replace(head, tensors={n: t.bfloat16().float() for n, t in head.tensors.items()})


def swap(engine, folder):
    return engine.llm.collective_rpc("hpu_specdec_load_draft", args=(str(folder),))[0]


@pytest.mark.parametrize("layout", ["safetensors", pytest.param("speculators", marks=wide)])
def test_what_our_trainer_writes_means_what_its_draft_did(target, tmp_path, layout):
    rope = {"rope_parameters": YARN | {"attention_factor": 0.9}}
    head = exact_in_bfloat16(
        make_head(target, steps=0, norm_before_residual=True, **WINDOW, **rope)
    )
    keys = nested(1, 3, 4) | {"num_hidden_layers": 8, "layer_types": ["sliding_attention"] * 8}
    keys["attention_bias"] = True
    draft = publish(head, tmp_path / "a", layout, **WINDOW if layout == "speculators" else keys)
    start_training(target, draft, tmp_path / "out")
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert written[IDS] == [2, 4, 5] and IDS not in written.get("eagle_config", {})
    engine = serve(target, tmp_path / "out")
    assert_drafts(head, engine.run([prompt(40)], 8))
    assert swap(engine, draft) == swap(engine, tmp_path / "out") == {"loaded": True, "error": None}


@pytest.mark.parametrize("mrope", [{}, pytest.param({"mrope_section": [2, 3, 3]}, marks=wide)])
def test_a_head_that_the_first_release_trained_further_keeps_its_drafts(target, tmp_path, mrope):
    """That release copied another trainer's config, and read it as vLLM's Llama head did."""
    length = "original_max_position_embeddings"
    rope = YARN | {length: YARN[length] * (4 if mrope else 1)}
    head = exact_in_bfloat16(make_head(target, steps=0, rope_parameters=rope, **{IDS: [1, 3, 4]}))
    keys = nested(1, 3, 4) | WINDOW | {"rope_scaling": YARN | {"attention_factor": 0.5} | mrope}
    theirs, ours = (publish(head, tmp_path / name, **keys) for name in ("theirs", "ours"))
    write_tensors(ours / "model.safetensors", load_file(theirs / "model.safetensors"))
    engine = serve(target, ours)
    assert_drafts(head, engine.run([prompt(40)], 8))
    assert "Its config has" in swap(engine, theirs)["error"]

    start_training(target, ours, tmp_path / "again")
    assert swap(engine, ours)["loaded"] and swap(engine, tmp_path / "again")["loaded"]


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("eagle", SPECFORGE, 'set "method": "eagle3"'),
        ("eagle", {"architectures": ["Eagle3LlamaForCausalLM"]}, 'set "method": "eagle3"'),
        ("eagle3", {"hidden_size": 96, IDS: [2, 16, 29]}, "another model.* size 96.* size 64"),
        ("eagle3", {"target_hidden_size": 32}, "reads hidden states of size 32"),
        ("eagle3", {"vocab_size": 32000}, "another model.* 32000.* 100"),
        ("eagle3", {IDS: [2, 4, 9]}, r"\[2, 4, 9\] must be distinct layers"),
        ("eagle3", {IDS: [1.5, 2, 3]}, f"1.5 for {IDS}"),
        ("eagle3", nested(1.5, 2, 3), f"1.5 for {IDS}"),
        ("eagle3", nested(-1, 2, 3), "must be distinct layers"),
        ("eagle3", {IDS: "2,4,5"}, f"'2,4,5' for {IDS}: input should be a valid tuple"),
        ("eagle3", {IDS: 2}, f"2 for {IDS}"),
        ("eagle3", {"eagle_config": [1]}, "an object for eagle_config"),
        ("eagle3", {"num_hidden_layers": 10**6}, "1000000 for num_hidden_layers.* 256"),
        ("eagle3", {"draft_vocab_size": -1}, "-1 for draft_vocab_size"),
        ("eagle3", {"draft_vocab_size": "90"}, "'90' for draft_vocab_size"),
        ("eagle3", {"draft_vocab_size": 101}, "draft_vocab_size must not exceed"),
        ("eagle3", {"num_key_value_heads": 3}, "a multiple of its num_key_value_heads"),
        ("eagle3", {"fc_norm": "false"}, "'false' for fc_norm"),
        ("eagle3", {"hidden_act": "gelu"}, "'gelu' for hidden_act"),
        ("eagle3", {"logit_scale": 0.5}, "0.5 for logit_scale"),
        ("eagle3", {"partial_rotary_factor": 0.5}, "0.5 for partial_rotary_factor"),
        ("eagle3", WINDOW | {"sliding_window": -1}, "-1 for sliding_window"),
        (
            "eagle3",
            {"rope_scaling": YARN | {"original_max_position_embeddings": 10**9}},
            "original_max_position_embeddings times its factor",
        ),
    ],
)
def test_a_wrong_config_is_refused_before_anything_loads(target, tmp_path, method, keys, message):
    folder = publish(make_head(target, steps=0), tmp_path, **keys)
    arguments = EngineArgs(str(target), speculative_config=speculation(folder, method=method))
    with pytest.raises(ValueError, match=message):
        arguments.create_engine_config()


@pytest.mark.parametrize(("own", "given"), [("eagle3", "eagle"), ("eagle", "eagle3")])
def test_a_head_whose_tensors_alone_show_its_method(target, tmp_path, own, given):
    with pytest.raises(ValueError, match=f'set "method": "{own}"'):
        serve(target, save_head(make_head(target, own, steps=0), tmp_path), given)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"fc.weight": None}, "lacks the tensor fc.weight"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({"d2t": None}, "lacks the tensor d2t"),
        ({"layers.0.self_attn.k_proj.weight": None}, "layers.0.self_attn.k_proj.weight"),
        ({"fc.weight": torch.ones(64, 128)}, "fc.weight has shape [64, 128], but its"),
        ({"norm.weight": torch.full([64], torch.nan)}, "norm.weight holds values that are"),
        ({"d2t": torch.full([90], 50)}, "d2t points outside"),
        ({"fc_norm.0.weight": torch.ones(64)}, "has a tensor fc_norm.0.weight"),
        ({"layers.0.mlp.up_proj.bias": torch.ones(128)}, "has a tensor layers.0.mlp.up_proj"),
    ],
)
def test_broken_checkpoint(target, head, head_folder, tensors, message):
    kept = [(name, t) for name, t in (head.tensors | tensors).items() if t is not None]
    args = EngineArgs(str(target), speculative_config=speculation(head_folder))
    config = args.create_engine_config()
    with set_current_vllm_config(config), pytest.raises(ValueError, match=re.escape(message)):
        EagleCheckpoint(config, kept).build(32)
