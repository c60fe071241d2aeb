"""`hpu-specdec bench` counts what really happened. Its times are not judged here."""

import gc
import json

import pytest
import xgrammar

from hpu_specdec.cli import main
from hpu_specdec.tools.bench.replay import load_conversations
from tests.support.engine import prompt


@pytest.fixture
def bench(target, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("VLLM_SKIP_WARMUP", "true")
    common = ["bench", str(target), "--dtype", "float32", "--output", str(tmp_path / "out")]
    return lambda *arguments: main([*common, *map(str, arguments)])


def test_a_sweep(bench, head, head_folder, engines, tmp_path, capfd):
    asked = [prompt(n) for n in (5, 9, 14)]
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join(" ".join(f"w{t}" for t in tokens) for tokens in asked))
    names = ["transformers", "transformers-lookup", "eagle3:3", "ngram:2+adaptive"]
    names.append(tree := f"eagle3:3+tree8@{head_folder}")
    options = ["--head", head_folder, "--prompts", prompts, "--max-tokens", 20, "--peer-every", 2]
    assert bench(*options, "--concurrency", 2, 1, "--compare", *names) == 0
    gc.collect()  # Its engines end every process group as they go, and ours is yet to start.

    report = json.loads((tmp_path / "out" / "bench.json").read_text())
    results = {(r["configuration"], r["concurrency"]): r for r in report["results"]}
    requests = [result["requests"] for result in results.values()]
    assert report["version"] == 1 and requests == [3, 2, 2, 3, 3, 3, 4, 4, 4, 4]
    assert [result["same_as_plain"] for result in results.values()] == requests
    assert results["plain", 2]["against_plain"] == results["plain", 2]["acceptance_length"] == 1

    answers = engines(0).run([[2, *tokens, 1, 3] for tokens in asked], 20, ignore_eos=False)
    bursts = [n for answer in answers for n in head.bursts(answer, 3)[1:-1]]
    eagle = results["eagle3:3", 1]
    assert eagle["tokens"] == sum(len(answer.tokens) for answer in answers)
    assert eagle["acceptance_length"] == pytest.approx(sum(bursts) / len(bursts))
    assert eagle["acceptance_length"] == pytest.approx(1 + sum(eagle["acceptance_by_position"]))
    assert [work for work, seconds in eagle["step_seconds"].items() if not seconds] == ["sampling"]
    assert results[tree, 1]["acceptance_length"] > eagle["acceptance_length"]
    assert not results["plain", 1]["step_seconds"]["draft"]
    assert (tmp_path / "out" / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert capfd.readouterr().out.count("| eagle3:3 |") == 2


def test_replaying_conversations(bench, letters, tmp_path):
    tool = {"function": {"name": "f", "parameters": {"type": "object", "maxProperties": 0}}}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    asked, result = {"role": "user", "content": "w5 w6"}, {"role": "tool", "content": "w7"}
    body = {"messages": [asked, call, result], "tools": [tool]}
    (path := tmp_path / "log.jsonl").write_text("\r\n".join([json.dumps(body)] * 2), "utf-8-sig")
    [[first, second], _] = load_conversations(str(path))
    assert first.messages == [asked] and first.schema["anyOf"][0]["properties"]["name"] == {
        "const": "f"
    }
    assert second.messages[1]["tool_calls"][0]["function"]["arguments"] == {} and not second.schema
    tool["function"]["parameters"] = {"$defs": {"A": {"const": 1}}, "$ref": "#/$defs/A"}
    (other := tmp_path / "other.json").write_text(json.dumps([body]))
    assert "1" in str(
        xgrammar.Grammar.from_json_schema(load_conversations(str(other))[0][0].schema)
    )
    for old, new in [('"const": 1', '"type": "nope"'), ("w7", "\\ud800")]:
        other.write_text(json.dumps(body).replace(old, new))
        with pytest.raises(ValueError, match=r"other\.json, line 1"):
            load_conversations(str(other))
    assert sum(map(len, load_conversations("agent"))) == 32

    names = "ngram:8", "ngram:8+history"
    options = ["--replay", path, "--tokenizer", letters, "--concurrency", 1, "--max-tokens", 30]
    assert bench(*options, "--temperature", 0, "--compare", *names) == 0
    gc.collect()
    _, own, shared = json.loads((tmp_path / "out" / "bench.json").read_text())["results"]
    assert own["same_as_plain"] == shared["same_as_plain"] == shared["requests"] == 4
    assert shared["acceptance_length"] > own["acceptance_length"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--compare", "eagle3:65"], "'eagle3:65' is not a configuration"),
        (["--compare", "dspark:7+tree129"], "a tree of 2 to 128 nodes"),
        (["--compare", "ngram:3@head"], "which ngram does not take"),
        (["--compare", "eagle3:2"], "eagle3:2 needs --head"),
        (["--prompts", "missing.txt"], "missing.txt"),
        (["--replay", __file__], "test_bench.py, line 1: "),
        (["--replay", "agent", "--compare", "transformers"], "cannot --replay"),
        (["--max-tokens", 600], "of 512"),
        (["--max-model-len", 64], "of 64"),
        (["--spec-tokens", 2], "spec_tokens is set by bench itself"),
    ],
)
def test_bad_input_is_named(bench, capfd, arguments, complaint):
    assert bench(*arguments) == 1
    assert complaint in capfd.readouterr().err
