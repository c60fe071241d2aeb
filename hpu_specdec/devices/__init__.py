"""What differs between devices. Code outside this package never asks which one it is on."""

import os
from importlib.util import find_spec

from hpu_specdec.devices.base import NO_GAUDI, Device
from hpu_specdec.devices.hpu.environment import set_bridge_defaults

__all__ = ["Device", "choose_start_method", "device_class"]


def _chosen() -> str:
    return os.environ.get("HPU_SPECDEC_DEVICE", "hpu").strip().lower()


def choose_start_method() -> None:
    """`vllm serve` spawns its engine for the sake of accelerators, unless told otherwise first.

    The CPU has no driver that a fork would break, and a fork need not import vLLM again.
    """
    if _chosen() == "cpu":
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")


def device_class(name: str | None = None) -> type[Device]:
    """By default, the device that `HPU_SPECDEC_DEVICE` names. There is no fallback."""
    name = name or _chosen()
    if name == "cpu":
        from hpu_specdec.devices.cpu import CPUDevice

        return CPUDevice
    if name == "sim":
        from hpu_specdec.devices.sim.bridge import install

        install()
        set_bridge_defaults()
        from hpu_specdec.devices.sim.device import SimDevice

        return SimDevice
    if name == "hpu":
        if find_spec("habana_frameworks") is None:
            raise ValueError(f"Intel's habana_frameworks is not installed. {NO_GAUDI}")
        set_bridge_defaults()
        from hpu_specdec.devices.hpu.device import HPUDevice

        return HPUDevice
    raise ValueError(f"HPU_SPECDEC_DEVICE must be hpu, cpu or sim, not {name!r}.")
