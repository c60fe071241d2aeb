"""The config of a block head (DFlash, DSpark or DFlash 2), checked against its target.

`formats` restates each publisher's `config.json` in the keys that are read here.
"""

from typing import Annotated, Literal

from pydantic import Field

from hpu_specdec.drafters.dflash.formats import TRANSLATED_KEYS, translate
from hpu_specdec.drafters.heads.config import (
    AUX_LAYER_IDS,
    MAX_WIDTH,
    HeadConfig,
    LayerIds,
    Positive,
    StrictConfig,
    refuse_target,
    require,
)
from hpu_specdec.drafters.heads.formats import Keys, check_keys

MAX_BLOCK_SIZE = 64
MAX_CANDIDATES = 128

Size = Annotated[int, Field(ge=0, le=MAX_WIDTH)]  # 0 where the head lacks that part


class BlockConfig(HeadConfig):
    """The block is the anchor, which is the last token sampled, and then mask tokens."""

    qk_norm: Literal[True] = True
    use_aux_hidden_state: Literal[True] = True
    block_size: int = Field(ge=1, le=MAX_BLOCK_SIZE)
    mask_token_id: int = Field(ge=0)
    # With this, each row predicts the token after its own. Without it, each mask predicts itself.
    sample_from_anchor: bool = False
    # Whether a row sees only the rows up to its own. By default it does in sliding layers alone.
    is_causal: bool | None = None
    sliding_window_non_causal: bool = False
    # With this, all rows see the `sliding_window` tokens before the anchor. Without it, a window
    # counts back from each row's own position, and includes that.
    window_from_anchor: bool = False
    input_embedding_scale: Positive = 1.0
    output_multiplier: Positive = 1.0
    final_logit_softcapping: float = Field(default=0.0, ge=0)

    # DSpark
    markov_rank: Size = 0
    markov_head_type: Literal["vanilla", "gated"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False

    # DFlash 2
    conv_kernel_size: Size = 0
    conv_group_size: Size = 0
    selector_rank: Size = 0
    selector_top_k: int = Field(default=0, ge=0, le=MAX_CANDIDATES)

    def layout_keys(self) -> Keys:
        return {"sample_from_anchor": self.sample_from_anchor}

    @property
    def max_drafts(self) -> int:
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    @property
    def causal_layers(self) -> list[bool]:
        if self.is_causal is not None:
            return [self.is_causal] * self.layers
        return [bool(size) and not self.sliding_window_non_causal for size in self.sliding_windows]


class _TargetLayers(StrictConfig):
    aux_hidden_state_layer_ids: LayerIds = ()  # speculators names layers' inputs,
    target_layer_ids: LayerIds = ()  # and the others name their outputs.
    num_target_layers: int | None = None


def read_config(published: Keys, target: Keys, is_ours: bool = False) -> BlockConfig:
    """Take the head's `config.json` as it is on disk, and the target's as vLLM has read it."""
    keys = translate(published, is_ours)
    if not is_ours:  # Else it was trained as we read it, whatever keys it has inherited.
        known = *BlockConfig.known_keys(), *_TargetLayers.known_keys(), *TRANSLATED_KEYS
        check_keys(published, known, target)
    given = BlockConfig.parse(keys)
    config = given.completed(target, qkv_bias=given.output_bias)
    ids = _aux_layer_ids(_TargetLayers.parse(keys), config.layers, target["num_hidden_layers"])
    if given.aux_layer_ids not in ((), ids):  # vLLM would read this key, and no trainer does.
        raise ValueError(f"The drafter's {AUX_LAYER_IDS} must agree with its layers {list(ids)}.")
    _check_parts(config, target["vocab_size"])
    return config.model_copy(update={"aux_layer_ids": ids})


def _aux_layer_ids(given: _TargetLayers, layers: int, depth: int) -> tuple[int, ...]:
    if given.num_target_layers not in (None, depth):
        refuse_target(
            f"its num_target_layers is {given.num_target_layers}, but the target has {depth}"
        )
    if named := given.aux_hidden_state_layer_ids:
        # speculators trains on what vLLM records, which is in the layers' order.
        key, ids = "aux_hidden_state_layer_ids", sorted(named)
    else:
        named = given.target_layer_ids or _evenly_spread(layers, depth)
        key, ids = "target_layer_ids", [layer + 1 for layer in named]
    if ids != sorted(set(ids)) or ids[0] < 0 or ids[-1] > depth:
        raise ValueError(
            f"The drafter's {key} {list(named)!s:.80} "
            f"must be distinct layers, in order, of a target that has {depth}."
        )
    return tuple(ids)


def _evenly_spread(count: int, depth: int) -> tuple[int, ...]:
    """z-lab's default is one layer of the target for each of the head's, from 1 to `depth` - 3."""
    if count == 1:
        return (depth // 2,)
    return tuple(round(1 + index * (depth - 4) / (count - 1)) for index in range(count))


def _check_parts(config: BlockConfig, target_vocab: int) -> None:
    vocab = min(config.vocab_size, target_vocab)
    taps, group = config.conv_kernel_size, config.conv_group_size
    requirements = {
        "block_size must leave room for a draft": config.max_drafts >= 1,
        f"mask_token_id must be below {vocab}, the size of the vocabulary": (
            config.mask_token_id < vocab
        ),
        "layer_types has sliding_attention, which needs a sliding_window and use_sliding_window": (
            bool(config.sliding_window) or "sliding_attention" not in config.layer_types
        ),
        "confidence_head_with_markov needs a markov_rank": not (
            config.enable_confidence_head
            and config.confidence_head_with_markov
            and not config.markov_rank
        ),
        "conv_kernel_size must not exceed its block_size": taps <= config.block_size,
        "conv_group_size must divide its hidden_size": (
            not taps or (group > 0 and config.hidden_size % group == 0)
        ),
        f"selector_top_k must be from 1 to {vocab}, the size of the vocabulary": (
            not config.selector_rank or 1 <= config.selector_top_k <= vocab
        ),
        "selector_rank cannot be combined with a markov_rank or a smaller draft_vocab_size": not (
            config.selector_rank
            and (config.markov_rank or config.draft_vocab_size < config.vocab_size)
        ),
    }
    require(requirements)
