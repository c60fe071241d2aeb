"""A tiny gpt-oss as OpenAI publishes it, with experts in MXFP4."""

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints.architectures import change_config, save_tiny
from tests.support.checkpoints.fp8 import change_tensors


def save_mxfp4(folder, **options):
    """Returns the model in `transformers`, with the weights that `transformers` unpacks."""
    model = save_tiny("GptOssForCausalLM", folder, num_hidden_layers=2, **options)
    changes = {}
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    change_tensors(folder, changes)
    change_config(folder, quantization_config={"quant_method": "mxfp4"})
    return model
