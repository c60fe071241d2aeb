"""`hpu-specdec bench` on two ranks."""

import json
from multiprocessing import get_context
from types import SimpleNamespace

from hpu_specdec.cli import main
from tests.support.devices import not_on_sim, runs_first, wide, worker_start

pytestmark = [runs_first, wide, not_on_sim]


def test_one_configuration_at_a_time_on_two_ranks(target, head_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", method := worker_start())
    monkeypatch.setenv("VLLM_SKIP_WARMUP", "true")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    processes = SimpleNamespace(get_context=lambda _: get_context(method))
    monkeypatch.setattr("hpu_specdec.tools.bench.run.multiprocessing", processes)
    options = ["--head", head_folder, "--compare", "eagle3:2", "--every", 4, "--max-tokens", 12]
    options += ["--additional-config", json.dumps(ours := {"hpu_specdec": {"lookup": True}})]
    options += ["-tp", 2, "--enforce-eager", "--concurrency", 2, "--dtype", "float32"]
    assert main(list(map(str, ["bench", target, "--output", tmp_path / "out", *options]))) == 0
    report = json.loads((tmp_path / "out" / "bench.json").read_text())
    engine = {"tensor_parallel_size": 2, "enforce_eager": True, "additional_config": ours}
    assert report["plan"]["engine"] == engine
    plain, eagle = report["results"]
    assert eagle["same_as_plain"] == 2 and eagle["acceptance_length"] > plain["acceptance_length"]
    assert eagle["step_seconds"]["draft"] > 0
