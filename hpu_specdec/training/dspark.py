"""A DSpark head in training. One pass runs the blocks of many anchors, and nothing is unrolled."""

import random
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config

from hpu_specdec.devices import Device
from hpu_specdec.drafters.dflash.checkpoint import (
    MASK_FILE,
    build_head,
    read_mask_embedding,
    read_shape,
    renamed,
)
from hpu_specdec.drafters.dflash.config import BlockConfig
from hpu_specdec.drafters.eagle.checkpoint import shared_names
from hpu_specdec.drafters.heads.config import published_config
from hpu_specdec.drafters.weights import draft_weights
from hpu_specdec.training.blocks import Blocks, Drafts, draft_blocks
from hpu_specdec.training.config import BLOCK_SETTINGS, TrainConfig
from hpu_specdec.training.dspark_scratch import head_config, mask_token_id, new_head
from hpu_specdec.training.dspark_weights import ScaledLinear, TiedMarkovHead
from hpu_specdec.training.head import Loss, TargetWeights, TrainableHead
from hpu_specdec.training.objective import Distillation
from hpu_specdec.training.samples import MAX_ROWS, MicroBatch, Sample, micro_batches

# Early drafts decide most steps. So of causal blocks, one row in this many anchors so many drafts.
_CAUSAL_BLOCKS = ((4, 1), (4, 2), (8, 4), (16, None))
_WHOLE_BLOCKS = ((4, None),)
_AFTER_A_MISS = 0.5  # A draft's loss is multiplied by this for each wrong draft before it.
_W1, _W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"


class TrainableDSpark(TrainableHead):
    own_settings = BLOCK_SETTINGS
    calibrated = ("fc.", "markov_head.")

    def __init__(
        self, head: Any, config: dict[str, Any], target: TargetWeights, shared: Collection[str]
    ) -> None:
        super().__init__(head, config, target, shared)
        self.num_drafts = head.config.max_drafts
        w1, w2 = (head.get_parameter(name).data for name in (_W1, _W2))
        head.markov_head = TiedMarkovHead(w1, w2, *self.vocabulary()[:2])
        head.fc = ScaledLinear(head.fc.weight.data)

    @classmethod
    def check_settings(cls, config: TrainConfig) -> None:
        if config.draft:
            names = (*BLOCK_SETTINGS, "draft_vocab_size", "head")
            config.refuse(names, f"shapes a new head, but this run starts from {config.draft}")

    @classmethod
    def scratch_config(cls, config: TrainConfig, target: dict[str, Any]) -> dict[str, Any]:
        return head_config(config, target)

    @classmethod
    def from_scratch(
        cls, config: TrainConfig, target: dict[str, Any], weights: TargetWeights
    ) -> Self:
        published = head_config(config, target) | {"mask_token_id": mask_token_id(weights)}
        return cls(new_head(published, target, weights), published, weights, ["embed_tokens"])

    @classmethod
    def from_pretrained(cls, vllm_config: VllmConfig, weights: TargetWeights) -> Self:
        assert vllm_config.speculative_config is not None
        draft, shape = vllm_config.speculative_config.draft_model_config, read_shape(vllm_config)
        vocab_size = vllm_config.model_config.get_vocab_size()
        has_mask = bool(read_mask_embedding(shape, draft.model, draft.revision))
        _refuse_untrainable(shape, has_mask, vocab_size)
        tensors = renamed(dict(draft_weights(vllm_config)))
        shared = shared_names(shape, tensors)
        with set_current_vllm_config(vllm_config):
            head = build_head(shape, tensors, shared, vocab_size, MAX_ROWS)
        return cls(head, published_config(draft), weights, shared)

    @torch.no_grad()
    def calibrate(self, samples: Sequence[Sample]) -> None:
        outputs = torch.cat([s.hidden_states[s.prompt_length :] for s in samples]).float()
        self.head.norm.weight.copy_(outputs.square().mean(0).sqrt())
        inputs = torch.cat([s.aux_hidden_states[s.prompt_length :] for s in samples]).float()
        squares = inputs.square().mean(0).view(len(self.head.config.aux_layer_ids), -1)
        floors = 1e-4 * squares.mean(1, keepdim=True) + 1e-12
        self.head.fc.scales.copy_((squares + floors).rsqrt().flatten())

    def losses(self, samples: Sequence[Sample], device: Device, seed: str) -> Iterator[Loss]:
        chance, longest = random.Random(seed), self.num_drafts
        kinds = _CAUSAL_BLOCKS if all(self.head.config.causal_layers) else _WHOLE_BLOCKS
        for inputs in micro_batches(samples, device):
            length, groups = len(inputs.labels), []
            rows = chance.sample(range(length), length)
            for period, drafts in kinds:
                anchors, rows = rows[: length // period], rows[length // period :]
                on_device = device.upload(torch.tensor(anchors, dtype=torch.int32))
                groups.append(Blocks(on_device, min(drafts or longest, longest)))
            yield self._loss(inputs, groups)

    def _loss(self, inputs: MicroBatch, groups: list[Blocks]) -> Loss:
        target, drafts = Distillation(self, inputs), draft_blocks(self.head, inputs, groups)
        previous = self._previous(inputs, drafts)
        output, logits = self._logits(drafts.hidden_states, previous, target.ids, target.weights)
        loss = target.loss(output, logits, drafts.rows)
        if self.head.confidence_head is not None:
            with torch.no_grad():  # As published, it learns the chance of acceptance in sampling.
                probs = target.target_probs.index_select(0, drafts.rows)
                overlap = torch.minimum(logits.softmax(1), probs).sum(1)
            loss = loss + self._confidence_loss(drafts.hidden_states, previous, overlap)

        guesses = target.ids.index_select(0, logits.argmax(1))
        hits = drafts.real * (guesses == inputs.labels.index_select(0, drafts.rows))
        sizes = [len(anchors) * count for anchors, count in groups]
        weights, counts = [], []
        for (_, count), *own in zip(
            groups, hits.split(sizes), drafts.real.split(sizes), strict=True
        ):
            hit, real = (t.view(-1, count) for t in own)
            misses = (1 - hit).cumsum(1) - (1 - hit)
            weights.append((real * _AFTER_A_MISS**misses).flatten())
            sums = (torch.stack([hit, real]) * (misses == 0)).sum(1)
            counts.append(F.pad(sums, (0, self.num_drafts - count)))
        # Each token of an answer then counts once, however many drafts were run and were right.
        weight, tokens = torch.cat(weights), inputs.mask[-len(inputs.labels) :].sum()
        total = (loss * weight).sum() * tokens / weight.sum().clamp_min(1)
        return Loss(total, *torch.stack(counts).sum(0))

    def _previous(self, inputs: MicroBatch, drafts: Drafts) -> Tensor:  # [T, rank]
        """The Markov head's embedding of the token before each draft."""
        tokens = inputs.tokens[-len(inputs.labels) :].index_select(0, drafts.rows)
        return self.head.markov_head.embed(tokens, self.head.embed_tokens(tokens))

    def _logits(
        self,
        hidden_states: Tensor,  # [T, H]
        previous: Tensor,  # [T, rank]
        ids: Tensor,  # [N] of the tokens to score
        lm_head: Tensor,  # [N, H]
    ) -> tuple[Tensor, Tensor]:  # [T, H], [T, N]
        """The hidden states with what the Markov head adds to them, and the logits."""
        markov = self.head.markov_head
        output = hidden_states + F.linear(previous, markov.projection)
        rest = F.linear(previous, markov.w2.index_select(0, ids))
        return output, F.linear(output, lm_head) + rest

    def _confidence_loss(
        self,
        hidden_states: Tensor,  # [T, H]
        previous: Tensor,  # [T, rank]
        wanted: Tensor,  # [T]
    ) -> Tensor:  # [T]
        """It trains only the confidence head, so that the drafts lose nothing by it."""
        with_markov = self.head.config.confidence_head_with_markov
        inputs = torch.cat([hidden_states, previous], 1) if with_markov else hidden_states
        log_odds = self.head.confidence_head["proj"](inputs.detach()).squeeze(1)
        return F.softplus(log_odds) - wanted * log_odds

    def hits(self, inputs: MicroBatch, drafts: int) -> Tensor:  # [drafts, A]
        anchors = torch.arange(len(inputs.labels), dtype=torch.int32, device=inputs.labels.device)
        blocks = draft_blocks(self.head, inputs, [Blocks(anchors, drafts)])
        by_depth = (t.unflatten(0, (-1, drafts)).unbind(1) for t in blocks)
        (ids, weights, _), found = self.vocabulary(), []
        for own in map(Drafts, *by_depth):
            _, logits = self._logits(own.hidden_states, self._previous(inputs, own), ids, weights)
            guesses = ids.index_select(0, logits.argmax(1))
            is_right = guesses == inputs.labels.index_select(0, own.rows)
            found.append(own.real * is_right + own.real - 1)
        return torch.stack(found)

    @torch.no_grad()
    def tensors(self) -> dict[str, Tensor]:
        head, markov = self.head, self.head.markov_head
        tensors = {
            name: tensor
            for name, tensor in head.named_parameters()
            if name.partition(".")[0] not in ("fc", "markov_head", *self.shared)
        }
        tensors["fc.weight"] = head.fc.folded()
        tensors[_W1] = markov.folded_w1(head.embed_tokens.weight)
        tensors[_W2] = markov.folded_w2(*self.vocabulary()[:2])
        tensors = {name: t.cpu().to(torch.bfloat16, copy=True) for name, t in tensors.items()}
        if head.config.draft_vocab_size < head.config.vocab_size:
            tensors["d2t"] = head.d2t.cpu().long()
        return tensors

    def load(self, tensors: dict[str, Tensor]) -> None:
        super().load(tensors)
        self.head.fc.scales.fill_(1)
        self.head.markov_head.set_tables(tensors[_W1], tensors[_W2], *self.vocabulary()[:2])


def _refuse_untrainable(shape: BlockConfig, has_mask: bool, target_vocab: int) -> None:
    features = {
        "no markov_rank": not shape.markov_rank,
        f"the markov_head_type {shape.markov_head_type}": shape.markov_head_type != "vanilla",
        "a conv_kernel_size": shape.conv_kernel_size,
        "an input_embedding_scale": shape.input_embedding_scale != 1,
        "an output_multiplier": shape.output_multiplier != 1,
        "a final_logit_softcapping": shape.final_logit_softcapping,
        f"a {MASK_FILE}": has_mask,
        "a vocab_size other than its target's": shape.vocab_size != target_vocab,
    }
    for feature in (feature for feature, is_present in features.items() if is_present):
        raise ValueError(f"hpu-specdec cannot train a block head with {feature}.")
