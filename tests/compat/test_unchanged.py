"""Invariant 1: all that the plugin alters outside its own objects. docs/vllm.md has this list."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.checkpoints.models import save_letters
from tests.support.checkpoints.mxfp4 import save_mxfp4
from tests.support.devices import wide
from tests.support.engine import speculation
from tests.support.fake_runner import FakeRunner

MODELS = "entry vllm.model_executor.models.registry.ModelRegistry.models"
FORMATS = "entry vllm.model_executor.layers.quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG"
LAYERS = "entry vllm.model_executor.custom_op.op_registry_oot"
ALTERED = {
    "function torch.accelerator.empty_cache",
    "function torch.accelerator.empty_host_cache",
    f"{MODELS}[EagleQwen2ForCausalLM]",
    f"{MODELS}[EagleQwen3ForCausalLM]",
    f"{MODELS}[Eagle3Qwen2ForCausalLM]",
    f"{MODELS}[EagleLlamaForCausalLMEagle3]",
    f"{MODELS}[Eagle3EagleLlamaForCausalLM]",
    f"{MODELS}[DFlashDSparkDraftModel]",
    f"{MODELS}[DFlashQwen3DSparkModel]",
    f"{LAYERS}[MultiHeadLatentAttentionWrapper]",
    *(f"{FORMATS}[{name}]" for name in ("fp8", "compressed-tensors", "modelopt", "inc")),
    f"{FORMATS}[gpt_oss_mxfp4]",
    "entry vllm.envs.environment_variables[VLLM_SKIP_WARMUP]",
    "entry vllm.envs.environment_variables[VLLM_T_COMPILE_FULLGRAPH]",
    "default middleware",
    "hook excepthook",
    "signal SIGTERM",
    "signal SIGINT",
    "uvicorn timeout_graceful_shutdown",
    "dynamo recompile_limit",
    "dynamo accumulated_recompile_limit",
    "dynamo specialize_float",
    "variable PT_ENABLE_INT64_SUPPORT",
    "variable PT_HPU_ENABLE_EAGER_CACHE",
    "variable PT_HPU_ENABLE_SYNAPSE_INPUT_REUSE",
    "variable VLLM_USE_V2_MODEL_RUNNER",
    "variable VLLM_WORKER_MULTIPROC_METHOD",
    "variable HLS_MODULE_ID",
    "variable PT_HPU_WEIGHT_SHARING",
    "variable PT_HPU_ENABLE_LAZY_COLLECTIVES",
    "variable PT_HPU_RECIPE_CACHE_CONFIG",
    "variable RUNTIME_SCALE_PATCHING",
    "variable FUSER_ENABLE_MULTI_THREADED_INVOCATIONS",
    "variable KINETO_LOG_LEVEL",
}


@wide
def test_all_that_we_alter(target, head_folder, pairs, tmp_path):
    tags = {2: "<think>", 3: "</think>", 4: "<tool_call>", 6: "</tool_call>"}
    reasoning = {"reasoning_parser": "qwen3", "tokenizer": str(save_letters(tmp_path, tags))}
    engines = [{"model": str(target), "speculative_config": speculation(head_folder)} | reasoning]
    for pair in map(pairs, ["qwen3_5_moe+mtp", "mixtral+eagle3", "llama+draft_model"]):
        options = {"speculative_config": pair.speculation(), "enforce_eager": True}
        engines.append({"model": str(pair.target)} | options)
    engines[-1] |= {"quantization": "fp8", "enable_lora": True}
    save_mxfp4(gpt_oss := tmp_path / "gpt-oss")
    engines.append({"model": str(gpt_oss), "enforce_eager": True} | reasoning)

    # We leave a variable alone if it is set, and earlier tests may have set any of them.
    environment = {
        name: value
        for name, value in os.environ.items()
        if f"variable {name}" not in ALTERED and not name.startswith("PT_HPU_")
    }
    environment |= {"HPU_SPECDEC_DEVICE": "cpu", "VLLM_SKIP_WARMUP": "true"}
    environment |= {"VLLM_DISABLE_COMPILE_CACHE": "0", "VLLM_CACHE_ROOT": str(tmp_path)}
    script, file = Path(__file__).parents[1] / "support" / "watch_vllm.py", tmp_path / "report.json"
    command = [sys.executable, script, file, *map(json.dumps, engines)]
    subprocess.run(command, check=True, env=environment, timeout=900)

    report = json.loads(file.read_text())
    assert set(report["altered"]) == ALTERED
    # The script ends with a patch of its own, to show that it would find one.
    assert report["patched"] == ["function vllm.v1.core.sched.scheduler.Scheduler.schedule"]


def test_the_docs_name_each_alteration():
    page = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
    names = [re.findall(r"\w+", alteration)[-1] for alteration in ALTERED]
    assert [name for name in names if name not in page] == []


def test_the_methods_that_we_replace_on_one_object(pairs):
    options = {"enable_prefix_caching": True, "language_model_only": True}
    scheduler = FakeRunner(pairs("qwen3_5+mtp").target, **options).scheduler
    manager = scheduler.kv_cache_manager
    objects = scheduler, manager, manager.coordinator, manager.block_pool
    found = {
        name for each in objects for name in vars(each) if callable(getattr(type(each), name, 0))
    }
    assert found == {"find_longest_cache_hit"}
