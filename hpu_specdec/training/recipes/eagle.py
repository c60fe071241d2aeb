"""An EAGLE or EAGLE-3 head in training. It learns from the target and from its own drafts."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config

from hpu_specdec.devices import Device
from hpu_specdec.drafters.eagle.checkpoint import EagleCheckpoint
from hpu_specdec.drafters.eagle.config import VERSION, read_config
from hpu_specdec.drafters.eagle.model import EagleHead
from hpu_specdec.drafters.weights import draft_weights
from hpu_specdec.ops.layers import rms_norm
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data.samples import MAX_ROWS, MicroBatch, Sample, micro_batches
from hpu_specdec.training.recipes import base
from hpu_specdec.training.recipes.attention import Chains
from hpu_specdec.training.recipes.base import Loss, TargetWeights, TrainableHead
from hpu_specdec.training.recipes.objective import Distillation

_COPY_HEADS = "hpu_specdec_copy_heads"  # in a config: KV heads that are taught to find repeats
_COPYING_WEIGHT = 0.5
_COMMON_DIRECTIONS = 8  # of an embedding, which say what kind of token it is and not which


class TrainableEagle(TrainableHead):
    num_drafts = 3
    calibrated = ("fc_norm.",)

    def __init__(
        self, head: Any, config: dict[str, Any], target: TargetWeights, shared: Collection[str]
    ) -> None:
        super().__init__(head, config, target, shared)
        self._publishes_d2t = head.config.eagle3 and "lm_head" not in shared
        head.fc_norm.requires_grad_(False)  # `fc` can learn what these would.

    @classmethod
    def scratch_config(cls, config: TrainConfig, target: dict[str, Any]) -> dict[str, Any]:
        """It has one layer of the target's size."""
        keys = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            **base.layer_config(target, config.head.as_config()),
            "tie_word_embeddings": False,
            "dtype": "bfloat16",
            VERSION: 1,
        }
        if config.method == "eagle":
            return keys
        aux_layer_ids = base.training_aux_layer_ids(target["num_hidden_layers"])
        return keys | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": min(config.draft_vocab_size, target["vocab_size"]),
            "eagle_aux_hidden_state_layer_ids": aux_layer_ids,
            "num_aux_hidden_states": len(aux_layer_ids),
            "fc_norm": True,  # The layers' states differ in size by orders of magnitude.
            _COPY_HEADS: min(2, keys.get("num_key_value_heads", 3) - 1),
        }

    @classmethod
    def from_scratch(
        cls, config: TrainConfig, target: dict[str, Any], weights: TargetWeights
    ) -> Self:
        head = _new_head(published := cls.scratch_config(config, target), target, weights)
        shared = ["embed_tokens", *([] if head.config.eagle3 else ["lm_head"])]
        return cls(head, published, weights, shared)

    @classmethod
    def from_pretrained(cls, vllm_config: VllmConfig, weights: TargetWeights) -> Self:
        checkpoint = EagleCheckpoint(vllm_config, draft_weights(vllm_config))
        with set_current_vllm_config(vllm_config):
            head = checkpoint.build(MAX_ROWS)
        return cls(head, checkpoint.explicit_config(), weights, checkpoint.shared)

    def calibrate(self, inputs: Tensor, outputs: Tensor) -> None:  # [T, F], [T, H]
        if not (head := self.head).config.eagle3:
            return
        head.norm.weight.data.copy_(outputs.square().mean(0).sqrt())
        for norm, layer in zip(head.fc_norm, inputs.chunk(len(head.fc_norm), 1), strict=True):
            normed = rms_norm(layer, torch.ones(()), head.config.eps)
            norm.weight.copy_((normed.square().mean(0) + 1e-4).rsqrt())

    def losses(self, samples: Sequence[Sample], device: Device, seed: str) -> Iterator[Loss]:
        return map(self._loss, micro_batches(samples, device))

    def _loss(self, inputs: MicroBatch) -> Loss:
        target, chains = Distillation(self, inputs), Chains(self.head, inputs)
        alive = torch.ones_like(inputs.mask[inputs.context :])
        losses, right, tried = [], [], []
        for step in range(self.num_drafts):
            output, rows, real = chains.draft()
            logits = F.linear(output, target.weights)
            loss = target.loss(output, logits, rows)
            if copy_heads := self.config.get(_COPY_HEADS):
                loss = loss + _COPYING_WEIGHT * chains.copying_loss(rows, copy_heads)
            losses.append((loss * real).sum())

            tried.append((alive * real).sum())
            drafts = target.ids.index_select(0, logits.argmax(1))
            alive = alive * real * (drafts == inputs.labels.index_select(0, rows))
            right.append(alive.sum())
            if step + 1 < self.num_drafts:
                # Half of the chains go on: those that serving would go on with, spread evenly.
                order = 4 * alive + 2 * real + (rows * 7 % 16) / 16
                chosen = order.topk(len(rows) // 2).indices
                chains.keep(chosen)
                alive = alive.index_select(0, chosen)
        return Loss(torch.stack(losses).sum(), torch.stack(right), torch.stack(tried))

    def hits(self, inputs: MicroBatch, drafts: int) -> Tensor:  # [drafts, A]
        chains, (ids, weights, _), found = Chains(self.head, inputs), self.vocabulary(), []
        for _ in range(drafts):
            output, rows, real = chains.draft()
            guesses = ids.index_select(0, F.linear(output, weights).argmax(1))
            found.append(real * (guesses == inputs.labels.index_select(0, rows)) + real - 1)
        return torch.stack(found)

    def export(self, tensors: dict[str, Tensor], folder: Path, **metadata: Any) -> None:
        if self.head.config.eagle3 and self.head.config.layers == 1:
            tensors = {name.replace("layers.0.", "midlayer."): t for name, t in tensors.items()}
        super().export(tensors, folder, **metadata)


@torch.no_grad()
def _new_head(config: dict[str, Any], target: dict[str, Any], weights: TargetWeights) -> EagleHead:
    """It starts with the weights that would take it longest to learn."""
    shape = read_config(config, target, eagle3="draft_vocab_size" in config)
    with base.on_the_host():
        head: Any = EagleHead(shape, MAX_ROWS)
    head.lm_head.weight.copy_(weights["head"][: shape.draft_vocab_size])

    # A token reaches the head's state only through attention, so a row should attend to itself.
    attention, copiers = head.layers[0].self_attn, config.get(_COPY_HEADS, 0)
    queries = attention.q_proj.weight.unflatten(0, (shape.num_kv_heads, -1, shape.head_size))
    alike = 2 * attention.k_proj.weight.unflatten(0, (shape.num_kv_heads, 1, shape.head_size))
    queries[copiers:], queries[:copiers, 1:] = alike[copiers:], alike[:copiers]
    _pass_tokens_on(attention, weights["embedding"][:16384].float(), shape.head_size, copiers)
    return head


def _pass_tokens_on(attention: Any, embedding: Tensor, head_size: int, copiers: int) -> None:
    """Have each copying head add to the state the embedding [V, H] of the token that it sees."""
    size = embedding.shape[1]
    if not 0 < copiers * head_size <= size - _COMMON_DIRECTIONS - 1:
        return
    normed = rms_norm(embedding, torch.ones(size), 1e-6)
    mean = torch.nn.functional.normalize(normed.mean(0, keepdim=True))
    normed = normed - normed @ mean.T @ mean
    variances, directions = torch.linalg.eigh(normed.T @ normed / len(normed))
    group = attention.o_proj.in_features // attention.v_proj.out_features
    for index in range(copiers):
        chosen = size - 1 - _COMMON_DIRECTIONS - index - copiers * torch.arange(head_size)
        values = attention.v_proj.weight.narrow(0, index * head_size, head_size).zero_()
        values[:, :size] = 0.6 * (directions[:, chosen] / (variances[chosen] + 1e-6).sqrt()).T
        outputs = attention.o_proj.weight.narrow(1, index * group * head_size, head_size)
        outputs.copy_(2 * directions[:, chosen])
