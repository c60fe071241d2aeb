"""Whether speculation pays: where the time goes, and how long plain decoding would have taken."""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from vllm import envs
from vllm.config import VllmConfig

from hpu_specdec import logger
from hpu_specdec.config.widths import verify_widths
from hpu_specdec.runner.batch import QueuedPass
from hpu_specdec.runner.metrics import Samples, break_even, speed_up
from hpu_specdec.runner.observers.base import Observer
from hpu_specdec.runner.spans import SpanEnd, Spans
from hpu_specdec.runner.states.requests import RequestState
from hpu_specdec.runner.timing import TargetCosts

_PHASES = {"draft": "draft", "ingest": "draft", "verify": "verify", "accept": "verify"}
_PHASES |= {"prefill": "prefill", "host": "host"}


class _Pass(NamedTuple):
    ends: list[SpanEnd]
    requests: list[RequestState]
    query_len: int
    plain_share: float | None  # of its time in the target, or None for a prefill


class PayoffMeter(Observer):
    """It reads the device's clock only for steps whose output has already reached the host."""

    def __init__(self, config: VllmConfig, spans: Spans, costs: TargetCosts | None) -> None:
        self._spans, self._costs, self._max_drafts = spans, costs, config.num_speculative_tokens
        self._num_drafts = {each.num_nodes: each.num_drafts for each in verify_widths(config)}
        self._passes: list[_Pass] = []
        self._steps: deque[list[_Pass]] = deque()  # whose outputs are still to come
        self._last_end: SpanEnd | None = None
        self._totals: Samples = Counter()
        self._logged, self._logged_at = self._totals.copy(), time.monotonic()

    def on_ready(self) -> None:
        self._spans.is_timing = True

    def on_pass(self, queued: QueuedPass) -> None:
        batch, share = queued.batch, None
        if not batch.is_prefill:
            tokens, context = batch.padded_tokens, sum(r.start for r in batch.requests)
            share = self._costs.plain_share(batch.num_reqs, tokens, context) if self._costs else 0
        requests = [request.state for request in batch.requests]
        self._passes.append(_Pass(self._spans.ends, requests, batch.shape.query_len, share))

    def on_step(self) -> None:
        self._steps.append(self._passes)
        self._passes = []

    def on_output(
        self, requests: Sequence[RequestState], num_drafts: list[int], sampled: list[list[int]]
    ) -> None:
        totals, passes = self._totals, self._steps.popleft()
        for drafted, tokens in zip(num_drafts, sampled, strict=True):
            for position in range(drafted):
                totals["drafts", str(position)] += 1
                totals["accepted_drafts", str(position)] += len(tokens) > 1 + position
        gained = {id(r): len(tokens) for r, tokens in zip(requests, sampled, strict=True)}
        if passes[0].plain_share is None:  # With no request decoding, the engine may have idled.
            self._last_end = None
        for each in passes:
            self._count(each, sum(gained[id(request)] for request in each.requests))
        if time.monotonic() - self._logged_at >= envs.VLLM_LOG_STATS_INTERVAL:
            self._log(totals - self._logged)
            self._logged, self._logged_at = totals.copy(), time.monotonic()

    def samples(self) -> Samples:
        return self._totals.copy()

    def _count(self, done: _Pass, tokens: int) -> None:
        totals, seconds = self._totals, self._spans.seconds(done.ends, self._last_end)
        self._last_end, num_reqs = done.ends[-1], len(done.requests)
        for span, spent in seconds.items():
            totals["seconds", _PHASES[span]] += spent
        if done.plain_share is None:
            plain = seconds.get("host", 0) + seconds["prefill"]
        else:
            totals["decodes", str(self._num_drafts[done.query_len]), str(done.query_len)] += (
                num_reqs
            )
            totals[("decoded_tokens",)] += tokens
            step = seconds.get("host", 0) + done.plain_share * (
                seconds["verify"] + seconds["accept"]
            )
            plain = step * tokens / num_reqs
            if self._costs is not None:
                totals[("decode_seconds",)] += sum(seconds.values())
                totals[("plain_decode_seconds",)] += step
        if self._costs is not None:
            totals[("plain_seconds",)] += plain

    def _log(self, since: Samples) -> None:
        def shares(name: str, label: str) -> str:
            own = {key[1:]: value for key, value in sorted(since.items()) if key[0] == name}
            total = sum(own.values())
            return ", ".join(f"{n / total:.0%} {label.format(*key)}" for key, n in own.items())

        if not (decodes := sum(count for key, count in since.items() if key[0] == "decodes")):
            return
        counts = [
            (since["accepted_drafts", str(position)], since["drafts", str(position)])
            for position in range(self._max_drafts)
        ]
        verdict = f"acceptance length {since[('decoded_tokens',)] / decodes:.2f}"
        if not math.isnan(gain := speed_up(since)):
            verdict = f"about {gain:.2f}x plain decoding; {verdict}"
            verdict += f", break-even {break_even(since):.2f}"
        logger.info(
            "hpu-specdec: %s; accepted by position: %s; steps: %s; time: %s",
            verdict,
            ", ".join(
                f"{right / tried:.0%}" if tried else "not drafted" for right, tried in counts
            ),
            shares("decodes", "k={} in {} nodes"),
            shares("seconds", "{}"),
        )
