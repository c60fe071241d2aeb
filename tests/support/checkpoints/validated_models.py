"""The text models in vllm-gaudi 0.26's `validated_models.md`, with one config for each shape.

They make 59 pairs of model and dtype. Keys that are left out have the defaults of `transformers`.
"""

from typing import NamedTuple

from tests.support.checkpoints.fp8 import compressed
from tests.support.checkpoints.real_sizes import MODELS


class Shape(NamedTuple):
    config: dict
    ranks: int = 1
    models: int = 1  # of the list that have this shape and are validated in bfloat16
    in_fp8: int = 0  # of the list that have this shape and are validated in FP8


def sized(architecture, model_type, sizes, **others):
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
    keys += " vocab_size max_position_embeddings"
    config = {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}
    return config | dict(zip(keys.split(), sizes, strict=False)) | others


def named(name, *sizes, **others):
    return sized(f"{name}ForCausalLM", name.lower(), sizes, **others)


def wrapped(architecture, model_type, text):
    config = {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}
    return config | {"text_config": {k: v for k, v in text.items() if k != "architectures"}}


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
_HUNYUAN = {"head_dim": 128, "use_qk_norm": True, "hidden_act": "silu", **_TIED}
_HUNYUAN["rope_parameters"] = {
    "rope_type": "dynamic",
    "alpha": 1e3,
    "factor": 1.0,
    "rope_theta": 1e4,
}
_HUNYUAN_EXPERTS = {"num_experts": 64, "moe_topk": 8, "moe_intermediate_size": [3072] * 32}
_HUNYUAN_EXPERTS |= {"use_mixed_mlp_moe": True, "num_shared_expert": [1] * 32}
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
_MAMBA = {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4}

SHAPES = {
    "Bielik-11B": Shape(mistral(50, 4096, 14336, 32, 8, 32128, 32768), 2),
    "Bielik-1.5B": Shape(named("Llama", 32, 1536, 8960, 12, 2, 32000, 8192, **_BIASED)),
    "Bielik-4.5B": Shape(named("Llama", 60, 2048, 11008, 16, 2, 32000, 32768, **_BIASED)),
    "CodeLlama-34B": Shape(named("Llama", 48, 8192, 22016, 64, 8, 32000, 16384)),
    "DeepSeek-V3": Shape(MODELS["DeepSeek-V3"], 8, 0),  # It is not on the list.
    "Gemma-4": Shape(wrapped("Gemma4ForConditionalGeneration", "gemma4", {}), 1, 3),
    "gpt-oss-20B": Shape(gpt_oss(24, 32)),
    "gpt-oss-120B": Shape(gpt_oss(36, 128), 4),
    "gpt-oss-20B in MXFP4": Shape(gpt_oss(24, 32, **_MXFP4)),
    "gpt-oss-120B in MXFP4": Shape(gpt_oss(36, 128, **_MXFP4), 4),
    "Granite-3.1-8B": Shape(
        named("Granite", 40, 4096, 12800, 32, 8, 49155, 131072, **_GRANITE | _TIED)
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
    "Hunyuan-7B": Shape(
        sized(
            "HunYuanDenseV1ForCausalLM",
            "hunyuan_v1_dense",
            (32, 4096, 14336, 32, 8, 128167, 32768),
            **_HUNYUAN,
        ),
        in_fp8=1,
    ),
    "Hunyuan-A13B": Shape(
        sized(
            "HunYuanMoEV1ForCausalLM",
            "hunyuan_v1_moe",
            (32, 4096, 3072, 32, 8, 128167, 32768),
            **_HUNYUAN | _HUNYUAN_EXPERTS,
        ),
        2,
        1,
        1,
    ),
    "Llama-3.1-8B": Shape(MODELS["Llama-3.1-8B"], 1, 2, 2),
    # Llama 3.3 has this shape too, and so has DeepSeek-R1-Distill-Llama, which is only in FP8.
    "Llama-3.1-70B": Shape(llama3(80, 8192, 28672, 64), 4, 3, 4),
    "Llama-3.1-405B": Shape(llama3(126, 16384, 53248, 128), 8, 2, 2),
    "Llama-4-Scout": Shape(
        wrapped("Llama4ForConditionalGeneration", "llama4", {"model_type": "llama4_text"}), 4
    ),
    "MiniMax-M2": Shape(sized("MiniMaxM2ForCausalLM", "minimax_m2", (), **_MINIMAX), 8),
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
    "Qwen2.5-7B": Shape(named("Qwen2", 28, 3584, 18944, 28, 4, 152064, 32768)),
    "Qwen2.5-14B": Shape(named("Qwen2", 48, 5120, 13824, 40, 8, 152064, 32768)),
    "Qwen2.5-32B": Shape(named("Qwen2", 64, 5120, 27648, 40, 8, 152064, 32768)),
    "Qwen2.5-72B": Shape(named("Qwen2", 80, 8192, 29568, 64, 8, 152064, 32768), 4, 2),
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
    "Qwen3.5-35B-A3B": Shape(
        wrapped("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", _QWEN3_5), 1, 2
    ),
}
