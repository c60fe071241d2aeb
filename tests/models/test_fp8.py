"""FP8 weights and caches. The CPU equals the dequantised model, and a card is near it."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints.architectures import (
    answer_prompts,
    assert_equal_to,
    change_config,
    save_tiny,
    small_engine,
)
from tests.support.checkpoints.families import EXPERTS
from tests.support.checkpoints.fp8 import (
    FORMATS,
    change_tensors,
    compressed,
    fp8_layers,
    rounded,
    save_fp8,
    save_inc,
)
from tests.support.checkpoints.models import save_target
from tests.support.checkpoints.reference import Head, assert_greedy, load_target
from tests.support.devices import DEVICE, also_lazy, marked, not_on_sim, on_sim, wide, wide_on_sim
from tests.support.engine import Engine, assert_drafts, prompt, speculation

on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="a card rounds its activations too")
on_a_card = pytest.mark.skipif(DEVICE == "cpu", reason="the CPU does not round its activations")
LAYER = "model.layers.0"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One layer is dense, and one has experts."""
    options = EXPERTS | {"num_hidden_layers": 2, "mlp_only_layers": [0]}
    return save_target(tmp_path_factory.mktemp("source"), "qwen3_moe", **options)


def errors(twin, answers):
    """How far the logprobs of a prompt's tokens are from the twin's."""
    found = []
    for answer in answers:
        expected = load_target(str(twin))(torch.tensor([answer.prompt])).logits[0].log_softmax(1)
        scored = zip(expected, answer.prompt[1:], answer.output.prompt_logprobs[1:], strict=False)
        found += [ours[token].logprob - float(theirs[token]) for theirs, token, ours in scored]
    return torch.tensor(found).abs()


@on_the_cpu
@pytest.mark.parametrize(
    "name",
    [
        *("compressed dynamic", "fp8 block", "modelopt"),
        *marked(wide, "compressed static", "compressed block", "fp8 static"),
    ],
)
def test_the_cpu_equals_the_dequantised_model(source, tmp_path, name):
    checkpoint, twin = save_fp8(source, tmp_path, name)
    engine = small_engine(checkpoint)
    assert_equal_to(load_target(str(twin)), answer_prompts(engine))
    layers = fp8_layers(engine.runner.target.model).values()
    assert len(layers) == 2 * 2 + 2 + 2, "the experts' weights lie in two stacks"
    assert {layer.panels.itemsize for layer in layers} == {1}


@on_a_card
@pytest.mark.parametrize(
    ("name", "chip"),
    [
        pytest.param("compressed cache", "GAUDI2", marks=[wide_on_sim, also_lazy]),
        ("fp8 static", "GAUDI2"),
        ("fp8 block", "GAUDI3"),
    ],
)
def test_a_card_is_near_it_whatever_the_batch(source, tmp_path, monkeypatch, name, chip):
    if DEVICE == "sim":
        monkeypatch.setattr("hpu_specdec.devices.sim.card.CARD.chip", chip)
    checkpoint, twin = save_fp8(source, tmp_path, name)
    engine = Engine(checkpoint)
    [alone] = engine.run([prompt(60)], 2, prompt_logprobs=0)
    among = engine.run([prompt(60), prompt(9)], 3, prompt_logprobs=0)
    own = errors(twin, [alone])
    assert 0.001 < own.mean() < 0.1
    assert (own - errors(twin, among[:1])).abs().median() < 1e-4
    assert alone.tokens == among[0].tokens[:2]


@on_sim
def test_a_gaudi_2_cannot_read_the_codes_of_a_checkpoint():
    codes = torch.tensor([240.0, 256.0]).to(torch.float8_e4m3fn)
    found = torch.ops.hpu.cast_from_fp8(codes, torch.ones(1), torch.float32)
    assert found[0] == 240 and found[1].isnan()


@on_the_cpu
def test_every_code_has_its_value():
    from hpu_specdec.devices.cpu.fp8 import CASTS

    codes = torch.arange(256, dtype=torch.uint8).view(2, 128)[:, :127]  # The last ones are NaN.
    values = CASTS.decode(codes, torch.ones(1), torch.float32)
    assert torch.equal(values, codes.view(torch.float8_e4m3fn).float())
    assert CASTS.encode(torch.tensor([1e9, -470]), torch.ones(1)).tolist() == [126, 254]


@on_the_cpu
@pytest.mark.parametrize("flag", ["fp8_per_channel", *marked(wide, "fp8")])
def test_quantising_at_load(source, flag):
    engine = Engine(source, quantization=flag, dtype="bfloat16", enforce_eager=True)
    assert_quantised_at_load(engine, source)
    assert errors(source, engine.run([prompt(40)], 1, prompt_logprobs=0)).mean() < 0.1


def assert_quantised_at_load(engine, source):
    layer = fp8_layers(engine.runner.target.model)[f"{LAYER}.mlp.down_proj.fp8"]
    weight = load_file(source / "model.safetensors")[f"{LAYER}.mlp.down_proj.weight"]
    codes, scales, _ = rounded(weight.bfloat16().float(), "channel")
    assert torch.equal(layer(torch.eye(weight.shape[1])).T, codes.float() * scales)


@on_the_cpu
def test_layers_that_a_model_holds_twice_are_quantised_once(tmp_path):
    save_tiny("Gemma4ForCausalLM", tmp_path)
    engine = Engine(tmp_path, quantization="fp8_per_channel", dtype="bfloat16", enforce_eager=True)
    assert_quantised_at_load(engine, tmp_path)


@on_the_cpu
@pytest.mark.parametrize("name", ["compressed cache", "compressed dynamic"])
def test_an_fp8_cache_has_its_scales_and_more_blocks(source, tmp_path, name):
    checkpoint, twin = save_fp8(source, tmp_path, name)
    has_scheme, memory = name == "compressed cache", {"num_gpu_blocks_override": None}
    options = memory | {"kv_cache_dtype": "auto" if has_scheme else "fp8_inc"}
    engine = small_engine(checkpoint, kv_cache_memory_bytes=2**18, **options)
    caches = list(engine.runner.target.attention.values())
    assert sum(cache.keys.nbytes + cache.values.nbytes for cache in caches) == 2**18
    assert caches[0].keys.itemsize == 1  # So it has twice the blocks of one in bfloat16.
    scales = [float(caches[1].k_scale), float(caches[1].v_scale)]
    assert scales == pytest.approx([0.02, 0.03] if has_scheme else [1, 1])
    assert 0.001 < errors(twin, engine.run([prompt(60)], 1, prompt_logprobs=0)).mean() < 0.1

    # Chunks, drafts and neighbours change nothing, since a token always reads what was stored.
    drafted = answer_prompts(engine)
    plain = Engine(checkpoint, enforce_eager=True, **options | {"num_gpu_blocks_override": 64})
    for answer in drafted:
        assert plain.run([answer.prompt], len(answer.tokens))[0].tokens == answer.tokens


EXPERT = "model.layers.1.mlp.experts.2.up_proj"


@not_on_sim
@pytest.mark.parametrize(
    ("name", "tensor", "value", "named"),
    [
        ("compressed dynamic", f"{LAYER}.self_attn.k_proj.weight_scale", None, "qkv_proj"),
        ("compressed dynamic", f"{LAYER}.mlp.up_proj.weight_scale", torch.ones(256, 1), "up_proj"),
        ("compressed dynamic", f"{LAYER}.mlp.down_proj.weight_scale", torch.ones(64), "down_proj"),
        ("fp8 static", f"{LAYER}.mlp.down_proj.input_scale", torch.tensor(torch.inf), "down_proj"),
        ("fp8 static", f"{EXPERT}.weight_scale", None, "experts"),
        ("fp8 block", f"{EXPERT}.weight_scale_inv", torch.ones(1, 4), "experts.w13"),
        ("compressed cache", f"{LAYER}.self_attn.v_scale", None, "attn"),
        ("compressed cache", f"{LAYER}.self_attn.k_scale", torch.ones(2), "attn"),
        ("modelopt", f"{LAYER}.self_attn.o_proj.weight", None, "o_proj"),
        ("modelopt", f"{LAYER}.self_attn.o_proj.weight", torch.ones(64, 64), "o_proj"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_scale_stops_start_up_with_its_name(source, tmp_path, name, tensor, value, named):
    checkpoint, _ = save_fp8(source, tmp_path, name)
    change_tensors(checkpoint, {tensor: value})
    with pytest.raises(ValueError, match=rf"layers\.\d\.\S*{named}\S*{tensor.split('.')[-1]}"):
        Engine(checkpoint)


@not_on_sim
def test_a_missing_norm_stops_start_up_too(source, tmp_path):
    checkpoint, _ = save_fp8(source, tmp_path, "compressed dynamic")
    change_tensors(checkpoint, {"model.norm.weight": None})
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        Engine(checkpoint)


@not_on_sim
@pytest.mark.parametrize(
    ("part", "changes", "complaint"),
    [
        ("weights", {"type": "int"}, "weights in int8"),
        ("weights", {"strategy": "group", "group_size": 32}, "the strategy group"),
        ("input_activations", {"symmetric": False}, "activations in asymmetric float8"),
    ],
)
def test_other_schemes_are_refused(source, tmp_path, part, changes, complaint):
    checkpoint, _ = save_fp8(source, tmp_path, "compressed dynamic")
    config = compressed("channel", True)
    config["config_groups"]["group_0"][part] |= changes
    change_config(checkpoint, quantization_config=config)
    with pytest.raises(ValueError, match=f"hpu-specdec does not support .*{complaint}"):
        Engine(checkpoint)


@on_a_card
def test_static_scales_from_inc(target, tmp_path, monkeypatch):
    blocked = {"blocklist": {"types": [], "names": [r"layers\.[1-7]\.mlp"]}}
    monkeypatch.setenv("QUANT_CONFIG", str(save_inc(tmp_path, 8, **blocked)))
    runner = Engine(target, quantization="inc", kv_cache_dtype="fp8_inc").runner
    layers, widening = fp8_layers(runner.target.model), runner.device.kernels.fp8.widening
    cache = runner.target.attention[f"{LAYER}.self_attn.attn"]
    assert len(layers) == 2 * 8 + 2
    scales = layers[f"{LAYER}.self_attn.o_proj.fp8"].input_scale, cache.k_scale, cache.v_scale
    # The maxima are 14, 28 and 56, and each is to get a quarter of the largest code.
    assert [float(scale) / widening for scale in scales] == [1 / 8, 1 / 4, 1 / 2]


@not_on_sim
@pytest.mark.parametrize(
    ("settings", "options", "complaint"),
    [
        ({"mode": "MEASURE"}, {}, "'measure' for mode.*--quantization fp8_per_channel"),
        ({"scale_method": "hw_aligned_single_scale"}, {}, "the scale_method hw_aligned"),
        ({"fp8_config": "E5M2"}, {}, "for fp8_config"),
        ({"scale_params": {"input_backoff": 1}}, {}, "for scale_params"),
        ({"dump_stats_path": "elsewhere"}, {}, "elsewhere_hooks_maxabs_0_1.json is not a file"),
        ({"layers": 7}, {}, "no finite measurement.* model.layers.7.self_attn.qkv_proj"),
        ({"blacklist": {"names": ["attn"]}}, {"kv_cache_dtype": "fp8_inc"}, "cache-dtype auto"),
        ({}, {"quantization": None}, "QUANT_CONFIG without --quantization inc"),
    ],
)
def test_what_cannot_be_taken_from_inc(target, tmp_path, monkeypatch, settings, options, complaint):
    monkeypatch.setenv("QUANT_CONFIG", str(save_inc(tmp_path, **{"layers": 8} | settings)))
    with pytest.raises(ValueError, match=complaint):
        Engine(target, **{"quantization": "inc"} | options)


@on_the_cpu
def test_an_fp8_head_drafts_as_its_twin_does(target, head_folder, tmp_path):
    covered = r"(_proj|fc|lm_head)\.weight$"
    checkpoint, twin = save_fp8(head_folder, tmp_path, "compressed dynamic", covered)
    config = FORMATS["compressed dynamic"][2] | {"ignore": []}
    change_config(checkpoint, quantization_config=config)
    engine = Engine(target, speculation(checkpoint), enforce_eager=True)
    answers = engine.run([prompt(20), prompt(3)])
    assert len(fp8_layers(engine.runner.drafter.head)) == 9
    assert_greedy(target, answers)
    assert_drafts(Head.load(target, twin), answers)


@on_the_cpu
@pytest.mark.parametrize(
    ("name", "of_target", "of_drafter"),
    [
        ("llama+draft_model", "fp8", None),
        pytest.param("llama+draft_model", None, "fp8", marks=wide),
        pytest.param("mixtral+eagle3", None, "fp8", marks=wide),
        ("qwen3_5+mtp", "fp8", "fp8"),
    ],
)
def test_a_drafter_is_in_fp8_or_not_whatever_its_target(pairs, name, of_target, of_drafter):
    pair, options = pairs(name), {"quantization": of_target, "enforce_eager": True}
    speculative = {"quantization": of_drafter, "kv_cache_dtype": "fp8"}
    engine = pair.engine(speculative=speculative, **options)
    drafter = engine.runner.drafter
    own = drafter.decoder.model if "model" in name else drafter.head
    assert bool(fp8_layers(own)) == bool(of_drafter)
    [answer], [plain] = (
        engine.run([prompt(11)], 30),
        pair.engine(0, **options).run([prompt(11)], 30),
    )
    assert answer.tokens == plain.tokens and max(answer.bursts) > 1


@on_the_cpu
@wide
@pytest.mark.parametrize("covered", [r"^model.*mlp.*_proj", r"mlp.*_proj"], ids=["plain", "in FP8"])
def test_the_nextn_head_of_an_fp8_checkpoint(pairs, tmp_path, covered):
    pair = pairs("qwen3_5+mtp")
    checkpoint, twin = save_fp8(pair.target, tmp_path, "compressed block", covered)
    config = FORMATS["compressed block"][2] | {"ignore": ["lm_head", "re:.*_attn.*"]}
    change_config(checkpoint, quantization_config=config)
    engine = pair._replace(target=checkpoint).engine(enforce_eager=True)
    [answer] = engine.run([prompt(11)], 30)
    assert len(fp8_layers(engine.runner.drafter.head)) == (0 if "model" in covered else 2)
    assert_greedy(twin, [answer])
    assert max(answer.bursts) > 1
