"""Lengths and times, as logs and spreadsheets write them.

One cell may not show what 1.000 or 01/02/2024 means, so a whole column is read in both ways.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
from dateutil.parser import parse

MAX_CHARACTERS = 100  # The pattern of a date would be slow on a very long cell.
# A day in any form, hours and minutes, seconds, AM or PM, and an offset from UTC.
DATE = re.compile(
    r"(.*?)[T\s,]*(?<![\d:])(\d{1,2}:\d\d)(?::((?:[0-5]\d|60)(?:[.,]\d+)?))?\s*([AP]M)?"
    r"\s*(?:Z|UTC|GMT)?([+-]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_GROUPING = re.compile(r"[,'’_\s]")  # noqa: RUF001
_NUMBER = re.compile(rf"[+-]?(\d*|[1-9]\d?\d?({_GROUPING.pattern}\d\d\d)+)(\.\d*)?([eE][+-]?\d+)?")
_SWAP_MARKS = str.maketrans(".,", ",.")
_AMBIGUOUS = "may have decimals or thousands; write it without either mark"


class BadCell(ValueError):
    """Its arguments are the cell's index, and what is wrong with it."""


def lengths(texts: Sequence[str]) -> np.ndarray:
    first, second = _both_ways(texts, _length, "is not a number of tokens")
    if (first != second).all():
        raise BadCell(0, _AMBIGUOUS)
    return np.maximum(first, second)  # If 1.000 had decimals, so would every other length.


def numbers(texts: Sequence[str]) -> np.ndarray:
    first, second = _both_ways(texts, _number, "is neither a number nor a date with a time")
    if (differ := first != second).any() and not differ.all():
        raise BadCell(differ.argmax(), _AMBIGUOUS)
    return np.minimum(first, second)  # If every time has a mark, that is a decimal mark.


def dates(texts: Sequence[str]) -> np.ndarray:
    """Return Unix times. The order of day and month is no matter if the intervals are the same."""
    first, second = _both_ways(texts, _date, "is not a date with a time, or not like the others")
    if (differ := abs((first - first[0]) - (second - second[0])) > 1).any():
        raise BadCell(differ.argmax(), "may have the day or the month first; use 2024-01-31")
    return first


def _both_ways(
    texts: Sequence[str], read: Callable[[str, bool], float], fault: str
) -> tuple[np.ndarray, np.ndarray]:
    """If only one way can read every cell, that reading is returned twice."""
    readings: list[list[float]] = [[], []]
    for values, way in zip(readings, (False, True), strict=True):
        with suppress(ValueError, OverflowError):
            values.extend(read(text, way) for text in texts)
    if (furthest := max(map(len, readings))) < len(texts):
        raise BadCell(furthest, fault)
    whole = [np.array(values) for values in readings if len(values) == furthest]
    return whole[0], whole[-1]


def _number(text: str, decimal_comma: bool) -> float:
    text = text.translate(_SWAP_MARKS) if decimal_comma else text
    if _NUMBER.fullmatch(text) and abs(value := float(_GROUPING.sub("", text))) < 1e20:
        return value
    raise ValueError(text)


@lru_cache(maxsize=2**16)
def _length(text: str, decimal_comma: bool) -> float:
    if (value := _number(text, decimal_comma)).is_integer() and 0 <= value < 1e9:
        return value
    raise ValueError(text)


def _date(text: str, day_first: bool) -> float:
    """dateutil is too slow for every cell, so it parses each day and each minute once."""
    if (parts := DATE.fullmatch(text)) is None:
        raise ValueError(text)
    day, minute, second, half, offset = parts.groups("")
    start = _unix_time(day or "0:00", day_first) + _unix_time(f"{minute} {half} {offset}", False)
    return start + float(second.replace(",", ".") or 0)


@lru_cache(maxsize=2**14)
def _unix_time(text: str, day_first: bool) -> float:
    numeric = re.match(r"(\d{1,2})\D(\d{1,2})\D\d+", text)
    date = parse(text, default=datetime.fromtimestamp(0, UTC), dayfirst=bool(numeric and day_first))
    # dateutil takes the other order where the one that it was given does not fit.
    if numeric and date.day != int(numeric[1 if day_first else 2]):
        raise ValueError(text)
    return date.timestamp()
