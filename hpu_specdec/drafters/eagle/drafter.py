"""Drafting with an EAGLE or EAGLE-3 head."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig

from hpu_specdec import logger
from hpu_specdec.devices import Device
from hpu_specdec.drafters.eagle import checkpoint
from hpu_specdec.drafters.eagle.model import EagleHead
from hpu_specdec.drafters.heads.autoregressive import HeadDrafter
from hpu_specdec.drafters.heads.fp8 import cast_head, check_same_form, dequantised, fp8_form
from hpu_specdec.drafters.weights import draft_weights
from hpu_specdec.models.attention.paged import AttentionOptions
from hpu_specdec.models.vocabulary import LMHead, input_embedding


class EagleDrafter(HeadDrafter):
    learns = True

    def __init__(self, config: VllmConfig, target: Any, device: Device) -> None:
        super().__init__(config, target, device)
        head = self._load(target)
        shape = head.config
        self.aux_layer_ids, self.aux_hidden_size = shape.aux_layer_ids, shape.aux_hidden_size
        if self.aux_layer_ids:
            logger.info("The head reads the inputs of the layers %s.", list(self.aux_layer_ids))
        options = AttentionOptions(shape.kv_heads, shape.head_size, shape.head_size**-0.5)
        self.set_head(head, options, shape.sliding_windows)

    @classmethod
    def unsupported(cls, config: VllmConfig) -> Iterator[str]:
        checkpoint.read_checkpoint(config, weights=())  # Its errors name the key at fault.
        return iter(())

    def stage_weights(self, folder: Path, tensors: dict[str, Tensor]) -> Callable[[], None]:
        if (folder / "config.json").exists():
            staged = checkpoint.read_checkpoint(self.config, tensors.items(), folder)
            self._shape.check_same(staged.shape)
        check_same_form(self._form, head := self._build(checkpoint.renamed(tensors)))
        return self.device.stage_weights(self.head, head)

    def _load(self, target: Any) -> EagleHead:
        model, weights = self.config.model_config, draft_weights(self.config)
        self._shape, translation, tensors = checkpoint.read_checkpoint(self.config, weights)
        for note in translation.notes:
            logger.info("hpu-specdec %s.", note)
        self._shared = checkpoint.shared_names(self._shape, tensors)
        # A swapped-in head must have these sizes too, although vLLM may shorten the context later.
        self._sizes = model.get_vocab_size(), model.max_model_len
        head = self._build(tensors)
        self._form = fp8_form(head)
        self.device.load_module(head)
        targets = {"embed_tokens": input_embedding(target), "lm_head": LMHead(target)}
        for name in self._shared:
            setattr(head, name, targets[name])
        return head

    def _build(self, tensors: dict[str, Tensor]) -> EagleHead:
        assert self.config.speculative_config is not None
        tensors, kv_scales = dequantised(tensors, self._shape.layers)
        head = checkpoint.build_head(self._shape, tensors, self._shared, *self._sizes)
        head.kv_scales = kv_scales
        if self.config.speculative_config.draft_parallel_config.tensor_parallel_size > 1:
            checkpoint.shard_head(head)
        cast_head(self.config, head)
        return head
