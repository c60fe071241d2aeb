"""Loading an EAGLE or EAGLE-3 checkpoint as it was published."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from hpu_specdec.devices import Device
from hpu_specdec.drafters.eagle_config import EagleConfig, read_config
from hpu_specdec.drafters.eagle_head import EagleHead
from hpu_specdec.parallel import Gathered, keep_inputs, keep_outputs

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
# Training state, and what some trainers save beside the head although it never runs.
_UNUSED = ("t2d", "mask_hidden", "rotary_emb.inv_freq", "hidden_norm.weight", "verifier_")


class _TargetHead(nn.Module):
    def __init__(self, target: Any) -> None:
        super().__init__()
        self.lm_head = target.lm_head
        self.logits_processor = target.logits_processor

    def forward(self, final: Tensor) -> Tensor:  # [T, H] -> [T, V]
        return self.logits_processor(self.lm_head, final)


def load_head(config: VllmConfig, target: Any, device: Device) -> EagleHead:
    """Build the head on the device. An embedding or `lm_head` that it lacks is the target's."""
    speculation, model = config.speculative_config, config.model_config
    assert speculation is not None
    tensors = _read_tensors(config)
    shape = read_config(
        speculation.draft_model_config.hf_config.to_dict(),
        model.hf_text_config.to_dict(),
        eagle3=speculation.method == "eagle3",
        tensors=tensors,
    )
    with torch.device("meta"):
        head = EagleHead(shape, model.max_model_len)

    shared = _shared_modules(shape, tensors, target)
    for name in shared:
        delattr(head, name)
    if shape.draft_vocab_size == shape.vocab_size:
        tensors.setdefault("d2t", torch.zeros(shape.vocab_size, dtype=torch.int32))
    _check(tensors, head.state_dict())
    tensors["d2t"] = _offsets(tensors["d2t"], shape, model.get_vocab_size())
    if "lm_head" in shared:  # It scores the target's vocabulary, however that is padded.
        head.d2t = tensors["d2t"] = torch.zeros(model.get_vocab_size(), dtype=torch.int32)

    # Cloned, or the weights would stay mapped from a file that someone may replace.
    head.load_state_dict({name: tensors[name].clone() for name in head.state_dict()}, assign=True)
    if speculation.draft_parallel_config.tensor_parallel_size > 1:
        _shard(head)
    device.adopt(head.to(model.dtype))
    for name, module in shared.items():
        setattr(head, name, module)
    return head


def _shard(head: Any) -> None:
    """Keep this rank's share of the heads, the MLP and the vocabulary."""
    rank, ranks, shape = get_tp_group().rank_in_group, get_tp_group().world_size, head.config
    kv_parts = min(ranks, shape.kv_heads)  # With fewer than there are ranks, neighbours share one.
    if shape.heads % ranks or shape.kv_heads % kv_parts or ranks % kv_parts:
        raise ValueError(
            f"The drafter's {shape.heads} query and {shape.kv_heads} key heads do not divide "
            f"among {ranks} ranks; set draft_tensor_parallel_size to 1."
        )
    for layer in head.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for projection in (attention.q_proj, mlp.gate_proj, mlp.up_proj):
            keep_outputs(projection, rank, ranks)
        for projection in (attention.k_proj, attention.v_proj):
            keep_outputs(projection, rank * kv_parts // ranks, kv_parts)
        attention.o_proj = keep_inputs(attention.o_proj, rank, ranks)
        mlp.down_proj = keep_inputs(mlp.down_proj, rank, ranks)
    if hasattr(head, "lm_head") and shape.draft_vocab_size % ranks == 0:
        head.lm_head = Gathered(keep_outputs(head.lm_head, rank, ranks))
    head.config = replace(shape, heads=shape.heads // ranks, kv_heads=shape.kv_heads // kv_parts)


def _read_tensors(config: VllmConfig) -> dict[str, Tensor]:
    assert config.speculative_config is not None
    speculation = config.speculative_config
    # The target's load format says nothing of how the head is stored.
    load = speculation.draft_load_config or replace(
        config.load_config, load_format="hf", model_loader_extra_config={}
    )
    weights = DefaultModelLoader(load).get_all_weights(speculation.draft_model_config, nn.Module())
    return {
        name.removeprefix("model.").replace("midlayer.", "layers.0."): tensor
        for name, tensor in weights
    }


def _shared_modules(
    shape: EagleConfig, tensors: dict[str, Tensor], target: Any
) -> dict[str, nn.Module]:
    shared: dict[str, nn.Module] = {}
    if shape.hidden_size == shape.target_hidden_size:
        if _EMBEDDING not in tensors:
            shared["embed_tokens"] = target.model.embed_tokens
        if _HEAD not in tensors and shape.draft_vocab_size == shape.vocab_size:
            shared["lm_head"] = _TargetHead(target)
    return shared


def _check(found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name, wanted in expected.items():
        if name not in found:
            raise ValueError(f"The drafter's checkpoint lacks the tensor {name}.")
        if found[name].shape != wanted.shape:
            raise ValueError(
                f"The drafter's tensor {name} has shape {list(found[name].shape)}, "
                f"but its config calls for {list(wanted.shape)}."
            )
        if not found[name].isfinite().all():
            raise ValueError(f"The drafter's tensor {name} holds values that are not finite.")
    for name in found.keys() - expected.keys():
        # Dropping a tensor would leave the text right and the drafts quietly useless.
        if not any(part in name for part in _UNUSED):
            raise ValueError(
                f"The drafter's checkpoint has a tensor {name} that its method and config "
                "have no place for."
            )


def _offsets(d2t: Tensor, shape: EagleConfig, target_vocab: int) -> Tensor:  # [draft vocabulary]
    own = torch.arange(len(d2t))
    ids = own + d2t.long()
    if ids.min() < 0 or ids.max() >= shape.vocab_size:
        raise ValueError(
            f"The drafter's tensor d2t points outside its vocabulary of {shape.vocab_size}."
        )
    # The head's vocabulary may be padded further than the target's.
    return (ids.clamp_max(target_vocab - 1) - own).int()
