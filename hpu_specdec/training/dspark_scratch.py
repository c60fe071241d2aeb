"""A new DSpark head, in the layout of vLLM's `Qwen3DSparkModel`.

In speculators' layout, stock vLLM would ignore `sample_from_anchor` and read the wrong rows.
"""

from typing import Any

import torch
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

from hpu_specdec.config.limits import cdiv
from hpu_specdec.drafters.dflash.config import read_config
from hpu_specdec.drafters.dflash.model import BlockHead
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.head import TargetWeights
from hpu_specdec.training.samples import MAX_ROWS
from hpu_specdec.training.scratch import layer_config, training_aux_layer_ids

_MAX_MARKOV_RANK = 256  # as published
_FREQUENCIES = 10  # RoPE's highest, which tell near positions apart
_SHARPNESS = 1.7  # of queries and of keys, whose norms would otherwise keep attention diffuse
_BIAS = 5.0  # It outweighs what the projections add at first.


def head_config(config: TrainConfig, target: dict[str, Any]) -> dict[str, Any]:
    """The `config.json` of a head whose layers have the target's attention, and half its MLP."""
    layers, drafts = config.draft_layers, config.draft_block_size
    sizes = layer_config(target, config.head.as_config())
    if config.head.intermediate_size is None:
        sizes["intermediate_size"] = cdiv(sizes["intermediate_size"], 2)
    sizes.setdefault("num_key_value_heads", sizes["num_attention_heads"])
    sizes.setdefault("head_dim", sizes["hidden_size"] // sizes["num_attention_heads"])
    aux_layer_ids = training_aux_layer_ids(target["num_hidden_layers"])
    return {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        **sizes,
        "attention_bias": True,
        # These layers are causal within a block, so training can cut most blocks short. The
        # window keeps a long context to the distances that training has seen.
        "layer_types": ["sliding_attention"] * layers,
        "use_sliding_window": True,
        "sliding_window": MAX_ROWS,
        "num_target_layers": target["num_hidden_layers"],
        # These name layers' outputs. Only in this place do they give vLLM the size of `fc`.
        "dflash_config": {"target_layer_ids": [layer - 1 for layer in aux_layer_ids]},
        "block_size": drafts,
        "sample_from_anchor": True,
        "draft_vocab_size": min(config.draft_vocab_size, target["vocab_size"]),
        "markov_rank": min(target["hidden_size"] // 4, _MAX_MARKOV_RANK),
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


def mask_token_id(weights: TargetWeights) -> int:
    """The last token is among the rarest. Rows that only pad the vocabulary may be all zero."""
    norms = weights["embedding"].float().norm(dim=1)
    return int((norms >= norms.median() / 2).nonzero().max())


@torch.no_grad()
def new_head(config: dict[str, Any], target: dict[str, Any], weights: TargetWeights) -> BlockHead:
    # vLLM's rotary classes look for a config, though their tables do not depend on it.
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        head: Any = BlockHead(shape := read_config(config, target, is_ours=True), MAX_ROWS)
    head.lm_head.weight.copy_(weights["head"][: shape.draft_vocab_size])
    markov = head.markov_head
    markov.markov_w1.weight.zero_()
    projection = torch.randn(shape.hidden_size, shape.markov_rank) / shape.markov_rank**0.5
    markov.markov_w2.weight.copy_(head.lm_head.weight @ projection)
    for index, layer in enumerate(head.layers):
        # After the first layer a query knows its context, so one key head is left to search that.
        _look_back(layer.self_attn, shape.kv_heads, shape.head_size, free=min(index, 1))
    return head


def _look_back(attention: Any, kv_heads: int, head_size: int, free: int) -> None:
    """Have the queries of each key head but the first `free` attend 1, 2, 3, ... positions back.

    The target's latest state reaches a draft only through attention, and tells most about it.
    """
    key = torch.zeros(head_size)
    key[: min(_FREQUENCIES, head_size // 2)] = _BIAS
    queries = attention.q_proj.bias.view(kv_heads, -1, head_size)
    distances = torch.arange(1, queries.shape[1] + 1)
    cos, sin = attention.rotary.table[distances].unbind(1)
    queries[free:] = key * cos - key.roll(head_size // 2) * sin  # This is the key, turned back.
    attention.k_proj.bias.view(kv_heads, head_size)[free:] = key
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight.fill_(_SHARPNESS)
