"""The config of an EAGLE or EAGLE-3 head, checked against its target.

Here a key means what it means to vLLM. `formats` translates what other trainers wrote.
"""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, Strict, StrictInt

from hpu_specdec.drafters.heads.config import (
    USE_THE_RIGHT_HEAD,
    HeadConfig,
    One,
    StrictConfig,
    check_hidden_size,
    without_nulls,
)

AUX_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
FINAL_NORM = "use_last_layernorm"
# Our trainer writes this key, to say that the others need no translation.
VERSION = "hpu_specdec_config_version"

MAX_LAYERS = 256
MAX_HEAD_SIZE = 512
MAX_WIDTH = 2**18
MAX_VOCAB = 2**22
MAX_YARN_POSITIONS = 2**22  # vLLM makes a table of them all, whatever the context's length.
MAX_VOCAB_PADDING = 4096  # Vocabularies that differ by more are those of different tokenizers.

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
VocabSize = Annotated[int, Field(ge=1, le=MAX_VOCAB)]
Positive = Annotated[float, Field(gt=0)]
LayerType = Literal["full_attention", "sliding_attention"]
LayerIds = Annotated[tuple[StrictInt, ...], Strict(False)]


class RopeConfig(StrictConfig):
    model_config = ConfigDict(extra="allow")  # vLLM's `get_rope` knows more keys.

    rope_type: Literal["default", "linear", "dynamic", "ntk", "llama3", "yarn"] = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: One = 1.0
    factor: float = Field(default=1.0, gt=0, le=4096)
    original_max_position_embeddings: int | None = Field(default=None, ge=1)
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    extrapolation_factor: One = 1.0
    apply_yarn_scaling: bool = True
    attn_factor: Positive | None = None  # This multiplies YaRN's default scale.
    # These count only in another trainer's head, whose reader turns them into `attn_factor`.
    attention_factor: Positive | None = None
    mscale: float | None = Field(default=None, ge=0)
    mscale_all_dim: float | None = Field(default=None, ge=0)

    @classmethod
    def known_keys(cls) -> list[str]:
        """`get_rope` reads the first of these too. M-RoPE is plain RoPE on text."""
        passed_on = "truncate|alpha|mixed_b"
        return [*super().known_keys(), passed_on, "type|mrope_section|mrope_interleaved"]


class LayersConfig(HeadConfig):
    """What every head with attention layers has. An alias is the field's key in `config.json`."""

    layers: int = Field(alias="num_hidden_layers", ge=1, le=MAX_LAYERS)
    hidden_size: Width
    target_hidden_size: Width = 0
    mlp_size: Width = Field(alias="intermediate_size")
    hidden_act: Literal["silu"] = "silu"
    heads: Width = Field(alias="num_attention_heads")
    kv_heads: Width = Field(default=0, alias="num_key_value_heads")
    head_size: int = Field(default=0, alias="head_dim", ge=2, le=MAX_HEAD_SIZE, multiple_of=2)
    vocab_size: VocabSize
    draft_vocab_size: VocabSize = 0
    eps: Positive = Field(default=1e-6, alias="rms_norm_eps")
    rope: RopeConfig = Field(default=RopeConfig(), alias="rope_parameters")
    sliding_window: int | None = Field(default=None, ge=1, lt=2**31)
    layer_types: Annotated[tuple[LayerType, ...], Strict(False)] = ()
    # There are none where the head reads the target's final state.
    aux_layer_ids: LayerIds = Field(default=(), validation_alias=AUX_LAYER_IDS)
    qkv_bias: bool = False
    output_bias: bool = Field(default=False, alias="attention_bias")
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def aux_hidden_size(self) -> int:
        return self.target_hidden_size * max(1, len(self.aux_layer_ids))

    @property
    def sliding_windows(self) -> list[int | None]:
        """For each layer, how many tokens a query sees, its own included. None stands for all."""
        kinds = self.layer_types or ("full_attention",) * self.layers
        return [self.sliding_window if kind == "sliding_attention" else None for kind in kinds]


class EagleConfig(LayersConfig):
    version: Literal[1] = Field(default=1, validation_alias=VERSION)
    eagle3: bool
    use_aux_hidden_state: bool = True
    fc_bias: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    # These two are ModelOpt's.
    final_norm: bool = Field(default=True, validation_alias=FINAL_NORM)
    use_mtp_layernorm: Literal[False] = False


def read_config(
    draft: dict[str, Any], target: dict[str, Any], eagle3: bool, tensors: Collection[str] = ()
) -> EagleConfig:
    """Take both models' `config.json`, as vLLM has normalised them, and the tensors' names."""
    keys = flattened(draft)
    if keys.get("kv_lora_rank"):
        raise ValueError("hpu-specdec does not support a drafter with latent attention (MLA).")
    given = EagleConfig.parse(keys | {"eagle3": eagle3})

    depth, reads_aux = target["num_hidden_layers"], eagle3 and given.use_aux_hidden_state
    aux_layer_ids = (given.aux_layer_ids or (2, depth // 2, depth - 3)) if reads_aux else ()
    # A size of 0 cannot be given, so it stands for an absent key.
    config = given.model_copy(
        update={
            "target_hidden_size": (reads_aux and given.target_hidden_size) or given.hidden_size,
            "kv_heads": given.kv_heads or given.heads,
            "head_size": given.head_size or given.hidden_size // given.heads,
            "draft_vocab_size": given.draft_vocab_size or given.vocab_size,
            # Every trainer joins the states in the layers' order, whatever the list's is.
            "aux_layer_ids": tuple(sorted(aux_layer_ids)),
            # The original EAGLE heads and Qwen2's have biases that their configs need not mention.
            "fc_bias": "fc.bias" in tensors,
            "qkv_bias": keys.get("qkv_bias", given.output_bias)
            or "layers.0.self_attn.q_proj.bias" in tensors,
            "qk_norm": "Qwen3ForCausalLM" in str(keys.get("architectures")),
            "norm_before_fc": reads_aux and given.norm_before_fc,
            "final_norm": eagle3 and given.final_norm,
            "fc_norm": reads_aux and given.fc_norm,
        }
    )
    check_target(config, target)
    _check_aux_layers(config, depth)
    check_sizes(config)
    return config


def is_signed(published: dict[str, Any]) -> bool:
    """Whether our trainer wrote this `config.json`, which then means just what it says."""
    return any(key.startswith("hpu_specdec_") for key in published)


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Some keys are published under `eagle_config`. One at the top level outranks them."""
    if not isinstance(nested := config.get("eagle_config") or {}, dict):
        raise ValueError("The drafter's config.json must have an object for eagle_config.")
    return without_nulls(nested) | without_nulls(config)


def check_target(config: LayersConfig, target: dict[str, Any]) -> None:
    check_hidden_size(config.target_hidden_size, target["hidden_size"])
    if abs(config.vocab_size - target["vocab_size"]) > MAX_VOCAB_PADDING:
        raise ValueError(
            f"This head is for another model: its vocab_size is {config.vocab_size}, "
            f"but the target's is {target['vocab_size']}. {USE_THE_RIGHT_HEAD}"
        )


def _check_aux_layers(config: EagleConfig, depth: int) -> None:
    ids = config.aux_layer_ids
    if len(set(ids)) != len(ids) or not all(0 <= layer <= depth for layer in ids):
        raise ValueError(
            f"The drafter's {AUX_LAYER_IDS} {list(ids)!s:.80} "
            f"must be distinct layers of a target that has {depth}."
        )


def check_sizes(config: LayersConfig) -> None:
    rope = config.rope
    original = rope.original_max_position_embeddings or 0
    requirements = {
        "num_attention_heads must be a multiple of its num_key_value_heads": (
            config.heads % config.kv_heads == 0
        ),
        f"head_dim must be even, and from 2 to {MAX_HEAD_SIZE}": (
            config.head_size in range(2, MAX_HEAD_SIZE + 1, 2)
        ),
        "draft_vocab_size must not exceed its vocab_size": (
            config.draft_vocab_size <= config.vocab_size
        ),
        "layer_types must have one entry for each of its num_hidden_layers": (
            len(config.sliding_windows) == config.layers
        ),
        f"original_max_position_embeddings times its factor must be 1 to {MAX_YARN_POSITIONS}": (
            rope.rope_type != "yarn" or 1 <= original * rope.factor <= MAX_YARN_POSITIONS
        ),
    }
    for requirement, holds in requirements.items():
        if not holds:
            raise ValueError(f"The drafter's {requirement}.")
