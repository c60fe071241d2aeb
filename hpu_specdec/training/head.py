"""A new EAGLE-3 head for a target, and its export as a checkpoint that stock vLLM loads."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

from hpu_specdec.drafters.eagle_config import read_config
from hpu_specdec.drafters.eagle_head import EagleHead
from hpu_specdec.training.files import Sample, write_tensors, write_text
from hpu_specdec.training.recorder import training_taps

_AS_THE_TARGET = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_parameters",
    "vocab_size",
)


def head_config(target: dict[str, Any], draft_vocab_size: int) -> dict[str, Any]:
    """The `config.json` of a head with one layer of the target's size."""
    taps = training_taps(target["num_hidden_layers"])
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        **{key: target[key] for key in _AS_THE_TARGET if target.get(key) is not None},
        "draft_vocab_size": min(draft_vocab_size, target["vocab_size"]),
        "eagle_aux_hidden_state_layer_ids": taps,
        "num_aux_hidden_states": len(taps),
        "fc_norm": True,  # The taps differ in size by orders of magnitude.
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


def new_head(
    config: dict[str, Any],
    target: dict[str, Any],
    weights: dict[str, Tensor],  # the target's "embedding" and "head", [V, H] each
    samples: Sequence[Sample],
) -> EagleHead:
    """An untrained head over the answers' commonest tokens, with the target's rows for them."""
    shape = read_config(config, target, eagle3=True)
    # vLLM's rotary classes look for a config, though their tables do not depend on it.
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        head = EagleHead(shape, max(len(sample.tokens) for sample in samples))

    answers = torch.cat([sample.tokens[sample.prompt_length :] for sample in samples])
    counts = answers.bincount(minlength=shape.vocab_size)
    kept = counts.argsort(descending=True, stable=True)[: shape.draft_vocab_size].sort().values
    head.d2t.copy_(kept - torch.arange(len(kept)))

    head.embed_tokens = nn.Embedding.from_pretrained(weights["embedding"].float())
    head.get_parameter("lm_head.weight").requires_grad_(False).copy_(weights["head"][kept])
    head.fc_norm.requires_grad_(False)  # `fc` can learn the same scales, at less cost.
    # Start at the scale of the target's final states, which a small learning rate would not reach.
    finals = torch.cat([sample.final for sample in samples[:32]]).float()
    head.get_parameter("norm.weight").data.copy_(finals.square().mean(0).sqrt())
    return head


def export(head: EagleHead, config: dict[str, Any], folder: Path) -> None:
    """The embedding is left out, so that it is shared with the target."""
    tensors = {
        name.replace("layers.0.", "midlayer."): tensor.bfloat16()
        for name, tensor in head.named_parameters()
        if not name.startswith("embed_tokens.")
    }
    tensors["d2t"] = head.d2t.long()
    tensors["t2d"] = torch.zeros(head.config.vocab_size, dtype=torch.bool).index_fill(
        0, torch.arange(len(head.d2t)) + head.d2t, True
    )
    write_tensors(folder / "model.safetensors", tensors)
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
