"""The shape of an EAGLE or EAGLE-3 head, read from a checkpoint's config."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class EagleConfig:
    eagle3: bool
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    draft_vocab_size: int
    eps: float
    max_positions: int
    rope: dict[str, Any] | None
    taps: tuple[int, ...]  # none where the head reads the target's final state
    target_hidden_size: int
    fc_bias: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool

    @property
    def feature_size(self) -> int:
        return self.target_hidden_size * max(1, len(self.taps))


def read_config(
    draft: dict[str, Any], target: dict[str, Any], eagle3: bool, tensors: Collection[str] = ()
) -> EagleConfig:
    """Take both models' `config.json`, as vLLM has normalised them, and the tensors' names."""
    # Some keys are published at the top level and some under `eagle_config`.
    keys = {name: value for name, value in draft.items() if value is not None}
    keys = (keys.get("eagle_config") or {}) | keys
    hidden_size, heads = keys["hidden_size"], keys["num_attention_heads"]
    if keys.get("hidden_act", "silu") != "silu":
        raise ValueError(f"The drafter's hidden_act must be silu, not {keys['hidden_act']}.")
    if keys.get("kv_lora_rank"):
        raise ValueError("hpu-specdec does not support a drafter with latent attention (MLA).")

    taps = _taps(keys, target) if eagle3 and keys.get("use_aux_hidden_state", True) else ()
    expected = keys.get("target_hidden_size", hidden_size) if taps else hidden_size
    if expected != target["hidden_size"]:
        raise ValueError(
            f"The drafter reads hidden states of size {expected}, "
            f"but the target's have size {target['hidden_size']}."
        )
    bias = keys.get("attention_bias", False)
    return EagleConfig(
        eagle3=eagle3,
        layers=keys["num_hidden_layers"],
        hidden_size=hidden_size,
        mlp_size=keys["intermediate_size"],
        heads=heads,
        kv_heads=keys.get("num_key_value_heads", heads),
        head_size=keys.get("head_dim", hidden_size // heads),
        vocab_size=keys["vocab_size"],
        draft_vocab_size=keys.get("draft_vocab_size", keys["vocab_size"]),
        eps=keys["rms_norm_eps"],
        max_positions=keys.get("max_position_embeddings", 8192),
        rope=keys.get("rope_parameters"),
        taps=taps,
        target_hidden_size=expected,
        # The original EAGLE heads and Qwen2's have biases that their configs need not mention.
        fc_bias="fc.bias" in tensors,
        qkv_bias=keys.get("qkv_bias", bias) or "layers.0.self_attn.q_proj.bias" in tensors,
        output_bias=bias,
        mlp_bias=keys.get("mlp_bias", False),
        qk_norm=any("Qwen3ForCausalLM" in name for name in keys.get("architectures", ())),
        norm_before_residual=keys.get("norm_before_residual", False),
        norm_before_fc=bool(taps) and keys.get("norm_before_fc", False),
        fc_norm=bool(taps) and keys.get("fc_norm", False),
        norm_output=keys.get("norm_output", False),
    )


def _taps(keys: dict[str, Any], target: dict[str, Any]) -> tuple[int, ...]:
    depth = target["num_hidden_layers"]
    taps = keys.get("eagle_aux_hidden_state_layer_ids") or (2, depth // 2, depth - 3)
    if len(set(taps)) != len(taps) or not all(0 <= tap <= depth for tap in taps):
        raise ValueError(
            f"The drafter's eagle_aux_hidden_state_layer_ids {list(taps)} "
            f"must be distinct layers of a target that has {depth}."
        )
    return tuple(sorted(taps))
