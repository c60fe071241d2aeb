"""How many greedy answers change with speculation, and how many with the batch size alone.

    python benchmarks/rounding.py PROMPTS DTYPE

It takes every fourth prompt of the file, and cuts answers at 128 tokens.
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
os.environ.update(VLLM_TARGET_DEVICE="hpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

from vllm import LLM, SamplingParams

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.config.settings import FIXED_K
from hpu_specdec.training.prompts import read_prompts

HEAD = {"method": "eagle3", "model": DEMO_HEAD, "num_speculative_tokens": 3}


def answers(batch_size: int, speculation: dict | None) -> list[list[int]]:
    llm = LLM(
        DEMO_TARGET,
        dtype=sys.argv[2],
        max_model_len=1024,
        max_num_seqs=batch_size,
        enable_prefix_caching=False,
        enforce_eager=True,
        speculative_config=speculation,
        additional_config={"hpu_specdec": FIXED_K},
    )
    chats = read_prompts(Path(sys.argv[1]))[::4]
    outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=128), use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()
    return [output.outputs[0].token_ids for output in outputs]


if __name__ == "__main__":
    plain = answers(4, None)
    for change, other in {"3 drafts": (4, HEAD), "a batch of 20": (20, None)}.items():
        differing = sum(a != b for a, b in zip(plain, answers(*other), strict=True))
        print(f"With {change}, {differing} of {len(plain)} answers differ from a plain batch of 4.")
