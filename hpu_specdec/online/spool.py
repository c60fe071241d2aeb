"""The spool: a private folder through which a server hands finished requests to a trainer."""

import json
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from torch import Tensor
from typing_extensions import TypedDict

from hpu_specdec.config.jsonfiles import FORMAT_VERSION, read_versioned
from hpu_specdec.config.textfiles import write_text
from hpu_specdec.online.tensorfiles import (
    DamagedFileError,
    read_tensors,
    remove_leftovers,
    write_tensors,
)

_SOURCE = "source.json"
# A file's names for the fields of `RecordedRequest`. The first four are tensors.
_KEYS = ("tokens", "loss_mask", "features", "final", "taps", "verifies", "accepted")
_RESCAN_SECONDS = 1.0
_HEADER_BYTES = 1024  # at most
_WRITING_SECONDS = 60  # A newer leftover may be a file that another replica is writing.


class RecordedRequest(NamedTuple):
    """A request's text, and the target's states at the last L of the tokens that it read.

    It never read the last token. Earlier rows are missing if they came from the prefix cache.
    """

    tokens: Tensor  # [N]
    loss_mask: Tensor  # [L] true where the row's token belongs to the completion
    aux_hidden_states: Tensor  # [L, F] bfloat16
    final: Tensor  # [L, H] bfloat16: the last hidden states, named as in the file
    aux_layer_ids: list[int]  # With none, `aux_hidden_states` is the same as `final`.
    verifies: int  # steps in which the request had drafts
    accepted: int  # drafts that were accepted


class Source(TypedDict, total=False):
    """The server that fills a spool, as `source.json` describes it."""

    target: str
    method: str
    draft: str


def check_spool(folder: Path, target: str | None) -> None:
    """Refuse a folder that could not be this target's spool. Nothing is changed."""
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ValueError(f"The spool {folder} needs a folder that this user can write to.")
    # An empty folder is made private, but one that has other files keeps its mode.
    if existing == folder and folder.stat().st_mode & 0o077 and any(folder.iterdir()):
        raise ValueError(
            f"{folder} would hold users' text, but others can open it. "
            "Name a new folder, or give this one mode 700."
        )
    before = read_source(folder).get("target") if waiting(folder) else None
    if before and not same_model(before, target):
        raise ValueError(f"{folder} holds samples of {before}; empty it or name another spool.")


def model_name(model: str) -> str:
    """A name that means the same in any working directory."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def same_model(first: str | None, second: str | None) -> bool:
    """Under HF_HUB_OFFLINE, vLLM puts a model's folder in the cache in the place of its name."""
    cached = r".*/models--(.+?)--([^/]+)/snapshots/[^/]+$"
    return len({name and re.sub(cached, r"\1/\2", name) for name in (first, second)}) == 1


class Spool:
    """The end of a spool that an engine writes to."""

    def __init__(self, folder: Path, max_bytes: int, source: dict[str, Any]) -> None:
        self._folder, self._max_bytes, self._source = folder, max_bytes, source
        self._prepare_folder()

    def _prepare_folder(self) -> None:
        folder, source = self._folder, self._source
        check_spool(folder, source.get("target"))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
        remove_leftovers(folder, _WRITING_SECONDS)
        write_text(
            folder / _SOURCE, json.dumps({"version": FORMAT_VERSION, **source}), private=True
        )
        self._bytes, self._scanned_at = 0, -_RESCAN_SECONDS

    def write(self, sample: RecordedRequest, req_id: str = "") -> None:
        """Raises OSError, and leaves nothing behind, if the spool or its disk is full."""
        name = f"{time.time_ns():020}-{os.getpid()}" + (req_id and f"-{quote(req_id, safe='')}")
        path = self._folder / f"{name}.safetensors"
        with suppress(FileNotFoundError):
            if (self._folder / _SOURCE).exists():
                return self._write(path, sample)
        # The folder has been deleted or emptied, perhaps during that attempt.
        try:
            self._prepare_folder()
        except ValueError as error:
            raise OSError(str(error).rstrip(".")) from None
        self._write(path, sample)

    def _write(self, path: Path, sample: RecordedRequest) -> None:
        tensors, metadata = as_stored(sample)
        size = _HEADER_BYTES + sum(tensor.nbytes for tensor in tensors.values())
        if self._held() + size > self._max_bytes:
            raise OSError(f"it is at its limit of {self._max_bytes >> 20} MiB")
        write_tensors(path, tensors, **metadata)
        self._bytes += size

    def _held(self) -> int:
        # The trainer takes files and other replicas add them, but a scan is too slow for each.
        if time.monotonic() - self._scanned_at >= _RESCAN_SECONDS:
            self._bytes, self._scanned_at = bytes_in(self._folder.iterdir()), time.monotonic()
        return self._bytes


def bytes_in(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def waiting(folder: Path) -> list[Path]:
    """The samples in a folder, oldest first."""
    return sorted(folder.glob("[0-9]*.safetensors"))


def request_id_of(path: Path) -> str:
    """For a sample that was written with its request's id: that id, up to vLLM's random suffix."""
    return path.stem.split("-")[2]


def as_stored(sample: RecordedRequest) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the metadata of a sample's file."""
    metadata: dict[str, Any] = dict(zip(_KEYS, sample, strict=True))
    tensors = {key: metadata.pop(key) for key in _KEYS[:4]}
    if not sample.aux_layer_ids:
        del tensors["features"]
    return tensors, metadata


def read_recorded(path: Path) -> RecordedRequest:
    tensors, metadata = read_tensors(path)
    try:
        found: dict[str, Any] = metadata | {"features": tensors["final"]} | tensors
        return RecordedRequest(*(found[key] for key in _KEYS))
    except (KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is not a sample ({error}).") from None


def read_source(folder: Path) -> dict[str, Any]:
    """The `target`, `method` and `draft` of the server that last used a spool, if one has."""
    return read_versioned(folder / _SOURCE, Source)
