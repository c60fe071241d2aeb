"""Keeping what the fixtures train, for the other test processes and for the next run."""

import hashlib
from pathlib import Path

import torch
from filelock import FileLock

from hpu_specdec.config.textfiles import replacing

FOLDER = Path(__file__).parents[3] / "build" / "fixtures"
_SOURCES = [Path(__file__).with_name(f"{name}.py") for name in ("models", "drafters", "reference")]


def train_once(train, parameters, target, *options):
    """Call `train`, or else give the parameters the values that the same call gave them before."""
    digest = hashlib.sha256(repr((torch.__version__, options)).encode())
    for path in [*_SOURCES, target / "model.safetensors"]:
        digest.update(path.read_bytes())
    path = FOLDER / f"{digest.hexdigest()[:24]}.pt"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # The others wait, and leave the cores to this one.
        if path.exists():
            for parameter, value in zip(parameters, torch.load(path), strict=True):
                parameter.data.copy_(value)
            return
        train()
        with replacing(path) as partial:
            torch.save([parameter.detach() for parameter in parameters], partial)
