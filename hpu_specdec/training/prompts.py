"""Reading a user's file of prompts."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any

from hpu_specdec.config.jsonfiles import json_values
from hpu_specdec.config.textfiles import file_error, read_lines

Conversation = list[dict[str, str]]

MAX_FILE_BYTES = 2**30

_SURROGATE = re.compile("[\ud800-\udfff]")
# No plain text starts as JSON does: with a list of objects, or with an object that ends its line.
_JSON_START = re.compile(r'\s*(\[\s*\{\s*"|\{\s*"[^"]*"\s*:.*\}\s*$)', re.MULTILINE)
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "function_call": "assistant",
    "system": "system",
}


def read_prompts(path: Path) -> list[Conversation]:
    if not (prompts := [prompt for _, prompt in numbered_prompts(path)]):
        raise ValueError(f"{path} holds no prompts.")
    return prompts


def digest(value: Any) -> str:
    """A short hash, by which a run that goes on can tell whether it has the same prompts."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def numbered_prompts(path: Path) -> Iterator[tuple[int, Conversation]]:
    """Yield each prompt with the number of the line on which it, or the list with it, starts."""
    text = "".join(read_lines(path, MAX_FILE_BYTES))
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        values = json_values(path, text)
    else:
        values = ((n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    for line, value in values:
        records = _records(value)
        for number, record in enumerate(records, 1):
            try:
                prompt = _conversation(record)
                if any(_SURROGATE.search(part) for message in prompt for part in message.values()):
                    raise ValueError("it has half of an escaped character")
            except ValueError as error:
                cause = f"item {number}: {error}" if records is value else error
                raise file_error(path, cause, line) from None
            if prompt:
                yield line, prompt


def _records(value: Any) -> list[Any]:
    match value:
        case [{"role": _} | {"from": _}, *_]:  # A list of messages is one conversation.
            return [value]
    return value if isinstance(value, list) else [value]


def _conversation(record: Any) -> Conversation:
    match record:
        case str(text) | {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            return [{"role": "user", "content": text}]
        case {"messages": [*messages]} | [*messages] if conversation := _unanswered(messages):
            return conversation
        case {"conversations": [*messages]}:
            # ShareGPT's long chats were cut into pieces, some with an answer first or alone.
            return list(dropwhile(lambda turn: turn["role"] == "assistant", _unanswered(messages)))
    raise ValueError(
        'expected a string, or an object with text in "prompt", "turns", "messages" '
        'or "conversations".'
    )


def _unanswered(messages: list[Any]) -> Conversation:
    """Drop the assistant's closing messages, since the target writes the answer itself."""
    conversation = [message_of(message) for message in messages]
    while conversation and conversation[-1]["role"] == "assistant":
        conversation.pop()
    return conversation


def message_of(message: Any) -> dict[str, str]:
    match message:
        case {"role": "assistant", "tool_calls": _} if message.get("content") is None:
            return {"role": "assistant", "content": ""}
        case {"role": str(role), "content": content}:
            return {"role": role.strip().lower(), "content": _text(content)}
        case {"from": str(speaker), "value": content}:
            if (name := speaker.strip().lower()) not in _ROLES:
                raise ValueError(f'"from" is {speaker!r}, and none of {", ".join(_ROLES)}.')
            return {"role": _ROLES[name], "content": _text(content)}
    raise ValueError('each message needs "role" and "content", or "from" and "value".')


def _text(content: Any) -> str:
    match content:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case [*parts]:
            return "\n".join(map(_text, parts))
    raise ValueError("a message holds something other than text.")
