"""`hpu-specdec demo`: the same questions to a real server, without and with speculation."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median

import openai

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.tools.bench.prompts import BUILT_IN
from hpu_specdec.tools.compare import Client
from hpu_specdec.tools.server import serve

DRAFTS = 4  # Adaptive k takes up to so many.
_PLAIN, _SPECULATING = "Without speculation", "With speculation"
_WITH_USAGE = {"include_usage": True}
_TIMINGS = 3  # of each answer on each server


def demo(prompts: Sequence[str] | None, max_tokens: int) -> None:
    device = os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
    print(f"{DEMO_TARGET} in float32 on the {device} device, greedy, one request at a time.")
    speculation = {"method": "eagle3", "model": DEMO_HEAD, "num_speculative_tokens": DRAFTS}
    with (
        _server(_PLAIN, []) as plain,
        _server(_SPECULATING, ["--speculative-config", json.dumps(speculation)]) as speculating,
    ):
        servers = {_PLAIN: plain, _SPECULATING: speculating}
        speeds = _take_turns(servers, prompts or BUILT_IN["chat"][:3], max_tokens)
    slow, fast = speeds.values()
    print(f"\n{_PLAIN} {slow:6.1f} tokens/s")
    print(f"{_SPECULATING}    {fast:6.1f} tokens/s ({fast / slow:.2f}x)")
    print("The answers are identical.")


@contextmanager
def _server(title: str, arguments: Sequence[str]) -> Iterator[Client]:
    print(f"{title}: starting vllm serve ...", end=" ", flush=True)
    began = time.perf_counter()
    sizes = ["--max-model-len", "2048", "--max-num-seqs", "4"]
    # Without the prefix cache, a question that is asked again takes as long as it did at first.
    with serve(DEMO_TARGET, [*sizes, "--no-enable-prefix-caching", *arguments]) as url:
        print(f"ready in {time.perf_counter() - began:.0f} s")
        # A proxy named in the environment must not get between us and loopback.
        server = Client(url, http_client=openai.DefaultHttpxClient(trust_env=False))
        server.time([{"role": "user", "content": "Hello."}], 4)  # First-use costs are not timed.
        yield server


def _take_turns(
    servers: dict[str, Client], questions: Sequence[str], max_tokens: int
) -> dict[str, float]:
    """Return each server's tokens a second. An answer counts with the median of its times.

    So a busy moment on the machine changes nothing, and a busy minute slows both servers alike.
    """
    seconds, num_tokens = dict.fromkeys(servers, 0.0), 0
    for question in questions:
        answers, times = set(), {title: list[float]() for title in servers}
        print(f"\n> {question}")
        for turn in range(_TIMINGS):
            for title, server in servers.items():
                began = time.perf_counter()
                answers.add(_stream(server, question, max_tokens, None if turn else title))
                times[title].append(time.perf_counter() - began)
        if len(answers) > 1:
            raise ValueError("the answers differ. Please report this, with the output above.")
        num_tokens += answers.pop()[1]
        seconds = {title: seconds[title] + median(times[title]) for title in servers}
    return {title: num_tokens / seconds[title] for title in servers}


def _stream(server: Client, question: str, max_tokens: int, title: str | None) -> tuple[str, int]:
    """Return the answer and its length. Under a title, it is shown as it comes."""
    chat, text = [{"role": "user", "content": question}], ""
    show = partial(print, end="", flush=True) if title else str
    show(f"\n== {title}\n")
    with server.explaining_errors():
        for chunk in server.ask(chat, max_tokens, stream=True, stream_options=_WITH_USAGE):
            text += (piece := "".join(choice.delta.content or "" for choice in chunk.choices))
            show(piece)
    show("\n")
    return text, chunk.usage.completion_tokens
