"""Opening a user's text file, and writing a file so that it appears whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path


def file_error(path: Path, cause: str | Exception, line: int | None = None) -> ValueError:
    return ValueError(f"{path}{f', line {line}' if line else ''}: {str(cause).rstrip('.')}.")


def read_lines(path: Path, max_bytes: int) -> Iterator[str]:
    """Yield the lines with "\\n" as their ends, whatever the file's own, and without any BOM."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file.")
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
    with path.open("rb") as file:
        number = 0
        try:
            # This knows UTF-8, -16 and -32, of any text. It never guesses at a code page.
            for line in TextIOWrapper(file, json.detect_encoding(file.peek())):
                number += 1
                yield line
        except UnicodeDecodeError as error:  # Its object is the bytes that were read ahead.
            number += 1 + error.object.count(b"\n", 0, error.start)
            raise file_error(path, "not Unicode text; save it as UTF-8", number) from None


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a hidden file to write, which then takes the place of `path`."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        if private:
            partial.chmod(0o600)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, private: bool = False) -> None:
    with replacing(path, private) as partial:
        partial.write_text(text, encoding="utf-8")
