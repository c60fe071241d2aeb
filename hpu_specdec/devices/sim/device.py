"""The Gaudi device, pointed at the simulated card."""

from hpu_specdec.devices.hpu.device import HPUDevice
from hpu_specdec.devices.sim.card import CARD, DEVICE


class SimDevice(HPUDevice):
    torch_device = DEVICE  # PyTorch lets no Python code stand behind the name "hpu".

    def transfers(self) -> dict[str, int]:
        """As the card saw them, so that none can slip past `upload` and `read`."""
        return {"host_reads": CARD.reads, "uploads": CARD.uploads}
