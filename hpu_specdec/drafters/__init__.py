"""Drafters guess the target's next tokens. A wrong guess costs time and never changes text."""

from pkgutil import resolve_name

from torch import nn
from vllm.config import VllmConfig

from hpu_specdec.config.settings import settings_of
from hpu_specdec.devices import Device
from hpu_specdec.drafters.base import Drafter, DraftInputs, Noise, TargetPass
from hpu_specdec.drafters.lookup import HeadWithLookup, LookupDrafter

__all__ = [
    "METHODS",
    "DraftInputs",
    "Drafter",
    "Noise",
    "TargetPass",
    "drafter_class",
    "load_drafter",
]

# The classes are given by name, since some take seconds to import.
METHODS = {
    "eagle": "eagle.drafter:EagleDrafter",
    "eagle3": "eagle.drafter:EagleDrafter",
    "dflash": "dflash.drafter:BlockDrafter",
    "dspark": "dflash.drafter:BlockDrafter",
    "mtp": "mtp.drafter:MTPDrafter",
    "draft_model": "draft_model:ModelDrafter",
    "ngram": "lookup:LookupDrafter",
    "ngram_gpu": "lookup:LookupDrafter",
}


def drafter_class(config: VllmConfig) -> type[Drafter]:
    assert config.speculative_config is not None
    return resolve_name(f"{__name__}.{METHODS[str(config.speculative_config.method)]}")


def load_drafter(config: VllmConfig, target: nn.Module, device: Device) -> Drafter:
    drafter = drafter_class(config)(config, target, device)
    if settings_of(config).lookup and not isinstance(drafter, LookupDrafter):
        return HeadWithLookup(drafter, LookupDrafter(config, target, device))
    return drafter
