"""Reading a user's file of prompts."""

import json
from pathlib import Path
from typing import Any

from hpu_specdec.textfiles import read_lines

Conversation = list[dict[str, str]]

MAX_FILE_BYTES = 256 * 2**20


def read_prompts(path: Path) -> list[Conversation]:
    """One prompt to a line: JSON Lines if the name or the first line says so, else plain text."""
    lines = [
        (n, line.strip())
        for n, line in enumerate(read_lines(path, MAX_FILE_BYTES), 1)
        if line.strip()
    ]
    if not lines:
        raise ValueError(f"{path} holds no prompts.")
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not _is_object(lines[0][1]):
        return [_asking(line) for _, line in lines]

    prompts = []
    for number, line in lines:
        try:
            prompts.append(_conversation(json.loads(line)))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}: not one whole JSON value ({error.msg})."
            ) from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return prompts


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except json.JSONDecodeError:
        return False


def _asking(text: str) -> Conversation:
    return [{"role": "user", "content": text}]


def _conversation(record: Any) -> Conversation:
    match record:
        case str(text) | {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            return _asking(text)
        case {"messages": [*messages]}:
            conversation = [_message(message) for message in messages]
            # The target writes the answer itself.
            while conversation and conversation[-1]["role"] == "assistant":
                conversation.pop()
            if conversation:
                return conversation
    raise ValueError(
        'expected a string, or an object with text in "prompt", "turns" or "messages".'
    )


def _message(message: Any) -> dict[str, str]:
    match message:
        case {"role": str(role), "content": str(content)}:
            return {"role": role.strip().lower(), "content": content}
    raise ValueError('each message needs text for "role" and "content".')
