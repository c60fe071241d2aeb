"""A clock that only graphs move, so that a test knows what each step truly costs."""

from types import SimpleNamespace

from hpu_specdec.devices import device_class
from hpu_specdec.devices.graphs import Graphs


def clock_of_graphs(monkeypatch, **seconds):
    """For engines that start from now on, a graph takes the `seconds` of its family, or none."""
    clock = SimpleNamespace(now=0, seconds=seconds)

    def timed(self, family, *args, wrap=Graphs.wrap):
        graph = wrap(self, family, *args)

        def run(*inputs):
            clock.now += seconds.get(family, 0)
            return graph(*inputs)

        return run

    monkeypatch.setattr(Graphs, "wrap", timed)
    # The graphs within one that is joined would not be called.
    monkeypatch.setattr("hpu_specdec.devices.cpu.replay.NativeGraphs.join", Graphs.join)
    monkeypatch.setattr(device_class(), "timestamp", lambda _: clock.now)
    monkeypatch.setattr(device_class(), "seconds_between", lambda _, start, end: end - start)
    return clock
