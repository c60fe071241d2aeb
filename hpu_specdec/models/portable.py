"""Replacing the modules of a loaded model that a captured graph could not hold."""

from inspect import isfunction, unwrap
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.rotary_embedding import (
    MRotaryEmbedding,
    Phi3LongRoPEScaledRotaryEmbedding,
    RotaryEmbedding,
)
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from hpu_specdec.compat.models.patches import patch_module
from hpu_specdec.devices.layers import Float32Norm, PartialRotary, RMSNorm, Rotary, swap_modules
from hpu_specdec.models.attention.latent import LatentAttention
from hpu_specdec.models.experts import SparseMoE, unsupported_in_experts
from hpu_specdec.models.transformers_backend import portable_in_transformers
from hpu_specdec.models.vision.mrope import spare_rotary_rows


def make_portable(model: nn.Module, config: VllmConfig) -> None:
    max_model_len = config.model_config.max_model_len
    # Latent attention reorders what it rotates, and so needs only the table.
    tables = {each.rotary_emb for each in model.modules() if isinstance(each, LatentAttention)}

    def portable(module: Any) -> nn.Module | None:
        if module in tables and isinstance(module, RotaryEmbeddingBase):
            return Rotary(module.cos_sin_cache[:max_model_len])
        patch_module(module, config)
        if (ours := portable_in_transformers(module, config.model_config)) is not None:
            return ours
        if isinstance(module, GemmaRMSNorm):
            # It stores its weight minus one. In bfloat16, the sum would lose most of its digits.
            norm = RMSNorm(len(module.weight), module.variance_epsilon)
            norm.weight = nn.Parameter(module.weight.data.float() + 1, requires_grad=False)
            return norm if module.weight.dtype == torch.float32 else Float32Norm(norm)
        if (table := _neox_table(module)) is not None:
            rotary = Rotary(F.pad(table[:max_model_len], (0, 0, 0, spare_rotary_rows(config))))
            whole = module.rotary_dim == module.head_size
            return rotary if whole else PartialRotary(rotary, module.head_size)
        if isinstance(module, MoERunner):
            for option in unsupported_in_experts(module):
                raise ValueError(f"hpu-specdec does not support {option}.")
            return SparseMoE(module, is_adapted=config.lora_config is not None)
        if _compiles_itself(module):
            name = type(module).__name__
            raise ValueError(f"hpu-specdec does not support a {name} that calls torch.compile.")
        return None

    swap_modules(model, portable)


def _neox_table(module: Any) -> Tensor | None:  # [positions, D]
    """The table of a rotary embedding for which the devices would have no kernel as it stands."""
    if isinstance(module, Phi3LongRoPEScaledRotaryEmbedding):  # The short table comes first.
        start = module.original_max_position_embeddings * module.use_long_rope
        return cast(Tensor, module.long_short_cos_sin_cache)[start:]
    partial = isinstance(module, RotaryEmbedding) and module.rotary_dim < module.head_size
    plain = partial and type(module).forward_native is RotaryEmbedding.forward_native
    # For text, M-RoPE's three positions are equal. Its table is far longer than any text.
    is_ours = (plain or type(module) is MRotaryEmbedding) and module.is_neox_style
    return module.cos_sin_cache if is_ours else None


def _compiles_itself(module: nn.Module) -> bool:
    """A capture cannot hold another. The embedding's is on a path that we never take."""
    forward = unwrap(type(module).forward)
    called = (forward.__globals__.get(name) for name in forward.__code__.co_names)
    is_compiled = any(
        hasattr(function, "get_compiler_config") for function in filter(isfunction, called)
    )
    return is_compiled and not isinstance(module, VocabParallelEmbedding)
