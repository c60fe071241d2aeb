"""A model's embedding and its logits, under whichever names the model keeps them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

# As Hugging Face names them, and as Mistral, GPT-2, Falcon, GPT-NeoX and Nemotron-H do.
_TABLES = {
    "embedding": "embed_tokens|tok_embeddings|wte|word_embeddings|embed_in|embeddings?",
    "head": "lm_head|output|embed_out",
}
_WRAPPERS = r"((model|language_model|text_model|transformer|decoder|gpt_neox|backbone)\.)*"


def table_of(name: str) -> str | None:
    """Tell whether a checkpoint's tensor belongs to its "embedding" or to its "head"."""
    found = (key for key, own in _TABLES.items() if re.fullmatch(rf"{_WRAPPERS}({own})\.\w+", name))
    return next(found, None)


def is_tied(config: ModelConfig) -> bool:
    both = config.hf_text_config, config.hf_config
    return any(getattr(each, "tie_word_embeddings", False) for each in both)


def with_ties_checked(
    tensors: Iterable[tuple[str, Tensor]], config: ModelConfig
) -> Iterator[tuple[str, Tensor]]:
    """If the config ties the tables, vLLM keeps one. `transformers` keeps both if they differ."""
    first: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if name.endswith(".weight") and table_of(name) and is_tied(config):
            for other, table in first.items():
                if not (is_copy(table, tensor) or is_copy(tensor, table)):
                    raise ValueError(
                        f"The checkpoint's {other} and {name} differ, but its config.json ties "
                        "them; set tie_word_embeddings to false there."
                    )
            first = {name: tensor}
        yield name, tensor


def is_copy(table: Tensor, copy: Tensor) -> bool:  # [V, H] each
    """The copy may have been saved in another dtype."""
    return copy.itemsize > 1 and torch.equal(table.to(copy.dtype), copy)


def input_embedding(model: nn.Module) -> nn.Module:
    """The table alone, without any factor that the model applies. Heads are trained on that."""
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead):
            return module
    raise ValueError(f"vLLM's {type(model).__name__} has no embedding that a head could share.")


class LMHead(nn.Module):
    """The model's own `compute_logits`, as a module that holds the weights which it may read."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.compute_logits = model.compute_logits
        # Some models score with their embedding, and have no `lm_head`.
        tables = [each for each in model.modules() if isinstance(each, VocabParallelEmbedding)]
        heads = [each for each in tables if isinstance(each, ParallelLMHead)]
        self.tables = nn.ModuleList(heads or tables)

    def forward(self, hidden_states: Tensor) -> Tensor:  # [T, H] -> [T, V]
        return self.compute_logits(hidden_states)
