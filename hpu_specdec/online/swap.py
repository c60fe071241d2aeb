"""Giving the drafter new weights between steps, on every rank or on none."""

import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from vllm.distributed import get_tp_group

from hpu_specdec import logger
from hpu_specdec.drafters import Drafter
from hpu_specdec.drafters.heads.loader import WEIGHTS
from hpu_specdec.online.tensorfiles import checksum

MAX_BYTES = 16 * 2**30
POLL_SECONDS = 1.0
# Agreeing on a checkpoint makes the ranks wait for each other, so they do it only this often.
_SYNC_STEPS = 16


class _Staged(NamedTuple):
    checksum: str
    commit: Callable[[], None]
    untested: bool  # A trainer marks the head that it starts from, and the watcher skips it.


class Swapper:
    """A checkpoint is read, checked and prepared first. Only the copy holds up a step."""

    def __init__(self, drafter: Drafter, watched: str | None) -> None:
        self._drafter = drafter
        self._watched = None if watched is None else Path(watched).expanduser()
        self.swaps = self.refusals = self._steps = self._reported = 0
        self._staged: list[_Staged] = []  # It holds the watcher's latest until a step takes it.
        self._pending: _Staged | None = None
        self._closed = threading.Event()

    def start(self) -> None:
        if self._watched is not None:
            threading.Thread(target=self._watch, args=(self._watched,), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def load(self, folder: Path) -> str | None:
        """Swap now, or say why not. Every rank must call this."""
        staged = self._stage(folder)
        found = _from_all_ranks(staged if isinstance(staged, str) else [staged.checksum])
        if faults := [fault for fault in found if isinstance(fault, str)]:
            return faults[0]
        if any(other != found[0] for other in found):
            return f"The ranks found different checkpoints in {folder}."
        assert isinstance(staged, _Staged)
        self._staged.clear()
        self._commit(staged)
        return None

    def between_steps(self) -> None:
        self._steps += 1
        every = _SYNC_STEPS if get_tp_group().world_size > 1 else 1
        if self._watched is None or self._steps % every:
            return
        with suppress(IndexError):
            self._pending = self._staged.pop()
        staged = self._pending
        if len(set(_from_all_ranks(staged and staged.checksum))) == 1 and staged is not None:
            self._commit(staged)

    def take_news(self) -> bool:
        """Return whether the weights have changed since the last call."""
        reported, self._reported = self._reported, self.swaps
        return self.swaps > reported

    def _commit(self, staged: _Staged) -> None:
        staged.commit()
        self._pending = None
        self.swaps += 1
        logger.info("hpu-specdec drafts with new weights, of checksum %.12s.", staged.checksum)

    def _watch(self, folder: Path) -> None:
        seen, warned = None, None
        while True:
            # A trainer may yet make the folder, so neither of these is an error.
            if not os.path.isdir(folder):
                fault = "there is no such folder"
            elif not os.access(folder, os.X_OK):
                fault = "may not open it. Run the trainer as the server's user"
            else:
                fault = None
            if fault not in (warned, None):
                logger.warning("hpu-specdec watches %s, but %s.", folder, fault)
            found = _version(folder)
            if found not in (seen, None) and isinstance(staged := self._stage(folder), _Staged):
                self._staged[:] = [] if staged.untested else [staged]
            seen, warned = found, fault
            if self._closed.wait(POLL_SECONDS):
                return

    def _stage(self, folder: Path) -> _Staged | str:
        try:
            tensors, metadata = _read(folder / WEIGHTS)
            commit = self._drafter.stage_weights(folder, tensors)
            return _Staged(metadata["sha256"], commit, "untested" in metadata)
        except Exception as error:  # Whatever is wrong with a file, the old weights stay in use.
            self.refusals += 1
            logger.warning("hpu-specdec refuses the checkpoint in %s: %s", folder, error)
            return f"{folder}: {error}"


def _version(folder: Path) -> tuple[int | None, ...] | None:
    """Return what changes whenever the checkpoint does, or None if there is no checkpoint."""
    try:
        weights, config = (folder / WEIGHTS).stat(), folder / "config.json"
        configured = config.stat().st_mtime_ns if config.exists() else None
    except OSError:
        return None
    return weights.st_ino, weights.st_size, weights.st_mtime_ns, configured


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if not path.is_file():
        raise ValueError(f"There is no {WEIGHTS}, and no other format is read.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{WEIGHTS} is larger than the limit of {MAX_BYTES >> 30} GiB.")
    try:  # If it were mapped, truncating it would kill this process.
        with safe_open(path, "pt", backend="pread") as file:
            tensors, header = file.get_tensors(), file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{WEIGHTS} is partial or corrupt ({error}).") from None
    metadata = json.loads(header.get("hpu_specdec", "{}"))
    if metadata.setdefault("sha256", digest := checksum(tensors)) != digest:
        raise ValueError(f"{WEIGHTS} is corrupt: its tensors do not match their checksum.")
    return tensors, metadata


def _from_all_ranks(value: Any) -> list[Any]:
    group = get_tp_group()
    values = [value] * group.world_size
    if group.world_size > 1:
        dist.all_gather_object(values, value, group.cpu_group)
    return values
