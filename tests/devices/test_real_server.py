"""`vllm serve` on a real model with the head that ships, in the device's own dtype."""

import json

import httpx

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.tools.server import launch
from tests.soak import Client
from tests.support.devices import FORKING, when_compiling, wide
from tests.support.engine import speculation


@when_compiling
@wide
def test_a_chat_request_is_answered_with_drafts_and_no_capture():
    arguments = ["--max-model-len", "128", "--max-num-seqs", "1", "--num-gpu-blocks-override", "4"]
    arguments += ["--speculative-config", json.dumps(speculation(DEMO_HEAD))]
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"messages": [question], "temperature": 0, "max_tokens": 12}
    with launch(DEMO_TARGET, arguments, **FORKING) as server:
        server.wait_until(server.healthy)
        url = f"{server.url}/v1/chat/completions"
        reply = httpx.post(url, json=body, timeout=300, trust_env=False).raise_for_status().json()
        metrics = Client(server).metrics()
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert metrics["vllm:spec_decode_num_accepted_tokens_total"] > 0
    assert metrics["hpu_specdec:graphs"] > 0 == metrics["hpu_specdec:captures_after_warmup_total"]
