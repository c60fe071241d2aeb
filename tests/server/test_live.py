"""A short soak, tool calls and our Prometheus route, on a server that can spell."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import openai
import pytest

from hpu_specdec.tools.server import launch
from tests import soak
from tests.support.checkpoints.lora import save_adapter
from tests.support.devices import FORKING
from tests.support.engine import prompt
from tests.support.workloads import SCHEMA

pytestmark = pytest.mark.wide
POISON = 0  # Padding reads this token too.


@pytest.fixture(scope="module")
def adapters(target, tmp_path_factory):
    return [save_adapter(target, tmp_path_factory.mktemp("lora"), n).lora_path for n in (1, 2, 3)]


@pytest.fixture(scope="module")
def hub():
    """It has nothing, and says so only when it is allowed to."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.is_asked.set()
            hub.may_answer.wait()
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.is_asked, hub.may_answer = Event(), Event()
        Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(scope="module")
def server(target, head_folder, letters, adapters, hub, tmp_path_factory):
    target = soak.save_poisoned(target, POISON, tmp_path_factory.mktemp("poisoned"))
    arguments = soak.server_arguments(head_folder, adapters=adapters)
    arguments += ["--tokenizer", str(letters)]
    arguments += ["--served-model-name", "tiny", "--enable-auto-tool-choice"]
    arguments += ["--tool-call-parser", "pythonic"]
    compact = {"backend": "xgrammar", "disable_any_whitespace": True}
    arguments += ["--structured-outputs-config", json.dumps(compact)]
    settings = soak.SETTINGS | FORKING | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    with launch(target, arguments, **settings) as server:
        server.wait_until(server.healthy)
        yield server


def test_soak(server, adapters):
    figures, faults = soak.soak(server, 200, adapters=adapters, poison=POISON)
    assert faults == [] and figures["compared"] > 100
    assert figures["copies of adapters to the device"] > 20


def test_the_route_names_the_cause_of_an_adapters_refusal(server, target, tmp_path):
    client = soak.Client(server)
    reply = client.load("wide", save_adapter(target, tmp_path, 1, rank=17).lora_path)
    error = reply.json()["error"]
    assert "rank 17 is greater than max_lora_rank 16" in error["message"]
    assert (reply.status_code, error["code"], error["type"]) == (400, 400, "BadRequestError")
    assert client.load("absent", str(tmp_path)).status_code == 404
    assert [client.ask({"prompt": [5], "model": n})[0] for n in ("wide", "tiny")] == [404, 200]


@pytest.mark.parametrize("field", ["lora_name", "lora_path"])
def test_a_lone_surrogate_in_an_adapters_name_or_path(server, adapters, field):
    body = json.dumps({"lora_name": "odd", "lora_path": adapters[0]} | {field: "a\ud800"})
    headers = {"content-type": "application/json"}
    reply = soak.Client(server).http.post("/v1/load_lora_adapter", content=body, headers=headers)
    assert reply.status_code == 400 and "not valid Unicode" in reply.text


def test_a_load_that_waits_for_the_hub_holds_up_no_step(server, hub):
    client = soak.Client(server)
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(client.load, "remote", "someone/adapter")
        try:
            assert hub.is_asked.wait(60)
            reply = client.http.post(
                "/v1/completions", json={"prompt": [5], "temperature": 0}, timeout=60
            )
            assert reply.status_code == 200 and not loading.done()
        finally:
            hub.may_answer.set()
    assert "The adapter remote is refused" in loading.result().text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
def test_a_request_that_fails_before_its_first_token(
    server, target, tmp_path, route, stream, logprobs
):
    """Its adapter was evicted, and then lost its folder."""
    client, name = soak.Client(server), tmp_path.name
    for seed, each in enumerate((name, f"{name} 2", f"{name} 3")):
        client.load(
            each, save_adapter(target, tmp_path / each, seed + 1).lora_path
        ).raise_for_status()
    shutil.rmtree(tmp_path)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": logprobs}
    fields = {"completions": {"prompt": "Hi", "logprobs": 1 if logprobs else None}}
    fields["responses"] = {"input": "Hi"}
    body = {"model": name, "stream": stream, "max_tokens": 4} | fields.get(route, chat)
    reply = client.http.post(f"/v1/{route}", json=body)
    assert reply.status_code == (200 if stream else 500), reply.text
    assert re.search(r'"error": ?{', reply.text), reply.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_is_not_finite_gets_an_error_and_is_counted(server, stream):
    client, name = soak.Client(server), "hpu_specdec:requests_not_finite_total"
    before = client.metrics()[name]
    assert client.ask({"prompt": [5, POISON, 6], "logprobs": 1}, stream) == (500, None)
    assert client.ask({"prompt": [5, 6], "temperature": 0, "max_tokens": 2}, stream)[0] == 200
    assert client.metrics()[name] == before + 1


@pytest.mark.parametrize("invalid", soak.INVALID, ids=lambda body: str(body)[:30])
@pytest.mark.parametrize("stream", [False, True])
def test_invalid_requests_get_400(server, invalid, stream):
    assert soak.Client(server).ask({"prompt": [5], "temperature": 0} | invalid, stream)[0] == 400


def test_a_tool_call(server):
    tool = {"type": "function", "function": {"name": "note", "parameters": SCHEMA}}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        reply = client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": "Hi"}],
            tools=[tool],
            tool_choice={"type": "function", "function": {"name": "note"}},
            temperature=0,
        )
    [call] = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments).keys() == SCHEMA["properties"].keys()


def test_a_stop_string_at_each_offset_of_a_burst(server):
    client, body = soak.Client(server), {"prompt": prompt(33), "temperature": 0, "max_tokens": 16}
    whole = client.ask(body)[1][0][0]
    for token in {token for token in whole if token >= 5}:
        stopped = body | {"stop": [chr(token + 27)], "logprobs": 2}
        length = whole.index(token) + 1
        for stream in (False, True):
            assert client.ask(stopped, stream) == (200, {0: (whole[:length], length, "stop")})
        usage = client.http.post("/v1/completions", json=stopped).json()["usage"]
        assert usage["completion_tokens"] == length


@pytest.mark.parametrize("best", [0, 1])
def test_the_logprob_of_a_single_prompt_token_can_be_sent(server, best):
    body = {"prompt": [5, 6], "max_tokens": 1, "prompt_logprobs": best, "logprobs": best}
    reply = soak.Client(server).http.post("/v1/completions", json=body, timeout=60).json()
    assert "6" in reply["choices"][0]["prompt_logprobs"][1]


def test_our_figures_reach_prometheus(server):
    client = soak.Client(server)
    before = client.metrics()
    client.ask({"prompt": list(range(99, 79, -1)), "max_tokens": 1})
    change = {name: value - before.get(name, 0) for name, value in client.metrics().items()}
    names = ("tokens", "padded_tokens", "blocks", "padded_blocks")
    assert [change[f"hpu_specdec:{name}_total"] for name in names] == [20, 24, 2, 8]
    assert before["hpu_specdec:graphs"] > 0 == before["hpu_specdec:captures_after_warmup_total"], (
        before["hpu_specdec:graphs"]
    )
