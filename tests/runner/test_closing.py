"""An engine that ends leaves nothing behind. Engines share Dynamo's traces, so no other is open."""

import gc

import pytest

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
        return sum(type(found).__name__ in ("Tape", "Program") for found in gc.get_objects())

    before = live_graphs()
    with always_dynamo():
        engine = Engine(target, max_num_seqs=1, max_model_len=77)
    engine.run([prompt(5)], 2)
    assert live_graphs() > before
    engine.worker.shutdown()
    assert live_graphs() <= before
