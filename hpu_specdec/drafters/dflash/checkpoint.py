"""Reading a DFlash, DSpark or DFlash 2 checkpoint as it was published."""

import io
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.transformers_utils.repo_utils import get_hf_file_bytes, get_hf_file_to_dict

from hpu_specdec.config.validation import BLOCK_METHODS
from hpu_specdec.drafters.dflash.config import BlockConfig, read_config
from hpu_specdec.drafters.dflash.formats import is_block_head
from hpu_specdec.drafters.dflash.model import BlockHead
from hpu_specdec.drafters.heads.loader import HeadCheckpoint
from hpu_specdec.drafters.weights import is_targets_checkpoint
from hpu_specdec.models.vocabulary import LMHead

MASK_FILE = "mask_embedding.pt"


class BlockCheckpoint(HeadCheckpoint[BlockConfig, BlockHead]):
    renames = (
        (
            r"^(model\.)?(logit_head\.)?",
            "",
        ),  # SpecForge once kept DSpark's parts in a `logit_head`.
        # z-lab publishes its codebooks as bare tensors, but its code saves them as embeddings.
        (r"_codebook\.weight$", "_codebook"),
        # ModelOpt has these at the top level.
        (r"^(markov_w[12]|gate_proj)\.", r"markov_head.\1."),
        (r"^confidence_proj\.", "confidence_head.proj."),
    )

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.tensors:
            self.tensors |= read_mask_embedding(self.config, *self.source)

    def _empty_head(self, max_len: int) -> BlockHead:
        head = BlockHead(self.config, max_len)
        if "mask_embedding" in self.tensors:
            head.mask_embedding = torch.empty(self.config.hidden_size)
        return head

    def build(self, max_len: int) -> BlockHead:
        head = super().build(max_len)
        if self.config.draft_vocab_size == self.config.vocab_size:
            # Its vocabulary may be padded further, with tokens that it must not draft.
            head.d2t = head.d2t[: self.target_vocab].clone()
        return head

    def target_lm_head(self, target: nn.Module) -> nn.Module:
        return UnscaledLMHead(target, self.target_vocab)

    def check_replaces(self, served: BlockConfig, head: BlockHead) -> None:
        super().check_replaces(served, head)
        if ("mask_embedding" in self.tensors) != (head.mask_embedding is not None):
            raise ValueError(f"Only one of it and the served head has a {MASK_FILE}.")

    def _read_config(self, stored_names: Collection[str]) -> BlockConfig:
        config = read_config(self.published, self.target, self.is_ours)
        if "speculators_model_type" in self.published:
            if self.published.get("sample_from_anchor") is None and config.markov_rank:
                value = str(config.sample_from_anchor).lower()
                self.notes.append(f"takes the absent sample_from_anchor to be {value}")
        elif self.target["num_hidden_layers"] in config.aux_layer_ids and not self.is_ours:
            self.notes.append(
                "gives the head the last layer's output before the final norm, as vLLM does, "
                "although a trainer that runs the target in transformers reads it after"
            )
        return config


class UnscaledLMHead(nn.Module):
    """The target's `lm_head` without any scale or cap that the target applies to its logits.

    Block heads are trained on that, and their own configs say what to apply.
    """

    def __init__(self, target: Any, vocab_size: int) -> None:
        super().__init__()
        self.table = LMHead(target).tables[0]
        self.logits_processor = LogitsProcessor(vocab_size)

    def forward(self, hidden_states: Tensor) -> Tensor:  # [T, H] -> [T, V]
        return self.logits_processor(self.table, hidden_states, getattr(self.table, "bias", None))


def check_method(config: VllmConfig) -> None:
    """Without a method, vLLM takes a block head for a draft model unless its path names one."""
    speculation = config.speculative_config
    assert speculation is not None
    if speculation.method in BLOCK_METHODS or is_targets_checkpoint(config):
        return
    draft = speculation.draft_model_config
    if is_block_head(get_hf_file_to_dict("config.json", draft.model, draft.revision) or {}):
        raise ValueError('This is a block head, so set "method" to "dflash" or "dspark".')


def read_mask_embedding(
    config: BlockConfig, model: str | Path, revision: str | None = None
) -> dict[str, Tensor]:
    """Return the tensor `mask_embedding` [H], if the head has a file for it."""
    if (data := get_hf_file_bytes(MASK_FILE, model, revision)) is None:
        return {}
    try:
        stored = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise ValueError(f"The drafter's {MASK_FILE} cannot be read as tensors.") from error
    if isinstance(stored, dict):
        if (token := stored.get("mask_token_id", config.mask_token_id)) != config.mask_token_id:
            raise ValueError(
                f"The drafter's {MASK_FILE} is for the mask_token_id {token!s:.80}, "
                f"but its config.json has {config.mask_token_id}."
            )
        stored = stored.get("embedding")
    if not isinstance(stored, Tensor):
        raise ValueError(f"The drafter's {MASK_FILE} holds no embedding.")
    return {"mask_embedding": stored.flatten()}
