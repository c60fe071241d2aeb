"""The architectures whose answers have equalled those of `transformers`. See docs/models.md."""

from vllm.config import ModelConfig

from hpu_specdec import logger

_FOR_CAUSAL_LM = """
    AXK1 Afmoe Apertus Arcee Cwm DeepseekV2 DeepseekV3 Ernie4_5 Ernie4_5_Moe Exaone4 ExaoneMoE
    ExaoneMoe Falcon GPTJ GPTNeoX Gemma Gemma2 Gemma3 Glm Glm4 Glm4Moe Glm4MoeLite GptOss Granite
    GraniteMoe GraniteMoeSWA GraniteMoeShared GraniteSWA HYV3 HunYuanDenseV1 HunYuanMoEV1
    HyperCLOVAX Jais2 LLaMA Llama Llama4 Mellum MiniMaxM2 Ministral3 Mistral Mixtral Nemotron OPT
    Olmo3 Olmoe Phi Phi3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe Qwen3_5 Qwen3_5Moe SeedOss SmolLM3 StableLm
    Starcoder2
"""
COMPARED = frozenset(
    {f"{name}ForCausalLM" for name in _FOR_CAUSAL_LM.split()}
    | {"GPT2LMHeadModel", "Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"}
)


def warn_unless_compared(model: ModelConfig) -> None:
    if model.architecture not in COMPARED:
        logger.warning(
            "hpu-specdec takes %s to use no option beyond those that it checks, but its answers "
            "have never been compared with a reference. Compare some before you rely on them.",
            model.architecture,
        )
