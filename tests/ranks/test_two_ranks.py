"""Tensor parallelism. The workers are processes of their own, and each takes a card."""

import os

import pytest
import torch

from tests.support import edges
from tests.support.checkpoints.models import save_head
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import DEVICE, LAZY, also_lazy, on_gaudi, runs_first, wide, worker_start
from tests.support.dynamo import without_dynamo
from tests.support.engine import Engine, prompt, speculation
from tests.support.learning import assert_captured, other_head, settings, take_samples, until
from tests.support.workloads import VARIANTS

pytestmark = [on_gaudi, runs_first, wide, also_lazy]
# Each start costs much, so the simulator's modes share the two kinds of drafter between them.
DRAFT_RANKS = [2, 1] if DEVICE == "hpu" else [1 if LAZY else 2]
CARDS = os.environ.get("HABANA_VISIBLE_MODULES", "0,1").split(",")[1::-1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module", params=DRAFT_RANKS, ids=lambda n: f"drafter on {n}")
def engine(target, head_folder, folder, request):
    config = speculation(head_folder, draft_tensor_parallel_size=request.param)
    with pytest.MonkeyPatch.context() as patch, without_dynamo():
        patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
        patch.setenv("HABANA_VISIBLE_MODULES", ",".join(CARDS))
        patch.setenv("VLLM_DECODE_BS_BUCKET_MIN", "8")
        patch.setenv("VLLM_DECODE_BLOCK_BUCKET_MIN", "64")
        ours = settings(spool=folder / "spool", watch=folder / f"heads-{request.param}")
        engine = Engine(target, config, warm=True, tensor_parallel_size=2, **edges.TIGHT, **ours)
    yield engine
    engine.core.model_executor.shutdown()


def slot_tables(worker):
    tables = worker.runner.tables
    return [table.tolist() for table in (tables.num_computed_tokens, tables.sampled_token_ids)]


def spoil_second_drafter(worker):
    if worker.rank == 1:
        with torch.inference_mode():
            worker.runner.drafter.head.norm.weight.neg_()


def test_text_and_acceptance(engine, target, head):
    for tokens in (prompt(1), prompt(45)):
        [answer] = engine.run([tokens], 30)
        assert answer.bursts == head.bursts(answer, 3)
    assert_greedy(target, edges.cache_hits(engine) + edges.draining(engine))


def test_ranks_take_the_listed_cards(engine):
    assert engine.llm.collective_rpc(lambda _: os.environ["HLS_MODULE_ID"]) == CARDS


def test_the_drafter_is_sharded_or_replicated(engine):
    ranks = engine.core.vllm_config.speculative_config.draft_tensor_parallel_size
    heads = engine.llm.collective_rpc(lambda worker: worker.runner.drafter.head.config.num_heads)
    assert heads == [4 // ranks] * 2


def test_ranks_agree_on_unseeded_requests(engine):
    answers = [engine.add(prompt(3), 12, temperature=0.6) for _ in range(6)]
    while engine.busy:
        engine.step()
        first, second = engine.llm.collective_rpc(slot_tables)
        assert first == second
    assert len({tuple(answer.tokens) for answer in answers}) > 3
    assert any(burst > 1 for answer in answers for burst in answer.bursts)


def test_the_first_rank_captures(engine, target, folder):
    engine.drain()
    take_samples(engine, folder / "spool")
    answers = engine.run([prompt(5, 7), prompt(45, 7)], 12)
    assert_captured(target, take_samples(engine, folder / "spool"), answers)


def test_all_ranks_swap_or_none(engine, head, head_folder, folder, tmp_path):
    def counts(new):
        engine.run([prompt(2)], 1)
        [answer] = engine.run([prompt(9)], 30)
        return answer.bursts == new.bursts(answer, 3), [s["swaps"] for s in engine.all_stats]

    def load(worker, folders):
        return worker.hpu_specdec_load_draft(str(folders[worker.rank]))["loaded"]

    new = other_head(head)
    there = save_head(new, tmp_path / "new")
    for folders in [(there, tmp_path), (there, head_folder)]:
        assert engine.llm.collective_rpc(load, args=(folders,)) == [False, False]
    assert counts(head) == (True, [0, 0])

    ranks = engine.core.vllm_config.speculative_config.draft_tensor_parallel_size
    there.rename(folder / f"heads-{ranks}")
    until(lambda: engine.run([prompt(3)], 20) and engine.stats["swaps"])
    assert counts(new) == (True, [1, 1]) and counts(head)[0] is False
    assert engine.llm.collective_rpc(load, args=([head_folder] * 2,)) == [True, True]


def test_no_rank_compiles_for_any_sampler_variant(engine):
    before = engine.stats["graphs_by_family"]
    for seed, variant in enumerate(VARIANTS):
        engine.add(prompt(20, seed), 6, **variant)
    engine.drain()
    assert engine.stats["graphs_by_family"] == before
    assert [stats["captures_after_warmup"] for stats in engine.all_stats] == [0, 0]


def test_ranks_agree_although_their_drafters_do_not(engine, target):
    engine.llm.collective_rpc(spoil_second_drafter)
    assert_greedy(target, engine.run([prompt(8)], 30))
    first, second = engine.llm.collective_rpc(slot_tables)
    assert first == second


def fail_next_step_of_second_rank(worker):
    def step(*args, step=worker.runner.step):
        worker.runner.step = step
        step(*args)  # It has taken part in every sum, so the first rank does not notice.
        raise MemoryError

    if worker.rank == 1:
        worker.runner.step = step


def test_an_error_on_the_second_rank_stops_the_engine(engine):
    """It comes last, since it ends the module's engine."""
    engine.llm.collective_rpc(fail_next_step_of_second_rank)
    with pytest.raises(RuntimeError):
        engine.run([prompt(8)], 30)
