"""What FP8 costs SmolLM2-135M-Instruct in perplexity, and the head that ships in acceptance.

    python benchmarks/fp8.py TEXTS PROMPTS EVERY

compressed-tensors converts the model, with its schemes FP8_DYNAMIC and FP8_BLOCK. Blocks have 64
rows and columns, since 128 does not divide this model's width. Perplexity is over the first 256
tokens of every EVERY-th prompt in TEXTS, and acceptance over as many answers to PROMPTS.
On the simulator it also times the host's part in converting a weight with blocks.
"""

import math
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
os.environ.update(VLLM_TARGET_DEVICE="hpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.config.settings import FIXED_K
from hpu_specdec.devices import device_class
from hpu_specdec.devices.layers import FP8Linear
from hpu_specdec.training.prompts import read_prompts

HEAD = {"method": "eagle3", "model": DEMO_HEAD, "num_speculative_tokens": 3}


@torch.no_grad()
def convert(folder: str, name: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(DEMO_TARGET)
    scheme = preset_name_to_scheme(name, ["Linear"])
    if is_blocked := name == "FP8_BLOCK":
        scheme.weights.block_structure, scheme.input_activations.group_size = [64, 64], 64
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            extremes = layer.weight.aminmax(dim=1, keepdim=True)
            if is_blocked:
                blocks = layer.weight.unflatten(1, (-1, 64)).unflatten(0, (-1, 64))
                extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
            layer.weight_scale.copy_(calculate_qparams(*extremes, scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="float-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    AutoTokenizer.from_pretrained(DEMO_TARGET).save_pretrained(folder)


def measure(model: str, cache: str, texts: list, chats: list) -> tuple[float, float]:
    """Return the perplexity and the acceptance length."""
    llm = LLM(
        model,
        dtype="float32",
        kv_cache_dtype=cache,
        speculative_config=dict(HEAD),
        additional_config={"hpu_specdec": FIXED_K},
        max_model_len=1024,
        kv_cache_memory_bytes=2**29,
        enforce_eager=True,
        disable_log_stats=False,
        use_tqdm_on_load=False,
    )
    tokens = [llm.get_tokenizer().encode(chat[-1]["content"])[:256] for chat in texts]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    scored = llm.generate([{"prompt_token_ids": ids} for ids in tokens], params, use_tqdm=False)
    logprobs = [
        entry[token].logprob
        for output in scored
        for token, entry in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
        if entry
    ]
    if chats:
        llm.chat(chats, SamplingParams(temperature=0, max_tokens=128), use_tqdm=False)
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    llm.llm_engine.engine_core.shutdown()
    accepted, steps = (counts[f"vllm:spec_decode_num_{n}"] for n in ("accepted_tokens", "drafts"))
    return math.exp(-mean(logprobs)), 1 + accepted / max(steps, 1)


def host_nanoseconds() -> float:
    """For each weight of one of DeepSeek-V3's matrices. The card's operators are only issued."""
    device, times = device_class()(), []
    codes = torch.randn(4096, 7168).to(torch.float8_e4m3fn)
    for _ in range(7):
        model = torch.nn.Sequential(FP8Linear(codes, torch.ones(4096, 56), 128))
        with device.without_results():
            began = time.perf_counter()
            device.load_module(model)
            times.append(time.perf_counter() - began)
    return 1e9 * median(times) / codes.numel()


if __name__ == "__main__":
    texts, chats = (read_prompts(Path(name))[:: int(sys.argv[3])] for name in sys.argv[1:3])
    with tempfile.TemporaryDirectory() as by_row, tempfile.TemporaryDirectory() as by_block:
        convert(by_row, "FP8_DYNAMIC")
        convert(by_block, "FP8_BLOCK")
        for is_forced in (False, True)[: 1 + device_class().has_choices]:
            with patch.dict(os.environ, VLLM_HPU_FORCE_CHANNEL_FP8=str(is_forced)):
                line = f"perplexity {measure(by_block, 'auto', texts, [])[0]:.2f}"
                if device_class().has_choices:
                    line += f", {host_nanoseconds():.2f} ns of the host for a weight"
            print(f"Blocks{', rounded again' * is_forced}: {line}", flush=True)
        for name, *given in [("Original", DEMO_TARGET, "auto"), ("FP8", by_row, "fp8")]:
            perplexity, length = measure(*given, texts, chats)
            print(
                f"{name}: perplexity {perplexity:.2f}, acceptance length {length:.3f}", flush=True
            )
