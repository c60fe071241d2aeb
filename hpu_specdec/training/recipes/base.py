"""What the heads of all methods have in common, which is all that the trainer knows of one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

from hpu_specdec.config.textfiles import write_text
from hpu_specdec.devices import Device
from hpu_specdec.online.tensorfiles import checksum, write_tensors
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data.samples import MicroBatch, Sample

TargetWeights = dict[str, Tensor]  # its "embedding" and "head", [V, H] each

_AS_THE_TARGET = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_parameters",
    "vocab_size",
)


class Loss(NamedTuple):
    """Sums over a micro-batch. A draft counts as tried where all those before it were right."""

    total: Tensor  # []
    right: Tensor  # [drafts]
    tried: Tensor  # [drafts]


class TrainableHead(nn.Module, ABC):
    """A head with what it needs of its target. Its embedding and `lm_head` stay frozen."""

    target_rows: Tensor  # [draft vocabulary, H] the rows of the target's `lm_head` for those tokens
    num_drafts: int  # from one token, that it is trained to make
    _publishes_d2t: bool
    calibrated: tuple[str, ...]  # A checkpoint also keeps frozen parameters whose names start so.

    def __init__(
        self,
        head: Any,  # the network that serves, with `config`, `embed_tokens`, `lm_head` and `d2t`
        config: dict[str, Any],  # its `config.json`
        target: TargetWeights,
        shared: Collection[str],
    ) -> None:
        super().__init__()
        self.head, self.shared = head.float(), shared
        self.config = config | head.config.layout_keys()
        self._target_head, self.target_vocab = target["head"], len(target["head"])
        if "embed_tokens" in shared:
            head.embed_tokens = nn.Embedding.from_pretrained(target["embedding"].float())
        if "lm_head" in shared:
            head.lm_head = nn.Linear(1, 1, bias=False)
            head.lm_head.weight = nn.Parameter(target["head"].float())
        for name in ("embed_tokens", "lm_head"):
            head.get_submodule(name).requires_grad_(False)

        self.register_buffer("target_rows", target["head"][self._ids()].float(), persistent=False)
        # With the target's rows, its hidden state means the same, and it can draft any token.
        own = head.get_parameter("lm_head.weight")
        self.aligned = torch.equal(own.bfloat16(), self.target_rows.bfloat16())

    @classmethod
    @abstractmethod
    def scratch_config(cls, config: TrainConfig, target: dict[str, Any]) -> dict[str, Any]:
        """The `config.json` of a new head, from a run's settings and the target's `config.json`."""

    @classmethod
    @abstractmethod
    def from_scratch(
        cls, config: TrainConfig, target: dict[str, Any], weights: TargetWeights
    ) -> Self:
        """Until it has seen answers, it drafts the lowest ids, which tend to be the commonest."""

    @classmethod
    @abstractmethod
    def from_pretrained(cls, vllm_config: VllmConfig, weights: TargetWeights) -> Self:
        """Load the head of a speculative config."""

    @abstractmethod
    def calibrate(self, inputs: Tensor, outputs: Tensor) -> None:  # [T, F], [T, H]
        """Start a new head at the scales of the target's states, which are far from 1."""

    @abstractmethod
    def losses(self, samples: Sequence[Sample], device: Device, seed: str) -> Iterator[Loss]:
        """Yield the loss of each micro-batch. The seed decides whatever is left to chance."""

    @abstractmethod
    def hits(self, inputs: MicroBatch, drafts: int) -> Tensor:  # [drafts, A]
        """For the drafts from each row: 1 where one is right, 0 where wrong, -1 past the end."""

    def vocabulary(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each token that it can draft: the target's id, its own row, and the target's."""
        return self._ids(), self.head.get_parameter("lm_head.weight"), self.target_rows

    def _ids(self) -> Tensor:
        offsets = self.head.d2t
        return torch.arange(len(offsets), dtype=torch.int32, device=offsets.device) + offsets

    def choose_vocabulary(self, counts: Tensor) -> None:  # [V] on the host
        """Draft the commonest tokens. Of equally common ones, keep those that it drafts now."""
        if not self.aligned or (size := len(self.target_rows)) == self.target_vocab:
            return
        ranks = (2 * counts).index_put((self._ids().cpu().long(),), counts.new_ones(()), True)
        ids = ranks.argsort(descending=True, stable=True)[:size].sort().values
        self.head.d2t.copy_((ids - torch.arange(size)).int())
        for rows in (self.target_rows, self.head.get_parameter("lm_head.weight").data):
            rows.copy_(self._target_head[ids].float())

    @torch.no_grad()
    def tensors(self) -> dict[str, Tensor]:
        """The weights to publish: on the host, in bfloat16, without those of the target."""
        tensors = {
            name: tensor.cpu().to(torch.bfloat16, copy=True)
            for name, tensor in self._published_weights().items()
            if name.partition(".")[0] not in self.shared
        }
        return tensors | ({"d2t": self.head.d2t.cpu().long()} if self._publishes_d2t else {})

    def _published_weights(self) -> dict[str, Tensor]:
        return dict(self.head.named_parameters())

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Copy in weights of the form that `tensors` returns."""
        for name, tensor in self.head.state_dict().items():
            if name in tensors:
                tensor.copy_(tensors[name].to(tensor.dtype))

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Put the weights back afterwards, so that others can be tried in their place."""
        state = {
            name: (tensor, tensor.clone())
            for name, tensor in self.head.state_dict().items()
            if name.partition(".")[0] not in self.shared
        }
        yield
        for tensor, saved in state.values():
            tensor.copy_(saved)

    def export(self, tensors: dict[str, Tensor], folder: Path, **metadata: Any) -> None:
        """Write the weights as one file, which replaces the one before atomically."""
        if "d2t" in tensors:
            ids = torch.arange(len(tensors["d2t"])) + tensors["d2t"]
            unused = torch.zeros(self.head.config.vocab_size).bool()
            tensors = tensors | {"t2d": unused.index_fill(0, ids, True)}
        write_tensors(folder / "model.safetensors", tensors, sha256=checksum(tensors), **metadata)

    def export_config(self, folder: Path) -> None:
        write_text(folder / "config.json", json.dumps(self.config, indent=2) + "\n", private=True)


def on_the_host() -> AbstractContextManager:
    """vLLM's rotary classes look for a config, though their tables do not depend on it."""
    return set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu")))


def training_aux_layer_ids(depth: int) -> list[int]:
    """EAGLE-3's low, middle and high layer, and the last one's output."""
    return sorted({layer for layer in (2, depth // 2, depth - 3, depth) if 0 <= layer <= depth})


def layer_config(target: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The sizes of one layer of the target, with these changes."""
    config = {key: target[key] for key in _AS_THE_TARGET if target.get(key) is not None}
    config.setdefault("intermediate_size", 3 * target["hidden_size"])  # Some have only experts.
    if "mrope_section" in (rope := config.get("rope_parameters", {})):  # A head has plain RoPE.
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    config |= changes
    if "num_attention_heads" not in changes:
        # A Llama config must have heads that divide its hidden size. A Qwen3.5 need not.
        heads = config["num_attention_heads"]
        fewer = range(heads, 0, -config.get("num_key_value_heads", heads))
        dividing = (count for count in fewer if config["hidden_size"] % count == 0)
        config["num_attention_heads"] = next(dividing, heads)
    heads, kv_heads = config["num_attention_heads"], config.get("num_key_value_heads", 1)
    if heads % kv_heads or config["hidden_size"] % heads:
        raise ValueError(
            f"The head's {heads} attention heads must be a multiple of its {kv_heads} key heads, "
            f"and divide its hidden size of {config['hidden_size']}."
        )
    return config
