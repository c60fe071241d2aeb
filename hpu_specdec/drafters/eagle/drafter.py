"""Drafting with an EAGLE or EAGLE-3 head."""

from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.devices import Device
from hpu_specdec.drafters.eagle.checkpoint import EagleCheckpoint
from hpu_specdec.drafters.heads.autoregressive import HeadDrafter
from hpu_specdec.drafters.heads.loader import HeadLoader


class EagleDrafter(HeadDrafter):
    learns = True

    def __init__(self, config: VllmConfig, target: nn.Module, device: Device) -> None:
        super().__init__(config, target, device)
        self._loader = HeadLoader(EagleCheckpoint, config, device)
        head = self._loader.load(target)
        self.aux_layer_ids = head.config.aux_layer_ids
        self.aux_hidden_size = head.config.aux_hidden_size
        self.set_head(head, head.config.sliding_windows)

    @classmethod
    def unsupported(cls, config: VllmConfig) -> Iterator[str]:
        EagleCheckpoint(config)  # Its errors name the key at fault.
        return iter(())

    def stage_weights(self, folder: Path, tensors: dict[str, Tensor]) -> Callable[[], None]:
        return self._loader.stage_weights(folder, tensors)
