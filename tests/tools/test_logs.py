"""A request log as people save it reads like a clean one, or is refused with its line."""

import json

import pytest

from hpu_specdec.tools.tuning import logs
from hpu_specdec.tools.tuning.logs import read_log

HEADER = "timestamp,prompt_tokens,output_tokens"
EXPECTED = [[0, 374, 44], [1.5, 1200, 9], [86_400 * 14 + 43_201.25, 7, 1000]]
ROWS = [(t + 100, int(a), int(b)) for t, a, b in EXPECTED]


def dated(*times):
    lines = (f'"{time}",{row[1]},{row[2]}' for time, row in zip(times, ROWS, strict=True))
    return "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *lines])


def json_lines(time, rows=ROWS, **others):
    return "\n".join(
        json.dumps({"timestamp": time(t), "input_length": a, "output_length": b, **others})
        for t, a, b in rows
    )


FORMS = {
    "clean": "\n".join([HEADER, *(",".join(map(str, row)) for row in ROWS)]),
    "spreadsheet": (
        "\ufeffOur traffic;;;\r\n;;;\r\nModel;Output Length;TIME;Prompt Len\r\n"
        "a;1.000;1.252.901,25;7\r\n;;;\r\n\r\nb; 44 ;100;374\r\nc;9;101,5;1,2E+03\r\n"
    ),
    "BurstGPT": (
        "Timestamp\tModel\tRequest tokens\tResponse tokens\tTotal tokens\n"
        + "".join(f"{t}\tGPT-4\t{a}.0\t{b}.0\t{a + b}\n" for t, a, b in ROWS)
    ),
    "ISO": dated(
        "2023-11-16 01:00:00", "2023-11-16T02:00:01.5000000+01:00", "2023-11-30 13:00:01.25Z"
    ),
    "American": dated("11/16/2023 1:00 AM", "11/16/2023 1:00:01.5 AM", "11/30/2023 1:00:01.25 PM"),
    "European": dated("16.11.2023 01:00:00", "16.11.2023 01:00:01,5", "30.11.2023 13:00:01,25"),
    "words": dated("Nov 16, 2023 01:00", "16 Nov 2023, 01:00:01.5", "30 November 2023 13:00:01.25"),
    "epoch milliseconds": dated(*(int(1000 * (1.7e9 + row[0])) for row in ROWS)),
    "grouped epoch": dated(*(f"{int(1000 * (1.7e9 + row[0])):,}" for row in ROWS)),
    "JSON Lines": "\n\n".join(
        json.dumps({"arrival_ms": t * 1000, "input_length": a, "output_length": b, "id": [1]})
        for t, a, b in ROWS
    ),
    "a JSON list": json.dumps(
        [{"time": t, "input_len": a, "output_len": b} for t, a, b in ROWS], indent=1
    ),
    "Mooncake": json_lines(lambda t: int((t - 100) * 1000), hash_ids=[0, 1]),
    "Mooncake's columns in seconds": json_lines(lambda t: t - 100, hash_ids=[0, 1]),
    "vllm bench serve": json.dumps(
        dict(
            zip(("start_times", "input_lens", "output_lens"), zip(*ROWS, strict=True), strict=True)
        )
        | {"date": "today", "total_input_tokens": 1581},
        indent=2,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(tmp_path, form):
    (path := tmp_path / "log").write_text(FORMS[form], "utf-8", newline="")
    assert read_log(path).tolist() == EXPECTED


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "is empty"),
        ("a,b,c", "no header names"),
        (HEADER, "holds no requests"),
        (f"{HEADER},input_length\n1,2,3,4", "line 1: both 'prompt_tokens' and 'input_length'"),
        (f"{HEADER}\n1,2,3\n\n4,-5,6", "line 4: the prompt length '-5' is not a number"),
        (f"{HEADER}\n1,2,3\n4,5,6.5", "line 3: the output length '6.5'"),
        (f"{HEADER}\n1,2,3\nnan,5,6", "line 3: the arrival time 'nan'"),
        (f"{HEADER}\n1,2,3\n4,5", "line 3: it has 2 columns"),
        (f"{HEADER}\n1,2,3\n4,1,200,6", "line 3: it has 4 columns"),
        (f"{HEADER}\n1/2/2024 9:00,2,3\n1/3/2024 9:00,2,3", "line 3: .* day or the month first"),
        (f"{HEADER}\n2024-02-01 9:00,2,3\n2024-02-31 9:00,2,3", "line 3: .* is not a date"),
        ('{"time": 1, "prompt_len": 2, "output_len": 3}\n{"time": 1}', "line 2: .* prompt length"),
        (
            '{"time": 1, "prompt_len": 2, "output_len": 3}\n{"time": 1,',
            "line 2: not one whole JSON value",
        ),
        ("time;input_len;output_len\n1;2.000;3", "line 2: .* decimals or thousands"),
        (f'{HEADER},text\n1,2,3,"open\n4,5,6,x', "line 3: unexpected end"),
        ('{"start_times": [1, 2], "input_lens": [3, -4], "output_lens": [5, 6]}', "request 2: "),
        ('{"total_input_tokens": 5}', "--save-detailed"),
        (f"{HEADER}\n1,2,3\ncaf\udce9,2,3", "line 3: not Unicode text"),
        (f"{HEADER}\n1,2,3\n1{' ' * 20_000}2,2,3", "line 3: .* limit of 100 characters"),
        (f"{HEADER}\n1,{'0.' * 2000},3", "line 2: the prompt .* limit of 100 characters"),
        (f"{HEADER}\n45246.76,2,3\n45247.5,2,3", "line 2: .* count of days; give --time-unit"),
        (f"{HEADER}\n5,2,3\n1.250,2,3", "line 3: .* decimals or thousands"),
        (f"{HEADER}\n2024-03-01 9:00 CET,2,3", "line 2: .* nor a date"),
        (f"{HEADER}\n" + "1,2,3\n" * 5000 + "caf\udce9,2,3", "line 5002: not Unicode text"),
        (f'{{"time": {"1" * 5000}}}', "line 1: .* 5000 digits"),
        (
            '{"time": 1, "input_len": 2, "output_len": 3}\n'
            '{"time_ms": 2000, "input_len": 2, "output_len": 3}',
            "only some names say ms",
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_broken_and_ambiguous_files(tmp_path, text, complaint):
    (path := tmp_path / "log").write_text(text, errors="surrogateescape")
    with pytest.raises(ValueError, match=f"{path}.*{complaint}"):
        read_log(path)


@pytest.mark.parametrize(
    ("start", "others", "unit", "seconds"),
    [
        (0, {}, None, 3000),
        (0, {}, "ms", 3),
        (45_000, {}, "days", 3000 * 86_400),
        (10**12, {}, "ns", 3e-6),
        (0, {"hash_ids": []}, "s", 3000),
        (0, {"hash_ids": [], "chat_id": 1}, None, 3000),
        (1_700_000_000, {"hash_ids": []}, None, 3000),
    ],
)
def test_the_unit_of_whole_numbers(tmp_path, start, others, unit, seconds):
    rows = [(0, 1, 1), (3000, 1, 1)]
    (path := tmp_path / "log").write_text(json_lines(lambda t: start + t, rows, **others))
    assert read_log(path, unit)[:, 0].tolist() == [0, seconds]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_encodings_with_and_without_a_byte_order_mark(tmp_path, encoding, mark):
    (path := tmp_path / "log").write_text(mark + FORMS["Mooncake"], encoding)
    assert read_log(path).tolist() == EXPECTED


def test_a_mark_in_every_time_is_a_decimal_mark(tmp_path):
    (path := tmp_path / "log").write_text("time;input_len;output_len\n1,250;1,250;3\n2,750;2,500;3")
    assert read_log(path).tolist() == [[0, 1250, 3], [1.5, 2500, 3]]


def test_dates_take_no_unit(tmp_path):
    (path := tmp_path / "log").write_text(FORMS["ISO"])
    with pytest.raises(ValueError, match="--time-unit has no use"):
        read_log(path, "ms")


def test_limits(tmp_path, monkeypatch):
    (path := tmp_path / "log").write_text(FORMS["clean"])
    monkeypatch.setattr(logs, "MAX_REQUESTS", 2)
    with pytest.raises(ValueError, match="limit of 2 requests"):
        read_log(path)
    with path.open("ab") as file:
        file.truncate(logs.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 256 MiB"):
        read_log(path)
