"""Reading a user's file of prompts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpu_specdec.textfiles import read_lines

Conversation = list[dict[str, str]]

MAX_FILE_BYTES = 256 * 2**20

_BETWEEN, _IN_LIST = re.compile(r"\S"), re.compile(r"[^\s,]")
_LIST_OF_OBJECTS = re.compile(r'\s*\[\s*\{\s*"')
_TURNS = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    "developer": "system",
}


def read_prompts(path: Path) -> list[Conversation]:
    """A JSON list, or JSON Lines if the name or the first line says so, or else plain text."""
    lines = list(read_lines(path, MAX_FILE_BYTES))
    filled = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    named = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    first = filled[0][1] if filled else ""
    if not (named or _is_object(first) or _LIST_OF_OBJECTS.match("".join(lines[:8]))):
        prompts = [_asking(line) for _, line in filled]
    else:
        prompts = []
        for number, record in _records(path, "".join(lines)):
            try:
                prompts += filter(None, [_conversation(record)])
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not prompts:
        raise ValueError(f"{path} holds no prompts.")
    return prompts


def _records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each value, or each item of a list that is not itself a conversation, with its first line."""
    decoder, place, counted, line, in_list = json.JSONDecoder(), 0, 0, 1, False
    while start := (_IN_LIST if in_list else _BETWEEN).search(text, place):
        place = start.start()
        line, counted = line + text.count("\n", counted, place), place
        if text[place] == ("]" if in_list else "[") and (in_list or not _TURNS.match(text, place)):
            place, in_list = place + 1, not in_list
            continue
        try:
            record, place = decoder.raw_decode(text, place)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise ValueError(f"{path}, line {line}: not one whole JSON value ({cause}).") from None
        yield line, record
    if in_list:
        raise ValueError(f"{path}, line {line}: the file ends before its list does.")


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (json.JSONDecodeError, RecursionError):
        return False


def _asking(text: str) -> Conversation:
    return [{"role": "user", "content": text}]


def _conversation(record: Any) -> Conversation:
    match record:
        case str(text) | {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            return _asking(text)
        case {"messages": [*messages]} | {"conversations": [*messages]} | [*messages]:
            conversation = [_message(message) for message in messages]
            # The target writes the answer itself.
            while conversation and conversation[-1]["role"] == "assistant":
                conversation.pop()
            # ShareGPT's long chats were cut into pieces, and some start with an answer.
            while conversation and conversation[0]["role"] == "assistant":
                del conversation[0]
            if conversation:
                return conversation
            if "conversations" in record:  # Its dumps have some with no user in them.
                return []
    raise ValueError(
        'expected a string, or an object with text in "prompt", "turns", "messages" '
        'or "conversations".'
    )


def _message(message: Any) -> dict[str, str]:
    match message:
        case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
            role = role.strip().lower()
            return {"role": _ROLES.get(role, role), "content": _text(content)}
        case {"role": "assistant", "tool_calls": _}:
            return {"role": "assistant", "content": ""}
    raise ValueError('each message needs "role" and "content", or "from" and "value".')


def _text(content: Any) -> str:
    match content:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case [*parts]:
            return "\n".join(map(_text, parts))
        case None:  # beside a tool call
            return ""
    raise ValueError("a message holds something other than text.")
