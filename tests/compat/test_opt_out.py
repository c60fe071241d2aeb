"""Requests whose wish to stay out of the spool may have been lost on the way to the engine."""

import asyncio
import json
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
from vllm import SamplingParams

from hpu_specdec.config.settings import Settings, allows_capture
from hpu_specdec.online import opt_out
from hpu_specdec.online.opt_out import RememberRequest, opt_out_if_in_doubt
from hpu_specdec.online.spool import waiting
from tests.support.engine import Engine, speculation
from tests.support.learning import settings

ROUTES = "vllm.entrypoints.generate.base.serving"


def scope_of(route, **ours):
    state = SimpleNamespace(
        vllm_config=SimpleNamespace(speculative_config=None, **settings(**ours))
    )
    return {"path": f"/api{route}", "root_path": "/api", "app": SimpleNamespace(state=state)}


def is_captured(spool_all_routes):
    params = SamplingParams()
    opt_out_if_in_doubt(params, Settings(spool="spool", spool_all_routes=spool_all_routes), None)
    return allows_capture(params)


@pytest.mark.parametrize(
    ("route", "body", "spool_all_routes", "expected"),
    [
        ("/v1/messages", {}, False, False),
        ("/v1/messages", {}, True, True),
        ("/v1/messages", {"vllm_xargs": {"hpu_specdec_capture": 0}}, True, False),
        ("/v1/messages", rb'{"vllm_xargs": {"hpu\u005fspecdec_capture": 0}}', True, False),
        ("/v1/messages", '{"hpu_specdec_capture": 0}'.encode("utf-16"), True, False),
        ("/a/plugins/route", b"hpu_specdec_capture=0", True, False),
        ("/a/plugins/route", {}, False, False),
        ("/v1/completions", {"prompt": 'What is {"hpu_specdec_capture": 0}?'}, False, True),
        ("/v1/responses", {"previous_response_id": None}, False, True),
        ("/v1/responses", {"previous_response_id": "resp_1"}, False, False),
    ],
)
def test_over_http(route, body, spool_all_routes, expected):
    encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
    chunks, found = [bytes([byte]) for byte in encoded], []

    async def receive():
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    async def app(scope, receive, send):
        while chunks:
            await receive()
        found.append(is_captured(spool_all_routes))

    asyncio.run(RememberRequest(app)(scope_of(route, spool="spool"), receive, None))
    assert found == [expected]


@pytest.mark.parametrize(
    ("body", "salt", "expected"),
    [
        ({}, None, True),
        ({"cache_salt": "a"}, "a", True),
        ({"cache_salt": "a"}, None, False),
        ({"vllm_xargs": {"hpu_specdec_capture": 0}}, None, False),
    ],
)
def test_history_on_a_route_that_drops_a_salt_or_an_opt_out(body, salt, expected):
    params = SamplingParams()

    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode()}

    async def app(scope, receive, send):
        await receive()
        opt_out_if_in_doubt(params, Settings(history="all"), salt)

    asyncio.run(RememberRequest(app)(scope_of("/a/route", history="all"), receive, None))
    assert allows_capture(params) == expected


def test_without_a_spool_no_body_is_read():
    receive, given = object(), []

    async def app(scope, receive, send):
        given.append(receive)

    asyncio.run(RememberRequest(app)(scope_of("/v1/completions"), receive, None))
    assert given == [receive]


def test_a_program_without_routes_and_grpc(monkeypatch):
    monkeypatch.delitem(sys.modules, ROUTES, raising=False)
    assert is_captured(False)
    monkeypatch.setitem(sys.modules, "smg_grpc_servicer", None)
    assert not is_captured(False) and is_captured(True)


def test_vllms_routes_without_our_middleware(target, head_folder, tmp_path, log):
    import_module("vllm.entrypoints.anthropic.serving")
    assert not is_captured(False) and not is_captured(True)
    opt_out._warn_of_unseen_requests.cache_clear()
    assert not is_captured(False) and "opt_out.RememberRequest" in log.messages[-1]

    # No route is served by `LLM`, so such a program still records what it asks of that.
    ours = settings(spool=tmp_path / "spool")
    engine = Engine(target, speculation(head_folder), enforce_eager=True, **ours)
    engine.run([[5, 6, 7]], 4)
    engine.worker.recorder.writer.flush()
    assert len(waiting(tmp_path / "spool")) == 1
