"""Loading an EAGLE or block head: read, build, shard, quantise, and put it on the device.

A hot swap takes the same steps, and then copies the result into the head that is being served.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, try_get_local_file

from hpu_specdec import logger
from hpu_specdec.devices import Device
from hpu_specdec.drafters.heads.config import HeadConfig
from hpu_specdec.drafters.heads.fp8 import (
    add_scales,
    cast_head,
    dequantised,
    fp8_form,
    keep_input_scales,
)
from hpu_specdec.drafters.heads.layers import HeadModel
from hpu_specdec.drafters.weights import draft_weights
from hpu_specdec.models.loading.unused import ROTARY_TABLES, refuse_unused, rename
from hpu_specdec.models.parallel import Gathered, keep_inputs, keep_outputs
from hpu_specdec.models.vocabulary import LMHead, input_embedding

WEIGHTS = "model.safetensors"  # the one file that our trainer writes them to
Config = TypeVar("Config", bound=HeadConfig)
Head = TypeVar("Head", bound=HeadModel)


class HeadCheckpoint(ABC, Generic[Config, Head]):
    """A head as it was published. Without weights, this checks all that its config can show."""

    renames: tuple[tuple[str, str], ...]  # patterns in stored names, and what the network has there
    # Some publishers save these tensors beside the head, although drafting never reads them.
    unused: tuple[str, ...] = ("t2d", r"verifier_(norm|lm_head)\.weight", ROTARY_TABLES)

    def __init__(
        self,
        vllm_config: VllmConfig,
        weights: Iterable[tuple[str, Tensor]] = (),
        folder: Path | None = None,  # By default, the files are the speculative config's.
        config: Config | None = None,  # This stands in for a `config.json` that `folder` lacks.
    ) -> None:
        assert vllm_config.speculative_config is not None
        stored = dict(weights)  # This comes first, since it may download the files.
        self.speculation, self.folder = vllm_config.speculative_config, folder
        draft, target = self.speculation.draft_model_config, vllm_config.model_config
        self.target, self.target_vocab = target.hf_text_config.to_dict(), target.get_vocab_size()
        self.source = (folder, None) if folder else (draft.model, draft.revision)
        self.tensors = rename(stored, dict(self.renames))
        self.notes: list[str] = []  # for the log: each choice between two meanings
        if config is None:
            # This is the file before `transformers` and vLLM fill in defaults of their own.
            self.published = get_hf_file_to_dict("config.json", *self.source)
            if folder is None and not self.published:
                self.published = draft.hf_config.to_dict()
            if not isinstance(self.published, dict):
                raise ValueError("The drafter's config.json must hold an object.")
            self.is_ours = _is_ours(*self.source)
            config = self._read_config(stored)
        self.config: Config = config
        fits = config.hidden_size == config.target_hidden_size
        is_full = config.draft_vocab_size == config.vocab_size
        sharable = ["embed_tokens"] * fits + ["lm_head"] * (fits and is_full)
        # It lacks these modules, and takes them from the target.
        self.shared = [name for name in sharable if f"{name}.weight" not in self.tensors]

    @abstractmethod
    def _read_config(self, stored_names: Collection[str]) -> Config:
        """Read `published`, and check it against the target."""

    @abstractmethod
    def _empty_head(self, max_len: int) -> Head: ...

    def build(self, max_len: int) -> Head:
        """Build the head on the host, without the modules that it shares with the target."""
        tensors, vocab_size = dict(self.tensors), self.config.vocab_size
        with torch.device("meta"):
            head = self._empty_head(max_len)
        for name in self.shared:
            delattr(head, name)
        if self.config.draft_vocab_size == vocab_size:
            tensors.setdefault("d2t", torch.zeros(vocab_size, dtype=torch.int32))
        _assign_weights(head, tensors, self.unused)
        own = torch.arange(len(head.d2t))
        ids = own + head.d2t.long()
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise ValueError(
                f"The drafter's tensor d2t points outside its vocabulary of {vocab_size}."
            )
        # The head's vocabulary may be padded further than the target's.
        head.d2t = (ids.clamp_max(self.target_vocab - 1) - own).int()
        return head

    def target_lm_head(self, target: nn.Module) -> nn.Module:
        return LMHead(target)

    def check_replaces(self, served: Config, head: Head) -> None:
        """New weights of the right shapes may still be for other layers, or other norms."""
        for key, new in self.config:
            if new != (current := getattr(served, key)):
                raise ValueError(f"Its config has {new} for {key}, not {current}.")


class HeadLoader:
    def __init__(
        self, family: type[HeadCheckpoint], vllm_config: VllmConfig, device: Device
    ) -> None:
        self._family, self._vllm_config, self._device = family, vllm_config, device
        # A swapped-in head must have this length too, although vLLM may shorten the context later.
        self._max_len = vllm_config.model_config.max_model_len

    def load(self, target: nn.Module) -> Any:
        """Return the head of the speculative config. Its `config` has this rank's share."""
        checkpoint = self._family(self._vllm_config, draft_weights(self._vllm_config))
        self._config, self._shared = checkpoint.config, checkpoint.shared
        for note in checkpoint.notes:
            logger.info("hpu-specdec %s.", note)
        if ids := list(self._config.aux_layer_ids):
            logger.info("The head reads the inputs of the layers %s.", ids)
        self._head = head = self._build(checkpoint)
        self._form = fp8_form(head)
        self._device.load_head(head)
        if "embed_tokens" in self._shared:
            head.embed_tokens = input_embedding(target)
        if "lm_head" in self._shared:
            head.lm_head = checkpoint.target_lm_head(target)
        return head

    def stage_weights(self, folder: Path, tensors: dict[str, Tensor]) -> Callable[[], None]:
        """Check new weights, in any thread. Calling the result swaps them in."""
        config = None if (folder / "config.json").exists() else self._config
        checkpoint = self._family(self._vllm_config, tensors.items(), folder, config)
        checkpoint.check_replaces(self._config, self._head)
        checkpoint.shared = self._shared
        form = fp8_form(head := self._build(checkpoint))
        for name in self._form | form:
            if self._form.get(name) != form.get(name):
                raise ValueError(f"It differs from the served head in how {name} is quantised.")
        return self._device.stage_weights(self._head, head)

    def _build(self, checkpoint: HeadCheckpoint) -> Any:
        checkpoint.tensors, kv_scales = dequantised(checkpoint.tensors, checkpoint.config.layers)
        head = checkpoint.build(self._max_len)
        head.kv_scales = kv_scales
        if checkpoint.speculation.draft_parallel_config.tensor_parallel_size > 1:
            _shard(head)
        head.process_weights_after_loading()
        cast_head(self._vllm_config, head)
        return head


def _is_ours(model: str | Path, revision: str | None) -> bool:
    """Whether our trainer wrote a head's weights."""
    if not isinstance(file := try_get_local_file(model, WEIGHTS, revision), Path):
        return False
    try:  # It is not mapped, since a watched file may be cut short meanwhile.
        with safe_open(file, "pt", backend="pread") as opened:
            return "hpu_specdec" in (opened.metadata() or {})
    except (OSError, SafetensorError):  # Reading its tensors will report the damage.
        return False


def _assign_weights(module: nn.Module, found: dict[str, Tensor], harmless: Collection[str]) -> None:
    """Assign all or none. A tensor may be left over only if it fits a pattern of `harmless`."""
    add_scales(module, found)
    expected = module.state_dict()
    # Dropping a tensor would leave the text right and the drafts quietly useless.
    refuse_unused(
        (name for name in found if name not in expected),
        harmless,
        "The drafter's checkpoint has a tensor {name} that its method and config "
        "have no place for.",
    )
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
    # Without a copy, the weights would stay mapped from a file that someone may replace.
    module.load_state_dict({name: found[name].clone() for name in expected}, assign=True)


def _shard(head: Any) -> None:
    """Keep this rank's share of the attention heads, the MLP and the vocabulary."""
    rank, ranks, config = get_tp_group().rank_in_group, get_tp_group().world_size, head.config
    kv_parts = min(ranks, config.num_kv_heads)  # If they are too few, neighbours share one.
    if config.num_heads % ranks or config.num_kv_heads % kv_parts or ranks % kv_parts:
        raise ValueError(
            f"The drafter's {config.num_heads} query and {config.num_kv_heads} key heads do not "
            f"divide among {ranks} ranks; set draft_tensor_parallel_size to 1."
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
    if hasattr(head, "lm_head") and config.draft_vocab_size % ranks == 0:
        head.lm_head = Gathered(keep_outputs(head.lm_head, rank, ranks))
    num_heads, num_kv_heads = config.num_heads // ranks, config.num_kv_heads // kv_parts
    head.config = config.model_copy(update={"num_heads": num_heads, "num_kv_heads": num_kv_heads})
