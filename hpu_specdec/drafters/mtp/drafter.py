"""Drafting with the multi-token prediction (MTP) head that is in the target's own checkpoint."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.utils import (
    configure_quant_config,
    process_weights_after_loading,
)
from vllm.utils.torch_utils import set_default_torch_dtype

from hpu_specdec.devices import Device
from hpu_specdec.drafters.base import DrafterSize, unsupported_tp_size
from hpu_specdec.drafters.heads.autoregressive import HeadDrafter
from hpu_specdec.drafters.heads.fp8 import take_kv_scales
from hpu_specdec.drafters.mtp.families import HEADS
from hpu_specdec.drafters.mtp.model import MTPHead
from hpu_specdec.drafters.vocabulary import draft_lm_head
from hpu_specdec.drafters.weights import (
    draft_config,
    draft_quant_config,
    draft_weights,
    is_targets_checkpoint,
)
from hpu_specdec.models.attention.latent import absorb_weights
from hpu_specdec.models.loading.weights import CheckedLoader
from hpu_specdec.models.portable import make_portable
from hpu_specdec.models.quantization.scales import CacheScales
from hpu_specdec.models.vocabulary import input_embedding
from hpu_specdec.ops.fp8 import FP8


class MTPDrafter(HeadDrafter):
    def __init__(self, config: VllmConfig, target: Any, device: Device) -> None:
        super().__init__(config, target, device)
        head = _load(config, target)
        absorb_weights(head, self.aux_dtype)
        make_portable(head, config)
        device.load_module(head)
        # As in vLLM, any copies of these two in the head's part of the checkpoint are not read.
        head.embed_tokens = input_embedding(target)
        head.lm_head = draft_lm_head(config, target, config.model_config, device)
        self.set_head(head)

    @classmethod
    def unsupported(cls, config: VllmConfig) -> Iterator[str]:
        text = config.model_config.hf_text_config
        if text.model_type not in HEADS:
            yield f"the method mtp for the model type {text.model_type}, only {', '.join(HEADS)}"
        # vLLM also turns the method `draft_model` into `mtp` if the draft model has such a head.
        if not is_targets_checkpoint(config):
            yield "a draft model that has an MTP head of its own, or another checkpoint's head"
        if getattr(text, "llama_4_scaling", None):
            yield "an MTP head with llama_4_scaling"
        yield from unsupported_tp_size(config)

    @classmethod
    def estimate_size(cls, config: VllmConfig) -> DrafterSize:
        """It is one more layer of the target, whose `lm_head` it shares."""
        model, size = config.model_config, config.model_config.get_hidden_size()
        text, kv_heads, head_size = model.hf_text_config, 1, model.get_head_size()
        if model.use_mla:
            own = text.qk_nope_head_dim + text.v_head_dim
            attention = text.num_attention_heads * (
                size * text.v_head_dim + text.kv_lora_rank * own
            )
        else:
            kv_heads = model.get_total_num_kv_heads()
            attention = 2 * size * (text.num_attention_heads + kv_heads) * head_size
        experts = model.get_num_experts() * getattr(text, "moe_intermediate_size", 0)
        parameters = attention + size * (2 * size + 3 * (experts or text.intermediate_size))
        return DrafterSize(parameters, ((kv_heads, head_size * (1 if model.use_mla else 2)),))


def _load(config: VllmConfig, target: Any) -> MTPHead:
    """It is built of vLLM's layers, which shard and quantise themselves as the target's do."""
    text = config.model_config.hf_text_config
    head_class = HEADS[text.model_type]
    stored = draft_weights(config, config.model_config)
    weights = [(name, tensor) for name, tensor in stored if head_class.reads(name, text)]
    if not weights:
        names = f"{head_class.layer_name(text)}.*"
        raise ValueError(f"The checkpoint has no MTP head: none of its tensors is named {names}.")
    own = draft_config(config)
    own.quant_config = quant_config = draft_quant_config(config)
    if quant_config is not None:
        configure_quant_config(quant_config, type(target))
        if quant_config.is_stored and all(tensor.dtype != FP8 for _, tensor in weights):
            own.quant_config = None  # Many FP8 checkpoints leave their head as it was.
    with set_default_torch_dtype(config.model_config.dtype):  # type: ignore[arg-type]
        head, load_weights = head_class.build(own)

    # A fused parameter counts as loaded if any part of it is, so look for what is still unset.
    head.requires_grad_(False)
    plain = {name: each for name, each in head.named_parameters() if each.dtype != FP8}
    for parameter in plain.values():
        parameter.fill_(torch.nan)
    cache_scales = CacheScales()
    CheckedLoader(load_weights, own, cache_scales)(weights)
    layers = [head_class.layer_name(text)]
    head.kv_scales = take_kv_scales(cache_scales, layers, config.model_config.use_mla)
    for name, parameter in plain.items():
        if not parameter.isfinite().all():
            raise ValueError(f"The MTP head's {name} is missing in part, or is not finite.")
    process_weights_after_loading(head, config.model_config, torch.device("cpu"))
    return head
