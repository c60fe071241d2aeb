"""Lengths and times, as logs and spreadsheets write them.

A column is read as a whole, since one cell may not show what 1.000 or 01/02/2024 means.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
from dateutil.parser import parse

# A day in any form, hours and minutes, seconds, AM or PM, and an offset from UTC.
DATE = re.compile(
    r"(.*?)[T\s,]*(?<![\d:])(\d{1,2}:\d\d)(?::((?:[0-5]\d|60)(?:[.,]\d+)?))?\s*([AP]M)?"
    r"\s*(?:Z|UTC|GMT)?(?:([+-]\d\d):?(\d\d)?)?",
    re.IGNORECASE,
)
_GROUPING = r"[,.'’_\s]"  # noqa: RUF001
_AMBIGUOUS = "may have decimals or thousands; write it without either mark"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class BadCell(ValueError):
    """Its arguments are the cell's text, and what is wrong with that."""


def lengths(texts: Sequence[str]) -> np.ndarray:
    values = dict.fromkeys(texts, 0.0)
    # 1.000 is one if every length has decimals, and otherwise a thousand.
    decimals = all(re.fullmatch(rf"(\d|{_GROUPING})+[.,]0+", text) for text in values)
    if decimals and all(re.fullmatch(r"[1-9]\d{0,2}[.,]000", text) for text in values):
        raise BadCell(texts[0], _AMBIGUOUS)
    for text in values:
        digits = re.sub(r"[.,]0+$" if decimals else r"[.,]00?$", "", text.removeprefix("+"))
        if re.fullmatch(rf"\d{{1,9}}|\d{{1,3}}({_GROUPING}\d{{3}}){{1,2}}", digits):
            values[text] = int(re.sub(r"\D", "", digits))
        elif re.fullmatch(r"\d([.,]\d+)?[eE]\+?0*[0-8]", text) and _number(text).is_integer():
            values[text] = _number(text)
        else:
            raise BadCell(text, "is not a number of tokens")
    return np.fromiter(map(values.get, texts), float)


def numbers(texts: Sequence[str]) -> np.ndarray:
    # A mark that is always followed by three digits, while some cells have none, may group them.
    for mark in ".,":
        marked = [text for text in texts if mark in text]
        grouped = all(re.fullmatch(rf"[1-9]\d{{0,2}}(\{mark}\d{{3}})+", text) for text in marked)
        if marked and grouped and len(marked) < len(texts) and texts[0].count(mark) < 2:
            raise BadCell(marked[0], _AMBIGUOUS)
    return np.fromiter(map(_number, texts), float)


def _number(text: str) -> float:
    if re.fullmatch(r"\d{1,3}([.,])\d{3}(\1\d{3})+", text):  # A decimal mark cannot repeat.
        return int(re.sub(r"\D", "", text))
    # Of a point and a comma, the last is the decimal mark.
    plain = re.sub(rf"{_GROUPING}(?=\d{{3}}[.,])|['’\s]", "", text)  # noqa: RUF001
    with suppress(ValueError):
        if abs(value := float(plain.replace(",", "."))) < 1e20:
            return value
    raise BadCell(text, "is neither a number of seconds nor a date with a time")


def dates(texts: Sequence[str]) -> np.ndarray:
    """In seconds. dateutil is too slow for every cell, so it parses each day and minute once."""
    days: dict[str, tuple[int, str]] = {}  # Each has a number, and its first cell for an error.
    day_numbers, seconds = np.empty(len(texts), int), np.empty(len(texts))
    for index, text in enumerate(texts):
        if (parts := DATE.fullmatch(text)) is None:
            raise BadCell(text, "is not a date with a time, as the first is")
        day, minute, second, half, offset_hours, offset_minutes = parts.groups("")
        if (time := _parse(f"{minute} {half} {offset_hours}{offset_minutes}")) is None:
            raise BadCell(text, "is not a time of day")
        seconds[index] = time + float(second.replace(",", ".") or 0)
        day_numbers[index] = days.setdefault(day, (len(days), text))[0]

    examples = [text for _, text in days.values()]
    readings = [[_parse(day, day_first) for day in days] for day_first in (False, True)]
    if not (possible := [np.array(each) - each[0] for each in readings if None not in each]):
        raise BadCell(examples[readings[0].index(None)], "is not a date, or not like the others")
    if (differing := np.flatnonzero(possible[0] != possible[-1])).size:
        raise BadCell(examples[differing[0]], "may have the day or the month first; use 2024-01-31")
    return possible[0][day_numbers] + seconds


@lru_cache(maxsize=2**14)
def _parse(text: str, day_first: bool = False) -> float | None:
    """The Unix time of a day or of a time of day, or None if it cannot be read in that order."""
    numeric = re.match(r"(\d{1,2})\D(\d{1,2})\D\d+", text)
    with suppress(ValueError, OverflowError):
        date = parse(text or "0:00", default=_EPOCH, dayfirst=bool(numeric and day_first))
        # dateutil takes the other order where the one that it was given does not fit.
        if not numeric or date.day == int(numeric[1 if day_first else 2]):
            return date.timestamp()
    return None
