"""The shape trace: a JSON line for each pass, with sizes and never text, for the bucket tuner."""

import json
from collections.abc import Sequence
from pathlib import Path

from hpu_specdec import logger

FORMAT, VERSION = "hpu-specdec-trace", 1
MAX_BYTES = 64 * 2**20


class TraceWriter:
    """Each line is written whole as it comes, so a kill loses at most the last."""

    def __init__(self, path: Path, block_size: int, drafts: int) -> None:
        header = {"format": FORMAT, "version": VERSION, "block_size": block_size, "drafts": drafts}
        self._file = path.open("a+b", buffering=0)
        self._size = self._file.tell()
        self._file.seek(0)
        if self._size and FORMAT.encode() not in self._file.read(64):
            self._file.close()
            raise ValueError(f"{path} exists and is not a trace; name another file.")
        # A restart goes on in the same file, after whatever a kill left of a line.
        self._write("\n" * bool(self._size) + json.dumps(header))

    def prefill(self, start: int, count: int) -> None:
        self._record(("p", start, count))

    def decode(self, rows: int, tokens: int, blocks: int) -> None:
        self._record(("d", rows, tokens, blocks))

    def _record(self, sizes: Sequence[str | int]) -> None:
        if not self._file.closed:
            self._write(json.dumps(sizes, separators=(",", ":")))

    def _write(self, line: str) -> None:
        try:
            if self._size + len(line) >= MAX_BYTES:
                raise OSError(f"it has reached its limit of {MAX_BYTES >> 20} MiB")
            self._size += self._file.write(f"{line}\n".encode())
        except OSError as error:  # Serving matters more.
            logger.warning("hpu-specdec stops writing the trace %s: %s.", self._file.name, error)
            self._file.close()
