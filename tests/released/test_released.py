"""What a release stored still opens, and its seeded requests keep their text.

The samples in `released/v1` were written by commit 67ced9d, with `released/make_samples.py`.
"""

import json
import shutil
from pathlib import Path

import pytest

from hpu_specdec.cli import main
from hpu_specdec.online.spool import read_recorded, waiting
from tests.support.engine import Answer, Engine, speculation
from tests.support.learning import assert_captured, settings
from tests.support.released import EXPECTED, SAMPLES, assert_seeded_text


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Works in a copy of the samples, and repeats one of the commands that wrote them."""
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    monkeypatch.setenv("VLLM_SKIP_WARMUP", "true")
    for path in map(Path, ("spool/source.json", "with_decode/decode/run.json")):
        path.write_text(path.read_text().replace("/srv/samples", str(Path.cwd())))
        path.parent.chmod(0o700)  # Git keeps no folder's mode.
    return lambda name, *options: main([*EXPECTED["commands"][name].split(), *options])


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def keys_and_types(value):
    if isinstance(value, dict):
        return {(key, *rest) for key, item in value.items() for rest in keys_and_types(item)}
    if isinstance(value, list):
        return set().union(*map(keys_and_types, value))
    return {(type(value),)}


@pytest.mark.parametrize("head", ["offline", pytest.param("with_decode", marks=pytest.mark.wide)])
def test_a_trained_head_keeps_its_drafts_and_a_seed_its_text(head):
    config = speculation(SAMPLES / head)
    engine = Engine(SAMPLES / "target", config, enforce_eager=True, async_scheduling=False)
    answers = engine.run([answer["prompt"] for answer in EXPECTED[head]], 12)
    for answer, expected in zip(answers, EXPECTED[head], strict=True):
        assert answer.tokens == expected["tokens"]
        assert [list(verify) for verify in answer.verifies] == expected["drafts"]
    assert_seeded_text(engine, EXPECTED["seeded"])


def test_a_server_takes_the_bucket_file_and_adds_to_the_trace_and_the_spool(run):
    passes, samples = read_json_lines("trace.jsonl"), waiting(Path("spool"))
    ours = settings(buckets="buckets.json", trace="trace.jsonl", spool="spool")
    engine = Engine("target", speculation("with_decode"), enforce_eager=True, **ours)
    engine.run([[5, 6, 7]], 4)
    buckets, batcher = json.loads(Path("buckets.json").read_text()), engine.runner.batcher
    assert [[s.query_len, s.blocks] for s in batcher.prefill_buckets.shapes] == buckets["prefill"]
    for width in (1, 4):
        shapes = batcher.decode_buckets.of_query_len(width).shapes
        assert [[s.batch_size, s.blocks] for s in shapes] == buckets["decode"]
    engine.worker.shutdown()

    lines = [line for line in Path("trace.jsonl").read_text().splitlines() if line]
    assert list(map(json.loads, lines[: len(passes) + 2])) == [
        *passes,
        passes[0] | {"version": 3, "widths": [1, 4]},
        ["p", 0, 3],
    ]
    assert waiting(Path("spool"))[:-1] == samples
    assert run("tune") == 0


def test_the_trace_tunes_to_the_same_bucket_file(run):
    Path("buckets.json").unlink()
    assert run("tune") == 0
    assert Path("buckets.json").read_text() == (SAMPLES / "buckets.json").read_text()


def test_the_spool_holds_the_targets_states():
    answers = [Answer("", each["prompt"], each["tokens"]) for each in EXPECTED["with_decode"]]
    samples = list(map(read_recorded, waiting(SAMPLES / "spool")))
    assert_captured(SAMPLES / "target", samples, answers, aux_layer_ids=(1, 2, 4))


@pytest.mark.wide
def test_bench_json_keeps_its_fields(run):
    assert run("bench") == 0
    old, new = (json.loads((folder / "bench.json").read_text()) for folder in (SAMPLES, Path()))
    assert keys_and_types(old) <= keys_and_types(new)
    for key in ("configuration", "tokens", "acceptance_length", "same_as_plain"):
        assert [result[key] for result in new["results"]] == [r[key] for r in old["results"]]
