"""Drafters guess the target's next tokens. A wrong guess costs time and never changes text."""

from pkgutil import resolve_name

from torch import nn
from vllm.config import VllmConfig

from hpu_specdec.config.widths import proposers_of
from hpu_specdec.devices import Device
from hpu_specdec.drafters.base import Drafter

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
    """That of the speculative config's method."""
    return _class_of(proposers_of(config)[0])


def load_proposers(config: VllmConfig, target: nn.Module, device: Device) -> dict[str, Drafter]:
    return {method: _class_of(method)(config, target, device) for method in proposers_of(config)}


def _class_of(method: str) -> type[Drafter]:
    return resolve_name(f"{__name__}.{METHODS[method]}")
