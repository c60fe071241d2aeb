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


def first_error(error: ValidationError, key_format: str = "{}") -> str:
    """Put pydantic's first complaint in one line, such as "0 for seed: input should be ..."."""
    first = error.errors()[0]
    key = key_format.format(".".join(map(str, first["loc"])))
    reason = first["msg"].removeprefix("Value error, ")
    reason = reason[:1].lower() + reason[1:]
    if first["type"] == "missing":
        return f"{key} is missing"
    return f"{reprlib.repr(first['input'])} for {key}: {reason}" if first["loc"] else reason


def json_records(
    path: Path, text: str, whole: re.Pattern | None = None
) -> Iterator[tuple[int, Any]]:
    """Yield each value in a file's text, with the number of the line on which it starts.

    A list yields its items instead, unless its start matches `whole`. Streaming parsers such as
    ijson know no line numbers, and refuse NaN and a comma after the last item.
    """
    decoder, end, previous, line, in_list = json.JSONDecoder(), 0, 0, 1, False
    while found := (_NEXT_ITEM if in_list else _NEXT_VALUE).search(text, end):
        start = found.start()
        line, previous = line + text.count("\n", previous, start), start
        if found[0] == ("]" if in_list else "[") and not (whole and whole.match(text, start)):
            end, in_list = start + 1, not in_list
            continue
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
