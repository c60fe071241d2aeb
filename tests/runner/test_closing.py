"""An engine that ends leaves nothing behind. Engines share Dynamo's traces, so no other is open."""

import gc

import pytest
import torch

from tests.support.devices import DEVICE, also_lazy, wide
from tests.support.dynamo import always_dynamo
from tests.support.engine import Engine, prompt


@pytest.mark.skipif(DEVICE == "hpu", reason="a card does not show its graphs")
@pytest.mark.order(1)
@also_lazy
@wide
def test_an_engine_that_is_shut_down_frees_its_graphs(target):
    def live_graphs():
        gc.collect()
        ours = sum(type(found).__name__ in ("Tape", "_Trace") for found in gc.get_objects())
        return ours + len(torch.jit._state._python_cu.get_functions())

    before = live_graphs()
    with always_dynamo():
        engine = Engine(target, max_num_seqs=1, max_model_len=77)
    engine.run([prompt(5)], 2)
    assert live_graphs() > before
    engine.worker.shutdown()
    assert live_graphs() <= before
