"""Reading conversations to replay, in the form of requests to the chat API."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, SchemaError
from pydantic import BaseModel, Field, ValidationError

import hpu_specdec
from hpu_specdec.config.jsonfiles import first_error, json_values
from hpu_specdec.config.textfiles import file_error, read_lines
from hpu_specdec.training.prompts import MAX_FILE_BYTES, message_of

BUILT_IN = {"agent": Path(hpu_specdec.__file__).parent / "assets" / "agent.jsonl"}


class ChatRequest(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    schema: dict[str, Any] | None = None  # that its answer has to fit


class _Function(BaseModel):
    name: str
    parameters: dict[str, Any] = {"type": "object"}


class _Tool(BaseModel):
    function: _Function


class _Body(BaseModel):
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[_Tool] | None = None
    response_format: dict[str, Any] | None = None


def load_conversations(source: str) -> list[list[ChatRequest]]:
    """Give each conversation as the requests that its client would have sent, in order."""
    path, conversations = BUILT_IN.get(source) or Path(source), []
    for line, value in json_values(path, "".join(read_lines(path, MAX_FILE_BYTES))):
        try:
            bodies = value if isinstance(value, list) else [value]
            conversations += [list(_requests(body)) for body in bodies]
        except ValidationError as error:
            raise file_error(path, first_error(error), line) from None
        except ValueError as error:
            raise file_error(path, error, line) from None
    if not (conversations := list(filter(None, conversations))):
        raise ValueError(f"{path} holds no conversations.")
    return conversations


def _requests(given: Any) -> Iterator[ChatRequest]:
    """The model answers in place of each recorded answer, and after any message that has none."""
    body, messages = _Body.model_validate(given), list[dict[str, Any]]()
    json.dumps(given, ensure_ascii=False).encode()  # No tokenizer takes half of a character.
    schema = _schema_of(body.response_format)
    for recorded in body.messages:
        message, calls = recorded | message_of(recorded), recorded.get("tool_calls")
        if message["role"] == "assistant" and messages:
            own = _calling(body.tools) if calls else schema
            yield ChatRequest(messages.copy(), given.get("tools"), own)
        messages.append((message | {"tool_calls": _parsed(calls)}) if calls else message)
    if messages[-1]["role"] != "assistant":
        yield ChatRequest(messages, given.get("tools"), schema)


def _schema_of(response_format: dict[str, Any] | None) -> dict[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return _checked(schema)
    raise ValueError("response_format must be text, json_object, or json_schema with a schema")


def _calling(tools: list[_Tool] | None) -> dict[str, Any]:
    """The schema of a call to any one of the tools."""
    if not tools:
        raise ValueError("a message has tool_calls, but there are no tools")
    shared = {"type": "object", "required": ["name", "arguments"], "additionalProperties": False}
    calls, definitions = [], dict[str, Any]()
    for number, tool in enumerate(tools):
        # A reference starts from the root, so each tool's definitions move there.
        text, prefix = json.dumps(_checked(tool.function.parameters)), f"tool{number}_"
        own = json.loads(text.replace('"#/$defs/', f'"#/$defs/{prefix}'))
        definitions |= {prefix + name: each for name, each in own.pop("$defs", {}).items()}
        call = {"name": {"const": tool.function.name}, "arguments": own}
        calls.append(shared | {"properties": call})
    return {"anyOf": calls, "$defs": definitions}


def _checked(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"a schema is not valid: {error.message}") from None
    return schema


def _parsed(calls: Any) -> list[Any]:
    """The API has a call's arguments as text, and chat templates take an object."""
    match calls:
        case [*several]:
            return [call for each in several for call in _parsed(each)]
        case {"function": {"name": str(), "arguments": arguments} as function}:
            arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
            return [calls | {"function": function | {"arguments": arguments}}]
    raise ValueError("each of tool_calls needs a function with a name and arguments")
