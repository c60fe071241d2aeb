"""Safetensors files with a format version, and metadata in JSON beside their tensors."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hpu_specdec.config.jsonfiles import FORMAT_VERSION
from hpu_specdec.config.textfiles import replacing

_DAMAGE = SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError


class DamagedFileError(ValueError):
    """A file that no release could read, unlike one that only has another version."""


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: Any) -> None:
    """The file is for its owner alone, since samples hold users' text and a head learns from it."""
    header = {"format": "pt", "hpu_specdec": json.dumps({"version": FORMAT_VERSION, **metadata})}
    with replacing(path, private=True) as partial:
        try:
            save_file({name: t.contiguous() for name, t in tensors.items()}, partial, header)
        except SafetensorError as error:
            raise OSError(f"{path} could not be written ({error})") from None


def read_tensors(path: Path, version: int = FORMAT_VERSION) -> tuple[dict[str, Tensor], Any]:
    """The tensors, mapped from the file and not loaded, and the metadata written with them."""
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["hpu_specdec"])
            found = metadata.pop("version")
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except _DAMAGE as error:
        raise DamagedFileError(f"{path} is damaged, or is not ours ({error}).") from None
    if found != version:
        raise ValueError(f"{path} has format version {found}, not {version}.")
    return tensors, metadata


def remove_leftovers(folder: Path, older_than: float = 0) -> None:  # in seconds
    """Delete the partial files of writers that were killed. The second pattern is safetensors'."""
    for path in [*folder.glob(".*.partial"), *folder.glob(".tmp??????")]:
        with suppress(FileNotFoundError):
            if path.is_file() and time.time() - path.stat().st_mtime >= older_than:
                path.unlink()


def checksum(tensors: dict[str, Tensor]) -> str:
    """SHA-256 of each name and its bytes, in the names' order."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
