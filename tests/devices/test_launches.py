"""The host is not the pace: what a model of real depth costs in launches, traces and passes."""

from unittest.mock import patch

import pytest

from hpu_specdec.config.limits import GAUDI
from hpu_specdec.devices import device_class
from tests.support.checkpoints.block_heads import make_block_head
from tests.support.checkpoints.models import make_head, save_head, save_target
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import on_sim, when_compiling, wide
from tests.support.dynamo import without_dynamo
from tests.support.engine import Engine, prompt, speculation
from tests.support.operators import per_steady_step
from tests.support.trees import with_trees

pytestmark = [on_sim, when_compiling, wide]


@pytest.fixture(
    scope="module", params=[{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=str
)
def engine(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("deep")
    sizes = {"num_hidden_layers": 32, "max_position_embeddings": 512}
    target = save_target(folder / "target", **sizes)
    head = speculation(save_head(make_head(target, steps=0), folder / "head"))
    # Other tests show that Dynamo makes one graph of each, and `benchmarks/graphs.py` uses it here.
    with patch.object(device_class(), "limits", GAUDI), without_dynamo():
        return Engine(
            target,
            head,
            max_num_seqs=32,
            max_model_len=512,
            block_size=128,
            **request.param,
        )


@pytest.mark.parametrize(
    ("sampling", "most"), [({}, 16), ({"temperature": 0.7, "top_k": 20, "top_p": 0.9}, 18)]
)
def test_launches_in_a_steady_step(engine, sampling, most):
    keys = ("launches", "host_reads", "uploads")
    replays = engine.worker.device.counters.launches
    before = engine.stats["launches"]
    launches, *transfers = per_steady_step(engine, 16, keys, steps=2, **sampling)
    assert launches <= most and transfers == [1, 1]
    # The card counts operators outside graphs too, and the host counts only graphs.
    assert engine.stats["launches"] - before == engine.worker.device.counters.launches - replays


def test_launches_with_a_block_head_and_with_a_tree(tmp_path):
    target = save_target(tmp_path / "target", num_hidden_layers=32, max_position_embeddings=512)
    head = make_block_head(target, "dspark", steps=0, block=7)
    config, counts = speculation(head.save(tmp_path / "head"), 7, "dspark"), []
    for settings in ({}, with_trees(32)):
        with patch.object(device_class(), "limits", GAUDI), without_dynamo():
            engine = Engine(target, config, max_model_len=512, block_size=128, **settings)
        counts.append(per_steady_step(engine, 2, ("launches", "host_reads", "uploads"), steps=1))
    (chain, *transfers), (tree, *tree_transfers) = counts
    assert chain <= 14 and tree <= chain + 4, counts
    assert transfers == tree_transfers == [1, 1]


def test_short_prompts_share_a_pass(engine):
    before = engine.stats
    answers = engine.run([prompt(20, seed) for seed in range(16)], 1)
    assert engine.stats["target_passes"] - before["target_passes"] <= 2
    if engine.core.vllm_config.quant_config is None:
        assert_greedy(engine.target, answers)
