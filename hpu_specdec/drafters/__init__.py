"""Drafters guess the target's next tokens. A wrong guess costs time and never changes text."""

from torch import nn
from vllm.config import VllmConfig

from hpu_specdec.devices import Device
from hpu_specdec.drafters.base import Drafter, DraftStart, Noise
from hpu_specdec.drafters.eagle import EagleDrafter

__all__ = ["DraftStart", "Drafter", "Noise", "load_drafter"]

_BY_METHOD: dict[str | None, type[Drafter]] = {"eagle": EagleDrafter, "eagle3": EagleDrafter}


def load_drafter(config: VllmConfig, target: nn.Module, device: Device) -> Drafter:
    assert config.speculative_config is not None
    return _BY_METHOD[config.speculative_config.method](config, target, device)
