"""What room for two adapters of rank 16 costs a step of SmolLM2-135M-Instruct in float32.

    python benchmarks/lora.py

No adapter is loaded, since a pass multiplies by all the room whatever it holds.
"""

from functools import partial

import steps  # This comes first, for the environment that it sets.
import torch

BLOCKS = 130
MODULES = {"every linear layer": None, "q_proj and v_proj": ["q_proj", "v_proj"]}

if __name__ == "__main__":
    print("| Figure | ms | Without LoRA, ms | Ratio |\n|---|---|---|---|")
    with torch.inference_mode():
        for drafts in (0, 3):
            without = steps.Engine(drafts, BLOCKS)
            for name, modules in MODULES.items():
                lora = steps.Engine(
                    drafts, BLOCKS, enable_lora=True, max_loras=2, lora_target_modules=modules
                )
                sides = (partial(each.step, 1, 200) for each in (lora, without))
                steps.compare(f"{drafts} drafts, {name}", *sides, rounds=41)
