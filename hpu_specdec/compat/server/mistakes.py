"""Ending a server that was set up wrongly with the cause, and not with 200 lines of traceback."""

import re
import sys
from functools import cache
from types import TracebackType
from typing import Any

from pydantic import ValidationError

# vLLM and Hugging Face's client each have their words for a model that they cannot find.
_NOT_FOUND = re.compile(
    r"(?:Invalid repository ID or local directory specified|Repo id must [^\n]*?): '([^\n]*)'"
)


def explain(error: BaseException) -> str:
    """vLLM's configs wrap a refusal in pydantic's words, after which comes a link to its docs."""
    if isinstance(error, RecursionError):  # This is how Python's parsers refuse such a file.
        return "a file is nested too deeply."
    text = str(error).strip()
    if isinstance(error, ValidationError):
        text = "\n".join(map(_without_wrapping, error.errors()))
    if missing := _NOT_FOUND.search(text):
        return (
            f"{missing[1]} is neither a folder with a config.json nor a model that Hugging Face "
            "lets you read. Check the path or the name, and for a gated model set HF_TOKEN."
        )
    return text


def _without_wrapping(fault: Any) -> str:
    key = ".".join(map(str, fault["loc"]))
    return f"{key}: " * bool(key) + fault["msg"].removeprefix("Value error, ").strip()


@cache
def end_mistakes_with_their_cause() -> None:
    previous = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        from vllm import envs  # The commands use `explain` without vLLM.

        is_mistake = isinstance(error, ValueError | OSError | RecursionError)
        if not is_mistake or envs.VLLM_LOGGING_LEVEL == "DEBUG":
            previous(kind, error, trace)
        if is_mistake:
            print("The server stopped. VLLM_LOGGING_LEVEL=DEBUG shows where.", file=sys.stderr)
            print(explain(error), file=sys.stderr)

    sys.excepthook = report
