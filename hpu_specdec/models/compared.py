"""The architectures whose answers have equalled those of `transformers`. See docs/models.md."""

from vllm.config import ModelConfig

from hpu_specdec import logger

_FOR_CAUSAL_LM = """
    AXK1 Afmoe Apertus Arcee Cohere Cohere2 Cohere2Moe Cwm DeepseekV2 DeepseekV3 Ernie4_5
    Ernie4_5_Moe Exaone4 ExaoneMoE ExaoneMoe Falcon FalconH1 GPTJ GPTNeoX Gemma Gemma2 Gemma3 Gemma4
    Glm Glm4 Glm4Moe Glm4MoeLite GptOss Granite GraniteMoe GraniteMoeHybrid GraniteMoeSWA
    GraniteMoeShared GraniteSWA HYV3 HunYuanDenseV1 HunYuanMoEV1 HyperCLOVAX Jais2 LLaMA Llama
    Llama4 Mellum MiniMaxM2 Ministral3 Mistral Mixtral Nemotron NemotronH OPT Olmo3 Olmoe Phi Phi3
    Qwen2 Qwen2Moe Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe SeedOss SmolLM3 StableLm Starcoder2
"""
_MULTIMODAL = "Gemma3 Idefics3 Qwen2_5_VL Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe"
COMPARED = frozenset(
    {"GPT2LMHeadModel"}
    | {f"{name}ForCausalLM" for name in _FOR_CAUSAL_LM.split()}
    | {f"{name}ForConditionalGeneration" for name in _MULTIMODAL.split()}
)


def warn_unless_compared(model: ModelConfig) -> None:
    if model.architecture not in COMPARED:
        logger.warning(
            "hpu-specdec takes %s to use no option beyond those that it checks, but its answers "
            "have never been compared with a reference. Compare some before you rely on them.",
            model.architecture,
        )
