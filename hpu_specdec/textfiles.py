"""Opening a user's text file."""

import json
from collections.abc import Iterator
from pathlib import Path


def read_lines(path: Path, max_bytes: int) -> Iterator[str]:
    """Each line with "\\n" at its end, whatever the file's own line ends and byte-order mark."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file.")
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))  # Knows UTF-8, -16 and -32.
    try:
        with path.open(encoding=encoding) as file:
            yield from file
    except UnicodeDecodeError:
        text = path.read_text(encoding, errors="replace")
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise ValueError(f"{path}, line {line}: not Unicode text; save it as UTF-8.") from None
