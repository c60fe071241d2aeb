"""Living on Intel's images: beside vllm-gaudi, and under its settings."""

import configparser
import os
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from vllm import EngineArgs, envs

from hpu_specdec.cli import main
from hpu_specdec.devices.hpu import environment
from tests.support.devices import wide

ROOT = Path(__file__).parents[2]


@pytest.fixture
def with_vllm_gaudi(tmp_path, monkeypatch):
    """A package with vllm-gaudi's entry points, whose platform claims vLLM as that one does."""
    (tmp_path / "vllm_gaudi.py").write_text(
        "def register(): return 'vllm.platforms.interface.UnspecifiedPlatform'"
    )
    info = tmp_path / "vllm_gaudi-0.33.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: vllm_gaudi\nVersion: 0.33.0\n")
    (info / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nhpu = vllm_gaudi:register\n"
        "[vllm.general_plugins]\n02.hpu_custom_ops = vllm_gaudi:register\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("VLLM_PLUGINS")


@wide
def test_we_stand_down_unless_selected(with_vllm_gaudi):
    script = (
        "import os; from vllm.platforms import current_platform as platform; "
        "print(type(platform).__name__); os.environ['VLLM_PLUGINS'] = 'hpu_specdec'; "
        "import vllm.platforms as p; print(p.resolve_current_platform_cls_qualname())"
    )
    run = subprocess.run([sys.executable, "-c", script], text=True, capture_output=True, check=True)
    output = (run.stderr + run.stdout).splitlines()
    assert output[-2:] == ["UnspecifiedPlatform", "hpu_specdec.platform.HPUPlatform"]
    assert sum("VLLM_PLUGINS=hpu_specdec" in line for line in output) == 1


def test_its_general_plugins_are_refused(with_vllm_gaudi, target, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "hpu_specdec,02.hpu_custom_ops")
    with pytest.raises(ValueError, match=r"02\.hpu_custom_ops; set VLLM_PLUGINS=hpu_specdec"):
        EngineArgs(str(target)).create_engine_config()


@wide
def test_the_doctor_reports_a_conflict_and_a_missing_card(with_vllm_gaudi, monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.delenv("HPU_SPECDEC_DEVICE")
    assert main(["doctor"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert "VLLM_PLUGINS=hpu_specdec" in failed[0] and "HPU_SPECDEC_DEVICE=cpu" in failed[1]

    monkeypatch.setenv("VLLM_PLUGINS", "hpu_specdec")
    monkeypatch.setenv("HPU_SPECDEC_DEVICE", "cpu")
    assert main(["doctor"]) == 0, capsys.readouterr().out


def test_our_requirements_leave_intels_builds_in_place():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lines = config["options"]["install_requires"] + config["options.extras_require"]["dev"]
    required = {r.name: r for r in map(Requirement, lines.split())}
    assert not [name for name in required if name.startswith(("torch", "triton", "nvidia"))]
    assert required["vllm"].specifier.contains("0.33.0+empty") and not required["vllm"].extras


def test_the_recipe_cache(target, tmp_path, monkeypatch):
    def cache(lazy=False, **options):
        config = EngineArgs(str(target), **{"dtype": "bfloat16"} | options).create_engine_config()
        return environment.recipe_cache(config, lazy)

    assert cache() is None
    monkeypatch.setitem(vars(envs), "VLLM_DISABLE_COMPILE_CACHE", False)
    monkeypatch.setitem(vars(envs), "VLLM_CACHE_ROOT", str(tmp_path))
    folder, delete_on_start, _ = cache().split(",")
    assert os.path.isdir(folder) and folder.startswith(str(tmp_path)) and delete_on_start == "false"
    others = [cache(), cache(lazy=True), cache(dtype="float32"), cache(tensor_parallel_size=2)]
    assert others[0] == cache() and len(set(others)) == 4


@pytest.mark.parametrize("text", ["1", "-0.1", "10%", "nan"])
def test_a_bad_graph_memory_share_is_named(text, monkeypatch):
    monkeypatch.setenv("VLLM_GRAPH_RESERVED_MEM", text)
    with pytest.raises(ValueError, match=f"VLLM_GRAPH_RESERVED_MEM .* not '{text}'"):
        environment.graph_memory_share()
