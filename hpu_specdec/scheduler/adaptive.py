"""Choosing the number of drafts that should give the most tokens a second."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, zip_longest
from operator import mul
from typing import NamedTuple

from hpu_specdec.config.widths import Proposers

_DECAY = 0.995  # Each step multiplies the counts by this, so that recent steps weigh most.
_PRIOR_ACCEPTANCE_RATE = 0.75
# The likelier half of the drafts is taken to bring this share of what all would, until it is tried.
_PRIOR_PRUNED_SHARE = 0.7
# A drafter that is not used shows nothing of its acceptance, so this share of time goes to trials.
_EXPLORATION_SHARE = 0.005


@dataclass(frozen=True)
class StepCosts:
    """Seconds for a decode pass on this device, by the number of drafts."""

    batch_sizes: list[int]  # of the buckets, in order
    context: int  # the tokens of context that each request had when it was timed
    passes: dict[int, list[float]]  # the time at each of those batch sizes
    per_token: dict[int, float]  # the time that each further token of context adds
    max_unpruned_batch: dict[int, int] = field(default_factory=dict)

    def is_pruned(self, drafts: int, num_reqs: int) -> bool:
        padded = min((k for k in self.passes if k >= drafts), default=drafts)
        return num_reqs > self.max_unpruned_batch.get(padded, num_reqs)

    def seconds(self, drafts: int, num_reqs: int, context: int) -> float:
        """The time of a step whose requests have `context` tokens in all."""
        times, most = self.passes[drafts], self.batch_sizes[-1]
        # Beyond the timed sizes a pass is bound by arithmetic, or is split into several.
        fixed = (
            times[bisect_left(self.batch_sizes, num_reqs)]
            if num_reqs <= most
            else times[-1] * num_reqs / most
        )
        return fixed + self.per_token[drafts] * max(context - num_reqs * self.context, 0)


class AcceptanceRates:
    """How often a draft is accepted at each depth, where all those before it were."""

    def __init__(self, max_drafts: int) -> None:
        self._tried = [0.0] * max_drafts
        self._accepted = [0.0] * max_drafts

    def observe(self, drafts: int, accepted: int) -> None:
        for position in range(min(drafts, accepted + 1)):
            self._tried[position] += 1
            self._accepted[position] += position < accepted

    def decay(self) -> None:
        self._tried = [count * _DECAY for count in self._tried]
        self._accepted = [count * _DECAY for count in self._accepted]

    def estimate(self, narrower: Sequence[float]) -> list[float]:
        """The rate at each depth, given those of a tree with fewer nodes."""
        rates, rate = [], _PRIOR_ACCEPTANCE_RATE
        for tried, accepted, floor in zip_longest(
            self._tried, self._accepted, narrower, fillvalue=0
        ):
            # A depth that has seldom been tried is taken to be like the one before, and no worse
            # than it is in the narrower tree.
            rate = (accepted + max(rate, floor)) / (tried + 1)
            rates.append(rate)
        return rates


class PrunedYield:
    """The drafts that a request has accepted in a pruned pass, which verifies only some."""

    def __init__(self) -> None:
        self._requests = self._accepted = 0.0

    def observe(self, accepted: int) -> None:
        self._requests += 1
        self._accepted += accepted

    def decay(self) -> None:
        self._requests *= _DECAY
        self._accepted *= _DECAY

    def estimate(self, of_all_drafts: float) -> float:
        return (self._accepted + _PRIOR_PRUNED_SHARE * of_all_drafts) / (self._requests + 1)


class Choice(NamedTuple):
    num_drafts: int
    proposers: Proposers


class _Estimate(NamedTuple):
    choice: Choice
    tokens: float  # that a request should get from the step
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class AdaptiveK:
    def __init__(
        self, max_drafts: int, costs: dict[Proposers, StepCosts], tree_depths: Sequence[int] = ()
    ) -> None:
        """Each of `tree_depths` has a tree of its own size. Choosing it chooses the nodes too."""
        self.costs = costs  # for each choice of proposers, with all of them first
        # What a chain shows holds for any other chain, but a wider tree is right more often.
        self._depths = sorted({*tree_depths, max_drafts})
        self._rates = {each: list(map(AcceptanceRates, self._depths)) for each in costs}
        self._idle_steps = dict.fromkeys(costs, 0)
        self._pruned: defaultdict[Choice, PrunedYield] = defaultdict(PrunedYield)

    def observe(self, choice: Choice, accepted: int, num_reqs: int = 1) -> None:
        drafts, proposers = choice
        if self.costs[proposers].is_pruned(drafts, num_reqs):
            self._pruned[choice].observe(accepted)
        else:
            self._rates[proposers][bisect_left(self._depths, drafts)].observe(drafts, accepted)

    def expected_tokens(self, choice: Choice, num_reqs: int = 1) -> float:
        rates: list[float] = []
        drafts, proposers = choice
        for counts in self._rates[proposers][: 1 + bisect_left(self._depths, drafts)]:
            rates = counts.estimate(rates)
        accepted = sum(accumulate(rates[:drafts], mul))
        is_pruned = self.costs[proposers].is_pruned(drafts, num_reqs)
        return 1 + (self._pruned[choice].estimate(accepted) if is_pruned else accepted)

    def choose(self, num_reqs: int, context: int, max_drafts: int) -> Choice:
        """What the next step drafts. Call this once a step."""
        for rates in chain(*self._rates.values()):
            rates.decay()
        for pruned in self._pruned.values():
            pruned.decay()
        # A number of drafts that has no graph is padded to the next that has, and costs as much.
        seconds = {
            Choice(min(k, max_drafts), proposers): costs.seconds(k, num_reqs, context)
            for proposers, costs in self.costs.items()
            for k in reversed(costs.passes)
        }
        estimates = [_Estimate(c, self.expected_tokens(c, num_reqs), t) for c, t in seconds.items()]
        best = max(estimates, key=lambda each: each.speed)
        trials = [each for each in estimates if self._is_worth_a_trial(each, best)]
        choice = max(trials, key=lambda each: each.speed, default=best).choice
        self._idle_steps = {each: steps + 1 for each, steps in self._idle_steps.items()}
        if choice.num_drafts:
            self._idle_steps[choice.proposers] = 0
        return choice

    def _is_worth_a_trial(self, other: _Estimate, best: _Estimate) -> bool:
        """It must be able to win, and its idle steps must have earned the time that it loses."""
        drafts, proposers = other.choice
        if not drafts or (best.choice.num_drafts and best.choice.proposers == proposers):
            return False
        lost = other.seconds - other.tokens / best.speed
        earned = self._idle_steps[proposers] * _EXPLORATION_SHARE * best.seconds
        return (1 + drafts) / other.seconds > best.speed and lost < earned
