"""`hpu-specdec compare`: whether two running servers differ by more than rounding."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NamedTuple

import openai
from tqdm import tqdm

from hpu_specdec.tools.bench.prompts import load_prompts

_ALTERNATIVES = 20  # This is vLLM's default for --max-logprobs.

Position = dict[str, float]  # The log-probability of each likely token. The first was chosen.


class Difference(NamedTuple):
    """In log-probability, while the two servers had read the same tokens."""

    gap: float  # the largest, for a token that either chose
    mean: float  # over all the likely tokens that both name
    diverges_at: int | None  # the first token that differs

    def is_within(self, tolerance: float) -> bool:
        """A chosen token is often near certain, and then only the others show a fault."""
        return self.gap <= tolerance and self.mean <= tolerance / 2


class Client:
    """It asks a server for greedy answers."""

    def __init__(self, url: str, **options: Any) -> None:
        self.url, self.tokens, self.seconds = url, 0, 0.0
        base_url = url.rstrip("/").removesuffix("/v1") + "/v1"
        key = os.environ.get("VLLM_API_KEY", "unused")
        self._client = openai.OpenAI(base_url=base_url, api_key=key, max_retries=0, **options)
        with self.explaining_errors():
            self._model = self._client.models.list().data[0].id

    def time(self, chat: Any, max_tokens: int) -> None:
        """Logprobs slow a step down, so this is a request of its own."""
        began = time.perf_counter()
        with self.explaining_errors():
            self.tokens += self.ask(chat, max_tokens).usage.completion_tokens
        self.seconds += time.perf_counter() - began

    def score(self, chat: Any, max_tokens: int) -> list[Position]:
        with self.explaining_errors():
            reply = self.ask(chat, max_tokens, logprobs=True, top_logprobs=_ALTERNATIVES)
            return [
                {each.token: each.logprob for each in (chosen, *chosen.top_logprobs)}
                for chosen in reply.choices[0].logprobs.content
            ]

    def ask(self, chat: Any, max_tokens: int, **options: Any) -> Any:
        # A model's generation config may bring a penalty, which logprobs would not show.
        extra = {"repetition_penalty": 1.0, "return_tokens_as_token_ids": True}
        options |= {"temperature": 0, "max_tokens": max_tokens, "extra_body": extra}
        return self._client.chat.completions.create(model=self._model, messages=chat, **options)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except openai.APIError as error:
            raise ValueError(f"{self.url} did not answer: {error.message}") from None
        except (AttributeError, IndexError, TypeError):  # The client does not check a reply's form.
            raise ValueError(f"{self.url} does not answer as vLLM's server does.") from None


def difference(first: Sequence[Position], second: Sequence[Position]) -> Difference:
    """After the first token that differs the two read different texts, so the rest says nothing."""
    gap, shared, diverges_at = 0.0, [], None
    for index, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        chosen = {next(iter(ours)), next(iter(theirs))}
        gap = max(gap, *(abs(ours.get(t, -math.inf) - theirs.get(t, -math.inf)) for t in chosen))
        shared += [abs(ours[token] - theirs[token]) for token in ours if token in theirs]
        if len(chosen) > 1:
            diverges_at = index
            break
    if diverges_at is None and len(first) != len(second):  # One stopped where the other went on.
        gap, diverges_at = math.inf, min(len(first), len(second))
    return Difference(gap, fmean(shared) if shared else gap, diverges_at)


def compare(urls: list[str], prompts: str, every: int, max_tokens: int, tolerance: float) -> bool:
    """True if every difference is within rounding."""
    chats = load_prompts(prompts)[::every]
    servers, differences = list(map(Client, urls)), []
    for number, chat in enumerate(tqdm(chats, "Asking", unit="prompt", disable=None)):
        for server in servers[:: -1 if number % 2 else 1]:  # They take turns at going first.
            server.time(chat, max_tokens)
        differences.append(difference(*(server.score(chat, max_tokens) for server in servers)))

    print("| Prompt | Text | Largest difference in log-probability | Mean | Verdict |")
    print("|---|---|---|---|---|")
    for number, each in enumerate(differences):
        text = "the same" if (at := each.diverges_at) is None else f"differs from token {at + 1}"
        verdict = "within rounding" if each.is_within(tolerance) else "DIFFERENT"
        print(f"| {1 + number * every} | {text} | {each.gap:.3f} | {each.mean:.3f} | {verdict} |")
    speeds = [server.tokens / server.seconds for server in servers]
    print(f"\n{urls[0]} gave {speeds[0]:.1f} tokens/s, one request at a time.")
    print(f"{urls[1]} gave {speeds[1]:.1f} tokens/s, which is {speeds[1] / speeds[0]:.2f}x that.")
    real = sum(not each.is_within(tolerance) for each in differences)
    diverged = sum(each.diverges_at is not None for each in differences)
    print(f"{diverged} of {len(chats)} answers have different texts.", end=" ")
    if real:
        limits = f"{tolerance:g} at most and {tolerance / 2:g} on average"
        print(f"In {real}, the servers differ by more than rounding, which is {limits}.")
    else:
        print("All differences are within rounding.")
    return not real
