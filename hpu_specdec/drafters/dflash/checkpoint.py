"""Loading a DFlash, DSpark or DFlash 2 checkpoint as it was published."""

import io
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.transformers_utils.repo_utils import get_hf_file_bytes, get_hf_file_to_dict

from hpu_specdec.config.validation import BLOCK_METHODS
from hpu_specdec.drafters.dflash.config import BlockConfig, read_config
from hpu_specdec.drafters.dflash.formats import is_block_head
from hpu_specdec.drafters.dflash.model import BlockHead
from hpu_specdec.drafters.eagle.checkpoint import UNREAD_TENSORS, checked_offsets
from hpu_specdec.drafters.heads.config import exported_by_us, published_config
from hpu_specdec.drafters.weights import assign_weights, is_targets_checkpoint
from hpu_specdec.models.loading.unused import rename

MASK_FILE = "mask_embedding.pt"
_RENAMES = {
    r"^(model\.)?(logit_head\.)?": "",  # SpecForge once kept DSpark's parts in a `logit_head`.
    # z-lab publishes its codebooks as bare tensors, but its code saves them as embeddings.
    r"_codebook\.weight$": "_codebook",
    # ModelOpt has these at the top level.
    r"^(markov_w[12]|gate_proj)\.": r"markov_head.\1.",
    r"^confidence_proj\.": "confidence_head.proj.",
}


def check_method(config: VllmConfig) -> None:
    """Without a method, vLLM takes a block head for a draft model unless its path names one."""
    speculation = config.speculative_config
    assert speculation is not None
    if speculation.method in BLOCK_METHODS or is_targets_checkpoint(config):
        return
    if is_block_head(published_config(speculation.draft_model_config)):
        raise ValueError('This is a block head, so set "method" to "dflash" or "dspark".')


def read_shape(config: VllmConfig, folder: Path | None = None) -> BlockConfig:
    """Read the config of the speculative config's head, or else of the one in `folder`."""
    assert config.speculative_config is not None
    if folder is None:
        draft = config.speculative_config.draft_model_config
        published, is_ours = published_config(draft), exported_by_us(draft.model, draft.revision)
    else:
        published, is_ours = get_hf_file_to_dict("config.json", folder), exported_by_us(folder)
    if not isinstance(published, dict):
        raise ValueError("The drafter's config.json must hold an object.")
    return read_config(published, config.model_config.hf_text_config.to_dict(), is_ours)


def assumptions(config: VllmConfig, shape: BlockConfig) -> Iterator[str]:
    """For the log: what the checkpoint of the speculative config's head leaves open."""
    assert config.speculative_config is not None
    draft = config.speculative_config.draft_model_config
    published = published_config(draft)
    depth = config.model_config.hf_text_config.num_hidden_layers
    if "speculators_model_type" in published:
        if published.get("sample_from_anchor") is None and shape.markov_rank:
            yield f"takes the absent sample_from_anchor to be {shape.sample_from_anchor}".lower()
    elif depth in shape.aux_layer_ids and not exported_by_us(draft.model, draft.revision):
        yield (
            "gives the head the last layer's output before the final norm, as vLLM does, "
            "although a trainer that runs the target in transformers reads it after"
        )


def read_mask_embedding(
    shape: BlockConfig, model: str | Path, revision: str | None = None
) -> dict[str, Tensor]:
    """Return the tensor `mask_embedding` [H], if the head has a file for it."""
    if (data := get_hf_file_bytes(MASK_FILE, model, revision)) is None:
        return {}
    try:
        stored = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise ValueError(f"The drafter's {MASK_FILE} cannot be read as tensors.") from error
    if isinstance(stored, dict):
        if (token := stored.get("mask_token_id", shape.mask_token_id)) != shape.mask_token_id:
            raise ValueError(
                f"The drafter's {MASK_FILE} is for the mask_token_id {token!s:.80}, "
                f"but its config.json has {shape.mask_token_id}."
            )
        stored = stored.get("embedding")
    if not isinstance(stored, Tensor):
        raise ValueError(f"The drafter's {MASK_FILE} holds no embedding.")
    return {"mask_embedding": stored.flatten()}


def renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return rename(tensors, _RENAMES)


def build_head(
    shape: BlockConfig,
    tensors: dict[str, Tensor],  # under `BlockHead`'s names
    shared: Collection[str],  # from `eagle_checkpoint.shared_names`
    target_vocab: int,
    max_len: int,
) -> BlockHead:
    """Build the head on the host, without the modules that it shares with the target."""
    tensors = dict(tensors)
    with torch.device("meta"):
        head = BlockHead(shape, max_len)
        if "mask_embedding" in tensors:
            head.mask_embedding = torch.empty(shape.hidden_size)
    for name in shared:
        delattr(head, name)
    if is_full := shape.draft_vocab_size == shape.vocab_size:
        tensors.setdefault("d2t", torch.zeros(shape.vocab_size, dtype=torch.int32))
    assign_weights(head, tensors, UNREAD_TENSORS)
    head.d2t = checked_offsets(head.d2t, shape, target_vocab)
    if is_full:  # The head's vocabulary may be padded further, with tokens that it must not draft.
        head.d2t = head.d2t[:target_vocab].clone()
    return head
