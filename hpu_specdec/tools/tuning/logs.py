"""Reading a log of requests: CSV, JSON Lines, or the detailed result of `vllm bench serve`."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, product
from pathlib import Path
from sys import intern

import numpy as np
from tqdm import tqdm

from hpu_specdec.config.jsonfiles import json_values
from hpu_specdec.config.textfiles import file_error, read_lines
from hpu_specdec.tools.tuning import cells
from hpu_specdec.tools.tuning.args import TIME_UNITS

MAX_BYTES = 256 * 2**20
MAX_REQUESTS = 3_000_000
_TITLE_LINES = 30

# A column's name must match its pattern once it is cut down to its letters, in lower case.
_COLUMNS = {
    "arrival time": r"(time|timestamp|datetime|arriv(al|edat)(time)?|starttime)(s|sec|seconds|ms)?",
    "prompt length": r"(num)?(context|request|prompt|input|prefill)(tokens|len|lens|length)",
    "output length": r"(num)?(generated|response|output|completion|decode)(tokens|len|lens|length)",
}

# A row has its line, its three cells, and what its columns' names say of the time's unit.
_Row = tuple[int, str, str, str, str]


def read_log(path: Path, time_unit: str | None = None) -> np.ndarray:
    """Return [n, 3], sorted: seconds since the first arrival, prompt length, output length."""
    lines = read_lines(path, MAX_BYTES)
    if not (head := list(islice(lines, _TITLE_LINES))):
        raise ValueError(f"{path} is empty.")
    is_json = "".join(head).lstrip().startswith(("{", "["))
    lines = chain(head, lines)
    rows = _json_rows(path, "".join(lines)) if is_json else _csv_rows(path, head, lines)
    progress = tqdm(islice(rows, MAX_REQUESTS + 1), "Reading", unit="request", unit_scale=True)
    numbers, *columns, hints = np.fromiter(progress, (object, 5)).T.tolist()
    if not numbers:
        raise ValueError(f"{path} holds no requests.")
    if len(numbers) > MAX_REQUESTS:
        raise ValueError(f"{path} has more than the limit of {MAX_REQUESTS:,} requests.")

    values: list[np.ndarray] = []
    for name, texts in zip(_COLUMNS, columns, strict=True):
        try:
            if len(longest := max(texts, key=len)) > cells.MAX_CHARACTERS:
                fault = f"is over the limit of {cells.MAX_CHARACTERS} characters"
                raise cells.BadCell(texts.index(longest), fault)
            values.append(cells.lengths(texts) if values else _seconds(texts, time_unit, {*hints}))
        except cells.BadCell as error:
            index, fault = error.args
            which = f"request {index + 1}: " if numbers.count(numbers[index]) > 1 else ""
            cause = f"{which}the {name} {texts[index][:60]!r} {fault}"
            raise file_error(path, cause, numbers[index]) from None
    # Times are rounded, so that the way they are written cannot change which step they fall in.
    values[0] = (values[0] - values[0].min()).round(6)
    return np.stack(values, axis=1)[np.lexsort(values[::-1])]


def _seconds(texts: Sequence[str], unit: str | None, hints: set[str]) -> np.ndarray:
    if cells.DATE.fullmatch(texts[0]):
        if unit:
            raise cells.BadCell(0, "is a date, so --time-unit has no use")
        return cells.dates(texts)
    times = cells.numbers(texts)
    if unit:
        return times / TIME_UNITS[unit]
    if times.max() > 1e11:  # As a Unix time in seconds, that would be after the year 5000.
        while times.max() > 1e11:
            times = times / 1000
        return times
    if "ms" in hints and len(hints) > 1:
        raise cells.BadCell(0, "is in a log where only some names say ms; give --time-unit")
    if "csv" in hints and times.min() > 40_000 and times.max() < 55_000 and (times % 1).any():
        raise cells.BadCell(0, "may be a spreadsheet's count of days; give --time-unit days or s")
    # Mooncake counts whole milliseconds from 0. Other logs with its columns count seconds.
    mooncake = "mooncake" in hints and times.min() < 1e9 and not (times % 1).any()
    return times / 1000 if mooncake or "ms" in hints else times


@lru_cache(maxsize=256)
def _find_columns(names: tuple[str, ...]) -> tuple[list[int], str]:
    """The positions of the three columns, and a hint of the time's unit."""
    letters = [re.sub(r"[^a-z]", "", name.lower()) for name in names]
    indices = []
    for column, pattern in _COLUMNS.items():
        found = [names[i] for i, name in enumerate(letters) if re.fullmatch(pattern, name)]
        if len(found) > 1:
            raise ValueError(f"both {found[0]!r} and {found[1]!r} may be the {column}")
        if not found:
            raise LookupError(f"there is no column for the {column}")
        indices.append(names.index(found[0]))
    if letters[indices[0]] == "timestamp" and "hashids" in letters and "chatid" not in letters:
        return indices, "mooncake"
    unit = re.search(r"(ms|s|sec)?$", letters[indices[0]])
    return indices, unit[0] if unit else ""


def _csv_rows(path: Path, head: list[str], lines: Iterator[str]) -> Iterator[_Row]:
    # The header is found by its names. csv.Sniffer is misled by titles and by decimal commas.
    for above, separator in product(range(len(head)), ",;\t|"):
        try:
            names = next(csv.reader([head[above][:10_000]], delimiter=separator), [])
            (time, prompt, output), hint = _find_columns(tuple(names))
            break
        except (LookupError, csv.Error):
            continue
        except ValueError as error:
            raise file_error(path, f"{error}; rename one", above + 1) from None
    else:
        raise ValueError(
            f"{path}, lines 1 to {len(head)}: no header names an arrival time, a prompt length and "
            "an output length, such as timestamp, prompt_tokens, output_tokens."
        )
    lines = islice(lines, above, None)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        header = next(rows)
        for row in rows:
            if row == header or not "".join(row).strip():  # Joined files repeat their header.
                continue
            if len(row) <= max(time, prompt, output) or "".join(row[len(header) :]).strip():
                raise csv.Error(f"it has {len(row)} columns, and the header has {len(header)}")
            # Lengths repeat, so `intern` saves memory.
            lengths = intern(row[prompt].strip()), intern(row[output].strip())
            yield above + rows.line_num, row[time].strip(), *lengths, hint or "csv"
    except csv.Error as error:
        raise file_error(path, error, above + rows.line_num) from None


def _json_rows(path: Path, text: str) -> Iterator[_Row]:
    for line, value in json_values(path, text):
        try:
            for record in value if isinstance(value, list) else [value]:
                if not isinstance(record, dict):
                    raise ValueError("expected an object")
                if "total_input_tokens" in record and "start_times" not in record:
                    raise ValueError("run vllm bench serve with --save-detailed")
                indices, hint = _find_columns(tuple(record))
                fields = [list(record.values())[index] for index in indices]
                # `vllm bench serve` has a list for each column.
                rows = zip(*fields, strict=True) if isinstance(fields[0], list) else [fields]
                for time, prompt, output in rows:
                    time = f"{time:.7f}" if isinstance(time, float) else str(time).strip()
                    yield line, time, intern(str(prompt).strip()), intern(str(output).strip()), hint
        except (ValueError, LookupError, TypeError) as error:
            raise file_error(path, error, line) from None
