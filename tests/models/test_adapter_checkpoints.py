"""Every tensor and key of an adapter is used, harmless, or refused by name."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from hpu_specdec.models.lora.checkpoint import read_adapter
from tests.support.checkpoints.architectures import assert_equal_to
from tests.support.checkpoints.families import save_qwen3_5
from tests.support.checkpoints.lora import merged, save_adapter
from tests.support.checkpoints.reference import load_target
from tests.support.devices import DEVICE
from tests.support.engine import Engine, prompt

# As PEFT 0.18 writes them.
PEFT = {
    **dict.fromkeys(("alora_invocation_tokens", "arrow_config", "corda_config", "eva_config")),
    **dict.fromkeys(("layer_replication", "modules_to_save", "revision", "target_parameters")),
    **dict.fromkeys(("fan_in_fan_out", "lora_bias", "use_dora", "use_qalora", "use_rslora"), False),
    **{"alpha_pattern": {}, "loftq_config": {}, "inference_mode": True, "lora_dropout": 0.05},
    **{"megatron_core": "megatron.core", "qalora_group_size": 16, "task_type": "CAUSAL_LM"},
    **{"base_model_name_or_path": "Qwen/Qwen3.5-9B", "peft_version": "0.18.1"},
    "auto_mapping": {"base_model_class": "Qwen3_5ForCausalLM", "unsloth_fixed": True},
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    target = save_qwen3_5(tmp_path_factory.mktemp("qwen3_5"))
    options = {"enable_lora": True, "language_model_only": True}
    return Engine(target, enforce_eager=DEVICE == "cpu", **options)


def read(engine, request):
    lora = engine.runner.target.lora
    return read_adapter(request, lora.targets, lora.mapper, engine.worker.vllm_config)


def rename(request, new, keeps_old=False):
    file = Path(request.lora_path) / "adapter_model.safetensors"
    old = load_file(file)
    tensors = {name.replace("model.language_model.", new): t.clone() for name, t in old.items()}
    save_file(tensors | old if keeps_old else tensors, file)


@pytest.mark.parametrize(("seed", "body"), [(1, "model."), (2, "")], ids=["causal LM", "bare"])
def test_an_adapter_that_was_trained_on_the_language_model_alone(engine, tmp_path, seed, body):
    request = save_adapter(engine.target, tmp_path, seed, **PEFT)
    rename(request, body)
    [adapted], [plain] = (engine.run([prompt(9)], 4, logprobs=3, lora=r) for r in (request, None))
    assert_equal_to(load_target(merged(request)), [adapted])
    assert (
        adapted.output.outputs[0].cumulative_logprob != plain.output.outputs[0].cumulative_logprob
    )


def test_two_tensors_for_one_matrix_are_refused(engine, tmp_path):
    rename(request := save_adapter(engine.target, tmp_path, 3), "language_model.model.", True)
    with pytest.raises(ValueError, match=r"lora_.\.weight is for the same matrix as another"):
        read(engine, request)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"r": "8"}, r"is not valid \(r: .* integer"),
        ({"lora_alpha": "16"}, r"is not valid \(lora_alpha: .* number"),
        ({"use_rslora": "false"}, r"is not valid \(use_rslora: .* boolean"),
        ({"peft_type": "ADALORA"}, r"is not valid \(peft_type: .*LORA"),
        ({"use_sinelora": True}, "does not support its option use_sinelora"),
    ],
)
def test_an_option_is_refused_by_its_name(engine, tmp_path, options, message):
    request = save_adapter(engine.target, tmp_path, 4)
    file = Path(request.lora_path) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))
    with pytest.raises(ValueError, match=f"The adapter .* is refused: .*{message}"):
        read(engine, request)
