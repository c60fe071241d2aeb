"""How each step speculates, and which steps are timed."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from hpu_specdec.config.limits import Limits
from hpu_specdec.config.settings import settings_of
from hpu_specdec.config.widths import DraftPlan, proposers_of
from hpu_specdec.scheduler.acceptance import Kind, Kinds, is_sampled
from hpu_specdec.scheduler.adaptive import AdaptiveK
from hpu_specdec.scheduler.costs import CostModel, Load
from hpu_specdec.scheduler.history import History
from hpu_specdec.scheduler.messages import StepPlan, StepResult, Timing

# The speed-up is measured against plain steps, so even a fixed k has some this often. The shorter
# interval holds while their cost is in doubt.
STEPS_BETWEEN_PLAIN_STEPS = 32, 200
_DOUBT = 0.04  # Above this standard deviation of the ratio of two costs, a timing is worth having.


class _Step(NamedTuple):
    drafts: DraftPlan
    load: Load
    kinds: dict[str, Kind]  # of the requests, as its plan was chosen


class DraftPolicy:
    """vLLM gives requests their drafts a step ahead, so each step chooses the plan of the next.

    Only the scheduler chooses, so ranks agree on every plan whatever their own clocks say.
    """

    def __init__(self, config: VllmConfig, limits: Limits, history: History) -> None:
        self._block_size, self._limits = config.cache_config.block_size, limits
        self._plain = DraftPlan(0, proposers_of(config))
        self.costs = CostModel(config, limits)
        self.adaptive_k = AdaptiveK(config, self.costs) if settings_of(config).adaptive else None
        self._kinds, self._next_kinds = Kinds(history.match), dict[str, Kind]()
        self._in_flight: deque[_Step] = deque()
        self._since_plain = self._since_timed = self._num_results = self._next_weight = 0
        self._usual = self._plain  # the plan of the last step that was timed in its turn
        self._has_timed_another = False
        # These are for the `StepPlan` that is being made.
        self.drafts = self.next_drafts = self._plain
        self.timing: Timing | None = None

    @property
    def is_next_timed(self) -> bool:
        return self._next_weight > 0

    def choose_next(self, output: SchedulerOutput, requests: Sequence[Request]) -> int:
        """Take note of a step that vLLM has scheduled, and return the k of the next."""
        if not (requests and self._plain.proposers):
            return 0
        counts, drafted = output.num_scheduled_tokens, output.scheduled_spec_decode_tokens
        decoding, starting = [], []  # The second will decode from the next step on.
        for request in requests:
            key, computed = request.request_id, request.num_computed_tokens
            if key in drafted or (counts[key] == 1 and computed >= request.num_prompt_tokens):
                decoding.append(request)
            elif computed + counts[key] >= request.num_tokens:
                starting.append(request)
        # The requests may have fewer drafts than were planned, or some from an earlier plan.
        num_drafts = max(map(len, drafted.values()), default=0)
        self.drafts, load = DraftPlan(num_drafts, *self.next_drafts[1:]), self._load(decoding)
        self._in_flight.append(_Step(self.drafts, load, self._next_kinds))
        self.timing = None
        if self.is_next_timed:
            share = self.costs.plain_share(self.drafts, load) if decoding else 0
            self.timing = Timing(self._next_weight, share)

        load = self._load(decoding + starting) if starting else load
        plan = self._choose(decoding + starting, load, output.num_spec_tokens_to_schedule)
        self._next_weight = self._weight(plan, load)
        self.next_drafts = plan
        return plan.num_drafts

    def observe(self, plan: StepPlan, result: StepResult) -> None:
        if not (plan.num_scheduled_tokens and self._plain.proposers):
            return
        drafts, load, kinds = self._in_flight.popleft()
        self._num_results += 1
        if load.num_reqs and result.times is not None:
            self.costs.observe(drafts, load, result.times.decode, self._num_results)
        if self.adaptive_k is None:
            return
        for req_id, scheduled in plan.scheduled_spec_decode_tokens.items():
            tokens = result.sampled_token_ids[result.req_id_to_index[req_id]]
            if tokens and req_id in kinds:
                verified = len(scheduled) - result.num_pruned_drafts.get(req_id, 0)
                self.adaptive_k.observe(drafts, kinds[req_id], verified, len(tokens) - 1)

    def _choose(self, requests: Sequence[Request], load: Load, max_drafts: int) -> DraftPlan:
        plan = DraftPlan(max_drafts, self._plain.proposers)
        if not requests:
            return plan if self.adaptive_k is None else self._plain
        if self.adaptive_k is not None:
            self._next_kinds = self._kinds.of(requests)
            plan = self.adaptive_k.choose(load, Counter(self._next_kinds.values()), max_drafts)
        waited = self._since_plain = self._since_plain + 1 if plan.num_drafts else 0
        soonest, latest = STEPS_BETWEEN_PLAIN_STEPS
        is_early = waited > 0 and waited % soonest == 0
        if waited >= latest or (
            is_early and self.costs.doubts([plan, self._plain], load)[1] > _DOUBT
        ):
            self._since_plain = -1  # They come in pairs, since the first is cold.
        return plan if self._since_plain > 0 or not plan.num_drafts else self._plain

    def _weight(self, plan: DraftPlan, load: Load) -> int:
        """The steps that the next stands for in the metrics, or 0 if it is not to be timed."""
        self._since_timed = (self._since_timed + 1) % self._limits.steps_per_timing
        if not self._since_timed:
            self._usual = plan
            return self._limits.steps_per_timing
        # Another plan is timed out of turn, and then the usual one. They are no fair sample.
        if plan == self._usual and not self.costs.prices.is_surprised:
            is_timed, self._has_timed_another = self._has_timed_another, False
        elif is_timed := self.costs.is_due(plan, load, self._num_results):
            self._has_timed_another = True
        return int(is_timed)

    def _load(self, requests: Sequence[Request]) -> Load:
        num_blocks = sum(1 + request.num_tokens // self._block_size for request in requests)
        has_grammar = any(request.use_structured_output for request in requests)
        return Load(len(requests), num_blocks, any(map(is_sampled, requests)), has_grammar)
