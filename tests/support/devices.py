"""Which device the tests run on, and the marks that choose its tests. A process has one mode."""

import os

import pytest
import torch

DEVICE = os.environ["HPU_SPECDEC_DEVICE"]
LAZY = DEVICE != "cpu" and os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"
# A server for which the way of starting does not matter need not import vLLM in each process.
FORKING = {} if DEVICE == "hpu" else {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}

# It only adds a combination to what another test covers, and so runs under `--wide`.
wide = pytest.mark.wide
wide_on_sim = wide if DEVICE == "sim" else pytest.mark.skipif(False, reason="")
# In lazy mode the simulator runs these alone: a smoke test, and that mode's own contract.
also_lazy = pytest.mark.lazy
# It forks its ranks, which a process can do only before it has had an engine of its own.
runs_first = pytest.mark.order(0)

on_gaudi = pytest.mark.skipif(DEVICE == "cpu", reason="is about the Gaudi code")
on_sim = pytest.mark.skipif(DEVICE != "sim", reason="looks inside the simulator")
# The simulator is slow, so it skips what differs from its other cases only on the host.
not_on_sim = pytest.mark.skipif(DEVICE == "sim", reason="the CPU device covers it")
when_compiling = pytest.mark.skipif(DEVICE == "cpu" or LAZY, reason="is about torch.compile")


def when_lazy(test):
    return also_lazy(pytest.mark.skipif(not LAZY, reason="is about HPU graphs")(test))


def marked(mark, *values):
    """Cases of a test with one parameter, each with the mark."""
    return [pytest.param(value, marks=mark) for value in values]


def worker_start():
    """Forking spares each rank its imports, but only this process's first engines can do it."""
    clean = torch.get_num_threads() == 1 and not torch.distributed.is_initialized()
    return "fork" if clean and DEVICE != "hpu" else "spawn"
