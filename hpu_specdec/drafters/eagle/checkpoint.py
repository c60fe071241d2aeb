"""Loading an EAGLE or EAGLE-3 checkpoint as it was published."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.transformers_utils.config import get_config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from hpu_specdec.drafters.eagle.config import EagleConfig, LayersConfig, read_config
from hpu_specdec.drafters.eagle.formats import Translation, check_method, is_untrained
from hpu_specdec.drafters.eagle.migration import migrate
from hpu_specdec.drafters.eagle.model import EagleHead
from hpu_specdec.drafters.heads.config import exported_by_us, published_config
from hpu_specdec.drafters.heads.fp8 import keep_input_scales
from hpu_specdec.drafters.weights import assign_weights
from hpu_specdec.models.loading.unused import ROTARY_TABLES, rename
from hpu_specdec.models.parallel import Gathered, keep_inputs, keep_outputs

# Some trainers save these tensors beside the head, although drafting never reads them.
UNREAD_TENSORS = ("t2d", r"verifier_(norm|lm_head)\.weight", ROTARY_TABLES)
# The first is for parallel drafting. Of the layers, only the first has a use for the second.
_UNUSED = (*UNREAD_TENSORS, "mask_hidden", r"layers\.[1-9]\d*\.hidden_norm\.weight")


class Checkpoint(NamedTuple):
    shape: EagleConfig
    translation: Translation
    tensors: dict[str, Tensor]  # under `EagleHead`'s names


def read_checkpoint(
    config: VllmConfig, weights: Iterable[tuple[str, Tensor]], folder: Path | None = None
) -> Checkpoint:
    """Read the speculative config's head, or else the one in `folder`.

    Without weights, this checks all that the head's config alone can show.
    """
    speculation = config.speculative_config
    assert speculation is not None
    stored = dict(weights)  # This comes first, since it may download the files.
    if folder is None:
        draft = speculation.draft_model_config
        published, loaded = published_config(draft), draft.hf_config
        is_ours = exported_by_us(draft.model, draft.revision)
    else:
        loaded = get_config(folder, trust_remote_code=False, config_format="hf")
        published, is_ours = get_hf_file_to_dict("config.json", folder), exported_by_us(folder)

    stored = rename(stored, {r"^model\.": ""})
    target, eagle3 = config.model_config.hf_text_config.to_dict(), speculation.method == "eagle3"
    check_method(published, stored, eagle3)
    configs = migrate(published, loaded.to_dict()) if is_ours else (published, loaded.to_dict())
    translation = Translation(*configs, stored, target)
    tensors = renamed(stored)
    shape = read_config(translation.config, target, eagle3, tensors)
    return Checkpoint(shape, translation, tensors)


def shared_names(shape: LayersConfig, tensors: dict[str, Tensor]) -> list[str]:
    """Name the modules that a head lacks, and can take from the target."""
    fits = shape.hidden_size == shape.target_hidden_size
    same_vocab = shape.draft_vocab_size == shape.vocab_size
    sharable = {"embed_tokens": fits, "lm_head": fits and same_vocab}
    return [name for name, can in sharable.items() if can and f"{name}.weight" not in tensors]


def build_head(
    shape: EagleConfig,
    tensors: dict[str, Tensor],
    shared: Collection[str],
    target_vocab: int,
    max_len: int,
) -> EagleHead:
    """Build the head on the host, without the modules that it shares with the target."""
    tensors = dict(tensors)
    with torch.device("meta"):
        head = EagleHead(shape, max_len)
    for name in shared:
        delattr(head, name)
    if shape.draft_vocab_size == shape.vocab_size:
        tensors.setdefault("d2t", torch.zeros(shape.vocab_size, dtype=torch.int32))
    if not shape.final_norm and is_untrained(tensors.get("norm.weight")):
        del tensors["norm.weight"]
    assign_weights(head, tensors, _UNUSED)
    head.d2t = checked_offsets(head.d2t, shape, target_vocab)
    if "lm_head" in shared:  # It scores the target's vocabulary, however that is padded.
        head.d2t = torch.zeros(target_vocab, dtype=torch.int32)
    return head


def shard_head(head: Any) -> None:
    """Keep this rank's share of the heads, the MLP and the vocabulary."""
    rank, ranks, shape = get_tp_group().rank_in_group, get_tp_group().world_size, head.config
    kv_parts = min(ranks, shape.kv_heads)  # If they are too few, neighbouring ranks share one.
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
        for projection in (attention.o_proj, mlp.down_proj):
            keep_input_scales(projection, rank, ranks)
        attention.o_proj = keep_inputs(attention.o_proj, rank, ranks)
        mlp.down_proj = keep_inputs(mlp.down_proj, rank, ranks)
    if hasattr(head, "lm_head") and shape.draft_vocab_size % ranks == 0:
        head.lm_head = Gathered(keep_outputs(head.lm_head, rank, ranks))
    share = {"heads": shape.heads // ranks, "kv_heads": shape.kv_heads // kv_parts}
    head.config = shape.model_copy(update=share)


def renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return rename(tensors, {r"^model\.": "", r"^midlayer\.": "layers.0."})


def checked_offsets(
    d2t: Tensor, shape: LayersConfig, target_vocab: int
) -> Tensor:  # [draft vocabulary]
    own = torch.arange(len(d2t))
    ids = own + d2t.long()
    if ids.min() < 0 or ids.max() >= shape.vocab_size:
        raise ValueError(
            f"The drafter's tensor d2t points outside its vocabulary of {shape.vocab_size}."
        )
    # The head's vocabulary may be padded further than the target's.
    return (ids.clamp_max(target_vocab - 1) - own).int()
