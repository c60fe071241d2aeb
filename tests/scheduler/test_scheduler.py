"""What the scheduler plans, and what it makes of a result, against a fake runner."""

import pickle

import pytest
from vllm.lora.request import LoRARequest

from hpu_specdec.config.widths import DraftPlan
from hpu_specdec.scheduler.messages import StepPlan, StepTimes
from tests.support.engine import BLOCK, force_plans, prompt, speculation
from tests.support.fake_runner import FakeRunner
from tests.support.learning import settings
from tests.support.trees import with_trees

LOOKUP = {"method": "ngram", "num_speculative_tokens": 3}


def hit_of(runner, name, tokens):
    runner.add(name, tokens, 1)
    [new] = runner.run(3)[0].scheduled_new_reqs
    return new.num_computed_tokens


@pytest.mark.parametrize(("config", "proposers"), [(None, ()), (LOOKUP, ("ngram",))])
def test_every_step_has_a_plan_that_can_be_sent(target, config, proposers):
    runner = FakeRunner(target, config and dict(config))
    runner.add("a", prompt(5), 3)
    plans = [pickle.loads(pickle.dumps(plan)) for plan in runner.run(6)]
    assert {(type(plan), plan.drafts.proposers) for plan in plans} == {(StepPlan, proposers)}
    assert not plans[-1].num_scheduled_tokens and runner.outputs[-1].finished


def test_the_cache_has_the_blocks_that_the_workers_kept(target):
    scheduler = FakeRunner(target, num_blocks=11).scheduler
    assert scheduler.kv_cache_manager.block_pool.num_gpu_blocks == 11


def test_a_one_token_prefill_is_not_padded_with_drafts(target, head_folder):
    runner = FakeRunner(target, speculation(head_folder))
    runner.add("decoding", prompt(5))
    runner.run(3)  # vLLM pads a prefill only beside a request that is decoding.
    runner.add("new", prompt(1))
    assert runner.step().num_scheduled_tokens == {"decoding": 1 + 3, "new": 1}


def test_a_tree_has_room_for_all_its_nodes(target, head_folder):
    runner = FakeRunner(target, speculation(head_folder), **with_trees(2 * BLOCK))
    runner.add("a", prompt(5))
    runner.run(2)
    [blocks] = runner.scheduler.kv_cache_manager.get_block_ids("a")
    assert len(blocks) == 3


def test_a_hit_keeps_its_last_block_until_the_drafter_has_new_weights(target, head_folder):
    runner, tokens = FakeRunner(target, speculation(head_folder)), prompt(2 * BLOCK + 1)
    assert [hit_of(runner, name, tokens) for name in "ab"] == [0, 2 * BLOCK]
    runner.step(has_new_draft_weights=True)
    runner.step()
    assert hit_of(runner, "c", tokens) == 0


def test_a_plan_has_the_proposers_that_were_chosen_with_its_k(target, head_folder):
    chosen = [DraftPlan(3, ("eagle3", "ngram"), 2), DraftPlan(1, ("ngram",), 1)]
    runner = FakeRunner(target, speculation(head_folder), **settings(adaptive=True, lookup=True))
    force_plans(runner, *chosen)
    runner.add("a", prompt(5))
    plans = runner.run(5)[1:]
    assert [plan.drafts for plan in plans] == chosen * 2
    assert [len(plan.scheduled_spec_decode_tokens["a"]) for plan in plans] == [3, 1] * 2


@pytest.mark.parametrize(("num_accepted", "k"), [(0, 0), (3, 3)])
def test_adaptive_k_learns_from_the_results(target, num_accepted, k):
    runner = FakeRunner(target, dict(LOOKUP), **settings(adaptive=True))
    runner.num_accepted = num_accepted
    runner.add("a", prompt(5), 120)
    plans = []
    for _ in range(30):
        seconds = 10 + 3 * runner.scheduler.draft_policy.next_drafts.num_drafts
        plans.append(runner.step(times=StepTimes({"verify": seconds}, {})))
    assert plans[-1].drafts.num_drafts == k


def test_pruned_drafts_are_not_counted_as_rejected(target):
    runner = FakeRunner(target, dict(LOOKUP))
    runner.add("a", prompt(5))
    runner.run(2)
    runner.step(num_pruned_drafts={"a": 2})
    runner.step()
    assert [stats.num_draft_tokens for stats in runner.draft_stats] == [3, 1]


def test_a_failure_ends_those_that_share_its_block_and_leaves_no_hit(target):
    runner, stem = FakeRunner(target), prompt(2 * BLOCK)
    prompts = {"failed": [*stem, 1], "twin": [*stem, 2], "other": stem[:BLOCK] + prompt(BLOCK + 1)}
    for name, tokens in prompts.items():
        runner.add(name, tokens)
    runner.step(not_finite={"failed": BLOCK + 3})
    plans = runner.run(3)
    assert runner.errors.keys() == {"failed", "twin"} and "not finite" in runner.errors["twin"]
    assert {output.request_id for output in runner.outputs if output.new_token_ids} == {"other"}
    assert sum(plan.num_not_finite for plan in plans) == 2
    assert hit_of(runner, "later", [*stem, 3]) == 0


def test_the_recorder_hears_once_of_the_whole_text(target, head_folder, tmp_path):
    runner = FakeRunner(target, speculation(head_folder), **settings(spool=tmp_path))
    runner.add("a", prompt(5), 2)
    [finished] = [plan.finished_requests for plan in runner.run(6) if plan.finished_requests]
    assert finished == {"a": ([*prompt(5), 7, 7], 5)}


def test_a_request_waits_for_its_adapter_and_lets_others_pass(target):
    runner, versions = FakeRunner(target, enable_lora=True, max_loras=2), {"good": 77}
    runner.answers |= {
        "hpu_specdec_read_lora": False,
        "hpu_specdec_poll_loras": lambda loras, _: [False] * len(loras),
        "hpu_specdec_hold_lora": lambda lora, _: versions.get(lora.lora_name, "It is refused."),
    }
    for key, name in enumerate(["good", "bad"], 1):
        runner.add(name, prompt(5), lora_request=LoRARequest(name, key, "folder"))
    runner.add("base", prompt(5))
    assert {key for plan in runner.run(3) for key in plan.num_scheduled_tokens} == {"base"}

    runner.answers["hpu_specdec_read_lora"] = True
    runner.answers["hpu_specdec_poll_loras"] = lambda loras, _: [True] * len(loras)
    [new] = [new for plan in runner.run(3) for new in plan.scheduled_new_reqs]
    assert (new.req_id, new.lora_request.lora_int_id) == ("good", 77)
    assert runner.errors == {"bad": "It is refused."}


def test_a_recurrent_target_starts_from_the_snapshot_that_a_plan_saved(pairs):
    options = {"enable_prefix_caching": True, "language_model_only": True}
    runner = FakeRunner(pairs("qwen3_5+mtp").target, **options)
    runner.add("first", tokens := prompt(3 * BLOCK + 2), 1)
    chunk, rest, *_ = runner.run(4)
    assert [chunk.num_scheduled_tokens["first"], rest.snapshots_to_save] == [2 * BLOCK, {}]
    runner.add("second", tokens + prompt(9))
    plan = runner.step()
    assert plan.scheduled_new_reqs[0].num_computed_tokens == 2 * BLOCK, "three blocks are cached"
    assert plan.snapshots_to_restore == {"second": chunk.snapshots_to_save["first"]}
