"""Which device the tests run on. A process has one, in one mode."""

import os

import pytest

DEVICE = os.environ["HPU_SPECDEC_DEVICE"]
LAZY = DEVICE != "cpu" and os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"

on_sim = pytest.mark.skipif(DEVICE != "sim", reason="looks inside the simulator")
# The simulator is slow, so it skips what differs from its other cases only on the host.
not_on_sim = pytest.mark.skipif(DEVICE == "sim", reason="the CPU device covers it")
when_lazy = pytest.mark.skipif(not LAZY, reason="is about HPU graphs")
when_compiling = pytest.mark.skipif(DEVICE == "cpu" or LAZY, reason="is about torch.compile")


def worker_start():
    """Forking spares each rank its imports, but only this process's first engines can do it."""
    import torch.distributed

    clean = torch.get_num_threads() == 1 and not torch.distributed.is_initialized()
    return "fork" if clean and DEVICE != "hpu" else "spawn"
