"""Invariants 3, 4 and 5. docs/architecture.md says where the others are tested."""

import json
import random
import sys
from pathlib import Path

import pytest
import torch

import hpu_specdec
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.warmup import dummy_prefill
from tests.support.devices import wide
from tests.support.edges import TIGHT
from tests.support.engine import BLOCK, MAX_LEN, Engine, prompt, speculation
from tests.support.operators import Operators, gathered_blocks
from tests.support.workloads import EVERY_OPTION, VARIANTS

aten = torch.ops.aten


@pytest.mark.parametrize(("k", "batch"), [(0, 1), (0, 2), (1, 2), (3, 1), (8, 2)])
def test_one_read_and_one_upload_a_step(engines, k, batch):
    check_steady_steps(engines(k, max_num_seqs=2), batch)


def test_one_read_a_step_in_a_full_batch(engines):
    check_steady_steps(engines(), 8)


def check_steady_steps(engine, batch):
    for n in range(batch):
        engine.add(prompt(5, n), 100, temperature=n % 2)
    engine.step(3)
    before = engine.stats
    reads = []

    def to_numpy(tensor):
        reads.append(Path(sys._getframe(1).f_code.co_filename))
        return numpy(tensor)

    numpy = torch.Tensor.numpy
    with Operators() as operators, pytest.MonkeyPatch.context() as patch:
        for read in ("tolist", "cpu"):  # On the CPU these run no operator.
            patch.setattr(torch.Tensor, read, None)
        patch.setattr(torch.Tensor, "numpy", to_numpy)
        patch.setattr(engine, "watching", False)
        engine.step(6)
    after = engine.stats
    engine.drain()

    change = {key: after[key] - before[key] for key in ("steps", "host_reads", "uploads")}
    assert change == {"steps": 6, "host_reads": 6, "uploads": 6}
    # The counters see only reads that go through the device, so look for others as well.
    used = {operator for operator, _ in operators.calls}
    assert aten.empty in used and not engine.runner.device.graphs.fallbacks
    assert [path.name for path in reads] == ["input_batch.py", "output.py"] * 6, (
        "the upload, and the one read"
    )
    assert not used & {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero}


@pytest.mark.parametrize("lengths", [[100], [100, 3, 3, 3, 3, 3, 3, 3]])
def test_verify_gathers_each_block_once(engines, lengths):
    padded, real = gathered_blocks(engines(3), lengths)
    assert real == sum(-(-length // BLOCK) for length in lengths)
    assert padded == gathered_blocks(engines(0), lengths)[0]


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (3, TIGHT),
        pytest.param(0, TIGHT, marks=wide),
        pytest.param(1, {"max_num_seqs": 7}, marks=wide),
    ],
)
def test_nothing_is_captured_after_warm_up(engines, k, options):
    engine, dice = engines(k, warm=True, **options), random.Random(k)
    graphs = engine.stats["graphs"]
    for crowd in range(1, 9):
        for longest in (6, MAX_LEN - 1):
            for _ in range(crowd):
                length = dice.randint(max(1, longest - 70), longest)
                limit = min(dice.randint(1, 16), MAX_LEN - length)
                engine.add(prompt(length, dice.randrange(2)), limit, **dice.choice(VARIANTS))
                engine.step(dice.randrange(2))
            engine.drain()
    assert (engine.stats["graphs"], engine.stats["captures_after_warmup"]) == (graphs, 0)


def test_a_prefill_bucket_of_one_token_is_warmed_too(target, head_folder, tmp_path):
    buckets = {"version": 1, "block_size": BLOCK, "prefill": [[1, 8], [8, 8]], "decode": [[1, 8]]}
    (file := tmp_path / "buckets.json").write_text(json.dumps(buckets))
    settings = {"hpu_specdec": {"buckets": str(file)}}
    engine = Engine(target, speculation(head_folder), True, additional_config=settings)
    engine.run([prompt(1)], 2, **EVERY_OPTION)
    engine.run([prompt(9), prompt(2)], 2, prompt_logprobs=1)
    assert engine.stats["captures_after_warmup"] == 0


def test_a_shape_that_was_not_warmed_is_counted(engines):
    engine = engines(0, warm=True, max_num_seqs=1)
    runner = engine.runner
    with torch.inference_mode():
        dummy_prefill(
            runner,
            runner.batcher.prefill_buckets.largest._replace(query_len=5),
            1,
            SamplingFlags.NONE,
        )
    assert engine.stats["captures_after_warmup"] > 0


def test_graph_counts_add_and_ignore_depth(engines):
    engine = engines()
    batcher, graphs = engine.runner.batcher, engine.stats["graphs_by_family"]
    prefills, decodes = batcher.prefill_buckets.shapes, batcher.decode_buckets.shapes
    # The regions are the first layer, any other layer, and the final norm, which reads no block.
    widths, sizes = {shape.query_len for shape in prefills}, {s[:2] for s in prefills + decodes}
    shapes = len(prefills) + len(decodes)
    assert graphs["target"] == 2 * shapes + len({rows * width for rows, width in sizes})
    assert graphs["draft"] == sum(shape.query_len > 1 for shape in decodes)
    # A plain step leaves its tokens in the backlog, which has a graph for each width of a prefill.
    assert graphs["ingest"] == sum(width > 1 for _, width in sizes) + len(widths)


def test_enforce_eager_captures_nothing(engines):
    eager = engines(enforce_eager=True)
    assert eager.run([prompt(20)])[0].bursts == engines().run([prompt(20)])[0].bursts
    assert eager.stats["graphs"] == 0


def test_the_plugin_is_inert_unless_asked_for(monkeypatch):
    assert hpu_specdec.register() is not None
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cuda")
    assert hpu_specdec.register() is None
    monkeypatch.delenv("VLLM_TARGET_DEVICE")
    assert hpu_specdec.register() is None
