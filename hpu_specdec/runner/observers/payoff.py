"""Whether speculation pays: where the time goes, and how long plain decoding would have taken."""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain

from vllm import envs
from vllm.config import VllmConfig

from hpu_specdec import logger
from hpu_specdec.config.widths import verify_widths
from hpu_specdec.runner.batch import QueuedPass
from hpu_specdec.runner.metrics import ESTIMATES, Samples, break_even, speed_up
from hpu_specdec.runner.observers.base import Observer
from hpu_specdec.runner.states.requests import RequestState
from hpu_specdec.scheduler.messages import StepPlan, StepResult, StepTimes, Timing

_GAUGE_SECONDS = 10  # The gauges look back over this much work, however long ago it was done.
_LOGGED_POSITIONS = 8


class PayoffMeter(Observer):
    """It adds up the timed steps. What a plain step would have taken is the cost model's word."""

    def __init__(self, config: VllmConfig) -> None:
        self._max_drafts = config.num_speculative_tokens
        self._num_drafts = {each.num_nodes: each.num_drafts for each in verify_widths(config)}
        self._decodes: dict[str, int] = {}  # each decoding request's query length, in this step
        self._steps: deque[dict[str, int]] = deque()  # the same, until their outputs come
        self._totals: Samples = Counter()
        self._logged, self._logged_at = self._totals.copy(), time.monotonic()
        # These are the totals after each second of work.
        self._history, self._unsaved_seconds = deque([self._logged], _GAUGE_SECONDS), 0.0

    def on_pass(self, queued: QueuedPass) -> None:
        if not (batch := queued.batch).is_prefill:
            self._decodes |= {r.state.req_id: batch.shape.query_len for r in batch.requests}

    def on_step(self) -> None:
        self._steps.append(self._decodes)
        self._decodes = {}

    def on_output(
        self,
        plan: StepPlan,
        result: StepResult,
        requests: Sequence[RequestState],
        num_drafts: list[int],
    ) -> None:
        totals, decodes, num_tokens, num_wanted = self._totals, self._steps.popleft(), 0, 0
        for request, drafted, tokens in zip(
            requests, num_drafts, result.sampled_token_ids, strict=True
        ):
            if query_len := decodes.get(request.req_id):
                totals["decodes", str(self._num_drafts[query_len]), str(query_len)] += 1
                num_tokens += len(tokens)
                # Plain decoding stops at `max_tokens`, but drafts in flight may run past it.
                num_wanted += min(len(tokens), request.num_wanted_tokens)
            for position in range(drafted):
                totals["drafts", str(position)] += 1
                totals["accepted_drafts", str(position)] += len(tokens) > 1 + position
        totals[("decoded_tokens",)] += num_tokens
        for source, count in result.num_accepted.items():
            totals["accepted_drafts_by_source", source] += count
        if plan.timing is not None and result.times is not None:
            self._add_times(plan.timing, result.times, num_wanted / max(len(decodes), 1))
        if time.monotonic() - self._logged_at >= envs.VLLM_LOG_STATS_INTERVAL:
            self._log(totals - self._logged)
            self._logged, self._logged_at = totals.copy(), time.monotonic()

    def samples(self) -> Samples:
        totals = self._totals.copy()
        recent = totals - self._history[0]
        return Counter({**totals, **{(name,): of(recent) for name, (_, of) in ESTIMATES.items()}})

    def _add_times(self, timing: Timing, times: StepTimes, acceptance_length: float) -> None:
        totals, (num_steps, plain_share) = self._totals, timing
        for phase, seconds in chain(times.decode.items(), times.other.items()):
            totals["seconds", phase] += num_steps * seconds
            self._unsaved_seconds += num_steps * seconds
        decode = num_steps * sum(times.decode.values())
        prefill = num_steps * (times.other.get("prefill", 0) + times.other.get("host", 0))
        totals[("decode_seconds",)] += decode
        totals[("plain_decode_seconds",)] += decode * plain_share
        totals[("plain_seconds",)] += decode * plain_share * acceptance_length + prefill
        if self._unsaved_seconds >= 1:
            self._history.append(totals.copy())
            self._unsaved_seconds = 0.0

    def _log(self, since: Samples) -> None:
        def shares(name: str, label: str) -> str:
            own = {key[1:]: value for key, value in sorted(since.items()) if key[0] == name}
            total = sum(own.values())
            return ", ".join(f"{n / total:.0%} {label.format(*key)}" for key, n in own.items())

        if not (decodes := sum(count for key, count in since.items() if key[0] == "decodes")):
            return
        counts = [
            (since["accepted_drafts", str(position)], since["drafts", str(position)])
            for position in range(min(self._max_drafts, _LOGGED_POSITIONS))
        ]
        verdict = f"acceptance length {since[('decoded_tokens',)] / decodes:.2f}"
        if not math.isnan(gain := speed_up(since)):
            verdict = f"about {gain:.2f}x plain decoding; {verdict}"
            verdict += f", break-even {break_even(since):.2f}"
        logger.info(
            "hpu-specdec: %s; accepted by position: %s; from: %s; steps: %s; time: %s",
            verdict,
            ", ".join(
                f"{right / tried:.0%}" if tried else "not drafted" for right, tried in counts
            ),
            shares("accepted_drafts_by_source", "{}") or "nowhere",
            shares("decodes", "k={} in {} nodes"),
            shares("seconds", "{}"),
        )
