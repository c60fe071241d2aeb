"""The settings of Intel Neural Compressor with which vllm-gaudi's own tests start a server."""

import json

import pytest
from vllm import EngineArgs

from tests.support.checkpoints.fp8 import fp8_layers, save_fp8, save_inc
from tests.support.checkpoints.models import save_target
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import DEVICE, not_on_sim
from tests.support.engine import Engine, prompt

UNIT = {"method": "HOOKS", "mode": "QUANTIZE", "scale_method": "unit_scale", "dump_stats_path": ""}
DYNAMIC = {"dynamic_quantization": "True", "scale_method": "MAXABS_PCS_POW2"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("source"), num_hidden_layers=1)


@pytest.fixture
def quant_config(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_CONFIG", str(file := tmp_path / "quant.json"))
    return lambda settings: file.write_text(json.dumps(settings))


def scales_of(source):
    """Those of the cache, and on a card also that of a linear layer's input."""
    runner = Engine(source, quantization="inc", kv_cache_dtype="fp8_inc", enforce_eager=True).runner
    [cache], layers = runner.target.attention.values(), fp8_layers(runner.target.model)
    scales = [cache.k_scale, cache.v_scale]
    if DEVICE != "cpu":
        scales.append(layers["model.layers.0.self_attn.o_proj.fp8"].input_scale)
    assert len(layers) == 4
    return [float(scale) / runner.device.kernels.fp8.widening for scale in scales]


def test_unit_scales_need_no_measurements(source, quant_config):
    quant_config(UNIT | {"ignore_modules_wo_measures": True})
    assert set(scales_of(source)) == {1}


@pytest.mark.parametrize("method", ["maxabs_hw_opt_weight", "ACT_MAXABS_POW2_WEIGHTS_PCS_OPT_POW2"])
def test_methods_that_differ_only_for_weights(source, tmp_path, monkeypatch, method):
    monkeypatch.setenv("QUANT_CONFIG", str(save_inc(tmp_path, 1, scale_method=method)))
    assert scales_of(source)[:2] == [1 / 4, 1 / 2]


@not_on_sim
def test_an_fp8_checkpoint_keeps_its_own_scales(source, tmp_path, quant_config, log):
    quant_config(DYNAMIC)
    checkpoint, twin = save_fp8(source, tmp_path, "fp8 block")
    assert_greedy(twin, Engine(checkpoint, enforce_eager=True).run([prompt(9)], 8))
    assert "ignores QUANT_CONFIG, since it serves an FP8 checkpoint" in log.text


@pytest.mark.parametrize(
    ("settings", "cache", "advice"),
    [
        ({"mode": "MEASURE"}, "auto", "for mode.*; unset QUANT_CONFIG, since the checkpoint has"),
        ({"scale_method": "maxabs_hw"}, "fp8_inc", "measurements.*; set --kv-cache-dtype auto"),
    ],
)
def test_what_an_fp8_checkpoint_cannot_take(
    source, tmp_path, quant_config, settings, cache, advice
):
    quant_config(settings)
    checkpoint, _ = save_fp8(source, tmp_path, "fp8 block")
    with pytest.raises(ValueError, match=advice):
        EngineArgs(str(checkpoint), kv_cache_dtype=cache).create_engine_config()
