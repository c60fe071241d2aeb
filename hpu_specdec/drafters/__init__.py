"""Drafters guess the target's next tokens. A wrong guess costs time and never changes text."""

from collections.abc import Callable

from torch import nn
from vllm.config import VllmConfig

from hpu_specdec.devices import Device
from hpu_specdec.drafters.base import Drafter, DraftStart, Noise
from hpu_specdec.drafters.eagle import EagleDrafter
from hpu_specdec.drafters.lookup import HeadWithLookup, LookupDrafter
from hpu_specdec.settings import settings_of

__all__ = ["DraftStart", "Drafter", "Noise", "load_drafter"]

_BY_METHOD: dict[str | None, Callable[[VllmConfig, nn.Module, Device], Drafter]] = {
    "eagle": EagleDrafter,
    "eagle3": EagleDrafter,
    "ngram": LookupDrafter,
    "ngram_gpu": LookupDrafter,
}


def load_drafter(config: VllmConfig, target: nn.Module, device: Device) -> Drafter:
    assert config.speculative_config is not None
    drafter = _BY_METHOD[config.speculative_config.method](config, target, device)
    if settings_of(config).lookup and not isinstance(drafter, LookupDrafter):
        return HeadWithLookup(drafter, LookupDrafter(config, target, device))
    return drafter
