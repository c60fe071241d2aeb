"""A new EAGLE head. It starts with the weights that would take it longest to learn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

from hpu_specdec.drafters.eagle.config import VERSION, read_config
from hpu_specdec.drafters.eagle.model import EagleHead
from hpu_specdec.ops.layers import rms_norm
from hpu_specdec.training.head import TargetWeights
from hpu_specdec.training.samples import MAX_ROWS, Sample
from hpu_specdec.training.scratch import layer_config, training_aux_layer_ids

COPY_HEADS = "hpu_specdec_copy_heads"  # in a config: KV heads that are taught to find repeats
_COMMON_DIRECTIONS = 8  # of an embedding, which say what kind of token it is and not which


def head_config(
    target: dict[str, Any], draft_vocab_size: int, method: str = "eagle3", **changes: Any
) -> dict[str, Any]:
    """The `config.json` of a head with one layer of the target's size."""
    config = {
        "architectures": ["LlamaForCausalLMEagle3" if method == "eagle3" else "LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        **layer_config(target, changes),
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        VERSION: 1,
    }
    if method == "eagle3":
        aux_layer_ids = training_aux_layer_ids(target["num_hidden_layers"])
        config |= {
            "draft_vocab_size": min(draft_vocab_size, target["vocab_size"]),
            "eagle_aux_hidden_state_layer_ids": aux_layer_ids,
            "num_aux_hidden_states": len(aux_layer_ids),
            "fc_norm": True,  # The layers' states differ in size by orders of magnitude.
            COPY_HEADS: min(2, config.get("num_key_value_heads", 3) - 1),
        }
    return config


@torch.no_grad()
def new_head(config: dict[str, Any], target: dict[str, Any], weights: TargetWeights) -> EagleHead:
    shape = read_config(config, target, eagle3="draft_vocab_size" in config)
    # vLLM's rotary classes look for a config, though their tables do not depend on it.
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        head: Any = EagleHead(shape, MAX_ROWS)
    head.lm_head.weight.copy_(weights["head"][: shape.draft_vocab_size])

    # A token reaches the head's state only through attention, so a row should attend to itself.
    attention, copiers = head.layers[0].self_attn, config.get(COPY_HEADS, 0)
    queries = attention.q_proj.weight.unflatten(0, (shape.kv_heads, -1, shape.head_size))
    alike = 2 * attention.k_proj.weight.unflatten(0, (shape.kv_heads, 1, shape.head_size))
    queries[copiers:], queries[:copiers, 1:] = alike[copiers:], alike[:copiers]
    _pass_tokens_on(attention, weights["embedding"][:16384].float(), shape.head_size, copiers)
    return head


def _pass_tokens_on(attention: Any, embedding: Tensor, head_size: int, copiers: int) -> None:
    """Have each copying head add to the state the embedding [V, H] of the token that it sees."""
    size = embedding.shape[1]
    if not 0 < copiers * head_size <= size - _COMMON_DIRECTIONS - 1:
        return
    normed = rms_norm(embedding, torch.ones(size), 1e-6)
    mean = torch.nn.functional.normalize(normed.mean(0, keepdim=True))
    normed = normed - normed @ mean.T @ mean
    variances, directions = torch.linalg.eigh(normed.T @ normed / len(normed))
    group = attention.o_proj.in_features // attention.v_proj.out_features
    for index in range(copiers):
        chosen = size - 1 - _COMMON_DIRECTIONS - index - copiers * torch.arange(head_size)
        values = attention.v_proj.weight.narrow(0, index * head_size, head_size).zero_()
        values[:, :size] = 0.6 * (directions[:, chosen] / (variances[chosen] + 1e-6).sqrt()).T
        outputs = attention.o_proj.weight.narrow(1, index * group * head_size, head_size)
        outputs.copy_(2 * directions[:, chosen])


@torch.no_grad()
def calibrate(head: Any, samples: Sequence[Sample]) -> None:
    """Set the norms of an EAGLE-3 head to the scales of the target's states."""
    if not head.config.eagle3:
        return
    outputs = torch.cat([s.hidden_states[s.prompt_length :] for s in samples]).float()
    head.norm.weight.copy_(outputs.square().mean(0).sqrt())
    inputs = torch.cat([s.aux_hidden_states[s.prompt_length :] for s in samples]).float()
    for norm, layer in zip(head.fc_norm, inputs.chunk(len(head.fc_norm), 1), strict=True):
        normed = rms_norm(layer, torch.ones(()), head.config.eps)
        norm.weight.copy_((normed.square().mean(0) + 1e-4).rsqrt())
