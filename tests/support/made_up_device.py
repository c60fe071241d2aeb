"""The draft policy alone, serving requests on a device whose costs a test sets."""

import math
import random
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

from vllm import EngineArgs, SamplingParams

from hpu_specdec.scheduler.costs import Load
from hpu_specdec.scheduler.history import History
from hpu_specdec.scheduler.messages import StepResult, StepTimes
from hpu_specdec.scheduler.policy import DraftPolicy

GREEDY = SamplingParams(temperature=0)


@dataclass
class Costs:
    """In seconds. The model's first belief is nothing like these, not even in its unit."""

    base: float = 20
    token: float = 0
    depth: float = 0
    lookup: float = 0
    free_tokens: int = 1


class MadeUpDevice:
    """It keeps one step in flight. A request either copies its prompt or says new things."""

    def __init__(self, target, speculative_config, limits, seed=0, **options):
        sizes = {"max_model_len": 128, "max_num_seqs": 64, "block_size": 16}
        self.config = EngineArgs(
            str(target), speculative_config=speculative_config, dtype="float32", **sizes | options
        ).create_engine_config()
        self.limits = limits
        self.restart(seed)

    def restart(self, seed):
        self.policy, self.dice = (
            DraftPolicy(self.config, self.limits, History(self.config)),
            random.Random(seed),
        )
        self.costs, self.head_rate, self.noise = Costs(), 0.6, lambda: 1
        self.requests, self.copying, self.num_timed = [], set(), 0
        self._in_flight, self._k, self._is_timed, self._numbers = deque(), 0, False, 0

    def serve(self, chats, copies=0):
        """These replace the requests so far."""
        self.requests = []
        for index in range(chats + copies):
            self._numbers += 1
            tokens = [self.dice.randrange(10**6) for _ in range(20)]
            # Its length stays the same, so that the load does not change.
            request = SimpleNamespace(request_id=str(self._numbers), all_token_ids=tokens)
            request.num_tokens = request.num_prompt_tokens = request.num_computed_tokens = 20
            request.sampling_params, request.use_structured_output = GREEDY, False
            self.requests.append(request)
            if index >= chats:
                self.copying.add(request.request_id)

    def phases(self, plan):
        costs, load = self.costs, Load(len(self.requests), 2 * len(self.requests))
        tokens = self.policy.costs.num_tokens(plan, load)
        proposers = plan.proposers if plan.num_drafts else ()
        depth = min(plan.depth, plan.num_drafts) * ("eagle3" in proposers)
        return {
            "verify": costs.base + costs.token * max(tokens - costs.free_tokens, 0),
            "draft": costs.depth * depth + costs.lookup * ("ngram" in proposers),
        }

    def rates(self, plan):
        """For each request, the chance of each verified draft once those before it are accepted."""
        rates = {}
        for key in (request.request_id for request in self.requests):
            depth = min(plan.depth, plan.num_drafts) * ("eagle3" in plan.proposers)
            rates[key] = [self.head_rate] * depth + [0] * (plan.num_drafts - depth)
            if key in self.copying and "ngram" in plan.proposers:
                rates[key] = [0.97] * plan.num_drafts
        room = self.policy.costs.num_tokens(plan, Load(len(rates), 2 * len(rates))) - len(rates)
        drafts = [
            (-math.prod(own[: n + 1]), n, key)
            for key, own in rates.items()
            for n in range(len(own))
        ]
        for _, position, key in sorted(drafts)[room:]:
            del rates[key][position:]
        return rates

    def speed(self, plan):
        """What that plan truly gives, by the geometric mean over the requests."""
        lengths = [
            sum(math.prod(own[:n]) for n in range(len(own) + 1))
            for own in self.rates(plan).values()
        ]
        return math.prod(lengths) ** (1 / len(lengths)) / sum(self.phases(plan).values())

    def best_speed(self):
        load = Load(len(self.requests), 2 * len(self.requests))
        plans = self.policy.adaptive_k.plans(load, self.config.num_speculative_tokens)
        return max(map(self.speed, plans))

    def run(self, steps, max_drafts=None):
        """Return the plans."""
        return [self._step(max_drafts or self.config.num_speculative_tokens) for _ in range(steps)]

    def _step(self, max_drafts):
        policy, ids = self.policy, [request.request_id for request in self.requests]
        output = SimpleNamespace(
            num_scheduled_tokens=dict.fromkeys(ids, 1 + self._k),
            scheduled_spec_decode_tokens=dict.fromkeys(ids if self._k else (), [-1] * self._k),
            num_spec_tokens_to_schedule=max_drafts,
        )
        self._k = policy.choose_next(output, self.requests)
        plan, result = policy.drafts, StepResult(ids, {key: n for n, key in enumerate(ids)})
        for key, rates in self.rates(plan).items():
            accepted = [*(self.dice.random() < rate for rate in rates), False].index(False)
            tokens = [7 if key in self.copying else self.dice.randrange(10**6) for _ in range(9)]
            result.sampled_token_ids.append(tokens[: 1 + accepted])
            result.num_pruned_drafts[key] = plan.num_drafts - len(rates)
        noise = self.noise()
        if self._is_timed:
            self.num_timed += 1
            result.times = StepTimes({key: n * noise for key, n in self.phases(plan).items()}, {})
        self._is_timed = policy.is_next_timed
        self._in_flight.append((output, result, self.requests))
        if len(self._in_flight) > 1:
            output, result, requests = self._in_flight.popleft()
            policy.observe(output, result)
            for request, tokens in zip(requests, result.sampled_token_ids, strict=True):
                request.all_token_ids.extend(tokens)
        return plan
