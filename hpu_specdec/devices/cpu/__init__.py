"""The tuned CPU device: the quick start, and where time is measured."""

from hpu_specdec.devices.cpu.device import CPUDevice

__all__ = ["CPUDevice"]
