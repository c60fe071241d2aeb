"""Reading files of JSON, with errors that name the file."""

import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hpu_specdec.config.textfiles import file_error

FORMAT_VERSION = 1  # of the spool and of the files that a trainer stores


def first_error(error: ValidationError, key_format: str = "{}") -> str:
    """Put pydantic's first complaint in one line, such as "0 for seed: input should be ..."."""
    first = error.errors()[0]
    key = key_format.format(".".join(map(str, first["loc"])))
    reason = first["msg"].removeprefix("Value error, ")
    reason = reason[:1].lower() + reason[1:]
    if first["type"] == "missing":
        return f"{key} is missing"
    return f"{reprlib.repr(first['input'])} for {key}: {reason}" if first["loc"] else reason


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield the values that follow each other in a file's text, each with its first line."""
    decoder, not_space, start, end, line = json.JSONDecoder(), re.compile(r"\S"), 0, 0, 1
    while found := not_space.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise file_error(path, f"not one whole JSON value ({error})", line) from None
        yield line, value


def read_json(path: Path, kind: Any = dict[str, Any]) -> Any:
    """Read a file that we stored, which must hold a value of the type `kind`."""
    try:
        return TypeAdapter(kind).validate_json(path.read_bytes(), strict=True)
    except ValidationError as error:
        raise file_error(path, f"it is damaged, or is not ours ({first_error(error)})") from None


def read_versioned(path: Path, kind: Any) -> dict[str, Any]:
    """Read an object of the TypedDict `kind`, stored with a version. A missing file is empty."""
    try:
        if (version := read_json(path).get("version")) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, not {FORMAT_VERSION}.")
        return read_json(path, kind)
    except FileNotFoundError:
        return {}
