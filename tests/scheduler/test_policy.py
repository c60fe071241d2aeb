"""The choice of plans, on a made-up device whose true costs and acceptance the test knows."""

from collections import Counter
from dataclasses import replace
from statistics import mean

import pytest

from hpu_specdec.config.limits import CPU, GAUDI
from hpu_specdec.config.widths import DraftPlan
from hpu_specdec.scheduler.costs import Load
from tests.support.engine import speculation
from tests.support.learning import settings
from tests.support.made_up_device import Costs, MadeUpDevice

pytestmark = pytest.mark.usefixtures("plain_steps")
FREE_DRAFTS, DEAR_TOKENS, DEAR_HEAD = Costs(20, 0, 0.1), Costs(5, 9, 1, 1), Costs(20, 0.2, 30, 0.2)


@pytest.fixture(scope="module")
def devices(target, head_folder):
    config = speculation(head_folder, 4)  # All else is left at its default.
    return {
        name: MadeUpDevice(target, dict(config), replace(limits, block_size=16))
        for name, limits in {"cpu": CPU, "gaudi": GAUDI}.items()
    }


@pytest.fixture
def device(devices, request):
    device = devices[getattr(request, "param", "cpu")]
    device.restart(seed=0)
    device.noise = lambda: device.dice.gauss(1, 0.03)
    return device


def share_of_the_best(device, steps=100):
    """The speed of its next plans against the best plan's, with its trials and plain steps."""
    plans = device.run(steps)
    seconds = [sum(device.phases(plan).values()) for plan in plans]
    tokens = sum(device.speed(plan) * time for plan, time in zip(plans, seconds, strict=True))
    return tokens / sum(seconds) / device.best_speed()


@pytest.mark.parametrize("device", ["cpu", "gaudi"], indirect=True)
@pytest.mark.parametrize("num_reqs", [1, 8])
def test_it_finds_the_best_plan_within_200_steps_of_each_change(device, num_reqs):
    device.serve(num_reqs)
    for device.costs in (DEAR_TOKENS, FREE_DRAFTS, DEAR_HEAD, FREE_DRAFTS, DEAR_TOKENS):
        device.run(200)
        [(usual, _)] = Counter(device.run(50)).most_common(1)
        assert device.speed(usual) > 0.97 * device.best_speed(), (device.costs, usual)


@pytest.mark.parametrize("head_rate", [0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("num_reqs", [1, 4, 19])
def test_it_stays_close_to_the_best_plan(device, num_reqs, head_rate):
    device.costs, device.head_rate = Costs(20, 0.8, 2, 0.3, free_tokens=4), head_rate
    device.serve(num_reqs)
    device.run(300)
    assert share_of_the_best(device, 600) > 0.96


def test_a_busy_machine_changes_no_plan(device):
    device.costs = Costs(20, 0.8, 2, 0.3, free_tokens=4)
    device.serve(1)
    device.run(300)
    shares = []
    for pace in (3, 1, 1.5, 1):
        device.noise = lambda: pace * (9 if device.dice.random() < 0.02 else 1)  # noqa: B023
        shares.append(share_of_the_best(device))
    assert mean(shares) > 0.93


@pytest.mark.parametrize("device", ["cpu", "gaudi"], indirect=True)
@pytest.mark.parametrize("slowness", [4, 100])
def test_stalls_leave_the_prices_in_the_scale_of_the_first_belief(device, slowness):
    device.costs = Costs(20, 0.8, 2, 0.3, free_tokens=4)
    device.serve(1)
    device.noise = lambda: slowness if device.dice.random() < 0.3 else 1
    for _ in range(10):
        device.run(200)
        assert 0.4 < device.policy.costs.costs([DraftPlan()], Load(1, 2))[0] < 4
    device.noise = lambda: 1
    device.run(1000)
    assert share_of_the_best(device) > 0.9


def test_a_copy_is_drafted_for_at_once_after_traffic_that_gave_nothing(device):
    device.costs, device.head_rate = Costs(20, 2, 4, 0.5), 0
    device.serve(1)
    assert mean(plan.num_drafts == 0 for plan in device.run(600)[300:]) > 0.9
    device.serve(0, copies=1)
    device.run(12)  # By then the host can see that it repeats itself.
    assert share_of_the_best(device, 20) > 0.9


def test_a_copy_beside_chats_gets_a_budget_that_has_no_room_for_their_drafts(device):
    device.costs, device.head_rate = Costs(20, 1, 3, 0.3), 0
    device.serve(4, copies=4)
    [(usual, _)] = Counter(device.run(300)[200:]).most_common(1)
    assert (usual.num_drafts, usual.proposers) == (4, ("ngram",)) and usual.budget


def test_a_load_test_with_synthetic_acceptance_keeps_its_k(target, head_folder):
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
    device = MadeUpDevice(target, speculation(head_folder, **synthetic), CPU)
    device.costs = DEAR_TOKENS
    device.serve(1)
    assert set(device.run(20)[1:]) == {DraftPlan(3, ("eagle3",))}


def test_vllms_table_caps_the_choice(device):
    device.costs = FREE_DRAFTS
    device.serve(1)
    assert max(plan.num_drafts for plan in device.run(200, max_drafts=2)) == 2


@pytest.mark.parametrize("device", ["gaudi"], indirect=True)
def test_a_card_times_one_step_in_many(device):
    device.costs = Costs(20, 0.1, 1, 0.3, free_tokens=128)
    device.serve(8)
    device.run(1000)
    before = device.num_timed
    device.run(1000)
    assert 30 < device.num_timed - before < 100


@pytest.mark.parametrize("limits", [CPU, GAUDI], ids=["cpu", "gaudi"])
def test_a_fixed_k_has_rare_plain_steps_by_which_it_knows_their_cost(target, head_folder, limits):
    options = settings(adaptive=False, lookup=False)
    device = MadeUpDevice(target, speculation(head_folder), limits, **options)
    device.costs = Costs(20, 3, 5)
    device.serve(4)
    device.run(200)
    counts = Counter(plan.num_drafts for plan in device.run(1000))
    assert 10 <= counts.pop(0) <= 30 and list(counts) == [3]
    plan = DraftPlan(3, ("eagle3",))
    plain, own = (sum(device.phases(each).values()) for each in (DraftPlan(), plan))
    assert device.policy.costs.plain_share(plan, Load(4, 8)) == pytest.approx(plain / own, rel=0.03)
