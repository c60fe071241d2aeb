"""Weights go to the device layer by layer. benchmarks/loading.py measures the host's memory."""

import json
import weakref
from functools import partial

import pytest
from safetensors.torch import load_file, save_file
from vllm import ModelRegistry

from hpu_specdec.devices.layers import Rotary
from tests.support.checkpoints.families import save_routed_in_groups
from tests.support.checkpoints.fp8 import change_tensors
from tests.support.checkpoints.models import save_target
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import not_on_sim, on_gaudi
from tests.support.engine import Engine, prompt


def most_written_bytes_on_the_host(folder, monkeypatch):
    """Follow each matrix from when vLLM writes it until it is freed, with no collector's help."""
    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    model_class = ModelRegistry.models[architecture].load_model_cls()
    written, totals, load_weights = [], [], model_class.load_weights

    def watched(model, weights):
        loaded = load_weights(model, weights)
        matrices = (each for each in map(model.get_parameter, loaded) if each.ndim > 1)
        written.extend(weakref.ref(each.untyped_storage()) for each in matrices)
        totals.append(sum(each().nbytes() for each in written if each() is not None))
        return loaded

    with monkeypatch.context() as patch:
        patch.setattr(model_class, "load_weights", watched)
        engine = Engine(folder, enforce_eager=True)
    assert sum(isinstance(each, Rotary) for each in engine.worker.get_model().modules()) == 1
    return max(totals)


@on_gaudi
@pytest.mark.parametrize(
    "save",
    [save_target, partial(save_routed_in_groups, model_type="deepseek_v3")],
    ids=["llama", "deepseek"],
)
def test_the_hosts_share_does_not_grow_with_depth(tmp_path, monkeypatch, save):
    folders = [save(tmp_path / str(n), num_hidden_layers=n) for n in (3, 12)]
    shallow, deep = (most_written_bytes_on_the_host(folder, monkeypatch) for folder in folders)
    assert deep == shallow < (folders[0] / "model.safetensors").stat().st_size / 2


@not_on_sim
@pytest.mark.parametrize("strategy", [None, "eager"])
def test_layers_whose_tensors_lie_in_several_files(tmp_path, strategy):
    tensors = load_file(save_target(tmp_path, num_hidden_layers=3) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        own = {name: tensors[name] for name in tensors if files[name] == file}
        save_file(own, tmp_path / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    engine = Engine(tmp_path, enforce_eager=True, safetensors_load_strategy=strategy)
    assert_greedy(tmp_path, engine.run([prompt(9)], 8))


@not_on_sim
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.input_layernorm.weight",
        "model.layers.1.mlp.gate.e_score_correction_bias",
        "model.norm.weight",
    ],
)
def test_a_missing_tensor_is_named(tmp_path, name):
    change_tensors(save_routed_in_groups(tmp_path, "glm4_moe", num_hidden_layers=2), {name: None})
    with pytest.raises(ValueError, match=f"not initialized from checkpoint: ..{name}..$"):
        Engine(tmp_path)
