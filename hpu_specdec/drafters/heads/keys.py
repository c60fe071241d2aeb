"""The keys that any head's `config.json` may have, beside those that its method reads."""

from collections.abc import Iterable
from typing import Any

from transformers import GenerationConfig, PretrainedConfig

from hpu_specdec.models.loading.unused import in_any_section, key_paths, refuse_unused

_LAYER = "transformer_layer_config"
_SECTIONS = (
    *(_LAYER, "eagle_config", "dflash_config"),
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


def check_keys(published: dict[str, Any], known: Iterable[str], target: dict[str, Any]) -> None:
    """Refuse a key of a head's `config.json` that fits no pattern of `known`, and may matter.

    Trainers start from a copy of the target's config, and their layers ignore the rest of it.
    """
    copied = dict(key_paths(target | {"rope_scaling": target.get("rope_parameters")}, _SECTIONS))
    refuse_unused(
        (
            path
            for path, value in key_paths(published, _SECTIONS)
            if value is not None and path.removeprefix(f"{_LAYER}.") not in copied
        ),
        in_any_section([*known, *_HARMLESS]),
        "hpu-specdec does not support {name} in the drafter's config.json. "
        "If the head drafts the same without it, delete it.",
    )
