"""Giving a refused streaming request its HTTP 400."""

import json
import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ERROR_EVENT = re.compile(rb'data: (\{"error":.*)')


class StreamRefusals:
    """vLLM answers 200 to a stream before it validates the request, and then sends any refusal
    as the first event. So hold the status back until that event shows which it is."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: Message | None = None
        refused = False

        async def forward(message: Message) -> None:
            nonlocal held, refused
            if message["type"] == "http.response.start" and _is_stream(message):
                held = message
                return
            if held is not None:
                start, held = held, None
                event = _ERROR_EVENT.match(message.get("body", b""))
                refused = event is not None and json.loads(event[1])["error"].get("code") == 400
                if event is not None and refused:
                    await JSONResponse(json.loads(event[1]), 400)(scope, receive, send)
                else:
                    await send(start)
            if not refused:
                await send(message)

        await self.app(scope, receive, forward)


def _is_stream(start: Message) -> bool:
    return Headers(raw=start["headers"]).get("content-type", "").startswith("text/event-stream")
