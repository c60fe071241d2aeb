"""Running the back ends in turns, so that a machine whose speed drifts affects them alike."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from typing import Any

import torch
from jinja2 import TemplateError
from tqdm import tqdm
from transformers import AutoTokenizer
from vllm.transformers_utils.config import get_config

from hpu_specdec.config.limits import cdiv
from hpu_specdec.tools.bench.args import PEERS, BenchArgs
from hpu_specdec.tools.bench.backends import TransformersBackend, Turn, VllmBackend
from hpu_specdec.tools.bench.prompts import load_prompts
from hpu_specdec.tools.bench.replay import ChatRequest, load_conversations
from hpu_specdec.tools.bench.report import Timings, write_report
from hpu_specdec.training.data.tokenizing import encode


def bench(args: BenchArgs) -> None:
    args.output.mkdir(parents=True, exist_ok=True)  # Fail now, and not after the measuring.
    prompts = _tokenised(args)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # Ranks are processes, and a card belongs to one process, so their engines cannot share.
    if not args.one_at_a_time and args.engine.get("tensor_parallel_size", 1) == 1:
        device, timings = _measure(args, prompts, args.configurations, {})
    else:
        device, timings = {}, {}
        for name in args.configurations:  # Only the end of its process frees a card.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                try:
                    device, more = pool.submit(_measure, args, prompts, [name], device).result()
                except KeyboardInterrupt:  # The pool would wait for all the rounds.
                    for child in multiprocessing.active_children():
                        child.terminate()
                    raise
            timings |= more
    write_report(args, device, timings)


def _measure(
    args: BenchArgs, prompts: list[list[Turn]], names: list[str], device: dict[str, str]
) -> tuple[dict[str, str], dict[tuple[int, str], Timings]]:
    """`device` describes an earlier engine, from which a peer takes its dtype if it runs alone."""
    backends: dict[str, Any] = {}
    for name in tqdm(names, "Starting", disable=None):
        if name in PEERS:
            dtype = getattr(torch, device["dtype"].removeprefix("torch."))
            backends[name] = TransformersBackend(args, name, dtype)
        else:
            backends[name] = VllmBackend(args, name, _max_model_len(args, name, prompts))
            device = device or backends[name].describe()
        # This keeps first-use costs out of the timing, of which a grammar has its own.
        has_schema = (each for each in prompts if any(turn.schema for turn in each))
        backends[name].answer([*prompts[:1], *islice(has_schema, 1)], seed=0)

    timings: dict[tuple[int, str], Timings] = {}
    for concurrency in args.concurrency:
        # A round is as many prompts as run at once. By default the rounds use every prompt.
        endless, rounds = cycle(prompts), args.rounds or cdiv(len(prompts), concurrency)
        engines = [name for name in names if name not in PEERS]
        for number in tqdm(range(rounds), f"Concurrency {concurrency}", unit="round"):
            batch = list(islice(endless, concurrency))
            # This round starts the prompts, or comes round to them again.
            if (number * concurrency + concurrency - 1) % len(prompts) < concurrency:
                for name in engines:
                    backends[name].forget()
            running = names if concurrency == 1 and number % args.peer_every == 0 else engines
            for name in islice(cycle(running), number, number + len(running)):
                own, began = timings.setdefault((concurrency, name), Timings()), time.perf_counter()
                own.answers[number] = backends[name].answer(batch, seed=number * concurrency)
                own.seconds[number] = time.perf_counter() - began
        firsts = [turns[0].prompt for turns in islice(cycle(prompts), concurrency)]
        for name in engines:
            timings[concurrency, name].step_seconds = backends[name].profile(firsts)
    return device, timings


def _max_model_len(args: BenchArgs, name: str, prompts: list[list[Turn]]) -> int:
    needed = max(len(turn.prompt) for turns in prompts for turn in turns) + args.max_tokens
    config = get_config(args.target, args.engine.get("trust_remote_code", False)).get_text_config()
    asked = max(args.engine.get("max_model_len", 0), 0)  # vLLM has -1 for auto.
    if needed > (most := asked or config.max_position_embeddings):
        raise ValueError(f"The longest prompt and its answer take {needed} tokens, of {most}.")
    # No request may end while steps are being profiled, and no tree be cut short.
    speculation, settings = args.speculation(name)
    spare = 12 * (1 + max(speculation.get("num_speculative_tokens", 0), 7))
    return asked or min(needed + spare + settings.get("tree_nodes", 0), most)


def _tokenised(args: BenchArgs) -> list[list[Turn]]:
    """A prompt is a conversation of one turn."""
    if args.replay is None:
        conversations = [[ChatRequest(chat)] for chat in load_prompts(args.prompts)]
    else:
        conversations = load_conversations(args.replay)
    tokenizer: Any = AutoTokenizer.from_pretrained(
        args.engine.get("tokenizer", args.target),
        trust_remote_code=args.engine.get("trust_remote_code", False),
    )
    try:
        return [
            [Turn(encode(tokenizer, chat, tools), schema) for chat, tools, schema in requests]
            for requests in conversations[:: args.every]
        ]
    except TemplateError as error:
        source = args.replay or args.prompts
        raise ValueError(f"{source}: the chat template says: {error}") from None
