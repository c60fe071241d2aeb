"""`hpu-specdec demo`: the same questions to a real server, without and with speculation."""

import json
import os
import time
from collections.abc import Sequence

import openai

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.tools.bench.prompts import BUILT_IN
from hpu_specdec.tools.compare import Client
from hpu_specdec.tools.server import serve

DRAFTS = 4  # Adaptive k takes up to so many.
_WITH_USAGE = {"include_usage": True}


def demo(prompts: Sequence[str] | None, max_tokens: int) -> None:
    device = os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
    print(f"{DEMO_TARGET} in float32 on the {device} device, greedy, one request at a time.")
    speculation = {"method": "eagle3", "model": DEMO_HEAD, "num_speculative_tokens": DRAFTS}
    settings = {"hpu_specdec": {"adaptive": True, "lookup": True}}
    questions = prompts or BUILT_IN["chat"][:3]

    # The servers run one at a time, so that neither slows the other.
    plain, slow = _run("Without speculation", [], questions, max_tokens)
    arguments = ["--speculative-config", json.dumps(speculation)]
    arguments += ["--additional-config", json.dumps(settings)]
    answers, fast = _run("With EAGLE-3, lookup and adaptive k", arguments, questions, max_tokens)

    print(f"\nWithout speculation {slow:6.1f} tokens/s")
    print(f"With speculation    {fast:6.1f} tokens/s ({fast / slow:.2f}x)")
    if answers != plain:
        raise ValueError("the answers differ. Please report this, with the output above.")
    print("The answers are identical.")


def _run(
    title: str, arguments: Sequence[str], questions: Sequence[str], max_tokens: int
) -> tuple[list[str], float]:
    """Return the answers, and their tokens a second."""
    print(f"\n== {title}: starting vllm serve ...", end=" ", flush=True)
    began = time.perf_counter()
    sizes = ["--dtype", "float32", "--max-model-len", "2048", "--max-num-seqs", "4"]
    with serve(DEMO_TARGET, [*sizes, *arguments]) as url:
        print(f"ready in {time.perf_counter() - began:.0f} s")
        # A proxy named in the environment must not get between us and loopback.
        server = Client(url, http_client=openai.DefaultHttpxClient(trust_env=False))
        server.time([{"role": "user", "content": "Hello."}], 4)  # First-use costs are not timed.
        began = time.perf_counter()
        answers = [_stream(server, question, max_tokens) for question in questions]
        seconds = time.perf_counter() - began
    return [text for text, _ in answers], sum(tokens for _, tokens in answers) / seconds


def _stream(server: Client, question: str, max_tokens: int) -> tuple[str, int]:
    print(f"\n> {question}\n")
    chat, text = [{"role": "user", "content": question}], ""
    with server.explaining_errors():
        for chunk in server.ask(chat, max_tokens, stream=True, stream_options=_WITH_USAGE):
            text += (piece := "".join(choice.delta.content or "" for choice in chunk.choices))
            print(piece, end="", flush=True)
    print()
    return text, chunk.usage.completion_tokens
