"""An EAGLE or EAGLE-3 head in training. It learns from the target and from its own drafts."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config

from hpu_specdec.devices import Device
from hpu_specdec.drafters.eagle.checkpoint import build_head, read_checkpoint, shared_names
from hpu_specdec.drafters.eagle.model import EagleHead
from hpu_specdec.drafters.weights import draft_weights
from hpu_specdec.training.config import BLOCK_SETTINGS, TrainConfig
from hpu_specdec.training.eagle_scratch import COPY_HEADS, calibrate, head_config, new_head
from hpu_specdec.training.head import Loss, TargetWeights, TrainableHead
from hpu_specdec.training.objective import Distillation
from hpu_specdec.training.samples import MAX_ROWS, MicroBatch, Sample, micro_batches
from hpu_specdec.training.unrolling import Chains

_COPYING_WEIGHT = 0.5


class TrainableEagle(TrainableHead):
    num_drafts = 3
    calibrated = ("fc_norm.",)

    def __init__(
        self,
        head: EagleHead,
        config: dict[str, Any],
        target: TargetWeights,
        shared: Collection[str],
    ) -> None:
        super().__init__(head, config, target, shared)
        self._copy_heads = config.get(COPY_HEADS, 0)
        head.fc_norm.requires_grad_(False)  # `fc` can learn what these would.

    @classmethod
    def check_settings(cls, config: TrainConfig) -> None:
        config.refuse(
            BLOCK_SETTINGS, f"is for the method dspark, but the method is {config.method}"
        )

    @classmethod
    def scratch_config(cls, config: TrainConfig, target: dict[str, Any]) -> dict[str, Any]:
        changes = config.head.as_config()
        return head_config(target, config.draft_vocab_size, str(config.method), **changes)

    @classmethod
    def from_scratch(
        cls, config: TrainConfig, target: dict[str, Any], weights: TargetWeights
    ) -> Self:
        head = new_head(published := cls.scratch_config(config, target), target, weights)
        shared = ["embed_tokens", *([] if head.config.eagle3 else ["lm_head"])]
        return cls(head, published, weights, shared)

    @classmethod
    def from_pretrained(cls, vllm_config: VllmConfig, weights: TargetWeights) -> Self:
        shape, translation, tensors = read_checkpoint(vllm_config, draft_weights(vllm_config))
        shared, vocab_size = shared_names(shape, tensors), vllm_config.model_config.get_vocab_size()
        with set_current_vllm_config(vllm_config):
            head = build_head(shape, tensors, shared, vocab_size, MAX_ROWS)
        return cls(head, translation.explicit(shape.aux_layer_ids), weights, shared)

    def calibrate(self, samples: Sequence[Sample]) -> None:
        calibrate(self.head, samples)

    def losses(self, samples: Sequence[Sample], device: Device, seed: str) -> Iterator[Loss]:
        return map(self._loss, micro_batches(samples, device))

    def _loss(self, inputs: MicroBatch) -> Loss:
        target, chains = Distillation(self, inputs), Chains(self.head, inputs)
        alive = torch.ones_like(inputs.mask[-len(inputs.labels) :])
        losses, right, tried = [], [], []
        for step in range(self.num_drafts):
            output, rows, real = chains.draft()
            logits = F.linear(output, target.weights)
            loss = target.loss(output, logits, rows)
            if self._copy_heads:
                loss = loss + _COPYING_WEIGHT * chains.copying_loss(rows, self._copy_heads)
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

    def tensors(self) -> dict[str, Tensor]:
        tensors = {
            name: tensor.detach().cpu().to(torch.bfloat16, copy=True)
            for name, tensor in self.head.named_parameters()
            if name.partition(".")[0] not in self.shared
        }
        if "lm_head" not in self.shared and self.head.config.eagle3:
            tensors["d2t"] = self.head.d2t.cpu().long()
        return tensors

    def stored_name(self, name: str) -> str:
        shape = self.head.config
        return (
            name.replace("layers.0.", "midlayer.") if shape.eagle3 and shape.layers == 1 else name
        )
