"""Seeded adapters as PEFT saves them, each with the model that it would merge into."""

import json
import re
import shutil
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

LINEAR = r"_proj\w*\.weight$"
TABLES = "embed_tokens|embeddings|lm_head"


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
            pair = {f"{stem}.lora_A.weight": lora_a, f"{stem}.lora_B.weight": lora_b}
            if "embed" in name:
                pair = {f"{stem}.lora_embedding_A": lora_b.T, f"{stem}.lora_embedding_B": lora_a.T}
            if re.search(TABLES, name):
                pair[f"{stem}.base_layer.weight"] = weight
            tensors |= {key: each.contiguous() for key, each in pair.items()}
            weights[name] = weight + scaling * lora_b @ lora_a

    (adapter := folder / "adapter").mkdir(parents=True, exist_ok=True)
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, adapter / "adapter_model.safetensors")
    shutil.copytree(target, folder / "merged", dirs_exist_ok=True)
    save_file(weights, folder / "merged" / "model.safetensors", {"format": "pt"})
    return LoRARequest(folder.name, seed, str(adapter))


def as_parameters(request, wrappers=(".base_layer", "")):
    """Write its experts as PEFT 0.22 does on `transformers` 5, where each layer has two tensors."""
    folder = Path(request.lora_path)
    tensors, by_layer = load_file(file := folder / "adapter_model.safetensors"), defaultdict(dict)
    for name in list(tensors):
        if found := re.fullmatch(r"(.*)\.\w+\.experts\.(\d+)\.(\w+)\.lora_(.)\.weight", name):
            part = {"w1": "gate", "w3": "up", "w2": "down"}.get(found[3], found[3][:-5])
            by_layer[found[1]][int(found[2]), part, found[4]] = tensors.pop(name)
    for layer, own in by_layer.items():
        experts = range(len(own) // 6)
        for wrapper, parts in zip(wrappers, [("gate", "up"), ("down",)], strict=True):
            stem = f"{layer}.mlp.experts{wrapper}"
            lora_b = [torch.block_diag(*(own[n, part, "B"] for part in parts)) for n in experts]
            lora_a = [own[n, part, "A"] for n in experts for part in parts]
            tensors[f"{stem}.lora_A.weight"] = torch.cat(lora_a)
            tensors[f"{stem}.lora_B.weight"] = torch.stack(lora_b, 2).flatten(1)
    save_file(tensors, file)
    config = json.loads((file := folder / "adapter_config.json").read_text())
    config["rank_pattern"] = {r".*\.gate_up_proj": 2 * config["r"]}
    config["alpha_pattern"] = {r".*\.gate_up_proj": 2 * config["lora_alpha"]}
    file.write_text(json.dumps(config))


def merged(request):
    return request.lora_path.removesuffix("adapter") + "merged"
