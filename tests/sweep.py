"""Serve a tiny checkpoint of each of vLLM's text architectures, and compare with `transformers`.

    scripts/sweep [ARCHITECTURE or OWNER/MODEL ...]

A model's name on Hugging Face stands for its real weights. It prints a table, and fails if any
architecture is wrong or crashes.
"""

import logging
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

import tests.fixtures  # noqa: F401  # This comes first, for the environment that it sets.

# isort: split
import torch
import transformers
import vllm.model_executor.models.llama  # noqa: F401  # Each child would import most of this.
from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS

import hpu_specdec.runner.worker  # noqa: F401
from hpu_specdec.config.validation import THROUGH_TRANSFORMERS
from tests.support.checkpoints import architectures
from tests.support.checkpoints.reference import load_target

TEXTS = [
    "The capital of France is Paris. The capital of Spain is Madrid. The capital of Italy is",
    "def add(a, b):\n    return a + b\n\n\ndef subtract(a, b):\n    return a - b\n\n\ndef mul(",
    "Once upon a time",
]
RIGHT, UNBUILT = "Right", "Could not be built small"
UNREAD = f"{UNBUILT}: vLLM's class does not read what `transformers` saves"


def verdict_on_real_weights(name):
    engine = architectures.small_engine(name, max_model_len=256)
    prompts = [engine.llm.get_tokenizer().encode(text) for text in TEXTS]
    answers = engine.run(prompts, 32, logprobs=3)
    engine.close()
    try:
        architectures.assert_equal_to(load_target(name), answers)
    except AssertionError:
        return "WRONG", traceback.format_exc(-1)
    return RIGHT, f"{sum(max(n - 1, 0) for a in answers for n in a.bursts)} drafts were accepted"


def verdict(architecture):
    if "/" in architecture:
        return verdict_on_real_weights(architecture)
    if architectures.class_of(architecture) is None:
        return f"{UNBUILT}: `transformers` has no class of this name", ""
    with tempfile.TemporaryDirectory() as name:
        try:
            model = architectures.save_tiny(architecture, Path(name))
        except Exception as error:
            return f"{UNBUILT}: `transformers` fails at these sizes", repr(error)
        try:
            engine = architectures.small_engine(name)
            # vLLM leaves a weight as it was allocated if it finds none of that name.
            tensors = engine.runner.target.model.state_dict()
            if unset := [key for key, each in tensors.items() if each.isnan().any()]:
                return UNREAD, unset[0]
            answers = architectures.answer_prompts(engine)
        except Exception as error:
            return failure(error), traceback.format_exc(-5)
    try:
        architectures.assert_equal_to(model, answers)
    except AssertionError:
        return "WRONG", traceback.format_exc(-1)
    except Exception as error:
        return f"{UNBUILT}: `transformers` fails at these sizes", repr(error)
    return RIGHT, ""


def failure(error):
    if refusal := re.search(r"hpu-specdec does not support (.*?)(?:[;,] |\.\s|\.$)", str(error)):
        return f"Refused: {refusal[1]}"
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.name == "load_weights" for frame in frames) or "Config' object has no" in str(
        error
    ):
        return UNREAD
    if not any("hpu_specdec" in Path(frame.filename).parts for frame in frames):
        return f"{UNBUILT}: vLLM stops on the config or the tokenizer before it calls a plugin"
    return "CRASH"


def main(names):
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.use_deterministic_algorithms(True, warn_only=True)  # New tensors then start as NaN.
    by_verdict = defaultdict(list)
    # Each gets a process of its own, so that none depends on what an earlier one left.
    with multiprocessing.get_context("fork").Pool(
        len(os.sched_getaffinity(0)), maxtasksperchild=1
    ) as pool:
        for name, (found, detail) in zip(names, pool.imap(verdict, names), strict=True):
            print(
                f"{name}: {found}\n{'' if found.startswith('Refused') else detail}", file=sys.stderr
            )
            by_verdict[found].append(re.sub("ForCausalLM$|LMHeadModel$", "", name))
    print("| Result | Count | Architectures |\n|---|---|---|")
    for found in sorted(by_verdict, reverse=True):
        print(f"| {found} | {len(by_verdict[found])} | {', '.join(by_verdict[found])} |")
    return bool(by_verdict.keys() & {"WRONG", "CRASH"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or sorted({*_TEXT_GENERATION_MODELS, *THROUGH_TRANSFORMERS})))
