"""What the configs of EAGLE and block heads share. Here a key means what it means to vLLM."""

from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import BaseModel, ConfigDict, Field, Strict, StrictInt, ValidationError

from hpu_specdec.config.jsonfiles import first_error

AUX_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"

MAX_LAYERS = 256
MAX_HEAD_SIZE = 512
MAX_WIDTH = 2**18
MAX_VOCAB = 2**22
MAX_YARN_LEN = 2**22  # vLLM makes a table of all these positions, whatever the context's length.
MAX_VOCAB_PADDING = 4096  # Vocabularies that differ by more are those of different tokenizers.

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
VocabSize = Annotated[int, Field(ge=1, le=MAX_VOCAB)]
Positive = Annotated[float, Field(gt=0)]
One = Annotated[float, Field(ge=1, le=1)]  # for a factor that we do not apply
LayerType = Literal["full_attention", "sliding_attention"]
LayerIds = Annotated[tuple[StrictInt, ...], Strict(False)]


class StrictConfig(BaseModel):
    """Part of a `config.json`. A value of the wrong type is refused, and never converted."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def known_keys(cls) -> list[str]:
        """The keys that it reads."""
        return [str(field.validation_alias or name) for name, field in cls.model_fields.items()]

    @classmethod
    def parse(cls, keys: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(without_nulls(keys))
        except ValidationError as error:
            cause = first_error(error)
        raise ValueError(f"The drafter's config.json cannot be used: {cause}.")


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
    # These count only in a head that is not ours, where `read_rope` turns them into `attn_factor`.
    attention_factor: Positive | None = None
    mscale: float | None = Field(default=None, ge=0)
    mscale_all_dim: float | None = Field(default=None, ge=0)

    @classmethod
    def known_keys(cls) -> list[str]:
        """`get_rope` reads the first of these too. M-RoPE is plain RoPE on text."""
        passed_on = "truncate|alpha|mixed_b"
        return [*super().known_keys(), passed_on, "type|mrope_section|mrope_interleaved"]


class HeadConfig(StrictConfig):
    """An alias is the field's key in `config.json`. A size of 0 stands for an absent key."""

    layers: int = Field(alias="num_hidden_layers", ge=1, le=MAX_LAYERS)
    hidden_size: Width
    target_hidden_size: Width = 0
    mlp_size: Width = Field(alias="intermediate_size")
    hidden_act: Literal["silu"] = "silu"
    num_heads: Width = Field(alias="num_attention_heads")
    num_kv_heads: Width = Field(default=0, alias="num_key_value_heads")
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
    logit_scale: One = 1.0  # vLLM scales a head's logits by this. No trainer that we know of does.

    @property
    def aux_hidden_size(self) -> int:
        return self.target_hidden_size * max(1, len(self.aux_layer_ids))

    @property
    def sliding_windows(self) -> list[int | None]:
        """For each layer, how many tokens a query sees, its own included. None stands for all."""
        kinds = self.layer_types or ("full_attention",) * self.layers
        return [self.sliding_window if kind == "sliding_attention" else None for kind in kinds]

    def layout_keys(self) -> dict[str, Any]:
        """The keys that a trainer must state, since a reader would otherwise have to infer them."""
        return {}

    def completed(self, target: dict[str, Any], **changes: Any) -> Self:
        """Fill in the absent sizes, make the changes, and check the result against the target."""
        sizes = {
            "target_hidden_size": self.target_hidden_size or self.hidden_size,
            "num_kv_heads": self.num_kv_heads or self.num_heads,
            "head_size": self.head_size or self.hidden_size // self.num_heads,
            "draft_vocab_size": self.draft_vocab_size or self.vocab_size,
        }
        config = self.model_copy(update=sizes | changes)
        if (own := config.target_hidden_size) != (size := target["hidden_size"]):
            refuse_target(
                f"it reads hidden states of size {own}, but the target's have size {size}"
            )
        if abs((own := config.vocab_size) - (size := target["vocab_size"])) > MAX_VOCAB_PADDING:
            refuse_target(f"its vocab_size is {own}, but the target's is {size}")
        config._check_sizes()
        return config

    def _check_sizes(self) -> None:
        positions = (self.rope.original_max_position_embeddings or 0) * self.rope.factor
        requirements = {
            "num_attention_heads must be a multiple of its num_key_value_heads": (
                self.num_heads % self.num_kv_heads == 0
            ),
            f"head_dim must be even, and from 2 to {MAX_HEAD_SIZE}": (
                self.head_size in range(2, MAX_HEAD_SIZE + 1, 2)
            ),
            "draft_vocab_size must not exceed its vocab_size": (
                self.draft_vocab_size <= self.vocab_size
            ),
            "layer_types must have one entry for each of its num_hidden_layers": (
                len(self.sliding_windows) == self.layers
            ),
            f"original_max_position_embeddings times its factor must be 1 to {MAX_YARN_LEN}": (
                self.rope.rope_type != "yarn" or 1 <= positions <= MAX_YARN_LEN
            ),
        }
        require(requirements)


def require(requirements: dict[str, bool]) -> None:
    for requirement, holds in requirements.items():
        if not holds:
            raise ValueError(f"The drafter's {requirement}.")


def refuse_target(difference: str) -> NoReturn:
    advice = "Use a head that was trained for this target."
    raise ValueError(f"This head is for another model: {difference}. {advice}")


def without_nulls(keys: dict[str, Any]) -> dict[str, Any]:
    """A null in a config means the same as no key."""
    return {name: value for name, value in keys.items() if value is not None}
