"""Keeping a request out of the spool and the history if its route may have dropped its opt-out.

The fault: only some of vLLM's routes pass `vllm_xargs` on to the engine. The others accept the
field and ignore it, so that the engine cannot tell a client that opted out from one that did not.
"""

import json
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import SamplingParams
from vllm.v1.engine.llm_engine import LLMEngine

from hpu_specdec import logger
from hpu_specdec.compat.callers import nearest_caller
from hpu_specdec.compat.server.middleware import reading_body
from hpu_specdec.config.settings import (
    CAPTURE,
    Settings,
    capture_options,
    is_capture_option,
    opt_out,
    settings_of,
)

ROUTES_WITH_XARGS = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/responses",
    "/invocations",
)
# vLLM's gRPC server imports the first of these modules, and every route that generates the second.
_GRPC, _ROUTES = "smg_grpc_servicer", "vllm.entrypoints.generate.base.serving"


@dataclass
class _HTTPRequest:
    route: str
    may_have_opted_out: bool = True  # until the whole of its body has been read
    has_salt: bool = False


_http_request: ContextVar[_HTTPRequest] = ContextVar("http_request")


class RememberRequest:
    """Middleware that tells a request's validation its route, and what its body may have asked."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        config = getattr(scope["app"].state, "vllm_config", None) if "app" in scope else None
        if config is not None and not settings_of(config).keeps_requests:
            return await self.app(scope, receive, send)
        request = _HTTPRequest(scope.get("path", "").removeprefix(scope.get("root_path", "")))
        _http_request.set(request)
        await self.app(scope, reading_body(receive, partial(_read_wishes, request)), send)


def _read_wishes(request: _HTTPRequest, body: bytearray) -> None:
    """It may have the option at any depth, or repeat an earlier request, which may have had it."""
    pairs: list[tuple[str, Any]] = []
    try:
        json.loads(body, object_pairs_hook=pairs.extend)
    except (ValueError, RecursionError):
        return
    request.has_salt = any(key == "cache_salt" and value for key, value in pairs)
    request.may_have_opted_out = any(
        is_capture_option(key) or (key == "previous_response_id" and value is not None)
        for key, value in pairs
    )


def opt_out_if_in_doubt(params: SamplingParams, settings: Settings, salt: str | None) -> None:
    if settings.keeps_requests and not capture_options(params) and _is_in_doubt(settings):
        opt_out(params)
    # A route that drops a salt would put the answer among those that everyone shares.
    if settings.history == "all" and _http_request.get(_HTTPRequest("")).has_salt and not salt:
        opt_out(params)


def _is_in_doubt(settings: Settings) -> bool:
    if (request := _http_request.get(None)) is not None:
        takes_any_route = settings.spool_all_routes or settings.spool is None
        is_recorded = request.route in ROUTES_WITH_XARGS or takes_any_route
        return request.may_have_opted_out or not is_recorded
    if nearest_caller(LLMEngine) is not None:  # vLLM's servers all use `AsyncLLM`.
        return False
    if _GRPC in sys.modules:
        return not settings.spool_all_routes
    if _ROUTES in sys.modules:
        _warn_of_unseen_requests()
    return _ROUTES in sys.modules


@cache
def _warn_of_unseen_requests() -> None:
    logger.warning(
        "hpu-specdec records a request only if it has %s=1, since this program has vLLM's routes, "
        "which may drop a wish to opt out. To record the others, add the middleware %s.%s.",
        CAPTURE,
        __name__,
        RememberRequest.__name__,
    )
