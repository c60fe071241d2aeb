"""Adaptive k: choosing the plan that should give the most tokens a second."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from vllm.config import VllmConfig

from hpu_specdec.config.limits import MAX_DEPTH
from hpu_specdec.config.widths import DraftPlan, is_lookup, proposer_choices
from hpu_specdec.scheduler.acceptance import AcceptanceRates, Kind
from hpu_specdec.scheduler.costs import CostModel, Load

_DEPTHS = 1, 2, 3, 4, 6, 8, 12  # These are tried, beside each width's own.
# Proposers that do not run show nothing, so this share of the time goes to trying them.
_TRIAL_SHARE = 0.003
_FEWEST_BETWEEN_TRIALS, _MOST_BETWEEN_TRIALS = 40, 96  # steps
# Choosing takes time, so a choice holds for some steps of such requests: twice as many each time
# that no other plan is clearly better.
_SHORTEST_HOLD, _LONGEST_HOLD, _CLEARLY = 4, 48, 1.05
_MOST_CHOICES = 64
_STALE_STEPS = 400  # A choice lapses after so many, however few of them it was used in.
# Drafts must promise this much more than plain steps, since a change of plan costs time too.
_MARGIN = 1.04
_LEAST_DOUBT = 0.025  # To time a plan whose cost is known this well would not repay the trouble.


@dataclass
class _Choice:
    plan: DraftPlan
    step: int  # in which it was made
    hold: int = 0
    uses_left: int = 0


class AdaptiveK:
    def __init__(self, config: VllmConfig, costs: CostModel) -> None:
        self._costs, self._rates = costs, AcceptanceRates()
        # These are the steps in which each choice of proposers last drafted.
        self._last_runs = dict.fromkeys(proposer_choices(config), 0)
        self._plain = DraftPlan(0, next(iter(self._last_runs)))
        self._step = self._last_trial = 0
        self._longest: dict[int, int] = {}  # the largest k since the costs' latest change
        self._choices: dict[tuple, _Choice] = {}

    def observe(self, plan: DraftPlan, kind: Kind, drafts: int, accepted: int) -> None:
        self._rates.observe(plan, kind, drafts, accepted, self._step)

    def choose(self, load: Load, kinds: Counter[Kind], max_drafts: int) -> DraftPlan:
        """Call this once a step."""
        self._step += 1
        match = sum(kind.match * count for kind, count in kinds.items()) // load.num_reqs
        key = (
            *load._replace(num_blocks=0),
            match.bit_length(),
            max_drafts,
            self._costs.prices.num_changes,
        )
        choice = self._choices.setdefault(key, _Choice(self._plain, self._step))
        trial, choice.uses_left = None, choice.uses_left - 1
        if choice.uses_left <= 0 or self._step > choice.step + _STALE_STEPS:
            trial = self._reconsider(choice, load, kinds, max_drafts)
        if len(self._choices) > _MOST_CHOICES:
            del self._choices[next(iter(self._choices))]
        if (plan := trial or choice.plan).num_drafts:
            self._last_runs[plan.proposers] = self._step
        return plan

    def _reconsider(
        self, choice: _Choice, load: Load, kinds: Counter[Kind], max_drafts: int
    ) -> DraftPlan | None:
        """Put the best plan in the choice. Return any other that is due to be tried for a step."""
        # The plan in use comes first, since the doubts are about costs against its own.
        plans = sorted(self.plans(load, max_drafts), key=lambda plan: plan != choice.plan)
        rooms = [self._costs.num_tokens(plan, load) - load.num_reqs for plan in plans]
        tokens = self._rates.expected_lengths(plans, rooms, kinds, self._step)
        speeds = np.array(tokens) / self._costs.costs(plans, load)
        # Each has the benefit of the doubt, so that one which may be best gets timed.
        hopes = speeds * np.maximum(1 + self._costs.doubts(plans, load) - _LEAST_DOUBT, 1)
        hopes[plans.index(self._plain)] *= _MARGIN
        choice.plan, choice.step = plans[hopes.argmax()], self._step
        # To start drafting is a bet, and so is a plan that has won by its doubt alone.
        is_a_bet = choice.plan.num_drafts and (
            plans[0] == self._plain or speeds[hopes.argmax()] < speeds[0]
        )
        hold = 0 if is_a_bet or hopes.max() > _CLEARLY * hopes[0] else 2 * choice.hold
        choice.uses_left = choice.hold = min(max(hold, _SHORTEST_HOLD), _LONGEST_HOLD)

        trial = self._unproven_k(choice.plan, plans, speeds)
        trial = trial or self._idle_proposers(choice.plan, plans, speeds, tokens)
        if trial:
            self._last_trial, choice.uses_left = self._step, _SHORTEST_HOLD  # It is timed by then.
        return trial

    def _unproven_k(
        self, best: DraftPlan, plans: list[DraftPlan], speeds: np.ndarray
    ) -> DraftPlan | None:
        """Once the costs have changed, the price of a longer query is stale until one has run."""
        num_changes = self._costs.prices.num_changes
        longest = max(best.num_drafts, self._longest.get(num_changes, 0))
        longer = [n for n, plan in enumerate(plans) if plan.num_drafts > longest]
        trial = plans[max(longer, key=speeds.__getitem__)] if longer and best.num_drafts else None
        self._longest = {num_changes: trial.num_drafts if trial else longest}
        return trial

    def _idle_proposers(
        self, best: DraftPlan, plans: list[DraftPlan], speeds: np.ndarray, tokens: list[float]
    ) -> DraftPlan | None:
        idlest = min(self._last_runs, key=self._last_runs.__getitem__)
        own = [n for n, plan in enumerate(plans) if plan.num_drafts and plan.proposers == idlest]
        if not own or (best.num_drafts and best.proposers == idlest):
            return None
        trial = max(own, key=speeds.__getitem__)
        # This is the time that it should lose, in steps of the best plan.
        lost = (speeds.max() / speeds[trial] - 1) * tokens[trial] / tokens[speeds.argmax()]
        waited = self._step - max(self._last_trial, self._last_runs[idlest])
        is_due = waited >= np.clip(
            lost / _TRIAL_SHARE, _FEWEST_BETWEEN_TRIALS, _MOST_BETWEEN_TRIALS
        )
        return plans[trial] if is_due else None

    def plans(self, load: Load, max_drafts: int) -> Iterator[DraftPlan]:
        yield self._plain
        # Fewer drafts than a width has room for cost the target as much, but the drafter less.
        widths = {min(each.num_drafts, max_drafts) for each in self._costs.widths} - {0}
        depths = sorted(widths | {depth for depth in _DEPTHS if depth < max_drafts})
        depths = sorted({min(depth, MAX_DEPTH) for depth in depths})
        for proposers in self._last_runs:
            if len(proposers) > 1:
                sizes = [(k, depth) for k in sorted(widths) for depth in depths if depth <= k]
            else:
                sizes = [(k, k) for k in (sorted(widths) if is_lookup(proposers[0]) else depths)]
            for k, depth in sizes:
                for budget in (None, *self._costs.budgets(k, load)):
                    yield DraftPlan(k, proposers, depth, budget)
