"""Numba's cache is never stale, and a kernel or the tuner compiles without it if it must."""

import importlib
import sys

import numba
import numpy as np
import pytest
import torch

from hpu_specdec.tools.tuning.args import TuningArgs
from tests.support.devices import wide

KERNEL = """
from hpu_specdec.devices.cpu.loops.compiling import FLOATS
from hpu_specdec.devices.cpu.loops.compiling import kernel
from hpu_specdec.devices.cpu.loops.compiling import unpack
from loops.derived import VALUE

@kernel
def fill(arguments, thread, threads):
    unpack(arguments, (FLOATS,))[0][:] = VALUE
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "loops").mkdir()
    (folder / "__init__.py").touch()
    (folder / "sizes.py").write_text("SIZE = 1")
    (folder / "derived.py").write_text("from loops import sizes\nVALUE = 2 * sizes.SIZE")
    (folder / "fill.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return folder


def start():
    """Import the kernel as a new process would. Return its result, and its hits in the cache."""
    from hpu_specdec.devices.cpu.kernels import launch

    for name in [name for name in sys.modules if name.partition(".")[0] == "loops"]:
        del sys.modules[name]
    fill, output = importlib.import_module("loops.fill").fill, torch.zeros(1)
    launch(fill, 1, output)
    return output.item(), fill.cache_hits


def leave_no_folder_to_write(monkeypatch, tmp_path):
    """Root may write in any folder, but nobody can make one under a file."""
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")


def test_a_change_in_another_file_gives_a_new_kernel(package):
    assert [start(), start()] == [(2, 0), (2, 1)]
    (package / "sizes.py").write_text("SIZE = 21")
    assert [start(), start()] == [(42, 0), (42, 1)]


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_damaged_cache(package, ending):
    start()
    [path] = package.glob(f"__pycache__/*.{ending}")
    path.write_bytes(path.read_bytes()[:20])
    assert start() == (2, 0)


def test_a_kernel_without_a_cache(package, monkeypatch, tmp_path, log):
    leave_no_folder_to_write(monkeypatch, tmp_path)
    monkeypatch.setattr("hpu_specdec.config.numba_cache._reported", set())
    assert start() == start() == (2, 0)
    assert ["NUMBA_CACHE_DIR" in message for message in log.messages] == [True]


@wide
def test_the_tuner_without_a_cache(monkeypatch, tmp_path):
    leave_no_folder_to_write(monkeypatch, tmp_path)
    spec = importlib.util.find_spec("hpu_specdec.tools.tuning.replay")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    prefill, _ = module.replay(TuningArgs(tmp_path, tmp_path), np.array([[0.0, 100, 5]]))
    assert prefill.unpadded.tokens == 100
