"""Greedy decoding at batch 1: `transformers.generate`, our plain runner, and EAGLE-3 at each k.

    python benchmarks/batch_one.py mt_bench.jsonl

Every side answers a prompt before any answers the next, in rotating order, so that a machine
whose speed drifts affects them alike. Times include the prefill.
"""

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

os.environ["VLLM_TARGET_DEVICE"] = "hpu"
os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
# All sides share this process, so none leaves threads spinning against another.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams

from hpu_specdec import DEMO_HEAD
from hpu_specdec.demo import TARGET
from hpu_specdec.training.prompts import read_prompts


@dataclass
class Side:
    name: str
    generate: Callable[[list[int]], list[int]]
    steps: Callable[[], int] | None = None
    seconds: float = 0.0
    answers: list[list[int]] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.answers))


def transformers_side(target: str, max_tokens: int) -> Side:
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)

    def generate(prompt: list[int]) -> list[int]:
        ids = torch.tensor([prompt])
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens
        )
        return output[0, len(prompt) :].tolist()

    return Side("transformers.generate", generate)


def our_side(target: str, head: str, k: int, max_tokens: int, max_len: int) -> Side:
    llm = LLM(
        target,
        dtype="float32",
        max_model_len=max_len,
        max_num_seqs=1,
        enable_prefix_caching=False,  # `transformers` has none.
        speculative_config=(
            {"method": "eagle3", "model": head, "num_speculative_tokens": k} if k else None
        ),
    )
    params = SamplingParams(temperature=0, max_tokens=max_tokens)

    def generate(prompt: list[int]) -> list[int]:
        [output] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        return list(output.outputs[0].token_ids)

    def steps() -> int:
        return llm.collective_rpc("hpu_specdec_stats")[0]["steps"]

    return Side(f"eagle3, k={k}" if k else "plain", generate, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path, help="as for `hpu-specdec train --prompts`")
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--head", default=DEMO_HEAD)
    parser.add_argument("--k", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--every", type=int, default=1, help="take only every nth prompt")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.target)
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for chat in read_prompts(options.prompts)[:: options.every]
    ]
    max_len = max(map(len, prompts)) + options.max_tokens + 32
    sides = [transformers_side(options.target, options.max_tokens)] + [
        our_side(options.target, options.head, k, options.max_tokens, max_len)
        for k in [0, *options.k]
    ]
    for side in sides:
        side.generate(prompts[0])
    first_steps = {side.name: side.steps() for side in sides if side.steps}

    for turn, prompt in enumerate(tqdm(prompts, unit="prompt")):
        for side in sides[turn % len(sides) :] + sides[: turn % len(sides)]:
            began = time.perf_counter()
            side.answers.append(side.generate(prompt))
            side.seconds += time.perf_counter() - began

    reference, plain = sides[:2]
    print(f"{len(prompts)} prompts, {reference.tokens} tokens, {torch.get_num_threads()} threads\n")
    print(
        "| Side | Tokens/s | Against transformers | Against plain | Tokens a step | Same answer |"
    )
    print("|---|---|---|---|---|---|")
    for side in sides:
        rate, *others = (s.tokens / s.seconds for s in (side, reference, plain))
        steps = side.steps() - first_steps[side.name] if side.steps else side.tokens
        same = sum(a == b for a, b in zip(side.answers, reference.answers, strict=True))
        ratios = " | ".join(f"{rate / other:.2f}x" for other in others)
        per_step = side.tokens / steps
        print(
            f"| {side.name} | {rate:.1f} | {ratios} | {per_step:.2f} | {same} of {len(prompts)} |"
        )


if __name__ == "__main__":
    main()
