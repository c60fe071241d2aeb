"""What two adapters of rank 16 cost a whole step of SmolLM2-135M-Instruct.

    python benchmarks/lora.py

Two requests each have their own adapter, in float32. The yardstick is an engine without LoRA.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import steps  # This comes first, for the environment that it sets.
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

BLOCKS, RANK, LAYERS = 130, 16, 30
SIZES = {  # the inputs and outputs of each
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (576, 576)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (576, 192)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (576, 1536)),
    "mlp.down_proj": (1536, 576),
}
MODULES = {
    "every linear layer": [name.partition(".")[2] for name in SIZES],
    "q_proj and v_proj": ["q_proj", "v_proj"],
}


def random_adapter(folder: Path, number: int, modules: list[str]) -> LoRARequest:
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight": torch.randn(shape) / 100
        for layer in range(LAYERS)
        for name, (inputs, outputs) in SIZES.items()
        for side, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
        if name.partition(".")[2] in modules
    }
    (path := folder / str(number)).mkdir()
    save_file(tensors, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": modules}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(str(number), number, str(path))


if __name__ == "__main__":
    print("| Figure | ms | Without LoRA, ms | Ratio |\n|---|---|---|---|")
    for drafts in (0, 3):
        with torch.inference_mode():
            without = partial(steps.Engine(drafts, BLOCKS).serve, None, None)
        for name, modules in MODULES.items():
            options = {"enable_lora": True, "max_loras": 2, "lora_target_modules": modules}
            with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
                adapters = [random_adapter(Path(folder), n, modules) for n in (1, 2)]
                adapted = partial(steps.Engine(drafts, BLOCKS, **options).serve, *adapters)
                steps.compare(f"{drafts} drafts, {name}", adapted, without, rounds=21)
