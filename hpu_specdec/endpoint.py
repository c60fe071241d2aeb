"""The workers' metrics for Prometheus, in vLLM's own `/metrics`."""

import asyncio
from functools import cache
from typing import Any

import prometheus_client as prometheus
from starlette.types import ASGIApp, Receive, Scope, Send

from hpu_specdec.compat.server.replicas import ask_replicas
from hpu_specdec.runner.metrics import COUNTERS, ESTIMATES, GAUGES, PAYOFF_COUNTERS

_WAIT_SECONDS = 2  # A worker answers between steps, and a scrape should not wait for a long one.


class RefreshMetrics:
    """A middleware that fetches every replica's counts just before vLLM answers a scrape.

    A worker gives what it has counted since it was last asked. So nothing is counted twice where
    there are several API servers, whose counters vLLM adds up.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._refresh: asyncio.Task | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine = getattr(scope["app"].state, "engine_client", None)
        is_scrape = scope.get("path", "").rstrip("/").endswith("/metrics")
        if is_scrape and engine is not None and not engine.errored:
            if self._refresh is None or self._refresh.done():
                self._refresh = asyncio.create_task(_refresh(engine))
            await asyncio.wait([self._refresh], timeout=_WAIT_SECONDS)
        await self.app(scope, receive, send)


async def _refresh(engine: Any) -> None:
    model, metrics = engine.model_config.served_model_name, _metrics()
    for replica, [samples, *_] in (await ask_replicas(engine, "hpu_specdec_take_metrics")).items():
        for (name, *labels), value in samples:
            metric = metrics[name].labels(model, replica, *labels)
            (metric.set if name in GAUGES | ESTIMATES else metric.inc)(value)


@cache
def _metrics() -> dict[str, Any]:
    common = ["model_name", "engine"]  # as in vLLM's own
    counters = {name: (meaning,) for name, meaning in COUNTERS.items()} | PAYOFF_COUNTERS
    gauges = GAUGES | {name: meaning for name, (meaning, _) in ESTIMATES.items()}
    return {
        name: prometheus.Counter(f"hpu_specdec:{name}", meaning, [*common, *labels])
        for name, (meaning, *labels) in counters.items()
    } | {
        name: prometheus.Gauge(f"hpu_specdec:{name}", text, common, multiprocess_mode="mostrecent")
        for name, text in gauges.items()
    }
