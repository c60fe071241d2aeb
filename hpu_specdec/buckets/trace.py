"""The shape trace: a JSON line for each pass, with sizes and never text, for the bucket tuner."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from hpu_specdec import logger

FORMAT, VERSION = "hpu-specdec-trace", 3
MAX_BYTES = 64 * 2**20


def check_trace(path: Path) -> None:
    """Refuse a file that a trace should not be added to."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        if (start := file.read(64)) and FORMAT.encode() not in start:
            raise ValueError(f"{path} exists and is not a trace; name another file.")


class TraceWriter:
    """Each line is written whole as it comes, so a kill loses at most the last."""

    def __init__(
        self,
        path: Path,
        block_size: int,
        drafts: int,
        widths: Sequence[int],  # of a decode's rows
    ) -> None:
        header = {"format": FORMAT, "version": VERSION, "block_size": block_size, "drafts": drafts}
        self._header = json.dumps(header | {"widths": widths})
        self._path = path
        self._open()

    def _open(self) -> None:
        check_trace(self._path)
        self._file = self._path.open("ab", buffering=0)
        # A restart appends to the file. It starts a new line, since a kill may have cut the last.
        self._write("\n" * bool(self._file.tell()) + self._header)

    def prefill(self, chunks: Iterable[tuple[int, int]]) -> None:
        """Each chunk is its first position and its number of tokens."""
        self._write(json.dumps(["p", *chain.from_iterable(chunks)], separators=(",", ":")))

    def decode(self, rows: int, tokens: int, blocks: int, width: int) -> None:
        self._write(json.dumps(["d", rows, tokens, blocks, width], separators=(",", ":")))

    def _write(self, line: str) -> None:
        if self._file.closed:
            return
        try:
            if not os.fstat(self._file.fileno()).st_nlink:  # The file has been deleted.
                self._file.close()
                self._open()
            if self._file.tell() + len(line) >= MAX_BYTES:
                raise OSError(f"it has reached its limit of {MAX_BYTES >> 20} MiB")
            self._file.write(f"{line}\n".encode())
        except (OSError, ValueError) as error:  # Serving matters more than the trace.
            logger.warning("hpu-specdec stops writing the trace %s: %s.", self._path, error)
            self._file.close()
