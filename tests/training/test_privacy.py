"""All that a trainer writes is for its owner alone, and a run that others could open goes on."""

import os
import shutil
from pathlib import Path

import pytest

from hpu_specdec.cli import main
from tests.support.released import EXPECTED, SAMPLES
from tests.training.runs import run_engines_in_process


@pytest.fixture(autouse=True)
def _among_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    run_engines_in_process(monkeypatch)
    before = os.umask(0o022)
    yield
    os.umask(before)


def train(*options):
    words = ["train", "target", "--prompts", "prompts.txt", "--tokens", "40", "--epochs", "1"]
    words += ["--max-answer-tokens", "8", "--max-model-len", "64", "--max-num-seqs", "6"]
    return main([*words, "--num-gpu-blocks-override", "32", "--enforce-eager", *options])


def is_open(path):
    return bool(Path(path).stat().st_mode & 0o077)


@pytest.mark.parametrize(
    "options",
    [[], pytest.param(["--with-decode"], marks=pytest.mark.wide)],
    ids=["offline", "with decode"],
)
def test_a_new_run(options):
    (output := Path("new")).mkdir()
    assert train("--output", "new", *options) == 0
    written = [output, *output.rglob("*")]
    assert {output / "model.safetensors", output / "metrics.png"} <= set(written)
    assert not any(map(is_open, written))


def test_a_released_run_goes_on_in_private(capsys):
    for folder in ("offline", "offline/work"):
        Path(folder).chmod(0o755)
    assert main(EXPECTED["commands"]["offline"].split()) == 0
    written = ["offline/work", "offline/work/run.json", *Path("offline/work/pool").glob("**/*")]
    assert not any(map(is_open, ["offline", "offline/model.safetensors", *written]))
    assert "another user will need a copy of the head" in capsys.readouterr().out


def test_a_folder_that_only_has_the_same_layout_is_left_alone(capsys):
    Path("home/work").mkdir(parents=True)
    Path("home/notes.txt").touch()
    assert train("--output", "home") == 1 and is_open("home") and is_open("home/work")
    assert "holds files but no training run" in capsys.readouterr().err


def test_an_open_folder_of_another_user_is_refused(monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError

    Path("volume").mkdir()
    monkeypatch.setattr(Path, "chmod", refuse)  # Root could change any folder.
    assert train("--output", "volume") == 1 and not any(Path("volume").iterdir())
    assert "Give --output a new folder" in capsys.readouterr().err
