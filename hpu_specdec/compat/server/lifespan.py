"""Corrections to vLLM's HTTP server that are made once, as it starts and as it ends."""

import asyncio
import signal
import sys
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from hpu_specdec import allow_all_options
from hpu_specdec.compat.server.lora_routes import ReadingAhead

_CLOSING_SECONDS = 5


class Lifespan:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["app"].state
        if scope["type"] != "lifespan" or (engine := getattr(state, "engine_client", None)) is None:
            return await self.app(scope, receive, send)
        allow_all_options(engine)
        state.openai_serving_models.engine_client = ReadingAhead(engine)
        # vLLM may stop its engine without ending the open streams, and then waits for them.
        draining = engine.vllm_config.shutdown_timeout
        state.server.config.timeout_graceful_shutdown = draining + _CLOSING_SECONDS

        signals = _note_signals()  # A signal ends the engine too, and that is no failure.
        await self.app(scope, receive, send)
        # When its engine dies, vLLM's server ends with status 0, so that nothing restarts it.
        if engine.errored and not signals:
            cause = "The engine has died, so the server stops. The cause is in the log above."
            asyncio.get_running_loop().call_soon(sys.exit, cause)


def _note_signals() -> list[int]:
    """Return a list that gains each signal to stop, which then takes its usual course."""
    caught: list[int] = []
    usual: Any = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def note(number: int, frame: Any) -> None:
        caught.append(number)
        usual[number](number, frame)

    for number in filter(lambda number: callable(usual[number]), usual):
        signal.signal(number, note)
    return caught
