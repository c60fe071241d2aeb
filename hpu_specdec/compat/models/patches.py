"""Every change to what one of vLLM's own modules computes. `models/` replaces others whole."""

from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from hpu_specdec.compat.models.rotary import correct_yarn


def patch_module(module: Any, config: VllmConfig) -> None:
    """Classes are matched by name, since importing a model takes seconds."""
    match type(module).__name__:
        case "DeepseekV2DecoderLayer":
            # It reads this only in float16, and would seem to differ from every other layer.
            module.layer_idx = None
        case "XIELU":  # vLLM computes it in bfloat16, whatever the model's dtype.
            module.to(config.model_config.dtype)
        case "MiniMaxM2Attention":
            module.__class__ = resolve_name(f"{__package__}.minimax:MiniMaxM2PlainAttention")
        case "LayerNorm" if type(module).__module__.endswith(".commandr"):
            module.__class__ = resolve_name(f"{__package__}.cohere:UncompiledLayerNorm")
        case "Gemma4Model":
            module.__class__ = resolve_name(f"{__package__}.gemma4:TraceableGemma4Model")
            module.unbind = resolve_name(f"{__package__}.gemma4:Unbind")()
        case "Gemma3Model":
            module.__class__ = resolve_name(f"{__package__}.gemma3:Gemma3ModelWithAux")
        case "Ernie4_5_VLRotaryEmbedding":  # For text it is plain RoPE, in operators that we allow.
            module.__class__ = RotaryEmbedding
            module._forward_method = module.forward_native
        case "MixtralModel":
            module.__class__ = resolve_name(f"{__package__}.mixtral:MixtralModelWithAux")
        case "VocabParallelEmbedding" if config.parallel_config.tensor_parallel_size > 1:
            module.__class__ = ShardedEmbedding  # It stays in place, since logits may use it.
        case _:
            correct_yarn(module, config.model_config.hf_text_config)


def is_rope_interleaved(rotary: Any, hf_config: Any) -> bool:
    """vLLM's latent attention does not read `rope_interleave`, and always interleaves."""
    return not rotary.is_neox_style and getattr(hf_config, "rope_interleave", True)


def sliding_window(attention: Any, hf_config: Any) -> int | None:
    """vLLM gives Cohere's models a window one token longer than `transformers` does."""
    is_cohere = hf_config.model_type.startswith("cohere2")
    return attention.sliding_window and attention.sliding_window - is_cohere


def loaded_order(model: Any, layer_name: str, size: int) -> Tensor | None:  # [size]
    """vLLM's Llama 4 reorders the rows of q_proj and k_proj as it loads, but not an adapter's."""
    if not hasattr(model, "permute_qk_weight_for_rotary"):
        return None
    return model.permute_qk_weight_for_rotary(f"{layer_name}.weight", torch.arange(size))[1]


class ShardedEmbedding(VocabParallelEmbedding):
    """vLLM's own `forward` compiles a function with dynamic shapes as it runs."""

    def forward(self, tokens: Tensor) -> Tensor:  # [T] -> [T, H]
        start = self.shard_indices.org_vocab_start_index
        mine = (tokens >= start) & (tokens < self.shard_indices.org_vocab_end_index)
        embeds = self.quant_method.embedding(self, torch.where(mine, tokens - start, 0))
        return get_tp_group().all_reduce(torch.where(mine.unsqueeze(1), embeds, 0))
