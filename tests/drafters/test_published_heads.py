"""Heads as other trainers publish them: every tensor and key is used, harmless, or refused."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs
from vllm.config import set_current_vllm_config

from hpu_specdec.devices.layers import FP8Linear
from hpu_specdec.drafters.eagle.checkpoint import EagleCheckpoint
from hpu_specdec.drafters.heads import loader
from hpu_specdec.online.tensorfiles import write_tensors
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.run import open_head
from hpu_specdec.training.target import vocabulary_weights
from tests.support.checkpoints.architectures import change_config
from tests.support.checkpoints.block_heads import make_block_head
from tests.support.checkpoints.fp8 import (
    FORMATS,
    change_tensors,
    fp8_layers,
    rename_tensors,
    save_fp8,
)
from tests.support.checkpoints.models import HIDDEN, make_head, save_head
from tests.support.checkpoints.reference import Head
from tests.support.devices import DEVICE, not_on_sim, on_gaudi, wide
from tests.support.engine import Engine, assert_drafts, prompt, speculation

DSPARK = {"publisher": "DeepSpec", "block": 4, "anchor_first": True, "markov": "gated"}
SPECULATORS = {"publisher": "speculators", "block": 5, "markov": "vanilla"}
NESTED = ("mask_token_id", "target_layer_ids", "markov_rank", "markov_head_type")


def serve(target, folder, method, **options):
    config = speculation(folder, method=method)
    return Engine(target, config, enforce_eager=DEVICE == "cpu", max_num_seqs=2, **options)


def engine_config(target, folder, method):
    config = speculation(folder, method=method)
    return EngineArgs(str(target), speculative_config=config).create_engine_config()


def start_training(target, output, **settings):
    config = TrainConfig(target=str(target), output=output, with_decode=True, **settings)
    return open_head(config, EngineArgs(str(target)).create_model_config())


def without_its_layout(head, folder, proposed):
    config = head.config()
    del config["sample_from_anchor"]
    config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] = proposed
    (head.save(folder) / "config.json").write_text(json.dumps(config))
    return folder


@not_on_sim
@pytest.mark.parametrize(("proposed", "anchor_first"), [(4, False), (5, True)])
def test_a_speculators_dspark_that_does_not_state_its_layout(
    target, tmp_path, log, proposed, anchor_first
):
    head = make_block_head(target, steps=0, anchor_first=anchor_first, **SPECULATORS)
    engine = serve(target, without_its_layout(head, tmp_path, proposed), "dspark")
    assert_drafts(head, engine.run([prompt(20)], 8))
    assert f"takes the absent sample_from_anchor to be {anchor_first}".lower() in log.text


@not_on_sim
def test_a_dspark_that_we_trained_from_such_a_head_keeps_its_layout(target, tmp_path):
    """dbcaae7 copied the config, and trained the head as if the key were true."""
    head = make_block_head(target, steps=0, anchor_first=True, **SPECULATORS)
    theirs, ours = (without_its_layout(head, tmp_path / name, 4) for name in ("theirs", "ours"))
    write_tensors(ours / "model.safetensors", load_file(theirs / "model.safetensors"))
    assert_drafts(head, serve(target, ours, "dspark").run([prompt(20)], 8))
    for draft, drafts in [(theirs, 4), (ours, 5)]:
        output = tmp_path / f"from {draft.name}"
        assert (
            start_training(target, output, draft=str(draft), method="dspark").num_drafts == drafts
        )


@pytest.mark.parametrize(
    ("publisher", "method"),
    [
        ("SpecForge", "dspark"),
        pytest.param("ModelOpt", "dspark", marks=not_on_sim),
        pytest.param("SpecForge", "dflash", marks=[wide, not_on_sim]),
    ],
)
def test_a_dspark_in_dflashs_config(target, tmp_path, publisher, method):
    head = make_block_head(target, steps=0, **DSPARK)
    config, folder = head.config(), head.save(tmp_path)
    nested = {key: config.pop(key) for key in NESTED} | {"projector_type": "dspark"}
    del config["enable_confidence_head"], config["confidence_head_with_markov"]
    if publisher == "SpecForge":
        config |= {"architectures": ["DSparkDraftModel"], "auto_map": {"AutoModel": "dspark.D"}}
        nested |= {"attention_mode": "gqa", "confidence_head_alpha": 1.0}
        nested |= {"confidence_head_with_markov": True}
    else:
        config |= {"architectures": ["DFlashDraftModel"], "torch_dtype": "bfloat16"}
        nested |= {"shift_label": True, "use_confidence_head": True}
        rename_tensors(folder, **{"markov_head.": "", "confidence_head.proj": "confidence_proj"})
    (folder / "config.json").write_text(json.dumps(config | {"dflash_config": nested}))
    assert_drafts(head, serve(target, folder, method).run([prompt(20)], 8))


@not_on_sim
def test_stock_vllm_reads_a_new_dspark_head_as_we_do(target, tmp_path):
    """vLLM's drafter needs a GPU, so this asks the helpers and the keys that it reads."""
    from vllm.model_executor.models.qwen3_dflash import dflash_has_any_non_causal

    ours = start_training(target, tmp_path, method="dspark").head.config
    draft = engine_config(target, tmp_path, "dspark").speculative_config.draft_model_config
    read = draft.hf_config
    assert draft.architectures == ["Qwen3DSparkModel"]
    assert ours.sample_from_anchor and not getattr(read, "dspark_bonus_anchor", False)
    assert tuple(n + 1 for n in read.dflash_config["target_layer_ids"]) == ours.aux_layer_ids
    assert all(ours.causal_layers) and not dflash_has_any_non_causal(read)
    assert read.sliding_window == ours.sliding_window and not ours.window_from_anchor


@not_on_sim
@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("eagle3", {"residual_multiplier": 0.2}, "support residual_multiplier in the drafter's"),
        ("eagle3", {"eagle_config": {"use_gate": False}}, "support eagle_config.use_gate in"),
        ("eagle3", {"eagle_config": {"use_mtp_layernorm": True}}, "True for use_mtp_layernorm"),
        ("eagle3", {"rope_scaling": {"rope_type": "default", "rope_dim": 8}}, "scaling.rope_dim"),
        ("dflash", {"logit_bias_rank": 8}, "support logit_bias_rank in the drafter's"),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, "'domino' in projector_type"),
        ("dflash", {"dflash_config": {"attention_mode": "mla"}}, "'mla' in attention_mode"),
        ("dflash", {"dflash_config": {"shift_label": False}}, "shift_label must be True"),
    ],
)
def test_a_key_that_may_matter_is_refused(target, tmp_path, method, keys, message):
    if method == "eagle3":
        save_head(make_head(target, steps=0), tmp_path)
    else:
        make_block_head(target, steps=0, **DSPARK).save(tmp_path)
    change_config(tmp_path, **keys)
    with pytest.raises(ValueError, match=message):
        engine_config(target, tmp_path, method)


@not_on_sim
def test_the_harmless_keys_of_published_heads(target, tmp_path):
    keys = {"_name_or_path": "a", "bos_token_id": 1, "torch_dtype": "float16", "use_cache": True}
    keys |= {"pretraining_tp": 1, "max_window_layers": 36, "target_model_type": "gemma3_text"}
    keys |= {"transformers_version": "4.28.1", "torchscript": False, "num_beams": 1, "novel": None}
    nested = {"use_input_layernorm_in_first_layer": True, "use_last_layernorm": True}
    nested |= {"use_mtp_layernorm": False, "next_layer_regular": True, "parallel_draft_step": 1}
    copied = {"num_local_experts": 8}
    change_config(save_head(make_head(target, steps=0), tmp_path), eagle_config=nested, **keys)
    change_config(tmp_path, **copied)
    config = speculation(tmp_path)
    EngineArgs(str(target), speculative_config=config, hf_overrides=copied).create_engine_config()


@not_on_sim
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hidden_norm.weight", "has a tensor hidden_norm.weight"),
        ("fc.input_scale", "has a tensor fc.input_scale"),
        ("layers.0.hidden_norm.weight", "are for the same weight"),
    ],
)
def test_a_tensor_without_a_place_is_refused(target, tmp_path, name, message):
    change_tensors(save_head(make_head(target, steps=0), tmp_path), {name: torch.ones(HIDDEN)})
    with pytest.raises(ValueError, match=message):
        serve(target, tmp_path, "eagle3")


@not_on_sim
def test_a_head_that_specforge_trained_without_a_final_norm(target, tmp_path, log):
    """The norm's weight then has its first value, and would change every draft's probability."""
    head = make_head(target, steps=0)
    head = replace(head, tensors=head.tensors | {"norm.weight": torch.ones(HIDDEN)})
    change_config(folder := save_head(head, tmp_path / "head"), norm_output=False)
    start_training(target, tmp_path / "ours", draft=str(folder), method="eagle3")
    for each in (folder, tmp_path / "ours"):
        engine, states = serve(target, each, "eagle3"), 3 * torch.randn(2, HIDDEN)
        assert torch.equal(engine.runner.drafter.head.norm(states), states)
    assert_drafts(head, serve(target, folder, "eagle3").run([prompt(20)], 8))


@not_on_sim
@pytest.mark.parametrize(
    ("layout", "options", "logged"),
    [
        ("speculators", {"norm_before_residual": True}, "absent norm_before_residual to be true"),
        ("safetensors", {"rope_theta": 500.0}, "uses the head's rope_theta of 500.0"),
        ("block", {"layer_outputs": (0, 7)}, "last layer's output before the final norm"),
    ],
)
def test_the_log_tells_what_a_checkpoint_leaves_open(
    target, tmp_path, log, layout, options, logged
):
    if layout == "block":
        serve(
            target, make_block_head(target, steps=0, **DSPARK, **options).save(tmp_path), "dspark"
        )
    else:
        serve(target, save_head(make_head(target, steps=0, **options), tmp_path, layout), "eagle3")
    assert logged in log.text


def in_fp8(source, folder, name, covered=r"(_proj|fc)\.weight$"):
    checkpoint, twin = save_fp8(source, folder, name, covered)
    change_config(checkpoint, quantization_config=FORMATS[name][2])
    return checkpoint, twin


@not_on_sim
@pytest.mark.parametrize("name", ["fp8 block", pytest.param("fp8 static", marks=wide)])
def test_an_fp8_head_is_not_rounded_again(target, tmp_path, name):
    source = save_head(make_head(target, steps=0, own=["lm_head"]), tmp_path / "source")
    checkpoint, twin = in_fp8(source, tmp_path, name)
    engine = serve(target, checkpoint, "eagle3")
    head, weight = engine.runner.drafter.head, load_file(twin / "model.safetensors")["fc.weight"]
    torch.testing.assert_close(head.fc(torch.eye(weight.shape[1])).T, weight)
    assert len(fp8_layers(head)) == 8 and "lm_head" not in fp8_layers(head)
    assert_drafts(Head.load(target, twin), engine.run([prompt(20)], 8))
    swapped = engine.llm.collective_rpc("hpu_specdec_load_draft", args=(str(twin),))[0]
    assert "differs from the served head in how fc is quantised" in swapped["error"]
    assert engine.llm.collective_rpc("hpu_specdec_load_draft", args=(str(checkpoint),))[0]["loaded"]


@not_on_sim
def test_an_fp8_block_head_drafts_as_its_twin_does(target, tmp_path):
    head = make_block_head(target, steps=0, **DSPARK)
    checkpoint, twin = in_fp8(
        head.save(tmp_path / "a"), tmp_path, "fp8 block", r"\d.*_proj\.weight$"
    )
    engine = serve(target, checkpoint, "dspark")
    head.tensors = load_file(twin / "model.safetensors")
    assert_drafts(head, engine.run([prompt(20)], 8))
    assert "context_projection.kv_proj" in fp8_layers(engine.runner.drafter.head)


@not_on_sim
def test_each_rank_keeps_the_scales_of_its_share_of_a_head(target, tmp_path, monkeypatch):
    """The second of eight ranks gets half a block of `o_proj`'s columns."""
    sizes = {"num_attention_heads": 8, "head_dim": 8}
    source = save_head(make_head(target, steps=0, **sizes), tmp_path / "source")
    checkpoint, twin = in_fp8(source, tmp_path, "fp8 block")
    drafter, plain = (
        serve(target, checkpoint, "eagle3").runner.drafter,
        load_file(twin / "model.safetensors"),
    )
    parallel = drafter.config.speculative_config.draft_parallel_config
    tensors = load_file(checkpoint / "model.safetensors")
    for rank, ranks in [(1, 2), (1, 8)]:
        group = SimpleNamespace(rank_in_group=rank, world_size=ranks)
        monkeypatch.setattr(loader, "get_tp_group", lambda group=group: group)
        monkeypatch.setattr(parallel, "tensor_parallel_size", ranks)
        with set_current_vllm_config(drafter.config):
            head = drafter._loader._build(EagleCheckpoint(drafter.config, tensors.items()))
        attention = head.layers[0].self_attn
        for layer, name, dim in [(attention.q_proj, "q", 0), (attention.o_proj.part, "o", 1)]:
            whole = plain[f"midlayer.self_attn.{name}_proj.weight"]
            assert torch.equal(layer.dequantised(), whole.chunk(ranks, dim)[rank])


def test_a_heads_cache_takes_its_scales(target, head_folder, tmp_path):
    checkpoint, _ = in_fp8(head_folder, tmp_path, "compressed cache")
    engine = serve(target, checkpoint, "eagle3", kv_cache_dtype="fp8")
    [cache], widening = (
        engine.runner.drafter.attention.values(),
        engine.runner.device.kernels.fp8.widening,
    )
    scales = [float(cache.k_scale) / widening, float(cache.v_scale) / widening]
    assert scales == pytest.approx([0.02, 0.03])
    assert max(engine.run([prompt(20)], 16)[0].bursts) > 1


@on_gaudi
def test_a_heads_inputs_take_their_scales(target, head_folder, tmp_path):
    engine = serve(target, in_fp8(head_folder, tmp_path, "fp8 static")[0], "eagle3")
    layers = [each for each in engine.runner.drafter.head.modules() if isinstance(each, FP8Linear)]
    scales = [
        float(layer.input_scale) / engine.runner.device.kernels.fp8.widening for layer in layers
    ]
    assert scales == pytest.approx([0.1] * 8)
    assert max(engine.run([prompt(20)], 16)[0].bursts) > 1


@not_on_sim
def test_a_trainer_reads_the_true_rows_of_an_fp8_lm_head(target, tmp_path):
    checkpoint, twin = save_fp8(target, tmp_path, "fp8 block", r"(_proj|lm_head)\.weight$")
    config = TrainConfig(target=str(checkpoint), output=tmp_path / "out")
    tables = vocabulary_weights(config, EngineArgs(str(checkpoint)).create_model_config())
    expected = load_file(twin / "model.safetensors")["lm_head.weight"]
    assert torch.equal(tables["head"].float(), expected)
