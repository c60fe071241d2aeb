"""Every tensor and key of a target's checkpoint is used, harmless, or refused by name."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from hpu_specdec.models.compared import COMPARED
from tests.support.checkpoints.architectures import assert_equal_to, change_config, save_tiny
from tests.support.checkpoints.families import EXPERTS, save_routed_in_groups
from tests.support.checkpoints.fp8 import (
    FORMATS,
    change_tensors,
    fp8_layers,
    rename_tensors,
    save_fp8,
)
from tests.support.checkpoints.models import HIDDEN, VOCAB, save_target
from tests.support.checkpoints.reference import assert_greedy, load_target
from tests.support.devices import DEVICE, not_on_sim, wide
from tests.support.engine import Engine, prompt

LAYER = "model.layers.1"
# Like DeepSeek's own, this leaves `eh_proj` and the routers as they are.
PROJECTIONS = r"(?<!eh)_proj\w*\.weight$"


@register_model_loader("streamed")
class StreamedLoader(BaseModelLoader):
    """Like Run:ai's streamer, it hands a model all the tensors in one call."""

    def download_model(self, model_config):
        pass

    def load_weights(self, model, model_config):
        tensors = load_file(Path(model_config.model) / "model.safetensors")
        model.load_weights((name, each.clone()) for name, each in tensors.items())


def serve(folder, **options):
    return Engine(folder, enforce_eager=DEVICE == "cpu", **options)


def assert_serves(checkpoint, twin, **options):
    """A card also rounds its activations, so there only most tokens are the twin's."""
    engine = serve(checkpoint, **options)
    answers = engine.run([prompt(20)], 12, logprobs=3)
    if DEVICE == "cpu":
        assert_equal_to(load_target(str(twin)), answers)
    assert_greedy(twin, answers, share=0.7)
    return engine


def save_sparse(folder):
    return save_target(folder, "qwen3_moe", num_hidden_layers=2, **EXPERTS)


@not_on_sim
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (f"{LAYER}.self_attn.o_proj.bias", [HIDDEN]),  # vLLM skips these two,
        (f"{LAYER}.mlp.experts.4.up_proj.weight", [32, HIDDEN]),
        (f"{LAYER}.self_attn.sinks", [4]),  # and stops on these with an error of its own.
        (f"{LAYER}.self_attn.o_proj.weight_scale", []),
        ("model.layers.2.self_attn.k_scale", []),
    ],
)
def test_a_tensor_without_a_place_is_refused(tmp_path, name, shape):
    change_tensors(save_sparse(tmp_path), {name: torch.ones(shape)})
    with pytest.raises(ValueError, match=f"(tensor|scale) {name}, .* no (place|such)"):
        serve(tmp_path)


@not_on_sim
@pytest.mark.parametrize(
    ("name", "shape"),
    [("model.norm.weight", [3]), (f"{LAYER}.self_attn.q_proj.weight", [2 * HIDDEN, HIDDEN])],
    ids=["too small", "vLLM would cut it"],
)
def test_a_misshapen_tensor_is_named(tmp_path, name, shape):
    change_tensors(save_sparse(tmp_path), {name: torch.ones(shape)})
    with pytest.raises(ValueError, match=f"{name}.* does not fit the model"):
        serve(tmp_path)


@not_on_sim
@pytest.mark.parametrize(
    ("name", "named"),
    [("self_attn.k_proj", "self_attn.qkv_proj"), ("mlp.experts.2.down_proj", "mlp.experts.*w2")],
)
def test_a_missing_part_of_a_fused_weight_is_refused(tmp_path, name, named):
    change_tensors(save_sparse(tmp_path), {f"{LAYER}.{name}.weight": None})
    with pytest.raises(ValueError, match=f"not initialized from checkpoint: ..{LAYER}.{named}"):
        serve(tmp_path)


@not_on_sim
def test_harmless_tensors(tmp_path):
    save_target(tmp_path, num_hidden_layers=2, tie_word_embeddings=True)
    model = load_target(str(tmp_path))
    harmless = {
        "lm_head.weight": model.lm_head.weight.clone(),
        f"{LAYER}.self_attn.rotary_emb.inv_freq": torch.ones(8),
        f"{LAYER}.self_attn.o_proj.bias": torch.zeros(HIDDEN),
        f"{LAYER}.self_attn.o_proj.weight_zero_point": torch.zeros(1),
    }
    change_tensors(tmp_path, harmless)
    assert_equal_to(model, serve(tmp_path).run([prompt(9)], 4, logprobs=3))


@not_on_sim
def test_an_lm_head_that_differs_from_its_tied_embedding_is_used_or_refused(tmp_path):
    save_target(tmp_path, num_hidden_layers=2, tie_word_embeddings=True)
    change_tensors(tmp_path, {"lm_head.weight": torch.randn(VOCAB, HIDDEN)})
    assert_equal_to(load_target(str(tmp_path)), serve(tmp_path).run([prompt(9)], 4, logprobs=3))

    # vLLM finds the second table only in safetensors.
    pickled = shutil.copytree(tmp_path, tmp_path / "pickled")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"lm_head\.weight .*set tie_word_embeddings to false"):
        serve(pickled)


@pytest.mark.parametrize(
    ("name", "load_format"),
    [
        ("fp8 block", "auto"),
        pytest.param("modelopt", "streamed", marks=not_on_sim),
        pytest.param("compressed dynamic", "auto", marks=[wide, not_on_sim]),
    ],
)
def test_an_lm_head_an_embedding_and_a_router_in_fp8(tmp_path, name, load_format):
    source = save_routed_in_groups(tmp_path / "source", "glm4_moe", num_hidden_layers=2)
    covered = r"(_proj|lm_head|embed_tokens|mlp\.gate)\.weight$"
    assert_serves(*save_fp8(source, tmp_path, name, covered), load_format=load_format)


@not_on_sim
def test_codes_without_their_scale_are_refused(target, tmp_path):
    checkpoint, _ = save_fp8(target, tmp_path, "compressed dynamic", r"(_proj|lm_head)\.weight$")
    change_tensors(checkpoint, {"lm_head.weight_scale": None})
    with pytest.raises(ValueError, match=r"lm_head\.weight is in FP8, but .* no scale"):
        serve(checkpoint)


def test_the_names_that_transformers_gives_static_scales(tmp_path):
    """Devstral 2 is published so."""
    source = save_target(tmp_path / "source", "mistral", num_hidden_layers=2)
    checkpoint, twin = save_fp8(source, tmp_path, "fp8 static")
    rename_tensors(checkpoint, weight_scale="weight_scale_inv", input_scale="activation_scale")
    keys = {"dequantize": False, "modules_to_not_convert": ["lm_head"], "weight_block_size": None}
    config = {"quant_method": "fp8", "activation_scheme": "static"} | keys
    change_config(checkpoint, quantization_config=config)
    assert_serves(checkpoint, twin)


@not_on_sim
@pytest.mark.parametrize(
    ("name", "family"),
    [("compressed block", "glm4_moe"), pytest.param("fp8 block", "deepseek_v3", marks=wide)],
)
def test_an_mtp_head_whose_eh_proj_is_in_fp8(pairs, tmp_path, name, family):
    pair = pairs(f"{family}+mtp")
    folders = save_fp8(pair.target, tmp_path, name, r"_proj\w*\.weight$")
    engines = [pair._replace(target=each).engine(enforce_eager=True) for each in folders]
    [found], [expected] = (engine.run([prompt(11)], 20) for engine in engines)
    assert found.verifies == expected.verifies and max(found.bursts) > 1
    assert fp8_layers(engines[0].runner.drafter.head)


@not_on_sim
def test_a_tensor_without_a_place_in_an_mtp_head_is_refused(pairs, tmp_path):
    pair, name = pairs("glm4_moe+mtp"), "model.layers.3.eh_proj.bias"
    checkpoint, _ = save_fp8(pair.target, tmp_path, "compressed block", PROJECTIONS)
    change_tensors(checkpoint, {name: torch.ones(HIDDEN)})
    with pytest.raises(ValueError, match=f"tensor {name}, .* no place"):
        pair._replace(target=checkpoint).engine(enforce_eager=True)


@pytest.mark.parametrize(
    ("name", "stem", "dtype"),
    [
        ("compressed cache", "self_attn.{0}_scale", "auto"),
        pytest.param("modelopt", "self_attn.{0}_proj.{0}_scale", "auto", marks=not_on_sim),
        pytest.param(
            "compressed cache", "self_attn.{0}_scale", "fp8_inc", marks=[wide, not_on_sim]
        ),
    ],
)
def test_latent_attention_and_its_mtp_head_take_their_cache_scales(
    pairs, tmp_path, name, stem, dtype
):
    pair, scales = pairs("deepseek_v3+mtp"), [0.02, 0.03, 0.04, 0.05]
    checkpoint, twin = save_fp8(pair.target, tmp_path, name, PROJECTIONS)
    for kind, values in {"k": scales, "v": [1.0] * 4}.items():
        names = (f"model.layers.{n}.{stem.format(kind)}" for n in range(4))
        change_tensors(checkpoint, dict(zip(names, map(torch.tensor, values), strict=True)))
    scheme = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
    change_config(checkpoint, quantization_config=FORMATS[name][2] | scheme)
    engine = serve(checkpoint, speculative_config=pair.speculation(), kv_cache_dtype=dtype)
    caches, widening = engine.runner.attention.values(), engine.runner.device.kernels.fp8.widening
    assert [cache.keys.itemsize for cache in caches] == [1] * 4
    assert [float(cache.k_scale) / widening for cache in caches] == pytest.approx(scales)
    assert_greedy(twin, engine.run([prompt(20)], 12), share=0.7)


@not_on_sim
def test_cache_scales_beside_plain_weights_and_those_for_queries(tmp_path, log):
    save_target(tmp_path, num_hidden_layers=2)
    scales = {"kv_scale": 0.25, "q_scale": 0.5}
    change_tensors(tmp_path, {f"{LAYER}.self_attn.{k}": torch.tensor(v) for k, v in scales.items()})
    caches = serve(tmp_path, kv_cache_dtype="fp8").runner.attention.values()
    assert [(float(each.k_scale), float(each.v_scale)) for each in caches] == [(1, 1), (0.25, 0.25)]
    assert f"does not round queries to FP8, so it needs no {LAYER}.self_attn.q_scale" in log.text


def quant_config(target, config):
    return EngineArgs(
        str(target), hf_overrides={"quantization_config": config}
    ).create_engine_config()


@not_on_sim
@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("fp8 block", {"fmt": "e4m3", "scale_fmt": "ue8m0", "modules_to_not_convert": ["lm_head"]}),
        (
            "compressed dynamic",
            {"quantization_status": "compressed", "global_compression_ratio": 1.2, "version": "0.1"}
            | {"kv_cache_scheme": None, "sparsity_config": {}, "transform_config": {}},
        ),
        ("modelopt", {"producer": {"name": "modelopt", "version": "0.33"}, "ignore": ["lm_head"]}),
    ],
)
def test_the_keys_of_a_quantisation_config(target, name, published):
    config = FORMATS[name][2] | published
    assert quant_config(target, config | {"rotation": None}).quant_config.is_stored
    with pytest.raises(ValueError, match="the key rotation in a quantization_config"):
        quant_config(target, config | {"rotation": "hadamard"})


@not_on_sim
def test_the_log_tells_of_a_scale_for_each_token_in_place_of_another(target, log):
    config = FORMATS["compressed static"][2]
    group = config["config_groups"]["group_0"]
    group = group | {"input_activations": group["input_activations"] | {"dynamic": True}}
    quant_config(target, config | {"config_groups": {"group_0": group}})
    assert (
        "each token has one scale, although the checkpoint asks for one for each tensor" in log.text
    )


@not_on_sim
def test_the_log_tells_of_an_architecture_that_was_never_compared(tmp_path, log):
    save_tiny("LlamaForCausalLM", tmp_path, num_hidden_layers=1)
    serve(tmp_path)
    assert "never been compared" not in log.text
    change_config(tmp_path, architectures=["IQuestCoderForCausalLM"])
    serve(tmp_path)
    assert re.search("IQuestCoderForCausalLM .* never been compared", log.text)


def test_the_compared_architectures_are_those_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    listed = re.search(r"^\| Right \| \d+ \| (.*) \|$", page, re.MULTILINE)[1].split(", ")
    names = {re.sub("ForCausalLM|LMHeadModel", "", name) for name in COMPARED}
    assert {name for name in names if "ForConditional" not in name} == set(listed)
