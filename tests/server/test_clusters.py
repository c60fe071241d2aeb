"""Replicas and several nodes, through `vllm serve` on loopback."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hpu_specdec.tools.server import free_port, launch, serve
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import DEVICE, FORKING, wide
from tests.support.engine import Answer, prompt, speculation

pytestmark = wide

SIMULATED = {"HPU_SPECDEC_DEVICE": "sim", "PT_HPU_LAZY_MODE": "1"}
QUICK = {} if DEVICE == "hpu" else SIMULATED | FORKING


@pytest.fixture
def arguments(head_folder):
    sizes = "--dtype float32 --max-model-len 128 --max-num-seqs 2 --num-gpu-blocks-override 16"
    return [*sizes.split(), "--speculative-config", json.dumps(speculation(head_folder))]


def ask(url, tokens, temperature=0, replica=0):
    body = {"prompt": tokens, "temperature": temperature, "max_tokens": 20, "ignore_eos": True}
    reply = httpx.post(
        f"{url}/v1/completions",
        json=body | {"return_token_ids": True},
        headers={"X-data-parallel-rank": str(replica)},
        timeout=120,
        trust_env=False,
    )
    return Answer("", tokens, reply.raise_for_status().json()["choices"][0]["token_ids"])


def counts_by_engine(url, name):
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith(name)]


def test_data_parallel_replicas(target, arguments):
    with serve(str(target), [*arguments, "-dp", "2", "--api-server-count", "1"], **QUICK) as url:
        assert counts_by_engine(url, "hpu_specdec:tokens_total") == [0, 0]
        unseeded = [ask(url, prompt(5), 1, replica).tokens for replica in (0, 1)]
        assert unseeded[0] != unseeded[1]
        assert_greedy(target, [ask(url, prompt(9 + n), replica=n % 2) for n in range(4)])
        accepted = counts_by_engine(url, "vllm:spec_decode_num_accepted_tokens_total")
        assert [count > 0 for count in accepted] == [True, True]
        assert [count > 0 for count in counts_by_engine(url, "hpu_specdec:tokens_total")] == [
            True
        ] * 2


def test_two_nodes(target, arguments):
    cluster = f"-tp 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}".split()
    arguments += [*cluster, "--distributed-executor-backend", "mp"]
    cards = os.environ.get("HABANA_VISIBLE_MODULES", "0,1").split(",")
    with (
        launch(
            str(target),
            [*arguments, "--node-rank", "1", "--headless"],
            **QUICK,
            HABANA_VISIBLE_MODULES=cards[1],
        ),
        serve(str(target), arguments, **QUICK, HABANA_VISIBLE_MODULES=cards[0]) as url,
        ThreadPoolExecutor(4) as pool,
    ):
        answers = list(pool.map(lambda n: ask(url, prompt(9 + n), temperature=n % 2), range(4)))
        assert_greedy(target, answers[::2])
        assert [len(answer.tokens) for answer in answers] == [20] * 4
        assert counts_by_engine(url, "vllm:spec_decode_num_accepted_tokens_total")[0] > 0
