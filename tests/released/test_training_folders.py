"""The folders of training runs in format 1 are converted, and their runs go on."""

import os
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hpu_specdec.cli import main
from hpu_specdec.online.tensorfiles import checksum, read_tensors, write_tensors
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data import answers
from hpu_specdec.training.migration import migrate
from hpu_specdec.training.trainer import Trainer
from tests.released.test_released import keys_and_types, read_json_lines
from tests.released.test_v2 import EXPECTED as EXPECTED_V2
from tests.released.test_v2 import V2
from tests.support.released import EXPECTED, SAMPLES
from tests.training.runs import (
    interrupt_after,
    no_plots,  # noqa: F401
    pool_of,
    run_engines_in_process,
)

COMMANDS = EXPECTED_V2["commands"] | EXPECTED["commands"]
SHARD = Path("offline/work/samples-00000000.safetensors")
CHECKPOINT = Path("offline/work/trainer.safetensors")


@pytest.fixture(autouse=True)
def _among_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    shutil.copytree(V2 / "dspark", "dspark")
    for path in map(Path, ("spool/source.json", "with_decode/decode/run.json")):
        path.write_text(path.read_text().replace("/srv/samples", str(Path.cwd())))
        path.parent.chmod(0o700)  # Git keeps no folder's mode.


def run(name, *options, without=""):
    return main([*COMMANDS[name].replace(without, "").split(), *options])


def change(path, keep=lambda name: True, **changes):
    tensors, metadata = read_tensors(path)
    write_tensors(path, {n: t for n, t in tensors.items() if keep(n)}, **metadata | changes)
    return tensors


def assert_released_samples(**tolerance):
    tensors, metadata = read_tensors(SAMPLES / SHARD)
    samples = pool_of(Path("offline"))
    assert {str(n): s.prompt_length for n, s in samples.items()} == metadata["prompt_lengths"]
    for number, sample in samples.items():
        released = [tensors[f"{number}.{name}"] for name in ("tokens", "features", "final")]
        assert sample.tokens.tolist() == released[0].tolist()
        torch.testing.assert_close(list(sample[2:]), released[1:], **tolerance)


def test_a_training_folder_gives_its_head_again(monkeypatch):
    monkeypatch.setattr("vllm.LLM.__init__", None)  # The answers are there, so no engine starts.
    for _ in range(2):  # The second time it is in the new format.
        Path("offline/model.safetensors").unlink()
        assert run("offline") == 0
        old, new = (load_file(each / "offline/model.safetensors") for each in (SAMPLES, Path()))
        torch.testing.assert_close(new, old, atol=0, rtol=0)
    assert_released_samples(atol=0, rtol=0)


def test_a_dspark_folder_gives_its_head_again_without_the_confidence_head(monkeypatch):
    monkeypatch.setattr("vllm.LLM.__init__", None)
    Path("dspark/model.safetensors").unlink()
    assert run("dspark") == 0
    old, new = (load_file(folder / "dspark/model.safetensors") for folder in (V2, Path()))
    del old["confidence_head.proj.weight"], old["confidence_head.proj.bias"]
    torch.testing.assert_close(new, old, atol=1e-6, rtol=2**-7)  # Saving multiplies weights.


def test_a_checkpoint_without_feature_scales_is_taken_to_have_ones():
    change(CHECKPOINT, keep=lambda name: "fc_norm" not in name)
    assert run("offline") == 0
    old, new = (load_file(folder / "offline/model.safetensors") for folder in (SAMPLES, Path()))
    assert new["fc_norm.0.weight"].eq(1).all() and new["fc.weight"].equal(old["fc.weight"])


@pytest.mark.parametrize("with_defaults", [False, True])
def test_a_folder_that_lacks_its_last_steps_takes_them(monkeypatch, with_defaults):
    """Format 1 had other defaults. Here each step is one epoch."""

    def record_step(trainer, *args, train_step=Trainer.train_step):
        steps.append((trainer.step, trainer.parameters["fc.weight"].detach().cpu().clone()))
        return train_step(trainer, *args)

    steps, step, epochs, rate = [], *((1, 2, 0.003) if with_defaults else (27, 30, 0.03))
    tensors = change(CHECKPOINT, step=step, recipe=[24, epochs, rate, 90])
    monkeypatch.setattr(Trainer, "train_step", record_step)
    assert run("offline", without="--epochs 30 --learning-rate 0.03" * with_defaults) == 0
    assert [step for step, _ in steps] == list(range(step, epochs))
    assert steps[0][1].equal(tensors["fc.weight/value"])


@pytest.mark.wide
def test_a_folder_that_lacks_answers_gets_only_those(monkeypatch):
    lengths = read_tensors(SHARD)[1]["prompt_lengths"]
    change(SHARD, prompt_lengths=dict(list(lengths.items())[:10]))
    CHECKPOINT.unlink()
    run_engines_in_process(monkeypatch)
    submitted = interrupt_after(monkeypatch, answers, "submit", None)
    assert run("offline", "--enforce-eager", "--epochs", "1") == 0
    assert len(submitted) == 14
    assert_released_samples(atol=1e-3, rtol=2**-7)


def test_a_run_with_decode_goes_on_and_learns_from_the_spool(capsys):
    before = read_json_lines("with_decode/metrics.jsonl")
    learnt = before[-1]["answer_tokens"]
    options = ["--spool", "spool", "--tokens", str(learnt + 1), "--minutes", "5"]
    assert run("with_decode", *options) == 0
    assert "The setting prompts is ignored, since with a spool" in capsys.readouterr().out
    after = read_json_lines("with_decode/metrics.jsonl")
    assert after[: len(before)] == before and after[len(before)]["step"] == before[-1]["step"] + 1
    assert after[-1]["answer_tokens"] > learnt
    assert keys_and_types(before[0]) <= keys_and_types(after[len(before)])
    # A head that had lost its weights would be back at the loss that it began with.
    assert after[len(before)]["loss"] < (before[0]["loss"] + before[-2]["loss"]) / 2


@pytest.mark.parametrize("name", ["offline", "with_decode"])
def test_a_conversion_that_is_killed_at_any_point_is_finished_by_the_next(name):
    """It is stopped after its first operation on a file, then its second, and so on."""

    def stopping(operation):
        def run(*args, **options):
            operation(*args, **options)
            if next(operations) == last:
                raise KeyboardInterrupt

        return run

    def convert(folder):
        migrate(TrainConfig(target="target", output=folder, with_decode=name == "with_decode"))
        return {p.relative_to(folder): contents(p) for p in folder.glob("*/**/*.*")}

    def contents(path):
        if path.suffix != ".safetensors":
            return path.read_text()
        tensors, metadata = read_tensors(path, 2 if path.stem == "checkpoint" else 1)
        return checksum(tensors), metadata

    lengths = read_tensors(SHARD)[1]["prompt_lengths"]
    change(SHARD, prompt_lengths=dict(list(lengths.items())[:3]))
    expected = convert(shutil.copytree(name, Path("whole")))
    for last in count():
        folder, operations = shutil.copytree(name, Path(str(last))), count()
        with pytest.MonkeyPatch.context() as patch:
            for operation in ("replace", "unlink", "fsync"):
                patch.setattr(os, operation, stopping(getattr(os, operation)))
            try:
                convert(folder)
                break
            except KeyboardInterrupt:
                pass
        assert convert(folder) == expected
    assert last >= 5
