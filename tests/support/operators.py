"""Watching what a step costs: its operators, and its transfers."""

from contextlib import contextmanager
from unittest.mock import Mock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.devices import DEVICE
from tests.support.engine import prompt


class Operators(TorchDispatchMode):
    """Records every operator that runs on the CPU device, outside its native replays."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator.overloadpacket, args))
        return operator(*args, **(kwargs or {}))


@contextmanager
def _gathers(device, block_size):
    """Fills a list with the tensor and the indices of each gather, on the CPU or the simulator."""
    found = []
    if DEVICE == "sim":
        from hpu_specdec.devices.sim import card

        def watched(operator, args, kwargs, compute=card.compute):
            if card.name_of(operator) == "index_select":
                found.append((args[0], args[2]))
            return compute(operator, args, kwargs)

        with patch.object(card, "compute", watched):
            yield found
        return
    # A recorded program would show no operator.
    from hpu_specdec.devices.cpu import attention

    attend = Mock(wraps=attention.KERNELS.attend)
    with (
        Operators() as operators,
        patch.object(device.graphs, "capturing", False),
        patch.dict(
            device.kernels.paged, {torch.float32: attention.KERNELS._replace(attend=attend)}
        ),
    ):
        yield found
    for operator, args in operators.calls:
        if operator is torch.ops.aten.index_select:
            found.append((args[0], args[2]))
    for (_, keys, _, head_rows, block_ids, *_), _ in attend.call_args_list:
        found.append((keys, head_rows.unsqueeze(1) // block_size + block_ids))


def per_steady_step(engine, batch, keys=("host_reads", "uploads"), steps=6, **sampling):
    """How much each of these stats grows in a step of steady decoding."""
    with patch.object(engine, "watching", False):
        for seed in range(batch):
            engine.add(prompt(5, seed), 4 * (3 + steps) + 4, **sampling)
        engine.step(3)
        before = engine.stats
        engine.step(steps)
        after = engine.stats
        engine.drain()
    assert after["steps"] - before["steps"] == steps
    return tuple((after[key] - before[key]) / steps for key in keys)


def gathered_blocks(engine, lengths):
    """How many blocks of a layer's keys the first decode reads, with and without padding.

    It must read them in place or in one gather, and none of them twice.
    """
    for seed, length in enumerate(lengths):
        engine.add(prompt(length, seed), 8)
    engine.step()
    batcher = engine.runner.batcher
    with (
        _gathers(engine.runner.device, engine.runner.block_size) as gathers,
        patch.object(batcher, "build_decode", wraps=batcher.build_decode) as build,
    ):
        engine.step()
    engine.drain()
    layer = next(iter(engine.runner.target.attention.values()))
    *_exchanged, pages = [
        pages.flatten().tolist()
        for cache, pages in gathers
        if cache.data_ptr() == layer.keys.data_ptr()
    ]
    real = [page for page in pages if page not in layer.head_pages.tolist()]
    assert len(real) == len(set(real))
    padded, real = (len(each) / layer.spec.num_kv_heads for each in (pages, real))
    shape, _, _, order = build.call_args.args
    if order is None:
        assert not _exchanged
        return padded, real
    return padded + shape.blocks // 2, real + (order < shape.blocks // 2).sum()
