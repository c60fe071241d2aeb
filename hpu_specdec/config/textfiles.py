"""Opening a user's text file, and writing a file so that it appears whole or not at all."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A file shows its encoding by a byte-order mark, or by the zero bytes of its first Latin letter.
_STARTS = {
    "utf-32": rb"\xff\xfe\0\0|\0\0\xfe\xff",
    "utf-16": rb"\xff\xfe|\xfe\xff",
    "utf-32-be": rb"\0\0",
    "utf-16-be": rb"\0",
    "utf-32-le": rb"[^\0]\0\0\0",
    "utf-16-le": rb"[^\0]\0",
    "utf-8-sig": b"",
}


def file_error(path: Path, cause: str | Exception, line: int | None = None) -> ValueError:
    """Make the error that refuses a file. Parsers report deep nesting with a RecursionError."""
    cause = "it is nested too deeply" if isinstance(cause, RecursionError) else str(cause)
    return ValueError(f"{path}{f', line {line}' if line else ''}: {cause.rstrip('.')}.")


def read_lines(path: Path, max_bytes: int) -> Iterator[str]:
    """Yield the lines with "\\n" as their ends, whatever the file's own, and without any BOM."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file.")
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
    with path.open("rb") as file:
        encoding = next(name for name, start in _STARTS.items() if re.match(start, file.peek(4)))
    try:
        with path.open(encoding=encoding) as file:
            yield from file
    except UnicodeDecodeError:
        text = path.read_text(encoding, errors="replace")
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise file_error(path, "not Unicode text; save it as UTF-8", line) from None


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
