"""The config of an EAGLE or EAGLE-3 head. `checkpoint` restates each publisher's in these keys."""

from collections.abc import Collection
from typing import Literal

from pydantic import Field

from hpu_specdec.drafters.heads.config import AUX_LAYER_IDS, HeadConfig, without_nulls
from hpu_specdec.drafters.heads.formats import Keys

FINAL_NORM = "use_last_layernorm"
# Our trainer writes this key, to say that the others need no translation.
VERSION = "hpu_specdec_config_version"


class EagleConfig(HeadConfig):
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
    keys: Keys, target: Keys, eagle3: bool, tensors: Collection[str] = ()
) -> EagleConfig:
    """Take both models' `config.json`, as vLLM has normalised them, and the tensors' names."""
    if keys.get("kv_lora_rank"):
        raise ValueError("hpu-specdec does not support a drafter with latent attention (MLA).")
    given = EagleConfig.parse(keys | {"eagle3": eagle3})
    depth, reads_aux = target["num_hidden_layers"], eagle3 and given.use_aux_hidden_state
    # Every trainer joins the states in the layers' order, whatever the list's is.
    ids = sorted(given.aux_layer_ids or (2, depth // 2, depth - 3)) if reads_aux else []
    config = given.completed(
        target,
        target_hidden_size=(reads_aux and given.target_hidden_size) or given.hidden_size,
        aux_layer_ids=tuple(ids),
        # The original EAGLE heads and Qwen2's have biases that their configs need not mention.
        fc_bias="fc.bias" in tensors,
        qkv_bias=without_nulls(keys).get("qkv_bias", given.output_bias)
        or "layers.0.self_attn.q_proj.bias" in tensors,
        qk_norm="Qwen3ForCausalLM" in str(keys.get("architectures")),
        norm_before_fc=reads_aux and given.norm_before_fc,
        final_norm=eagle3 and given.final_norm,
        fc_norm=reads_aux and given.fc_norm,
    )
    if len(set(ids)) != len(ids) or not all(0 <= layer <= depth for layer in ids):
        raise ValueError(
            f"The drafter's {AUX_LAYER_IDS} {ids!s:.80} "
            f"must be distinct layers of a target that has {depth}."
        )
    return config
