"""Checkpoints in each format of FP8, each with a twin that holds the same weights in float32."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from hpu_specdec.devices.layers import FP8Linear
from tests.support.checkpoints.architectures import change_config

FP8, BLOCK = torch.float8_e4m3fn, 16
_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}
_IGNORED = ["lm_head", "re:.*mlp.gate$"]


def compressed(strategy, dynamic, block=BLOCK, **others):
    weights = _FLOAT8 | {"strategy": strategy, "dynamic": False}
    weights |= {"block_structure": [block, block]} if strategy == "block" else {}
    inputs = _FLOAT8 | {"strategy": "token" if dynamic else "tensor", "dynamic": dynamic}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": _IGNORED}
    return config | {"config_groups": {"group_0": group}} | others


_GATES = [f"model.layers.{n}.mlp.gate" for n in range(8)]
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _GATES}
_CACHE = _FLOAT8 | {"strategy": "tensor", "dynamic": False}
# What one scale covers, the scales that it has beside those of the weights, and its config.
FORMATS = {
    "compressed dynamic": ("channel", "", compressed("channel", True)),
    "compressed static": ("tensor", "input", compressed("tensor", False)),
    "compressed block": ("block", "", compressed("block", True)),
    "compressed cache": ("channel", "cache", compressed("channel", True, kv_cache_scheme=_CACHE)),
    "fp8 static": ("tensor", "input", _FP8 | {"activation_scheme": "static"}),
    "fp8 block": ("block", "", _FP8 | {"weight_block_size": [BLOCK, BLOCK]}),
    "modelopt": ("tensor", "input", {"quant_method": "modelopt", "quant_algo": "FP8"}),
}


def rounded(weight, strategy):
    """The codes, the scales as they are stored, and the weight that they stand for."""
    sizes = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": (BLOCK, BLOCK)}
    rows, columns = sizes[strategy]
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % rows))
    tiles = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = tiles.abs().amax((1, 3), keepdim=True) / 448
    codes = (tiles / scales).clamp(-448, 448).to(FP8)
    stored = scales.view(()) if strategy == "tensor" else scales[:, 0, :, 0].contiguous()
    codes, values = (x.view(padded.shape)[: len(weight)] for x in (codes, codes.float() * scales))
    return codes, stored, values


def save_fp8(source, folder, name, covered=r"(_proj|\.w[123])\.weight$"):
    """Returns the checkpoint and its twin."""
    strategy, others, config = FORMATS[name]
    stored, plain = (load_file(source / "model.safetensors") for _ in range(2))
    for key in [key for key in plain if re.search(covered, key)]:
        stem = key.removesuffix("weight")
        scale_name = "weight_scale_inv" if name == "fp8 block" else "weight_scale"
        stored[key], stored[stem + scale_name], plain[key] = rounded(plain[key], strategy)
        if others == "input":
            stored[stem + "input_scale"] = torch.tensor(0.1)
        if others == "cache" and stem.endswith(("k_proj.", "v_proj.")):
            stored[f"{stem[:-6]}_scale"] = torch.tensor([0.02 if "k_proj" in stem else 0.03])
    folders = folder / "fp8", folder / "twin"
    for own, tensors in zip(folders, (stored, plain), strict=True):
        shutil.copytree(source, own)
        save_file(tensors, own / "model.safetensors", {"format": "pt"})
    if name == "modelopt":
        config = config | {"ignore": ["lm_head", "*.mlp.gate"]}
    change_config(folders[0], quantization_config=config)
    return folders


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def rename_tensors(folder, **renames):
    """Replace each key by its value, wherever a name has it."""
    tensors = load_file(folder / "model.safetensors")
    for old, new in renames.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_inc(folder, layers, rank=(0, 1), **settings):
    """A set-up of Intel Neural Compressor for a Llama. Returns the file for QUANT_CONFIG."""
    parts = ["qkv_proj", "o_proj", "attn.impl.k_cache", "attn.impl.v_cache"]
    names = [*(f"self_attn.{part}" for part in parts), "mlp.gate_up_proj", "mlp.down_proj"]
    nodes = {
        f"model.layers.{layer}.{name}": {"inputs": [[[7.0 * 2**index]]]}
        for layer in range(layers)
        for index, name in enumerate(names)
    }
    measured = {"GlobalRank": None, "LocalRank": rank[0], "Mode": "DynamicRange", "Nodes": nodes}
    (folder / "inc_hooks_maxabs_{}_{}.json".format(*rank)).write_text(json.dumps(measured))
    settings = {"mode": "QUANTIZE", "scale_method": "maxabs_hw"} | settings
    file = folder / "quant.json"
    file.write_text(json.dumps({"dump_stats_path": str(folder / "inc")} | settings))
    return file


def fp8_layers(model):
    """The CPU has a class of its own for them, in which only FP8 has scales."""

    def is_fp8(layer):
        return isinstance(layer, FP8Linear) or getattr(layer, "scales", None) is not None

    return {name: each for name, each in model.named_modules() if is_fp8(each)}
