"""What an operator is told: the cost of padding, and why nothing is being accepted."""

import time
from collections import Counter
from collections.abc import Sequence

from vllm import envs
from vllm.config import VllmConfig

from hpu_specdec import logger
from hpu_specdec.config.widths import proposers_of
from hpu_specdec.devices import Device
from hpu_specdec.drafters import drafter_class
from hpu_specdec.runner.batch import QueuedPass
from hpu_specdec.runner.observers.base import Observer
from hpu_specdec.runner.states.requests import RequestState
from hpu_specdec.scheduler.messages import StepPlan, StepResult

_JUDGED_DECODES = 500  # Acceptance is judged over this many decodes with drafts at a time.
_NEAR_ZERO = 0.05  # of first drafts accepted
_HOT = 1.0  # From this temperature on, even a good drafter often misses.


class Monitor(Observer):
    def __init__(self, config: VllmConfig, device: Device) -> None:
        self._config = config
        self._device = device
        self._drafter = proposers_of(config)[:1]
        sizes = ("tokens", "padded_tokens", "blocks", "padded_blocks")
        counts = "steps", "target_passes", "requests_not_finite", *sizes
        self._totals = Counter(dict.fromkeys(counts, 0))
        self._logged, self._logged_at = self._totals.copy(), time.monotonic()
        self._graphs_at_ready = self._compilations_at_ready = 0
        self._recent: Counter[str] = Counter()
        self._warned = False

    def on_ready(self) -> None:
        self._graphs_at_ready = self._device.counters.graphs.total()
        self._compilations_at_ready = self._device.graphs.compilations()

    def stats(self) -> dict[str, int]:
        graphs = self._device.counters.graphs.total()
        return {
            **self._totals,
            "graphs": graphs,
            "captures_after_warmup": graphs - self._graphs_at_ready,
            "compilations_after_warmup": self._device.graphs.compilations()
            - self._compilations_at_ready,
            "low_acceptance": int(self._warned),
        }

    def on_plan(self, plan: StepPlan) -> None:
        self._totals["requests_not_finite"] += plan.num_not_finite

    def on_pass(self, queued: QueuedPass) -> None:
        batch, shape = queued.batch, queued.batch.shape
        self._totals.update(
            target_passes=1,
            tokens=min(sum(request.query_len for request in batch.requests), batch.padded_tokens),
            padded_tokens=batch.padded_tokens,
            blocks=batch.num_blocks,
            padded_blocks=shape.blocks,
        )

    def on_step(self) -> None:
        self._totals["steps"] += 1
        if time.monotonic() - self._logged_at < envs.VLLM_LOG_STATS_INTERVAL:
            return
        since, stats = self._totals - self._logged, self.stats()
        self._logged, self._logged_at = self._totals.copy(), time.monotonic()
        logger.info(
            "hpu-specdec: padding is %.1f%% of tokens and %.1f%% of KV blocks; "
            "%d graphs; %d captures and %d compilations after ready",
            *(100 * (1 - since[size] / since[f"padded_{size}"]) for size in ("tokens", "blocks")),
            stats["graphs"],
            stats["captures_after_warmup"],
            stats["compilations_after_warmup"],
        )

    def on_output(
        self,
        plan: StepPlan,
        result: StepResult,
        requests: Sequence[RequestState],
        num_drafts: list[int],
    ) -> None:
        if plan.drafts.proposers[:1] != self._drafter:  # Lookup's hits say nothing of a head.
            return
        recent, sampled = self._recent, result.sampled_token_ids
        for request, drafted, tokens in zip(requests, num_drafts, sampled, strict=True):
            if drafted:
                recent["verified"] += 1
                recent["accepted"] += len(tokens) > 1
                recent["hot"] += request.sampling_params.temperature >= _HOT
        if recent["verified"] >= _JUDGED_DECODES:
            rate = recent["accepted"] / recent["verified"]
            if rate < _NEAR_ZERO and not self._warned:
                logger.warning(
                    "hpu-specdec: only %.1f%% of first drafts are accepted, so speculation gains "
                    "nothing. The likely cause: %s.",
                    100 * rate,
                    self._likely_cause(recent["hot"] > recent["verified"] / 2),
                )
            self._warned = rate < _NEAR_ZERO
            recent.clear()

    def _likely_cause(self, hot: bool) -> str:
        speculation = self._config.speculative_config
        assert speculation is not None
        if speculation.rejection_sample_method == "synthetic":
            return "the synthetic acceptance rates ask for it"
        if cause := drafter_class(self._config).why_rejected:
            return cause
        if hot and speculation.draft_sample_method == "greedy":
            return (
                f"most requests have a temperature of {_HOT:g} or more; "
                'try "draft_sample_method": "probabilistic"'
            )
        return (
            f"the drafter {speculation.model} was not trained for "
            f"{speculation.target_model_config.model}, or not for this traffic's language and "
            "chat template"
        )
