"""A DSpark head in training. One pass runs the blocks of many anchors, and nothing is unrolled."""

import random
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config

from hpu_specdec.config.limits import cdiv
from hpu_specdec.devices import Device
from hpu_specdec.drafters.dflash.checkpoint import MASK_FILE, BlockCheckpoint
from hpu_specdec.drafters.dflash.config import BlockConfig, read_config
from hpu_specdec.drafters.dflash.model import BlockHead
from hpu_specdec.drafters.weights import draft_weights
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data.samples import MAX_ROWS, MicroBatch, Sample, micro_batches
from hpu_specdec.training.recipes import base
from hpu_specdec.training.recipes.attention import Drafts, draft_blocks
from hpu_specdec.training.recipes.base import Loss, TargetWeights, TrainableHead
from hpu_specdec.training.recipes.dspark_weights import ScaledLinear, TiedMarkovHead
from hpu_specdec.training.recipes.objective import Distillation

# Early drafts decide most steps. So of causal blocks, one row in this many anchors so many drafts.
_CAUSAL_BLOCKS = ((4, 1), (4, 2), (8, 4), (16, None))
_WHOLE_BLOCKS = ((4, None),)
_AFTER_A_MISS = 0.5  # A draft's loss is multiplied by this for each wrong draft before it.
_W1, _W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_JUDGED_BLOCKS = 64  # at a time, since attention's memory grows with the square of their rows

_MAX_MARKOV_RANK = 256  # as published
_FREQUENCIES = 10  # RoPE's highest, which tell near positions apart
_SHARPNESS = 1.7  # of queries and of keys, whose norms would otherwise keep attention diffuse
_BIAS = 5.0  # It outweighs what the projections add at first.


class TrainableDSpark(TrainableHead):
    calibrated = ("fc.", "markov_head.")

    def __init__(
        self, head: Any, config: dict[str, Any], target: TargetWeights, shared: Collection[str]
    ) -> None:
        super().__init__(head, config, target, shared)
        self.num_drafts = head.config.max_drafts
        w1, w2 = (head.get_parameter(name).data for name in (_W1, _W2))
        head.markov_head = TiedMarkovHead(w1, w2, *self.vocabulary()[:2])
        head.fc = ScaledLinear(head.fc.weight.data)
        self._publishes_d2t = head.config.draft_vocab_size < head.config.vocab_size
        # Our server drops a confidence head. One that a head came with is passed on as it is.
        if head.confidence_head is not None:
            head.confidence_head.requires_grad_(False)

    @classmethod
    def scratch_config(cls, config: TrainConfig, target: dict[str, Any]) -> dict[str, Any]:
        """Its layers have the target's attention, and half its MLP.

        In speculators' layout, stock vLLM would ignore `sample_from_anchor` and read wrong rows.
        """
        layers, drafts = config.draft_layers, config.draft_block_size
        sizes = base.layer_config(target, config.head.as_config())
        if config.head.intermediate_size is None:
            sizes["intermediate_size"] = cdiv(sizes["intermediate_size"], 2)
        sizes.setdefault("num_key_value_heads", sizes["num_attention_heads"])
        sizes.setdefault("head_dim", sizes["hidden_size"] // sizes["num_attention_heads"])
        aux_layer_ids = base.training_aux_layer_ids(target["num_hidden_layers"])
        return {
            "architectures": ["Qwen3DSparkModel"],
            "model_type": "qwen3",
            "num_hidden_layers": layers,
            **sizes,
            "attention_bias": True,
            # These layers are causal within a block, so training can cut most blocks short. The
            # window keeps a long context to the distances that training has seen.
            "layer_types": ["sliding_attention"] * layers,
            "use_sliding_window": True,
            "sliding_window": MAX_ROWS,
            "num_target_layers": target["num_hidden_layers"],
            # These name layers' outputs. Only in this place do they give vLLM the size of `fc`.
            "dflash_config": {"target_layer_ids": [layer - 1 for layer in aux_layer_ids]},
            "block_size": drafts,
            "sample_from_anchor": True,
            "draft_vocab_size": min(config.draft_vocab_size, target["vocab_size"]),
            "markov_rank": min(target["hidden_size"] // 4, _MAX_MARKOV_RANK),
            "markov_head_type": "vanilla",
            "enable_confidence_head": False,
            "tie_word_embeddings": False,
            "dtype": "bfloat16",
        }

    @classmethod
    def from_scratch(
        cls, config: TrainConfig, target: dict[str, Any], weights: TargetWeights
    ) -> Self:
        # The last token is among the rarest. Rows that only pad the vocabulary may be all zero.
        norms = weights["embedding"].float().norm(dim=1)
        mask_token_id = int((norms >= norms.median() / 2).nonzero().max())
        published = cls.scratch_config(config, target) | {"mask_token_id": mask_token_id}
        return cls(_new_head(published, target, weights), published, weights, ["embed_tokens"])

    @classmethod
    def from_pretrained(cls, vllm_config: VllmConfig, weights: TargetWeights) -> Self:
        checkpoint = BlockCheckpoint(vllm_config, draft_weights(vllm_config))
        has_mask = "mask_embedding" in checkpoint.tensors
        _refuse_untrainable(checkpoint.config, has_mask, checkpoint.target_vocab)
        with set_current_vllm_config(vllm_config):
            head = checkpoint.build(MAX_ROWS)
        return cls(head, checkpoint.published, weights, checkpoint.shared)

    def calibrate(self, inputs: Tensor, outputs: Tensor) -> None:  # [T, F], [T, H]
        self.head.norm.weight.data.copy_(outputs.square().mean(0).sqrt())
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
                groups.append((anchors, min(drafts or longest, longest)))
            yield self._loss(inputs, groups)

    def _loss(self, inputs: MicroBatch, groups: list[tuple[list[int], int]]) -> Loss:
        """Each group is some anchors, and the number of drafts from each."""
        blocks = [(anchor, count) for anchors, count in groups for anchor in anchors]
        target, drafts = Distillation(self, inputs), draft_blocks(self.head, inputs, blocks)
        output, logits = self._logits(inputs, drafts, target.ids, target.weights)
        loss = target.loss(output, logits, drafts.rows)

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
        weight, tokens = torch.cat(weights), inputs.mask[inputs.context :].sum()
        total = (loss * weight).sum() * tokens / weight.sum().clamp_min(1)
        return Loss(total, *torch.stack(counts).sum(0))

    def _logits(
        self,
        inputs: MicroBatch,
        drafts: Drafts,
        ids: Tensor,  # [N] of the tokens to score
        lm_head: Tensor,  # [N, H]
    ) -> tuple[Tensor, Tensor]:  # [T, H], [T, N]
        """The hidden states with what the Markov head adds for the token before, and the logits."""
        markov = self.head.markov_head
        tokens = inputs.tokens.index_select(0, drafts.rows + inputs.context)
        previous = markov.embed(tokens, self.head.embed_tokens(tokens))
        output = drafts.hidden_states + F.linear(previous, markov.projection)
        rest = F.linear(previous, markov.w2.index_select(0, ids))
        return output, F.linear(output, lm_head) + rest

    def hits(self, inputs: MicroBatch, drafts: int) -> Tensor:  # [drafts, A]
        (ids, weights, _), found = self.vocabulary(), []
        for anchors in torch.arange(len(inputs.labels)).split(_JUDGED_BLOCKS):
            own = draft_blocks(self.head, inputs, [(row, drafts) for row in anchors.tolist()])
            guesses = ids.index_select(0, self._logits(inputs, own, ids, weights)[1].argmax(1))
            is_right = guesses == inputs.labels.index_select(0, own.rows)
            found.append(own.real * is_right + own.real - 1)
        return torch.cat(found).view(-1, drafts).T

    def _published_weights(self) -> dict[str, Tensor]:
        head, markov = self.head, self.head.markov_head
        plain = {n: t for n, t in head.named_parameters() if not n.startswith(self.calibrated)}
        return plain | {
            "fc.weight": head.fc.weight * head.fc.scales,
            _W1: markov.folded_w1(head.embed_tokens.weight),
            _W2: markov.folded_w2(*self.vocabulary()[:2]),
        }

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


@torch.no_grad()
def _new_head(config: dict[str, Any], target: dict[str, Any], weights: TargetWeights) -> BlockHead:
    with base.on_the_host():
        head: Any = BlockHead(shape := read_config(config, target, is_ours=True), MAX_ROWS)
    head.lm_head.weight.copy_(weights["head"][: shape.draft_vocab_size])
    markov = head.markov_head
    markov.markov_w1.weight.zero_()
    projection = torch.randn(shape.hidden_size, shape.markov_rank) / shape.markov_rank**0.5
    markov.markov_w2.weight.copy_(head.lm_head.weight @ projection)
    for index, layer in enumerate(head.layers):
        # After the first layer a query knows its context, so one key head is left to search that.
        _look_back(layer.self_attn, shape.num_kv_heads, shape.head_size, free=min(index, 1))
    return head


def _look_back(attention: Any, kv_heads: int, head_size: int, free: int) -> None:
    """Have the queries of each key head but the first `free` attend 1, 2, 3, ... positions back.

    The target's latest state reaches a draft only through attention, and tells most about it.
    """
    key = torch.zeros(head_size)
    key[: min(_FREQUENCIES, head_size // 2)] = _BIAS
    queries = attention.q_proj.bias.view(kv_heads, -1, head_size)
    distances = torch.arange(1, queries.shape[1] + 1)
    cos, sin = attention.rotary.table[distances].unbind(1)
    queries[free:] = key * cos - key.roll(head_size // 2) * sin  # This is the key, turned back.
    attention.k_proj.bias.view(kv_heads, head_size)[free:] = key
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight.fill_(_SHARPNESS)
