"""`hpu-specdec train --with-decode` as a user runs it, and kills it."""

import json
import subprocess
import sys
from multiprocessing.context import SpawnProcess
from pathlib import Path

import psutil
import pytest

from hpu_specdec.cli import main
from hpu_specdec.online.spool import Spool, read_recorded, waiting
from hpu_specdec.training.config import read_train_config
from hpu_specdec.training.engine_args import target_args
from tests.support.learning import until
from tests.training.runs import run_engines_in_process

SETTINGS = """
max_answer_tokens: 24
concurrency: 4
batch_tokens: 192
sync_steps: 8
tokens: 1000000
draft_vocab_size: 90
learning_rate: 3e-2
engine: {max_model_len: 128, num_gpu_blocks_override: 32, max_num_batched_tokens: 32}
"""


@pytest.mark.wide
def test_a_run_answers_trains_and_goes_on_from_its_place(target, tmp_path, monkeypatch):
    engines = run_engines_in_process(monkeypatch)
    (tmp_path / "run.yaml").write_text(SETTINGS)
    (tmp_path / "prompts.txt").write_text("\n".join(f"w{n} w{n + 1}" for n in range(4, 16)))
    out = tmp_path / "out"
    arguments = ["train", target, "--with-decode", "--config", tmp_path / "run.yaml"]
    arguments += ["--prompts", tmp_path / "prompts.txt", "--output", out, "--epochs", 1]
    arguments += ["--enforce-eager", "--max-model-len", 64, "--max-answer-tokens", 4]
    assert main([*map(str, arguments), "--tokens", "10"]) == 0
    assert (engines[0]["max_model_len"], engines[0]["num_gpu_blocks_override"]) == (64, 32)
    assert 0 < len(waiting(out / "decode" / "pool")) < 12

    # A run that loses its answers stops, and leaves their prompts to the next one.
    progress = json.loads((out / "decode" / "engine.json").read_text())
    with monkeypatch.context() as patch:
        patch.setattr(Spool, "_held", lambda _: 2**60)
        with pytest.raises(SystemExit, match="raise spool_mb"):
            main(list(map(str, arguments)))
    assert json.loads((out / "decode" / "engine.json").read_text())["next"] == progress["next"]

    assert main(list(map(str, arguments))) == 0
    samples = list(map(read_recorded, waiting(out / "decode" / "pool")))
    assert len({tuple(sample.tokens.tolist()) for sample in samples}) == len(samples) == 12
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["served_acceptance_length"] >= 1 and last["samples_dropped"] == 0


@pytest.mark.wide
def test_a_scratch_head_improves_as_it_serves_and_outlives_kills(
    target, tmp_path, capsys, monkeypatch, few_buckets
):
    (tmp_path / "run.yaml").write_text(SETTINGS)
    out = tmp_path / "out"
    arguments = ["train", str(target), "--with-decode", "--config", str(tmp_path / "run.yaml")]
    arguments += ["--output", str(out)]

    def lines(key):
        text = (out / "metrics.jsonl").read_text() if (out / "metrics.jsonl").exists() else ""
        return [line for line in map(json.loads, text.split("\n")[:-1]) if key in line]

    def served():
        return [line["served_acceptance_length"] for line in lines("served_acceptance_length")]

    def improved():
        # The engine saves its own figures only now and then, so a swap may be counted late.
        return max(served(), default=0) > 1.35 and any(line["swaps"] for line in lines("swaps"))

    command = [Path(sys.executable).with_name("hpu-specdec"), *arguments]
    trainer = subprocess.Popen(command, stderr=(tmp_path / "errors").open("w"))
    try:
        until(lambda: trainer.poll() is not None or improved(), 600)
        assert trainer.poll() is None, (tmp_path / "errors").read_text()
        children = psutil.Process(trainer.pid).children()
        engine = next(child for child in children if "spawn_main" in str(child.cmdline()))
        assert main(arguments) == 1 and "Another trainer" in capsys.readouterr().err
    finally:
        trainer.kill()
        trainer.wait()
    until(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
    syncs = lines("captures_after_warmup")
    assert served()[0] < 1.1 and syncs[-1]["swaps"] > 0
    assert {line["captures_after_warmup"] for line in syncs} == {0}
    assert (out / "metrics.png").read_bytes().startswith(b"\x89PNG")

    def start_and_kill(process, start=SpawnProcess.start):
        start(process)
        process.kill()
        process.join()

    monkeypatch.setattr(SpawnProcess, "start", start_and_kill)
    assert main(arguments) == 1 and "the engine stopped with status -9" in capsys.readouterr().err

    # With a goal that it has passed already, the run has only its epochs left to do.
    assert main([*arguments, "--tokens", "100"]) == 0
    steps = [line["step"] for line in lines("loss")]
    assert steps == list(range(1, len(steps) + 1)) and steps[-1] > syncs[-1]["step"]
    assert lines("published")[-1]["incumbent_acceptance_length"] > 1.35


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "examples").glob("*.yaml")))
def test_the_examples_are_valid(path):
    config = read_train_config(path, {"output": "head", "with_decode": True})
    assert target_args(config)["model"] == config.target
