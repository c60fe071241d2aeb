"""The KV cache gets what is left after the drafter and the widest verify."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from hpu_specdec.devices.cpu import CPUDevice
from tests.support.checkpoints.models import HIDDEN, VOCAB, save_target
from tests.support.checkpoints.reference import assert_greedy
from tests.support.engine import BLOCK, Engine, prompt

FREE = 256 * 2**20
LAYER_BYTES = BLOCK * 2 * 2 * 16 * 4  # keys and values, two heads of 16, float32


def test_sizing(engines, monkeypatch):
    monkeypatch.setattr(CPUDevice, "free_memory", lambda _: FREE)
    monkeypatch.setattr(CPUDevice, "limits", replace(CPUDevice.limits, max_cache_tokens=2**24))
    working = {}
    for k, layers in [(0, 8), (8, 9)]:
        engine = engines(
            k,
            num_gpu_blocks_override=None,
            gpu_memory_utilization=1.0,
            max_model_len=BLOCK,
            max_num_seqs=64,
            enforce_eager=True,
        )
        working[k] = engine.stats["working_memory_bytes"]
        blocks = engine.scheduler.kv_cache_config.num_blocks
        block_end = 3 * HIDDEN * 4 if k else 0  # the aux hidden states of a block's last token
        assert blocks == (FREE - working[k]) // (layers * LAYER_BYTES + block_end)
        caches = [
            c for layer in engine.runner.attention.values() for c in (layer.keys, layer.values)
        ]
        assert sum(cache.nbytes for cache in caches) == blocks * layers * LAYER_BYTES
    # At the least, eight more positions of logits and of noise for each row.
    assert working[8] - working[0] > 2 * 8 * 64 * VOCAB * 4


def test_an_explicit_cache_size(engines):
    engine = engines(
        num_gpu_blocks_override=None, kv_cache_memory_bytes=20 * 9 * LAYER_BYTES, enforce_eager=True
    )
    assert engine.scheduler.kv_cache_config.num_blocks == 20


def test_the_widest_pass_holds_three_times_its_logits_at_most(tmp_path):
    vocab_size = 16384  # Enough for the logits to outweigh all else, as they do in a real model.
    target = save_target(tmp_path, vocab_size=vocab_size, num_hidden_layers=1)
    lookup = {"method": "ngram", "num_speculative_tokens": 3}
    sizes = {"max_model_len": BLOCK, "max_num_seqs": 256, "num_gpu_blocks_override": None}
    engine = Engine(target, lookup, enforce_eager=True, **sizes)
    rows, width, *_ = engine.runner.batcher.decode_buckets.largest
    logits = rows * width * vocab_size * 4
    assert logits < engine.stats["working_memory_bytes"] < 3 * logits


@pytest.mark.parametrize("taken_by_graphs", [0, 200 * 2**20])
def test_the_cache_leaves_room_for_graphs(target, few_buckets, monkeypatch, taken_by_graphs):
    """They are estimated before warm-up, and measured after it."""

    def free_memory(device):
        return FREE - taken_by_graphs * bool(device.counters.graphs)

    monkeypatch.setattr(CPUDevice, "free_memory", free_memory)
    monkeypatch.setattr(CPUDevice, "limits", replace(CPUDevice.limits, max_cache_tokens=2**24))
    engine = Engine(target, warm=True, num_gpu_blocks_override=None, gpu_memory_utilization=1.0)
    cache = engine.scheduler.kv_cache_manager.block_pool.num_gpu_blocks * 8 * LAYER_BYTES
    left = FREE - cache - engine.stats["working_memory_bytes"]
    least = taken_by_graphs or engine.stats["graphs"] * 2**15
    assert least <= left < least + 16 * 2**20
    assert_greedy(target, engine.run([prompt(9)], 4))


def test_graphs_that_leave_no_room_for_a_sequence(target, few_buckets, monkeypatch):
    monkeypatch.setattr(CPUDevice, "free_memory", lambda d: 0 if d.counters.graphs else FREE)
    with pytest.raises(ValueError, match="no room for a sequence of 128 tokens"):
        Engine(target, warm=True, num_gpu_blocks_override=None)


@pytest.mark.parametrize(("free", "is_returned"), [(2**28, True), (2**32, False)])
def test_freed_memory_is_returned_when_the_container_is_nearly_full(monkeypatch, free, is_returned):
    monkeypatch.setattr("hpu_specdec.devices.cpu.container.free_memory", lambda: free)
    monkeypatch.setattr("hpu_specdec.devices.cpu.device.return_freed_memory", trim := Mock())
    CPUDevice().upload(torch.zeros(1))
    assert trim.called == is_returned
