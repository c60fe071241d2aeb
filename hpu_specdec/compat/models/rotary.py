"""Faults in vLLM's tables for YaRN, each of which changes a model's text.

`MRotaryEmbedding` multiplies the original context length by 4 to leave room for video, and then
sets YaRN's ramp from the multiplied length. And no class reads `attn_factor` or
`apply_yarn_scaling`, by which some published configs change YaRN's default scale.
"""

from typing import Any

from vllm.model_executor.layers.rotary_embedding import (
    MRotaryEmbedding,
    YaRNScalingRotaryEmbedding,
)
from vllm.model_executor.layers.rotary_embedding.common import yarn_get_mscale


def correct_yarn(module: Any, hf_config: Any) -> None:
    """Compute the module's table again if it is a rotary embedding with YaRN."""
    if isinstance(module, MRotaryEmbedding | YaRNScalingRotaryEmbedding) and module.scaling_factor:
        rope = hf_config.rope_parameters
        rope = rope.get("full_attention", rope)  # Layers with a window have no YaRN.
        scale = module.mscale
        if not (
            rope.get("attention_factor") or (rope.get("mscale") and rope.get("mscale_all_dim"))
        ):
            factor = module.scaling_factor if rope.get("apply_yarn_scaling", True) else 1
            scale = yarn_get_mscale(factor) * rope.get("attn_factor", 1)
        wanted = rope.get("original_max_position_embeddings", module.max_position_embeddings), scale
        if wanted != (module.max_position_embeddings, module.mscale):
            module.max_position_embeddings, module.mscale = wanted
            module.cos_sin_cache = module._compute_cos_sin_cache().to(module.cos_sin_cache.dtype)
