"""Corrections to vLLM's HTTP server, which the platform adds by default."""

import asyncio
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from PIL.Image import DecompressionBombError
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.exceptions import VLLMValidationError

_ERROR_EVENT = re.compile(rb'^data: (\{"error":.*)', re.MULTILINE)
# Only the text of a worker's exception reaches the server, so this matches `read_adapter`'s.
_ADAPTER_REFUSAL = re.compile(rb"The adapter .* is refused: ")
_FAILURE = {"message": "Internal server error", "type": "InternalServerError", "code": 500}
_FAILURE_EVENT = f"event: error\ndata: {json.dumps({'error': _FAILURE})}\n\n".encode()
# The prompts of one request are validated one after another, and a later one may yet be refused.
_SETTLING_SECONDS = 0.25


@dataclass
class _Validation:
    accepted: bool = False
    refusal: VLLMValidationError | None = None

    @property
    def has_passed(self) -> bool:
        return self.accepted and not self.refusal


_validation: ContextVar[_Validation] = ContextVar("validation")


@contextmanager
def validating() -> Iterator[None]:
    """Tell the HTTP request being served, if there is one, how its validation ends."""
    validation = _validation.get(_Validation())
    try:
        yield
    except VLLMValidationError as refusal:
        validation.refusal = refusal
        raise
    validation.accepted = True


class StreamRefusals:
    """vLLM answers 200 to a stream before it validates the request. This holds it until then."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        validation = _Validation(accepted=scope.get("method") != "POST")
        _validation.set(validation)
        held: list[Message] = []
        started, sending, timers = False, asyncio.Lock(), []

        async def release() -> None:
            nonlocal started
            started = True
            async with sending:
                while held:
                    await send(held.pop(0))

        async def release_once_passed() -> None:
            """A request may wait long for its first event, and a proxy not for its headers."""
            while not started:
                await asyncio.sleep(_SETTLING_SECONDS)
                if validation.has_passed:
                    await release()

        async def forward(message: Message) -> None:
            held.append(message)
            if "headers" in message and _starts_stream(message):
                timers.append(asyncio.create_task(release_once_passed()))
            if not timers or started or validation.has_passed:
                await release()

        try:
            await self.app(scope, receive, forward)
        except DecompressionBombError as error:  # Pillow refuses a huge image before vLLM can.
            validation.refusal = VLLMValidationError(str(error))
        except Exception:  # Some routes let an error escape instead of sending an event.
            if not (held and validation.refusal):
                if timers:  # The stream would just be cut off.
                    held.append({"type": "http.response.body", "body": _FAILURE_EVENT})
                    await release()
                raise
        finally:
            for timer in timers:
                timer.cancel()
        if not started and (refusal := _error(validation, held)):
            await JSONResponse({"error": refusal}, 400)(scope, receive, send)
        else:
            await release()


class AdapterRefusals:
    """vLLM answers 500 if an adapter that it is asked to load is bad. This makes that a 400."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: list[Message] = []

        async def forward(message: Message) -> None:
            if held or message.get("status") == 500:
                held.append(message)
            else:
                await send(message)

        await self.app(scope, receive, forward)
        if _ADAPTER_REFUSAL.search(body := _body(held)):
            error = json.loads(body)["error"] | {"type": "BadRequestError", "code": 400}
            await JSONResponse({"error": error}, 400)(scope, receive, send)
        else:
            for message in held:
                await send(message)


def reading_body(receive: Receive, read: Callable[[bytearray], None]) -> Receive:
    """Show `read` a request's whole body, as its last part passes on to the application."""
    body = bytearray()

    async def receive_and_read() -> Message:
        if (message := await receive())["type"] == "http.request":
            body.extend(message.get("body", b""))
            if not message.get("more_body"):
                read(body)
                body.clear()
        return message

    return receive_and_read


def _starts_stream(message: Message) -> bool:
    content_type = Headers(raw=message.get("headers", [])).get("content-type", "")
    return content_type.startswith("text/event-stream")


def _body(messages: list[Message]) -> bytes:
    return b"".join(message.get("body", b"") for message in messages)


def _error(validation: _Validation, held: list[Message]) -> dict[str, Any] | None:
    if (refusal := validation.refusal) is not None:
        parameter = refusal.parameter
        return {"message": str(refusal), "type": "BadRequestError", "param": parameter, "code": 400}
    # vLLM's own checks run before ours, and report a refusal as an event in the stream.
    event = _ERROR_EVENT.search(_body(held))
    error = json.loads(event[1])["error"] if event else {}
    return error if error.get("code") == 400 else None
