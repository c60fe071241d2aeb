"""A pruned vocabulary, for drafters that would otherwise score every token of the target's."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig

from hpu_specdec.config.settings import settings_of
from hpu_specdec.devices import Device
from hpu_specdec.devices.layers import linear_of
from hpu_specdec.drafters.heads.fp8 import cast_head
from hpu_specdec.drafters.weights import draft_weights
from hpu_specdec.models.quantization.scales import is_fp8, take_weight_scales
from hpu_specdec.models.vocabulary import LMHead, table_of


def vocabulary_tables(weights: Iterable[tuple[str, Tensor]], size: int) -> dict[str, Tensor]:
    """Find a checkpoint's "embedding" and its "head", and keep their first rows: [size, H] each."""
    stored, found = {name: tensor for name, tensor in weights if table_of(name)}, {}
    for name in [name for name in stored if name.endswith(".weight")]:
        rows = stored[name][:size].clone()
        if is_fp8(rows):
            rows = rows.float() * take_weight_scales(name, stored[name], stored)[:size]
        found[str(table_of(name))] = rows
    if "embedding" not in found:
        raise ValueError("The model's checkpoint has no tensor embed_tokens.weight.")
    return {"head": found["embedding"]} | found


def draft_lm_head(config: VllmConfig, model: Any, holder: ModelConfig, device: Device) -> nn.Module:
    """The logits of `model`, whose checkpoint is `holder`'s, for the tokens that may be drafted.

    Those are the lowest ids, since a tokenizer numbers its merges from the most frequent on.
    """
    if (size := settings_of(config).draft_vocab_size) is None:
        return LMHead(model)
    weight = vocabulary_tables(draft_weights(config, holder), size)["head"]
    scale = getattr(getattr(model, "logits_processor", None), "scale", 1.0)
    head = nn.Sequential(linear_of(weight.float() * scale))
    cast_head(config, head)
    device.load_module(head)
    return head
