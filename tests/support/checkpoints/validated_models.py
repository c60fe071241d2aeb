"""The models that vllm-gaudi 0.33 validates, with one config for each shape.

They are those of its `validated_models.md`, and of the release's notes. Keys that are left out have
the defaults of `transformers`.
"""

from typing import NamedTuple

from transformers import AutoConfig, LlamaConfig, Qwen2VLVisionConfig

from tests.support.checkpoints.fp8 import compressed
from tests.support.checkpoints.real_sizes import MODELS


class Shape(NamedTuple):
    config: dict
    ranks: int = 1
    models: int = 1  # of the list that have this shape and are validated in bfloat16
    in_fp8: int = 0  # of the list that have this shape and are validated in FP8
    most_pixels: int = 0  # of an image, if we serve its encoder


class ErnieConfig(LlamaConfig):
    """It stands in for the class that comes with the checkpoint."""

    model_type = "ernie4_5_moe_vl"
    vision_config = Qwen2VLVisionConfig(hidden_size=1280)


AutoConfig.register(ErnieConfig.model_type, ErnieConfig)


def sized(architecture, model_type, sizes, **others):
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
    keys += " vocab_size max_position_embeddings"
    config = {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}
    return config | dict(zip(keys.split(), sizes, strict=False)) | others


def named(name, *sizes, **others):
    return sized(f"{name}ForCausalLM", name.lower(), sizes, **others)


def wrapped(architecture, model_type, text, **others):
    config = {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}
    text = {key: value for key, value in text.items() if key != "architectures"}
    return config | {"text_config": text} | others


def gemma4(*sizes, **others):
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * (sizes[0] // 6)
    text = sized("", "gemma4_text", sizes, layer_types=kinds, **others)
    return wrapped("Gemma4ForConditionalGeneration", "gemma4", text, vision_config={})


def qwen3_vl(name, *sizes, **others):
    rope = {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    kind = "qwen3_vl_moe" if "Moe" in name else "qwen3_vl"
    text = sized("", f"{kind}_text", sizes, head_dim=128, rope_parameters=rope, **others)
    vision = {"out_hidden_size": sizes[1]}
    return wrapped(f"{name}ForConditionalGeneration", kind, text, vision_config=vision)


def llama3(layers, size, mlp, heads):
    sizes = {"num_hidden_layers": layers, "hidden_size": size, "intermediate_size": mlp}
    return MODELS["Llama-3.1-8B"] | sizes | {"num_attention_heads": heads}


def mistral(*sizes):
    return named("Mistral", *sizes, sliding_window=None, head_dim=128)


def gpt_oss(layers, experts, **others):
    sizes = layers, 2880, 2880, 64, 8, 201088, 131072
    return sized("GptOssForCausalLM", "gpt_oss", sizes, num_local_experts=experts, **others)


def bigcode(layers):
    sizes = {"n_layer": layers, "n_embd": 6144, "n_head": 48, "max_position_embeddings": 8192}
    return sized("GPTBigCodeForCausalLM", "gpt_bigcode", (), vocab_size=49152, **sizes)


_BIASED = {"attention_bias": True, "mlp_bias": True}
_TIED = {"tie_word_embeddings": True}
_GRANITE = {"attention_multiplier": 2**-7, "embedding_multiplier": 12.0, "logits_scaling": 16.0}
_MINIMAX = {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True}
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN3_5 = MODELS["Qwen3.5-9B"]["text_config"] | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 40,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_INT4 = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}}
_W4A16 = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
_W4A16 = {"quantization_config": _W4A16 | {"config_groups": {"a": _INT4 | {"targets": ["Linear"]}}}}
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
# This is what vLLM makes of its params.json. It is published in FP8, and would not fit otherwise.
_MISTRAL_LARGE_3 = {
    "n_routed_experts": 128,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
}
_MISTRAL_LARGE_3 |= {
    "moe_intermediate_size": 4096,
    "llama_4_scaling": {"original_max_position_embeddings": 8192, "beta": 0.1},
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 36.0,
        "original_max_position_embeddings": 8192,
        "mscale_all_dim": 1,
        "apply_yarn_scaling": False,
    },
    "quantization_config": compressed("block", True, block=128),
}
_MAMBA = {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "mamba_d_state": 128}
_MAMBA |= {"num_local_experts": 72, "num_experts_per_tok": 10, "shared_intermediate_size": 1536}
_NEMOTRON = {
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 2,
    "max_position_embeddings": 262144,
    "layers_block_type": (["mamba", "moe"] * 3 + ["mamba", "attention", "moe"]) * 12,
    "mamba_num_heads": 256,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_intermediate_size": 5120,
    "moe_latent_size": 2048,
    "moe_shared_expert_intermediate_size": 10240,
}
_LARGE_GEMMA4 = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
_GEMMA4_EXPERTS |= {"moe_intermediate_size": 704, "num_global_key_value_heads": 2}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
_QWEN2_5_VL = named("Qwen2_5_VL", 28, 3584, 18944, 28, 4, 152064, 128000) | {
    "model_type": "qwen2_5_vl_text",
    "rope_parameters": {"rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
_AIMV2 = {"backbone_config": {"model_type": "aimv2"}}
_OCR = {"use_mla": False, "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
_OCR |= {"moe_intermediate_size": 896, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_OCR |= dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 0)
_OCR |= dict.fromkeys(("kv_lora_rank", "q_lora_rank"))
_ERNIE = {"moe_num_experts": [64, 64], "moe_intermediate_size": [1536, 512], "moe_k": 6}
_ERNIE |= {"moe_num_shared_experts": 2, "moe_layer_start_index": [1, 1], "moe_layer_interval": 1}
_ERNIE |= {"moe_layer_end_index": [29, 28], "use_moe": True, "freq_allocation": 20}
_ERNIE |= {"pixel_hidden_size": 1280, "spatial_conv_size": 2, "temporal_conv_size": 2}
_ERNIE |= {"im_patch_id": 100295, "use_temporal_conv": True}

SHAPES = {
    "Bielik-11B": Shape(mistral(50, 4096, 14336, 32, 8, 32128, 32768), 2),
    "Bielik-1.5B": Shape(named("Llama", 32, 1536, 8960, 12, 2, 32000, 8192, **_BIASED)),
    "Bielik-4.5B": Shape(named("Llama", 60, 2048, 11008, 16, 2, 32000, 32768, **_BIASED)),
    "CodeLlama-34B": Shape(named("Llama", 48, 8192, 22016, 64, 8, 32000, 16384)),
    "DeepSeek-V3": Shape(MODELS["DeepSeek-V3"], 8, 0),  # It is not on the list.
    "DeepSeek-OCR": Shape(
        sized("DeepseekOCRForCausalLM", "deepseek_vl_v2", (), tile_tag="2D")
        | {"projector_config": {"projector_type": "linear", "input_dim": 2048, "n_embed": 1280}}
        | {"language_config": named("DeepseekV2", 12, 1280, 6848, 10, 10, 129280, 8192, **_OCR)}
    ),
    "ERNIE-4.5-VL-28B": Shape(
        sized(
            "Ernie4_5_VLMoeForConditionalGeneration",
            ErnieConfig.model_type,
            (28, 2560, 12288, 20, 4, 103424, 131072),
            **_ERNIE,
        )
    ),
    "Gemma-4-E4B": Shape(gemma4(42, 2560, 10240, 8, 2, num_kv_shared_layers=18)),
    "Gemma-4-26B-A4B": Shape(gemma4(30, 2816, 2112, 16, 8, **_LARGE_GEMMA4 | _GEMMA4_EXPERTS), 4),
    "Gemma-4-31B": Shape(
        gemma4(60, 5376, 21504, 32, 16, num_global_key_value_heads=4, **_LARGE_GEMMA4), 4
    ),
    "GLM-5.2": Shape(sized("GlmMoeDsaForCausalLM", "glm_moe_dsa", ()), 8, 0, 1),
    "gpt-oss-20B": Shape(gpt_oss(24, 32)),
    "gpt-oss-120B": Shape(gpt_oss(36, 128), 4),
    "gpt-oss-20B in MXFP4": Shape(gpt_oss(24, 32, **_MXFP4)),
    "gpt-oss-120B in MXFP4": Shape(gpt_oss(36, 128, **_MXFP4), 4),
    "Granite-3.1-8B": Shape(
        named("Granite", 40, 4096, 12800, 32, 8, 49155, 131072, **_GRANITE | _TIED)
    ),
    "Granite-4.1-8B": Shape(
        named("Granite", 40, 4096, 12800, 32, 8, 100352, 131072, **_GRANITE | _TIED)
    ),
    "Granite-3B-Code": Shape(
        named("Llama", 32, 2560, 10240, 32, 32, 49152, 128000, **_BIASED | _TIED)
    ),
    "Granite-8B-Code": Shape(
        named("Llama", 36, 4096, 14336, 32, 8, 49152, 128000, **_BIASED | _TIED), 1, 2
    ),
    "Granite-20B-Code": Shape(bigcode(52), in_fp8=1),
    "Granite-34B-Code": Shape(bigcode(88)),
    "Granite-4.0-H-Small": Shape(
        named("GraniteMoeHybrid", 40, 4096, 768, 32, 8, 100352, 131072, **_MAMBA)
    ),
    "Llama-3.1-8B": Shape(MODELS["Llama-3.1-8B"], 1, 2, 2),
    # Llama 3.3 has this shape too, and so has DeepSeek-R1-Distill-Llama, which is only in FP8.
    "Llama-3.1-70B": Shape(llama3(80, 8192, 28672, 64), 4, 3, 4),
    "Llama-3.1-405B": Shape(llama3(126, 16384, 53248, 128), 8, 2, 2),
    "Llama-4-Scout": Shape(
        wrapped("Llama4ForConditionalGeneration", "llama4", {"model_type": "llama4_text"}), 4
    ),
    "MiniMax-M2": Shape(sized("MiniMaxM2ForCausalLM", "minimax_m2", (), **_MINIMAX), 8),
    "MiniMax-M3": Shape(wrapped("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", {}), 8),
    "Mistral-7B": Shape(mistral(32, 4096, 14336, 32, 8, 32768, 32768), 1, 2),
    "Mistral-Large-2": Shape(mistral(88, 12288, 28672, 96, 8, 32768, 131072), 4, 1, 1),
    "Mistral-Large-3": Shape(
        sized(
            "MistralLarge3ForCausalLM",
            "deepseek_v3",
            (61, 7168, 16384, 128, 128, 131072, 294912),
            **_MISTRAL_LARGE_3,
        ),
        8,
        1,
        1,
    ),
    "Mixtral-8x7B": Shape(named("Mixtral", 32, 4096, 14336, 32, 8, 32000, 32768), 2, 1, 1),
    "Mixtral-8x22B": Shape(named("Mixtral", 56, 6144, 16384, 48, 8, 32768, 65536), 4),
    "Nemotron-3-Ultra": Shape(
        sized("NemotronHForCausalLM", "nemotron_h", (), **_NEMOTRON), 8, 0, 1
    ),
    "Nemotron-3-Ultra in W4A16": Shape(
        sized("NemotronHForCausalLM", "nemotron_h", (), **_NEMOTRON | _W4A16), 8
    ),
    "Ovis2-1B": Shape(
        sized("Ovis", "ovis", (), hidden_size=896)
        | {"llm_config": named("Qwen2", 24, 896, 4864, 14, 2, 151936, 32768, **_TIED)}
        | {"visual_tokenizer_config": {"model_type": "aimv2_visual_tokenizer"} | _AIMV2}
    ),
    "Phi-4": Shape(named("Phi3", 40, 5120, 17920, 40, 10, 100352, 16384)),
    "Phi-4-mini": Shape(
        named("Phi3", 32, 3072, 8192, 24, 8, 200064, 131072, rope_parameters=_LONGROPE, **_TIED)
    ),
    "Qwen2.5-7B": Shape(named("Qwen2", 28, 3584, 18944, 28, 4, 152064, 32768)),
    "Qwen2.5-14B": Shape(named("Qwen2", 48, 5120, 13824, 40, 8, 152064, 32768)),
    "Qwen2.5-32B": Shape(named("Qwen2", 64, 5120, 27648, 40, 8, 152064, 32768)),
    "Qwen2.5-72B": Shape(named("Qwen2", 80, 8192, 29568, 64, 8, 152064, 32768), 4),
    "Qwen2.5-VL-7B": Shape(
        wrapped(
            "Qwen2_5_VLForConditionalGeneration",
            "qwen2_5_vl",
            _QWEN2_5_VL,
            vision_config={"hidden_size": 1280, "intermediate_size": 3420},
        ),
        most_pixels=12845056,
    ),
    "Qwen3-0.6B": Shape(
        named("Qwen3", 28, 1024, 3072, 16, 8, 151936, 40960, head_dim=128, **_TIED)
    ),
    "Qwen3-30B-A3B": Shape(
        sized(
            "Qwen3MoeForCausalLM",
            "qwen3_moe",
            (48, 2048, 6144, 32, 4, 151936, 262144),
            head_dim=128,
            **_QWEN3_EXPERTS,
        ),
        4,
        1,
        1,
    ),
    "Qwen3-VL-32B": Shape(
        qwen3_vl("Qwen3VL", 64, 5120, 25600, 64, 8, 151936, 262144), 1, 2, 2, 2**24
    ),
    "Qwen3-VL-235B-A22B": Shape(
        qwen3_vl(
            "Qwen3VLMoe",
            *(94, 4096, 12288, 64, 4, 151936, 262144),
            **_QWEN3_EXPERTS | {"moe_intermediate_size": 1536, "norm_topk_prob": True},
        ),
        *(8, 2, 2, 2**24),
    ),
    "Qwen3.5-35B-A3B": Shape(
        wrapped(
            "Qwen3_5MoeForConditionalGeneration",
            "qwen3_5_moe",
            _QWEN3_5,
            vision_config={"out_hidden_size": 2048},
        ),
        models=2,
        most_pixels=2**24,
    ),
}
