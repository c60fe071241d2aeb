"""Files of prompts, as people have them."""

import json

import pytest

from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.prompts import read_prompts
from hpu_specdec.training.target import open_target

TEXTS = ("Caf\xe9?", "{braces}")
SHAREGPT = [
    {
        "id": "a",
        "conversations": [{"from": "human", "value": TEXTS[0]}, {"from": "gpt", "value": "."}],
    },
    {"id": "empty", "conversations": []},
    {"conversations": [{"from": "gpt", "value": "…"}, {"from": "Human", "value": TEXTS[1]}]},
]
PARTS = [[{"role": "user", "content": [{"type": "text", "text": text}]}] for text in TEXTS]


def as_lines(records):
    return "\n".join(map(json.dumps, records)).encode()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "Caf\xe9?\n{braces}\n".encode()),
        ("a.txt", "\r\nCaf\xe9? \r\n\r\n{braces}".encode("utf-8-sig")),
        ("a.txt", "Caf\xe9?\r{braces}\r".encode("utf-16")),
        ("a.txt", b'{"prompt": "Caf\\u00e9?"}\n"{braces}"'),
        (
            "a.JSONL",
            b'{"turns": ["Caf\\u00e9?", "And?"]}\n{"messages": [{"role": "user", "content": '
            b'"{braces}"}, {"role": "Assistant", "content": "Yes."}]}\n',
        ),
        ("a.json", json.dumps(TEXTS).encode()),
        ("a.json", json.dumps(SHAREGPT).encode()),
        ("no-ending", json.dumps(SHAREGPT, indent=2).encode()),
        ("a.jsonl", as_lines(SHAREGPT)),
        ("a.jsonl", as_lines(PARTS)),
        ("a.json", "\n".join(json.dumps(record, indent=2) for record in SHAREGPT).encode()),
        ("a.json", json.dumps([{"messages": chat} for chat in PARTS], indent=1).encode()),
    ],
)
def test_forms(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_prompts(tmp_path / name) == [[{"role": "user", "content": t}] for t in TEXTS]


def test_earlier_turns_are_kept(tmp_path):
    turns = [{"from": who, "value": who} for who in ("system", "human", "gpt", "human", "gpt")]
    (tmp_path / "a.jsonl").write_bytes(as_lines([{"conversations": turns}]))
    [chat] = read_prompts(tmp_path / "a.jsonl")
    assert [message["role"] for message in chat] == ["system", "user", "assistant", "user"]


def test_messages_keep_a_greeting_and_their_roles(tmp_path):
    chat = [{"role": role, "content": "."} for role in ("assistant", "developer", "user")]
    (tmp_path / "a.jsonl").write_bytes(as_lines([{"messages": chat}]))
    assert read_prompts(tmp_path / "a.jsonl") == [chat]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n \n", "holds no prompts"),
        (b"[]", "holds no prompts"),
        (b'"fine"\n\n{"prompt": ', "line 3: not one whole JSON value"),
        (b'{"prompt": "a"\n{"prompt": "b"}', "line 1: not one whole JSON value"),
        (b'{"question": "Why?"}', 'line 1: expected a string, or an object with text in "prompt"'),
        (b'{"messages": ["Why?"]}', "line 1: each message needs"),
        (b'[{"role": "user", "content": [{"type": "image_url"}]}]', "line 1: .* other than text"),
        (b'[\n"fine",\n{"prompt": "fine"},\n\n7]', "line 1: item 3: expected a string"),
        (b'[\n"fine",\n"cut off"', "not one whole JSON value .* line 3 column 10"),
        (b'"fine"\n"cut \\ud83d"', "line 2: it has half of an escaped character"),
        (b'[{"from": "humna", "value": "Why?"}]', 'line 1: "from" is .humna., and none of'),
        (b'"fine"\n"caf\xe9"', "line 2: not Unicode text"),
    ],
)
def test_bad_files(tmp_path, data, message):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / "a.jsonl")


@pytest.mark.parametrize("text", ['{"a": 1} means what?', "[1, 2] or {3}", "问题"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_plain_text_is_read_as_it_is(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_text(text, encoding)
    assert read_prompts(tmp_path / "a.txt") == [[{"role": "user", "content": text}]]


def test_a_run_says_how_many_prompts_it_cuts(target, tmp_path, capsys):
    config = TrainConfig(target=str(target), output=tmp_path, engine={"max_model_len": 64})
    prompts = [[{"role": "user", "content": "w5 " * words}] for words in (3, 57, 20, 90)]
    open_target(config, prompts)
    assert "Of 4 prompts, 2 have more than 56 tokens" in capsys.readouterr().out
    open_target(config, prompts[::2])
    assert "prompts" not in capsys.readouterr().out
