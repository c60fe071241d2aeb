"""Seeded adapters as PEFT saves them, each with the model that it would merge into."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

LINEAR = r"_proj\w*\.weight$"


def save_adapter(target, folder, seed, rank=4, covered=LINEAR, size=0.15, **options):
    """Returns the request for it. The merged model is the folder `merged` beside it."""
    dice, tensors = torch.Generator().manual_seed(seed), {}
    weights = load_file(target / "model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": "all-linear",
    }
    config |= {"bias": "none", "rank_pattern": {}, "init_lora_weights": True} | options
    scaling = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
    for name, weight in weights.items():
        if re.search(covered, name):
            lora_a = torch.randn(rank, weight.shape[1], generator=dice) / rank**0.5
            lora_b = torch.randn(len(weight), rank, generator=dice) * size * weight.float().std()
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{stem}.lora_A.weight": lora_a, f"{stem}.lora_B.weight": lora_b}
            weights[name] = weight + scaling * lora_b @ lora_a

    (adapter := folder / "adapter").mkdir(parents=True, exist_ok=True)
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, adapter / "adapter_model.safetensors")
    shutil.copytree(target, folder / "merged", dirs_exist_ok=True)
    save_file(weights, folder / "merged" / "model.safetensors", {"format": "pt"})
    return LoRARequest(folder.name, seed, str(adapter))


def merged(request):
    return request.lora_path.removesuffix("adapter") + "merged"
