"""What differs between devices. Code outside this package never asks which one it is on."""

import os

from hpu_specdec.devices.base import Device, Limits

__all__ = ["Device", "Limits", "device_class"]


def device_class() -> type[Device]:
    """The device that `HPU_SPECDEC_DEVICE` names. There is no fallback."""
    name = os.environ.get("HPU_SPECDEC_DEVICE", "hpu").strip().lower()
    if name == "cpu":
        from hpu_specdec.devices.cpu import CPUDevice

        return CPUDevice
    if name == "hpu":
        raise ValueError(
            "This version of hpu-specdec cannot drive a Gaudi; "
            "set HPU_SPECDEC_DEVICE=cpu to run the same runner on the CPU."
        )
    raise ValueError(f"HPU_SPECDEC_DEVICE must be hpu or cpu, not {name!r}.")
