"""What taking images costs the requests of text alone, on SmolVLM-256M-Instruct.

    python benchmarks/images.py

The yardstick is the same model under --language-model-only.
"""

from functools import partial

import steps  # This comes first, for the environment that it sets.
import torch
from vllm import SamplingParams

SMOLVLM, BLOCKS = "HuggingFaceTB/SmolVLM-256M-Instruct", 130


def prefill(engine: steps.Engine) -> None:
    prompt = {"prompt_token_ids": torch.randint(100, 49000, (256,)).tolist()}
    engine.llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)


if __name__ == "__main__":
    print("| Figure | ms | The language model alone, ms | Ratio |\n|---|---|---|---|")
    for drafts in (0, 3):
        with torch.inference_mode():
            engines = [
                steps.Engine(drafts, BLOCKS, SMOLVLM, language_model_only=is_text_only)
                for is_text_only in (False, True)
            ]
            whole = (partial(engine.serve, None) for engine in engines)
            steps.compare(f"A step with {drafts} drafts", *whole, rounds=31)
            prefills = (partial(prefill, engine) for engine in engines)
            steps.compare(f"A prefill of 256 beside {drafts} drafts", *prefills, rounds=31)
