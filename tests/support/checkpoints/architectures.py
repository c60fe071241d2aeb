"""A tiny seeded checkpoint of any architecture in `transformers`, and a comparison with it."""

import json
from functools import cache

import pytest
import torch
import transformers

from tests.support.checkpoints.models import VOCAB, save_words
from tests.support.engine import Engine, prompt

LOOKUP = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
WINDOW = 24  # No multiple of the tests' blocks, and less than half of the longest prompt.

# A config takes those of these keys that it has.
_SMALL = {
    key: value
    for value, keys in [
        (VOCAB, "vocab_size vocab_size_per_layer_input"),
        (64, "hidden_size n_embd d_model word_embed_proj_dim"),
        (96, "intermediate_size n_inner ffn_dim ffn_hidden_size intermediate_size_mlp"),
        (96, "dense_intermediate_size"),
        (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (32, "expert_hidden_dim expert_ffn_hidden_size"),
        (4, "num_hidden_layers n_layer n_layers num_layers"),
        (4, "num_attention_heads n_head n_heads"),
        (2, "num_key_value_heads num_kv_heads"),
        (16, "head_dim global_head_dim"),
        (16, "kv_lora_rank q_lora_rank index_head_dim"),
        (8, "rotary_dim"),
        (512, "max_position_embeddings n_positions max_seq_len original_max_position_embeddings"),
        (WINDOW, "sliding_window attention_chunk_size"),
        (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (2, "num_experts_per_tok moe_k moe_topk n_group"),
        (1, "topk_group first_k_dense_replace eos_token_id"),
        (0, "pad_token_id bos_token_id num_nextn_predict_layers"),
    ]
    for key in keys.split()
}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False, "rope_theta": 150000.0}
_HUNYUAN = {"use_qk_norm": True, "mlp_bias": False}
_LATENT = {"num_key_value_heads": 4, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
_NO_AUX = _LATENT | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2}
# `transformers` clamps the steps to this in a prefill, but not in a decode. vLLM never does.
_NEMOTRON |= {"time_step_min": 1e-9, "chunk_size": 16, "moe_shared_expert_intermediate_size": 32}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6}
_GEMMA4 |= {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 3}
# This is like the larger models, where that is like E4B.
SPARSE_GEMMA4 = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "top_k_experts": 2}
SPARSE_GEMMA4 |= {"enable_moe_block": True, "num_experts": 8, "attention_k_eq_v": True}
SPARSE_GEMMA4 |= {"num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
# These turn on what is particular to a model, where its defaults would hide that at this size, or
# are keys of its published configs that vLLM reads and `transformers` does not.
OPTIONS = {
    "AfmoeForCausalLM": {
        "score_func": "sigmoid",
        "route_norm": True,
        "n_group": 1,
        "topk_group": 1,
    },
    "AXK1ForCausalLM": _NO_AUX | {"first_k_dense_replace": 0},
    "DeepseekV2ForCausalLM": _LATENT | {"topk_method": "group_limited_greedy"},
    "DeepseekV3ForCausalLM": _NO_AUX,
    "Glm4MoeLiteForCausalLM": _NO_AUX | {"first_k_dense_replace": 1},
    "LongcatFlashForCausalLM": _LATENT | {"zero_expert_num": 2, "zero_expert_type": "identity"},
    "FalconForCausalLM": {"ffn_hidden_size": 256},
    "Gemma2ForCausalLM": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "Gemma3ForCausalLM": _ALTERNATING | {"query_pre_attn_scalar": 8},
    "Gemma4ForCausalLM": _GEMMA4 | {"num_experts": None},
    "CohereForCausalLM": {"use_qk_norm": True, "logit_scale": 0.5},
    "Cohere2ForCausalLM": _ALTERNATING | {"logit_scale": 0.5},
    "Cohere2MoeForCausalLM": _ALTERNATING | {"logit_scale": 0.5, "expert_selection_fn": "sigmoid"},
    "FalconH1ForCausalLM": _MAMBA
    | {"mamba_d_ssm": 128, "ssm_multipliers": [0.5, 1.0, 2.0, 0.7, 1.5]},
    "GraniteMoeHybridForCausalLM": _MAMBA
    | {"layer_types": ["mamba", "attention", "mamba", "mamba"], "embedding_multiplier": 3.0},
    "NemotronHForCausalLM": _NEMOTRON
    | {"layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba"], "moe_latent_size": 16}
    | {"routed_scaling_factor": 2.5, "sliding_window": None},
    "Qwen3NextForCausalLM": {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 8},
    "GptOssForCausalLM": {"rope_parameters": _YARN},
    "GraniteForCausalLM": {"embedding_multiplier": 12.0, "residual_multiplier": 0.3},
    "GraniteMoeForCausalLM": {"attention_multiplier": 0.4, "logits_scaling": 0.5},
    "Glm4MoeForCausalLM": {"head_dim": 16, "routed_scaling_factor": 2.5},
    "HunYuanDenseV1ForCausalLM": _HUNYUAN,
    "HunYuanMoEV1ForCausalLM": _HUNYUAN | {"use_mixed_mlp_moe": True, "num_shared_expert": 1},
    "MiniMaxM2ForCausalLM": {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
    "PhiForCausalLM": {"intermediate_size": 256, "num_key_value_heads": 4},
    "ExaoneMoEForCausalLM": {"is_moe_layer": [False, True, True, True]},
    "HYV3ForCausalLM": {"expert_hidden_dim": 32, "first_k_dense_replace": 1, "route_norm": True}
    | {"qk_norm": True},
    "Llama4ForCausalLM": {"num_experts_per_tok": 1, "floor_scale": 16},
}


@cache
def class_of(architecture):
    """The two libraries spell a few names with other capitals."""
    names = (name for name in dir(transformers) if name.lower() == architecture.lower())
    return getattr(transformers, next(names, architecture), None)


def save_tiny(architecture, folder, **options):
    """Returns the model in `transformers`."""
    build = class_of(architecture)
    defaults = build.config_class().to_dict()
    given = {key: value for key, value in _SMALL.items() if key in defaults}
    config = build.config_class(**given | OPTIONS.get(architecture, {}) | options)
    config._attn_implementation = "eager"  # The others leave out soft caps.
    with torch.device("meta"):
        if (size := build(config).num_parameters()) > 10**7:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = build(config).float().eval().requires_grad_(False)
    # Norms start at 1 and biases at 0, and most weights are so small that a fault would not show.
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("_bias")]
    for tensor in [*model.parameters(), *biases]:
        if tensor.dim() > 1:
            tensor.normal_(0, 0.15)
        else:
            tensor += 0.2 * torch.randn_like(tensor)
        tensor.copy_(tensor.bfloat16())  # as in a published checkpoint
    # vLLM takes this from the generation config, and by default leaves it off in short contexts.
    model.generation_config.attn_temperature_tuning = True
    model.generation_config._from_model_config = False
    model.save_pretrained(folder)
    model.base_model.do_not_compile = True  # vLLM's Transformers back end has its class ask this.
    change_config(folder, architectures=[architecture])
    save_words(folder)
    return model


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def small_engine(folder, speculative_config=LOOKUP, **options):
    return Engine(folder, speculative_config, max_num_batched_tokens=32, **options)


def answer_prompts(engine):
    """Chunks, batched and alone; then decodes of three rows, which go down to one."""
    answers = [
        engine.add(prompt(length // 2) * 2, max_tokens, logprobs=3)
        for length, max_tokens in [(70, 8), (4, 36), (20, 12)]
    ]
    engine.drain()
    return answers


def assert_equal_to(model, answers, tolerance=1e-3):
    """In tokens and in logprobs."""
    for answer in answers:
        logits = model(torch.tensor([answer.prompt + answer.tokens[:-1]]), use_cache=False).logits
        expected = logits[0, len(answer.prompt) - 1 :].float().log_softmax(1)
        for scores, found in zip(expected, answer.output.outputs[0].logprobs, strict=True):
            logprobs = [each.logprob for each in found.values()]
            assert logprobs == pytest.approx(scores[list(found)].tolist(), abs=tolerance), (
                logprobs,
                scores[list(found)],
            )
        assert answer.tokens == expected.argmax(1).tolist()
