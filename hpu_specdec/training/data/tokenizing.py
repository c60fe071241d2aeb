"""Turning prompts into a target's tokens."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from hpu_specdec.training.prompts import Conversation, numbered_prompts

MAX_PROMPT_TOKENS = 1024
_COUNTED_PROMPTS = 10_000


def render(tokenizer: Any, prompt: Conversation, tools: list[dict] | None = None) -> str:
    if not tokenizer.chat_template:
        return "\n".join(message["content"] for message in prompt)
    return tokenizer.apply_chat_template(prompt, tools, tokenize=False, add_generation_prompt=True)


def check_prompts(tokenizer: Any, prompts: list[Conversation] | None, path: Path | None) -> None:
    """Try the chat template on every prompt now, so that a run does not fail hours in."""
    if prompts is None:
        user_turn_opening(tokenizer)
    for number, prompt in enumerate(prompts or (), 1):
        try:
            render(tokenizer, prompt)
        except TemplateError as error:
            line = f", line {list(numbered_prompts(path))[number - 1][0]}" if path else ""
            raise ValueError(
                f"{path}{line}, prompt {number}: the chat template says: {error}"
            ) from None


def encode(tokenizer: Any, prompt: Conversation, tools: list[dict] | None = None) -> list[int]:
    # A chat template brings its own special tokens.
    text = render(tokenizer, prompt, tools)
    return tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)


def prompt_limit(max_model_len: int) -> int:
    """Of a longer prompt the end is kept, since it holds the cue to answer."""
    return min(MAX_PROMPT_TOKENS, max_model_len * 7 // 8)


def report_long_prompts(tokenizer: Any, prompts: list[Conversation], limit: int) -> None:
    """A large file would take minutes to tokenise, and a run takes its prompts in order."""
    first = prompts[:_COUNTED_PROMPTS]
    if count := sum(len(encode(tokenizer, prompt)) > limit for prompt in first):
        which = "the first " * (len(first) < len(prompts))
        print(
            f"Of {which}{len(first):,} prompts, {count:,} have more than {limit:,} tokens, "
            f"and are cut to their last {limit:,}."
        )


def user_turn_opening(tokenizer: Any) -> list[int]:
    """The tokens that open a user's turn. A chat model continues them with a prompt."""
    if not tokenizer.chat_template:
        raise ValueError(
            f"{tokenizer.name_or_path} has no chat template to invent prompts with; give --prompts."
        )
    mark = "<the user's words>"
    turn = tokenizer.apply_chat_template([{"role": "user", "content": mark}], tokenize=False)
    return tokenizer.encode(turn.partition(mark)[0], add_special_tokens=False)
