"""OpenAI's predicted outputs: the field `prediction`, which vLLM accepts and then drops."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, StrictStr, ValidationError
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import SamplingParams

from hpu_specdec.compat.server.middleware import reading_body
from hpu_specdec.compat.server.refusals import RequestRefused
from hpu_specdec.config.limits import MAX_PREDICTION_BYTES, MAX_PREDICTION_TOKENS
from hpu_specdec.config.settings import PREDICTION

_FORM = '{"type": "content", "content": TEXT}, where TEXT is a string or a list of text parts'
_RUN = 3  # A predicted token counts as accepted if the answer has it in a run of so many.


class _Part(BaseModel):
    type: Literal["text"]
    text: StrictStr


class _Field(BaseModel):
    type: Literal["content"]
    content: StrictStr | list[_Part]


@dataclass
class _HTTPRequest:
    given: Any = None  # the field, as the client sent it
    token_ids: list[int] | None = None  # once it has been validated
    tokenizer: Any = None
    answers: defaultdict[int, str] = field(default_factory=lambda: defaultdict(str))
    # These count the prediction's tokens once for each answer that has ended.
    num_predicted: int = 0
    num_accepted: int = 0


_http_request: ContextVar[_HTTPRequest] = ContextVar("predicting_request")


def set_prediction(params: SamplingParams, tokenizer: Any, vocab_size: int) -> None:
    """Check a request's prediction, and leave it in `extra_args` as token ids."""
    request = _http_request.get(_HTTPRequest())
    prediction = request.token_ids or (params.extra_args or {}).get(PREDICTION)
    if request.given is not None and request.token_ids is None:
        prediction = _text_of(request.given)
    if prediction is None:
        return
    if isinstance(prediction, str):
        prediction = _encode(prediction, tokenizer)
    if not isinstance(prediction, list) or len(prediction) > MAX_PREDICTION_TOKENS:
        raise _refusal(f"is a text or a list of ids, of at most {MAX_PREDICTION_TOKENS:,} tokens")
    if not all(type(token) is int and 0 <= token < vocab_size for token in prediction):
        raise _refusal(f"has only token ids from 0 to {vocab_size - 1}")
    params.extra_args = {**(params.extra_args or {}), PREDICTION: prediction}
    if request.given is not None:
        request.token_ids, request.tokenizer = prediction, tokenizer


def _text_of(given: Any) -> str:
    try:
        content = _Field.model_validate(given).content
    except ValidationError:
        raise _refusal(f"has the form {_FORM}") from None
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _encode(text: str, tokenizer: Any) -> list[int]:
    if tokenizer is None:
        raise _refusal("has to be token ids, since the engine has no tokenizer")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise _refusal("is valid Unicode") from None
    if size > MAX_PREDICTION_BYTES:
        raise _refusal(f"has at most {MAX_PREDICTION_BYTES:,} bytes")
    return tokenizer.encode(text, add_special_tokens=False)


def _refusal(rule: str) -> RequestRefused:
    return RequestRefused(f"A prediction {rule}.", parameter="prediction")


class Predictions:
    """Middleware that hands the field to the request's validation, and adds to its usage."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _http_request.set(request := _HTTPRequest())
        body, held = bytearray(), []

        async def send_with_usage(message: Message) -> None:
            if "headers" in message and request.given is not None:
                if MutableHeaders(scope=message).get("content-type") == "application/json":
                    return held.append(message)  # Its length is not known yet.
            elif held:
                body.extend(message["body"])
                if message.get("more_body"):
                    return None
                message = {**message, "body": await _with_usage(bytes(body), request)}
                MutableHeaders(scope=held[0])["content-length"] = str(len(message["body"]))
                await send(held.pop())
            elif request.token_ids and message.get("body", b"").startswith(b"data: {"):
                event = await _with_usage(message["body"].removeprefix(b"data: ").strip(), request)
                message = {**message, "body": b"data: %s\n\n" % event}
            return await send(message)

        await self.app(scope, reading_body(receive, partial(_read_field, request)), send_with_usage)


def _read_field(request: _HTTPRequest, body: bytearray) -> None:
    # vLLM refuses a body that is no JSON object.
    with suppress(ValueError, RecursionError, AttributeError):
        if b'"prediction"' in body:
            request.given = json.loads(body).get("prediction")


async def _with_usage(response: bytes, request: _HTTPRequest) -> bytes:
    """That is a whole response, or one event of a stream."""
    if not request.token_ids or "choices" not in (parsed := json.loads(response)):
        return response
    predicted = request.token_ids
    for choice in parsed["choices"]:
        said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        request.answers[choice["index"]] += said.get("content") or ""
        if choice.get("finish_reason"):
            text, encode = request.answers[choice["index"]], request.tokenizer.encode
            answer = await asyncio.to_thread(encode, text, add_special_tokens=False)
            request.num_accepted += await asyncio.to_thread(count_accepted, predicted, answer)
            request.num_predicted += len(predicted)
    if not (usage := parsed.get("usage")):
        return response
    usage["completion_tokens_details"] = (usage.get("completion_tokens_details") or {}) | {
        "accepted_prediction_tokens": request.num_accepted,
        "rejected_prediction_tokens": request.num_predicted - request.num_accepted,
    }
    return json.dumps(parsed).encode()


def count_accepted(predicted: Sequence[int], answer: Sequence[int]) -> int:
    """As OpenAI defines it: the tokens of the prediction that appeared in the answer."""
    size = min(_RUN, len(predicted))
    runs = {tuple(answer[start : start + size]) for start in range(len(answer))}
    starts = range(len(predicted) - size + 1)
    found = [start for start in starts if tuple(predicted[start : start + size]) in runs]
    return min(len({start + offset for start in found for offset in range(size)}), len(answer))
