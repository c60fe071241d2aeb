"""Safetensors files with a format version, and facts in JSON beside their tensors."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from hpu_specdec.textfiles import replacing

FORMAT_VERSION = 1


def write_tensors(
    path: Path, tensors: dict[str, Tensor], private: bool = False, **facts: Any
) -> None:
    metadata = {"format": "pt", "hpu_specdec": json.dumps({"version": FORMAT_VERSION, **facts})}
    with replacing(path) as partial:
        save_file({name: t.contiguous() for name, t in tensors.items()}, partial, metadata)
        if private:
            partial.chmod(0o600)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, mapped from the file and not loaded, and the facts written with them."""
    with safe_open(path, "pt") as file:
        facts = json.loads((file.metadata() or {}).get("hpu_specdec", "{}"))
        if (version := facts.pop("version", None)) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, not {FORMAT_VERSION}.")
        return {name: file.get_tensor(name) for name in file.offset_keys()}, facts


def checksum(tensors: dict[str, Tensor]) -> str:
    """SHA-256 of each name and its bytes, in the names' order."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
