"""What vLLM has to be told before it reads its arguments."""

import os
import sys
from argparse import ArgumentParser
from functools import partial

from hpu_specdec.config.environment import known_variables

# vLLM refuses a head whose architecture it does not know, although it is we who load the head.
_HEAD_ARCHITECTURES = {
    "EagleQwen2ForCausalLM": "llama_eagle:EagleLlamaForCausalLM",
    "EagleQwen3ForCausalLM": "llama_eagle:EagleLlamaForCausalLM",
    "Eagle3Qwen2ForCausalLM": "llama_eagle3:Eagle3LlamaForCausalLM",
    # vLLM gives these names to a head under the wrong method. Our refusal names the right one.
    "EagleLlamaForCausalLMEagle3": "llama_eagle3:Eagle3LlamaForCausalLM",
    "Eagle3EagleLlamaForCausalLM": "llama_eagle:EagleLlamaForCausalLM",
    # These are its names for DeepSpec's and SpecForge's heads under the method dflash.
    "DFlashDSparkDraftModel": "qwen3_dflash:DFlashQwen3ForCausalLM",
    "DFlashQwen3DSparkModel": "qwen3_dflash:DFlashQwen3ForCausalLM",
}


def prepare_server(parser: ArgumentParser, middleware: list[str]) -> None:
    from hpu_specdec.compat.server.mistakes import end_mistakes_with_their_cause

    if (others := parser.get_default("middleware")) is not None:
        parser.set_defaults(middleware=[*others, *middleware])
        if sys.argv[1:2] == ["serve"]:  # vLLM builds this parser for its other commands too.
            end_mistakes_with_their_cause()


def prepare_vllm() -> None:
    from vllm import envs
    from vllm.model_executor.models import ModelRegistry

    # The runner reads the V2 form of the scheduler's output, whether or not Triton works.
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    for name in known_variables():  # vLLM would call them unknown.
        envs.environment_variables.setdefault(name, partial(os.getenv, name))
    for name in _HEAD_ARCHITECTURES.keys() - ModelRegistry.get_supported_archs():
        model = f"vllm.model_executor.models.{_HEAD_ARCHITECTURES[name]}"
        ModelRegistry.register_model(name, model)
