"""What all publishers of heads have in common: harmless keys, and the spellings of RoPE."""

from collections.abc import Iterable
from typing import Any

from transformers import GenerationConfig, PretrainedConfig
from vllm.model_executor.layers.rotary_embedding.common import yarn_get_mscale

from hpu_specdec.drafters.heads.config import RopeConfig, without_nulls
from hpu_specdec.models.loading.unused import in_any_section, key_paths, refuse_unused

Keys = dict[str, Any]

SPECULATORS_LAYER = "transformer_layer_config"
_SECTIONS = (
    *(SPECULATORS_LAYER, "eagle_config", "dflash_config"),
    *("rope_scaling", "rope_parameters", "sliding_attention", "full_attention"),
)
_HARMLESS = (
    # `transformers` saves these with any model. Before version 5 it saved more.
    *PretrainedConfig().to_dict(),
    *GenerationConfig().to_dict(),
    "_.*|auto_map|torch_dtype|torchscript|use_bfloat16|tf_legacy_loss|pruned_heads|tokenizer_class",
    "is_decoder|add_cross_attention|cross_attention_hidden_size|tie_encoder_decoder|prefix",
    "finetuning_task|task_specific_params|has_no_defaults_at_init|tie_word_embeddings",
    # These tell where a head came from, and what it is for.
    "(.*_)?version|.*name_or_path|speculators_config|speculators_model_type|hpu_specdec_.*",
    "target_model_type|modal_type|inference_type|vision_config|.*_token_(id|index)",
    # Only training reads these.
    "initializer_range|.*_dropout|.*_pdrop|pretraining_tp|embed_requires_grad|ttt_length",
    "(num|max)_anchors|loss_decay_gamma|step_loss_decay",
    # Published configs describe a whole Llama or Qwen, even for a head that has only some of one.
    "(hidden|intermediate|vocab)_size|num_(hidden_layers|attention_heads|key_value_heads)|head_dim",
    "hidden_act|rms_norm_eps|(attention|mlp)_bias|max_position_embeddings|position_embedding_type",
    "rope_theta|(use_)?sliding_window|max_window_layers|decoder_sparse_step|use_mrope",
    # The format has its own check.
    "quantization_config|compression_config",
)


def check_keys(published: Keys, known: Iterable[str], target: Keys) -> None:
    """Refuse a key of a head's `config.json` that fits no pattern of `known`, and may matter.

    Trainers start from a copy of the target's config, and their layers ignore the rest of it.
    """
    copied = dict(key_paths(target | {"rope_scaling": target.get("rope_parameters")}, _SECTIONS))
    refuse_unused(
        (
            path
            for path, value in key_paths(published, _SECTIONS)
            if value is not None and path.removeprefix(f"{SPECULATORS_LAYER}.") not in copied
        ),
        in_any_section([*known, *RopeConfig.known_keys(), *_HARMLESS]),
        "hpu-specdec does not support {name} in the drafter's config.json. "
        "If the head drafts the same without it, delete it.",
    )


def section(keys: Keys, name: str) -> Keys:
    """Return a copy of the keys that are nested under `name`, if there are any."""
    if not isinstance(nested := keys.get(name) or {}, dict):
        raise ValueError(f"The drafter's config.json must have an object for {name}.")
    return without_nulls(nested)


def read_rope(keys: Keys, as_transformers: bool = True) -> Keys:
    """Return `rope_parameters` from the old spelling of `transformers`, or from its new one."""
    rope = section(keys, "rope_scaling") or section(keys, "rope_parameters")
    # speculators applies the RoPE settings of its sliding layers to all layers.
    rope = section(rope, "sliding_attention") or rope
    defaults = {key: keys.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = defaults | {"rope_type": rope.pop("type", None)} | rope
    rope |= {"mrope_section": None, "mrope_interleaved": None}  # M-RoPE is plain RoPE on text.
    if rope["rope_type"] in ("yarn", "llama3"):
        rope.setdefault("original_max_position_embeddings", keys.get("max_position_embeddings"))
    given = RopeConfig.parse(rope)
    if as_transformers and given.rope_type == "yarn":
        # `transformers` and SpecForge put this scale in the place of YaRN's default.
        scale, default = given.attention_factor, yarn_get_mscale(given.factor)
        if not scale and given.mscale and given.mscale_all_dim:
            scale = (1 + (default - 1) * given.mscale) / (1 + (default - 1) * given.mscale_all_dim)
        if scale:
            rope["attn_factor"] = scale / default
    return without_nulls(rope)
