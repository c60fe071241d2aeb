"""The most memory that the host holds while a model loads onto the simulated card, by depth.

    MALLOC_MMAP_THRESHOLD_=131072 python benchmarks/loading.py

The models have the widths of Llama-3.2-1B. The simulated card's memory is the host's too, so what
it holds is subtracted. So are the pages of the checkpoint's file, which the kernel can drop.
The variable keeps tensors out of glibc's heap, where the card's would pin the host's freed ones.
"""

import json
import multiprocessing
import os
import tempfile
import threading
from pathlib import Path

os.environ.update(VLLM_TARGET_DEVICE="hpu", HPU_SPECDEC_DEVICE="sim", VLLM_HOST_IP="127.0.0.1")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
os.environ.update(VLLM_LOGGING_LEVEL="ERROR", VLLM_SKIP_WARMUP="true")

import psutil
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM
from vllm import LLM

from hpu_specdec.devices import device_class
from hpu_specdec.models import decoder

DEPTHS = 4, 8, 16, 32
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
SIZES |= {"num_key_value_heads": 8, "vocab_size": 32000, "architectures": ["LlamaForCausalLM"]}


def save(folder: Path, depth: int) -> None:
    config = LlamaConfig(num_hidden_layers=depth, dtype="bfloat16", **SIZES)
    (folder / "config.json").write_text(json.dumps(config.to_dict()))
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(config).state_dict().items()}
    tensors = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


def host_share(folder: str) -> tuple[int, int]:
    """Return the host's peak while the weights load, and their bytes on the card."""
    device_class()  # This installs the simulator.
    from hpu_specdec.devices.sim.card import CARD

    process, load_model, found = psutil.Process(), decoder.load_model, []

    def held() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared - CARD.allocated

    def watched(*args):
        before, done, peak = held(), threading.Event(), [0]

        def watch() -> None:
            while not done.wait(0.001):
                peak[0] = max(peak[0], held() - before)

        (watcher := threading.Thread(target=watch)).start()
        model = load_model(*args)
        done.set()
        watcher.join()
        found.extend([peak[0], CARD.allocated])
        return model

    decoder.load_model = watched
    small = {"max_model_len": 128, "num_gpu_blocks_override": 4, "max_num_seqs": 1}
    LLM(folder, skip_tokenizer_init=True, use_tqdm_on_load=False, **small)
    return found[0], found[1]


if __name__ == "__main__":
    print("| Layers | Weights, MiB | Host's peak, MiB | Share |\n|---|---|---|---|", flush=True)
    for depth in DEPTHS:
        with tempfile.TemporaryDirectory() as folder:
            save(Path(folder), depth)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                peak, weights = pool.apply(host_share, [folder])
        print(f"| {depth} | {weights >> 20:,} | {peak >> 20} | {peak / weights:.0%} |", flush=True)
