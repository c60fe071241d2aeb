"""After SIGTERM no process is left, so none keeps a card."""

import json
from contextlib import ExitStack

import httpx
import psutil
import pytest

from hpu_specdec.tools.server import launch
from tests.support.devices import DEVICE, FORKING, wide
from tests.support.engine import prompt, speculation

pytestmark = wide


@pytest.mark.parametrize("ranks", [1, 2], ids=["one_card", "two_cards"])
@pytest.mark.parametrize("moment", ["idle", "mid-stream", "warm-up"])
def test_sigterm(target, head_folder, ranks, moment):
    if DEVICE != "hpu" and (ranks, moment) in [(2, "idle"), (1, "mid-stream")]:
        pytest.skip("without a card, the other four cover every moment and both sizes")
    arguments = ["--max-model-len", "512", "-tp", str(ranks), "--num-gpu-blocks-override", "16"]
    arguments += ["--speculative-config", json.dumps(speculation(head_folder))]
    # This warm-up would take many minutes, so it cannot end by itself in time.
    slow = {"VLLM_DECODE_BS_BUCKET_STEP": "1", "VLLM_DECODE_BLOCK_BUCKET_STEP": "256"}
    settings = slow if moment == "warm-up" else {}
    arguments += ["--max-num-seqs", "256" if settings else "1"]
    if DEVICE != "hpu":
        settings |= {"HPU_SPECDEC_DEVICE": "sim", "PT_HPU_LAZY_MODE": "1"}
        if (ranks, moment) != (1, "warm-up"):  # Spawning, the default, imports vLLM each time.
            settings |= FORKING

    with launch(str(target), arguments, **settings) as server, ExitStack() as connections:
        if moment == "warm-up":
            server.wait_until(lambda: b"Capturing graphs" in server.log.read_bytes())
        else:
            server.wait_until(server.healthy)
        if moment == "mid-stream":
            body = {"prompt": prompt(5), "max_tokens": 500, "ignore_eos": True, "stream": True}
            url = f"{server.url}/v1/completions"
            stream = httpx.stream("POST", url, json=body | {"n": 50}, trust_env=False)
            events = connections.enter_context(stream).iter_lines()
            assert next(events).startswith('data: {"id"')

        family = [main := psutil.Process(server.process.pid), *main.children(recursive=True)]
        assert len(family) >= {1: 2, 2: 4}[ranks]
        main.terminate()
        psutil.wait_procs(family[:1], timeout=30 - 12)
        _, alive = psutil.wait_procs(family, timeout=12)
        assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
        assert b"empty_cache" not in server.log.read_bytes()  # which the bridge lacks
        assert b"engine has died" not in server.log.read_bytes()


def test_a_server_whose_rank_died_fails(target):
    arguments = ["--max-model-len", "64", "--max-num-seqs", "1", "--num-gpu-blocks-override", "16"]
    arguments += ["--distributed-executor-backend", "mp", "--enforce-eager"]
    with launch(str(target), arguments, **FORKING) as server:
        server.wait_until(server.healthy)
        family = psutil.Process(server.process.pid).children(recursive=True)
        [rank] = [process for process in family if "Worker" in process.name()]
        rank.kill()
        assert server.process.wait(60) == 1
        assert "The engine has died" in server.log.read_text()
