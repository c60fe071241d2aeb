"""What each publisher of block heads means by its config, in one set of keys.

The file is read as it was published, because vLLM's conversion of it loses the block's size and
layout. docs/heads.md has the conventions, and where each is in its publisher's source.
"""

from typing import Any

from hpu_specdec.drafters.heads.config import MAX_LAYERS, without_nulls
from hpu_specdec.drafters.heads.formats import SPECULATORS_LAYER, Keys, read_rope, section

_DFLASH2 = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
# These are the defaults of each kind of head, under its speculators_model_type,
_SPECULATORS: dict[str, Keys] = {
    "dflash": {},
    "dflash2": _DFLASH2 | {"sliding_window_non_causal": True},
    "dspark": {
        "markov_rank": 256,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}
# or else under its architecture.
_ARCHITECTURES: dict[str, Keys] = {
    "DFlashDraftModel": {"block_size": 16},
    "DFlash2DraftModel": _DFLASH2 | {"block_size": 16},
    "Qwen3DSparkModel": {"sample_from_anchor": True},
    "DSparkDraftModel": {"sample_from_anchor": True},
}

# The keys that are read here, and not by `BlockConfig`.
TRANSLATED_KEYS = (
    "causal|causal_head|use_swa|swa_window_size|dspark_bonus_anchor",
    "projector_type|attention_mode|shift_label|use_confidence_head|confidence_head_alpha",
    "(add_swa_)?attention_sink_bias",
)
# These change the layers in ways that we do not implement, and no tensor need show it.
_UNSUPPORTED = (
    "kv_lora_rank",
    "attention_sink_bias",
    "add_swa_attention_sink_bias",
    "attn_logit_softcapping",
)


def is_block_head(published: Keys) -> bool:
    if kind := published.get("speculators_model_type"):
        return str(kind) in _SPECULATORS
    return _architecture(published) in _ARCHITECTURES


def translate(published: Keys, is_ours: bool) -> Keys:
    """Return the keys that `BlockConfig` reads. `is_ours` tells that we trained the head."""
    if not is_block_head(published):
        key = "speculators_model_type" if "speculators_model_type" in published else "architectures"
        known = ", ".join(_ARCHITECTURES if key == "architectures" else _SPECULATORS)
        raise ValueError(
            f"The drafter's config.json has {published.get(key)!r:.80} in {key}, "
            f"but the methods dflash and dspark take {known}."
        )
    by_speculators = str(published.get("speculators_model_type")) in _SPECULATORS
    keys = _from_speculators(published, is_ours) if by_speculators else _from_authors(published)
    for key in _UNSUPPORTED:
        if keys.get(key):
            raise ValueError(f"hpu-specdec does not support {key} in the drafter's config.json.")
    rope = read_rope(keys)
    # vLLM's tables for these are not those with which the heads were trained.
    if (kind := rope.get("rope_type")) in ("dynamic", "ntk"):
        raise ValueError(f"hpu-specdec does not support a block head's rope_type {kind}.")
    # Whatever model_type says, every trainer builds Qwen3's layer, whose MLP has no biases.
    return keys | {"rope_parameters": rope, "mlp_bias": False}


def _architecture(published: Keys) -> str:
    names = published.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def _from_speculators(published: Keys, is_ours: bool) -> Keys:
    defaults = _SPECULATORS[published["speculators_model_type"]] | {"block_size": 8}
    # The layer's config is made from the target's, and speculators does not read these from it.
    unread = ("is_causal", "final_logit_softcapping", "output_multiplier", "logit_scale")
    layer = _with_layer_types(section(published, SPECULATORS_LAYER))
    keys = defaults | {key: value for key, value in layer.items() if key not in unread}
    keys |= without_nulls(published)
    if not keys.get("aux_hidden_state_layer_ids"):
        raise ValueError("The drafter's config.json lacks aux_hidden_state_layer_ids.")
    if "sample_from_anchor" not in keys and keys["speculators_model_type"] == "dspark":
        # speculators has written this key ever since it could train so, and proposes as many drafts
        # as a block gives. Our trainer once copied a config without the key, and took it for true.
        keys["sample_from_anchor"] = is_ours or _proposed_drafts(keys) == keys["block_size"]
    return keys | {"window_from_anchor": True}


def _proposed_drafts(keys: Keys) -> Any:
    try:
        return keys["speculators_config"]["proposal_methods"][0]["speculative_tokens"]
    except (LookupError, TypeError):
        return None


def _from_authors(published: Keys) -> Keys:
    """z-lab looks for a key under `dflash_config` first. DeepSpec has all at the top level."""
    nested = section(published, "dflash_config")
    keys = _ARCHITECTURES[_architecture(published)] | _with_layer_types(without_nulls(published))
    if keys.get("dspark_bonus_anchor"):  # This is vLLM's name for the other layout.
        keys["sample_from_anchor"] = False
    keys |= nested
    keys |= _from_projector(keys)
    # vLLM's key is `causal`, and JetSpec's is `causal_head`.
    causal = keys.get("is_causal", nested.get("causal", nested.get("causal_head")))
    kinds = keys.get("layer_types") or _each_layer(keys, "full_attention")
    if nested.get("use_swa") and "sliding_attention" not in str(kinds):
        # As in vLLM, this puts a window on every layer without making any causal.
        keys["sliding_window"] = published.get("sliding_window")
        kinds, causal = _each_layer(keys, "sliding_attention"), causal or False
    window = nested.get("swa_window_size", keys.get("sliding_window"))
    return keys | {"is_causal": causal, "layer_types": kinds, "sliding_window": window}


def _from_projector(keys: Keys) -> Keys:
    """SpecForge and ModelOpt keep DFlash's config, and name what they put on top of its layers."""
    for key, known in {
        "projector_type": ("dflash", "dspark"),
        "attention_mode": ("gqa", "mha"),
    }.items():
        if key in keys and str(keys[key]).lower() not in known:
            raise ValueError(
                f"The drafter's config.json has {keys[key]!r:.80} in {key}, "
                f"but hpu-specdec supports only {' and '.join(known)}."
            )
    changes: Keys = {}
    if str(keys.get("projector_type")).lower() == "dspark" and not keys.get("dspark_bonus_anchor"):
        changes["sample_from_anchor"] = keys.get("sample_from_anchor", True)
    # Both train DSpark on the token after each row, and DFlash on its own, whatever this key says.
    is_shifted = (keys | changes).get("sample_from_anchor", False)
    if keys.get("shift_label", is_shifted) != is_shifted:
        raise ValueError(f"The drafter's shift_label must be {is_shifted} for its projector_type.")
    if "use_confidence_head" in keys:
        names = "enable_confidence_head", "confidence_head_with_markov"
        changes |= dict.fromkeys(names, keys["use_confidence_head"])
    elif "enable_confidence_head" not in keys:
        changes["enable_confidence_head"] = "markov_rank" in keys and bool(
            keys.get("confidence_head_alpha")
        )
    return changes


def _each_layer(keys: Keys, kind: str) -> list[str]:
    count = keys.get("num_hidden_layers")  # If it is malformed, `BlockConfig` will say so.
    return [kind] * count if type(count) is int and count <= MAX_LAYERS else []


def _with_layer_types(keys: Keys) -> Keys:
    """Apply the switches that `transformers` has for Qwen's sliding layers."""
    if not str(keys.get("model_type", "qwen3")).startswith("qwen"):
        return keys
    if keys.get("use_sliding_window") is False:
        return keys | {"sliding_window": None}
    first = keys.get("max_window_layers")
    if keys.get("use_sliding_window") and "layer_types" not in keys and type(first) is int:
        full, sliding = _each_layer(keys, "full_attention"), _each_layer(keys, "sliding_attention")
        return keys | {"layer_types": full[:first] + sliding[first:]}
    return keys
