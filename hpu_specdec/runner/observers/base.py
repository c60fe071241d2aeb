"""The interface between a model runner and its observers."""

from collections import Counter
from collections.abc import Sequence

from hpu_specdec.runner.batch import QueuedPass
from hpu_specdec.runner.metrics import Samples
from hpu_specdec.runner.states.requests import RequestState
from hpu_specdec.scheduler.messages import StepPlan, StepResult


class Observer:
    """The hooks come in this order. None of them may wait for the device while serving."""

    def warm_up(self, queued: QueuedPass) -> None:
        """Run on a dummy pass whichever graphs `on_pass` would run."""

    def on_ready(self) -> None:
        """Warm-up has ended."""

    def on_plan(self, plan: StepPlan) -> None:
        """A step is about to begin."""

    def on_pass(self, queued: QueuedPass) -> None:
        """One of the step's passes has been queued. Of a tree, only its accepted path is left."""

    def on_step(self) -> None:
        """All its passes have been queued."""

    def on_output(
        self,
        plan: StepPlan,
        result: StepResult,
        requests: Sequence[RequestState],
        num_drafts: list[int],
    ) -> None:
        """The step's result has reached the host, perhaps in another thread.

        `num_drafts` says how many of each request's were judged.
        """

    def stats(self) -> dict[str, int]:
        return {}

    def samples(self) -> Samples:
        """Counts and gauges for Prometheus that are not among `stats`."""
        return Counter()

    def close(self) -> None:
        """The worker is shutting down."""
