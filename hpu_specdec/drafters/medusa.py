"""Drafting with Medusa: head i reads the target's last state and guesses the i-th token ahead."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.devices import Device
from hpu_specdec.drafters.base import Drafter, DrafterSize, DraftInputs, Noise, put_drafts
from hpu_specdec.drafters.fp8 import cast_head, dequantised
from hpu_specdec.drafters.head_config import HeadConfig, check_hidden_size, published_config
from hpu_specdec.drafters.head_keys import check_keys
from hpu_specdec.drafters.weights import assign_weights, draft_weights
from hpu_specdec.models.unused import rename
from hpu_specdec.models.vocabulary import LMHead
from hpu_specdec.ops.beams import Beams

# These turn the tensor names of the original release into vLLM's.
_RENAMES = {
    r"^(model\.)?(medusa_heads?\.)?": "",
    r"^(\d+)\.(\d+)\.linear\.": r"blocks.\1.layers.\2.",
    r"^(\d+)\.\d+\.(\w+)$": r"lm_heads.\1.\2",
    r"^lm_head\.": "lm_heads.0.",
}
# The tensors show these sizes. The rest describe a tree of drafts, where we make our own.
_HARMLESS_KEYS = (
    "(medusa_)?num_(heads|layers)|medusa_fc_bias|truncated_vocab_size|max_seq_len",
    "max_paths|topk|n_predict|num_lookahead_tokens",
)


class MedusaConfig(HeadConfig):
    """All other sizes are read from the tensors, since published configs have them wrong."""

    hidden_size: int | None = None
    original_lm_head: bool = False  # whether all heads use the first `lm_head`


class MedusaHeads(nn.Module):
    d2t: Tensor  # [draft vocabulary] the target's id of a draft token, less its own

    def __init__(self, count: int, size: int, vocab: int, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        depth = sum(bool(re.fullmatch(r"blocks\.0\.layers\.\d+\.weight", n)) for n in tensors)
        bias = "blocks.0.layers.0.bias" in tensors
        stacks = [
            nn.ModuleList(nn.Linear(size, size, bias) for _ in range(depth)) for _ in range(count)
        ]
        self.blocks: Any = nn.ModuleList(nn.ModuleDict({"layers": stack}) for stack in stacks)
        own = count if "lm_heads.1.weight" in tensors else 1  # Else they share one.
        self.lm_heads = nn.ModuleList(nn.Linear(size, vocab, bias=False) for _ in range(own))

    def forward(self, hidden: Tensor, index: int) -> Tensor:  # [B, H] -> [B, draft vocabulary]
        for layer in self.blocks[index]["layers"]:
            hidden = hidden + F.silu(layer(hidden))
        return self.lm_heads[index % len(self.lm_heads)](hidden)


class MedusaDrafter(Drafter):
    """The heads have no memory, so `previous_hidden_states` is all that they need."""

    makes_trees = True

    def __init__(self, config: VllmConfig, target: nn.Module, device: Device) -> None:
        super().__init__(config, target, device)
        self.heads = _load(config)
        device.adopt(self.heads)
        if not self.heads.lm_heads:
            self.heads.lm_heads.append(LMHead(target))
        # Each head is a graph, so that a step with fewer drafts reads fewer weights.
        self._drafts = [
            device.graph("draft", partial(self._draft_one, step), self.heads)
            for step in range(config.num_speculative_tokens)
        ]

    @classmethod
    def unsupported(cls, config: VllmConfig) -> Iterator[str]:
        _read_config(config)  # It raises errors that name the key at fault.
        return iter(())

    @classmethod
    def estimate_size(cls, config: VllmConfig) -> DrafterSize:
        size, vocab_size = (
            config.model_config.get_hidden_size(),
            config.model_config.get_vocab_size(),
        )
        return DrafterSize(config.num_speculative_tokens * size * (size + vocab_size))

    def prepare(self, aux_hidden_states: Tensor, beam_width: int) -> Tensor:  # [B, H] -> [B, H]
        return aux_hidden_states.clone()

    def propose(
        self, inputs: DraftInputs, blocks: Tensor, count: int, noise: Noise | None
    ) -> Beams:  # [3, N]
        beams, hidden_states, positions, _ = inputs
        for draft in self._drafts[:count]:
            beams = draft(beams, hidden_states, positions, noise)
        return beams

    def _draft_one(
        self,
        step: int,
        beams: Beams,
        hidden: Tensor,  # [B, H]
        positions: Tensor,  # [B]
        noise: Noise | None,
    ) -> Beams:
        logits = self.heads(hidden, step).unsqueeze(1)
        return put_drafts(beams, step, logits, positions, noise, self.heads.d2t)


def _read_config(config: VllmConfig) -> MedusaConfig:
    assert config.speculative_config is not None
    published = published_config(config.speculative_config.draft_model_config)
    found = MedusaConfig.parse(published)
    if found.hidden_size is not None:
        check_hidden_size(found.hidden_size, config.model_config.get_hidden_size())
    target = config.model_config.hf_text_config.to_dict()
    check_keys(published, [*MedusaConfig.known_keys(), *_HARMLESS_KEYS], target)
    return found


def _load(config: VllmConfig) -> MedusaHeads:
    """Load the heads on the host. They have no `lm_heads` if they are to use the target's."""
    model, count = config.model_config, config.num_speculative_tokens
    stored = dict(draft_weights(config))
    if any("medusa_head" in name for name in stored):  # The whole target may be beside them.
        stored = {n: t for n, t in stored.items() if "medusa_head" in n or n == "token_map"}
    tensors, _ = dequantised(rename(stored, _RENAMES), layers=0)
    found = {name.split(".")[1] for name in tensors if name.startswith("blocks.")}
    if len(found) < count:
        raise ValueError(
            f"num_speculative_tokens is {count}, but the drafter has {len(found)} Medusa heads."
        )
    if (first := tensors.get("blocks.0.layers.0.weight")) is not None:
        check_hidden_size(len(first), model.get_hidden_size())
    if _read_config(config).original_lm_head:
        tensors = {n: t for n, t in tensors.items() if not re.match(r"lm_heads\.[1-9]", n)}
    # Medusa's own trainer saves only the residual blocks, and scores with the target's `lm_head`.
    only_blocks = all(".linear." in name for name in stored)

    ids = tensors.pop("token_map", torch.arange(model.get_vocab_size())).long()
    if ids.dim() != 1 or ids.min() < 0 or ids.max() >= model.get_vocab_size():
        raise ValueError("The drafter's tensor token_map points outside the target's vocabulary.")
    for name, rows in tensors.items():
        # With a `token_map`, some checkpoints still have a row for every token.
        if name.startswith("lm_heads.") and len(rows) > max(len(ids), int(ids.max())):
            tensors[name] = rows[ids]

    with torch.device("meta"):
        heads = MedusaHeads(count, model.get_hidden_size(), len(ids), tensors)
    if only_blocks:
        del heads.lm_heads[:]
    assign_weights(
        heads, tensors, [rf"(blocks|lm_heads)\.{n}\..*" for n in range(count, len(found))]
    )
    heads.register_buffer("d2t", (ids - torch.arange(len(ids))).int())
    cast_head(config, heads)
    return heads
