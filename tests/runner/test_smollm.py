"""The real model with the head that ships."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest

from hpu_specdec import DEMO_HEAD
from tests.support import edges
from tests.support.checkpoints.models import SMOLLM
from tests.support.checkpoints.reference import Head, assert_greedy
from tests.support.devices import wide
from tests.support.engine import Engine, assert_drafts, speculation
from tests.support.released import EXPECTED, assert_seeded_text

ROOT = Path(__file__).parents[2]
QUESTION = "Give me five tips for a first job interview."
TEXT = (
    "A lighthouse keeper wrote down the weather every morning: the wind, the height of the waves "
    "and the ships that passed. After forty years the notebooks filled a whole shelf, and a "
    "student who came to study the coast found in them the first sign that the sea was rising. "
)


# It comes first, so that its servers and the engine below never hold memory together.
@wide
def test_a_wheel_runs_the_demo_from_another_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    build = (
        f"import setuptools.build_meta as backend; backend.build_wheel({json.dumps(str(tmp_path))})"
    )
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    [wheel] = tmp_path.glob("hpu_specdec-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    # As a user runs it: with none of the tests' settings, but for their share of the cores.
    ours = ("VLLM_", "HPU_SPECDEC_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    run = (
        "import sys, hpu_specdec.cli as cli; "
        f"assert cli.__file__.startswith({json.dumps(str(site))}); sys.exit(cli.main())"
    )
    output = subprocess.run(
        [sys.executable, "-c", run, "demo", "--max-tokens", "24", "--prompt", QUESTION],
        cwd=tmp_path,
        env=environment | {"PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"},
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout
    assert output.count("here are five tips to help you ace it") == 2
    assert output.count("tokens/s") == 2 and "The answers are identical." in output


@pytest.fixture(scope="module")
def engine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HPU_SPECDEC_EXACT_HEAD", "1")
        return Engine(SMOLLM, speculation(DEMO_HEAD), **edges.TIGHT)


@wide
@pytest.mark.parametrize("edge", [edges.cache_hits, edges.preemption])
def test_edges(engine, edge, monkeypatch):
    words = engine.llm.get_tokenizer().encode(TEXT * 5)
    monkeypatch.setattr(edges, "prompt", partial(passage, words))
    engine.llm.reset_prefix_cache()
    answers = edge(engine)
    assert_greedy(SMOLLM, answers)
    assert_drafts(Head.load(SMOLLM, Path(DEMO_HEAD)), answers[::2])
    assert any(burst > 1 for answer in answers for burst in answer.bursts)


def test_a_seed_keeps_the_released_text(engine):
    assert_seeded_text(engine, EXPECTED["seeded_smollm"])


def passage(words, length, seed=0):
    start = (7 * length + 11 * seed) % 50
    return words[start : start + length]


def test_the_head_is_small_and_has_its_card():
    files = {path.name: path.stat().st_size for path in Path(DEMO_HEAD).iterdir()}
    assert set(files) == {"README.md", "config.json", "model.safetensors"}
    assert sum(files.values()) <= 25_000_000
