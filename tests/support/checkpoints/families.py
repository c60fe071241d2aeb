"""Tiny seeded recurrent and mixture-of-experts targets, laid out as they are published."""

import json
from copy import deepcopy

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints.models import (
    EOS,
    HIDDEN,
    SIZES,
    make_interesting,
    save_target,
    save_words,
)

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_5 = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_IN_GROUPS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_OWN = {
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True},
    # Passes of more than 16 tokens expand this latent, and narrower ones absorb its weights.
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "head_dim": 8,
        "v_head_dim": 8,
        "rms_norm_eps": 1e-6,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "rope_parameters": _YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}
_OWN["glm4_moe_lite"] = _OWN["deepseek_v3"] | {"rope_parameters": {"rope_theta": 1e4}}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def save_sparse(folder, model_type):
    """Mixtral, or a Qwen3-MoE whose layers are not all sparse."""
    options = {
        "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
        "qwen3_moe": EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    }
    return save_target(folder, model_type, num_hidden_layers=3, **options[model_type])


def save_qwen3_5(folder, sparse=False, tied=False):
    """Under its multimodal wrapper. The small ones tie their embedding."""
    torch.manual_seed(0)
    name = "qwen3_5_moe" if sparse else "qwen3_5"
    options = EXPERTS | {"shared_expert_intermediate_size": 32} if sparse else {}
    text = SIZES | _QWEN3_5 | options | {"initializer_range": 0.05, "eos_token_id": EOS}
    text["tie_word_embeddings"] = tied
    build = getattr(transformers, f"Qwen3_5{'Moe' * sparse}ForCausalLM")
    model = build(build.config_class(**deepcopy(text)))
    make_interesting(model)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "A_log" in key:  # A long memory, so that a rejected draft would be felt for long.
                parameter.uniform_(-6, -3)
            elif "conv1d" in key:
                parameter.normal_(0, 0.6)
        if tied:
            model.model.norm.weight.copy_(torch.randn(HIDDEN).sign() - 1)

    folder.mkdir(exist_ok=True)
    tensors = {
        key.replace("model.", "model.language_model.", 1): tensor
        for key, tensor in model.state_dict().items()
        if not tied or key != "lm_head.weight"
    }
    tensors["model.visual.pos_embed.weight"] = torch.zeros(4, 16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {
        "architectures": [f"Qwen3_5{'Moe' * sparse}ForConditionalGeneration"],
        "model_type": name,
        "text_config": text | {"model_type": f"{name}_text", "hidden_act": "silu"},
        "vision_config": _VISION | {"out_hidden_size": HIDDEN},
        "tie_word_embeddings": tied,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_words(folder)
    return folder


def save_routed_in_groups(folder, model_type, **options):
    """DeepSeek-V3 or a GLM: a dense layer, and then experts in groups beside a shared one."""
    torch.manual_seed(0)
    sizes = SIZES | _IN_GROUPS | _OWN[model_type] | {"eos_token_id": EOS} | options
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.05, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    make_interesting(model)
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.1)
        elif name.endswith(("q_b_proj.weight", "kv_a_proj_with_mqa.weight")):
            tensor *= 4  # Attention must care about position.
    model.save_pretrained(folder)
    save_words(folder)
    return folder


def save_qwen3_next(folder):
    options = _QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 32}
    options["rope_parameters"] = {"rope_theta": 1e4, "partial_rotary_factor": 0.25}
    return save_target(folder, "qwen3_next", num_nextn_predict_layers=1, **options)


def add_nextn(folder, head):
    """The published mixtures store a head's experts one by one."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in head.stored_tensors().items():
        stem, _, kind = name.rpartition(".experts.")
        for expert, own in enumerate(tensor if stem else ()):
            parts = {"down_proj": own}
            if kind == "gate_up_proj":
                parts = dict(zip(("gate_proj", "up_proj"), own.chunk(2), strict=True))
            for part, weight in parts.items():
                tensors[f"{stem}.experts.{expert}.{part}.weight"] = weight.clone()
        if not stem:
            tensors[name] = tensor.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
