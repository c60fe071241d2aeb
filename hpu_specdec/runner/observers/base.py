"""The interface between a model runner and its observers."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput

from hpu_specdec.models.decoder import ModelOutput
from hpu_specdec.runner.batches import Batch, ModelInput
from hpu_specdec.runner.metrics import Samples
from hpu_specdec.runner.states import RequestState
from hpu_specdec.scheduler.messages import HPUModelRunnerOutput


class QueuedPass(NamedTuple):
    """A pass that has been queued on the device. The next pass may overwrite its tensors.

    Each row is a chain. Of a tree, only the accepted path is left.
    """

    batch: Batch
    inputs: ModelInput
    output: ModelOutput
    sampled: Tensor  # [B, K or fewer] after each token of a row, and [B, 1] in a prefill
    # In a decode this counts a row's last token and its right drafts. In a prefill it counts all
    # the tokens of the chunk.
    num_accepted: Tensor  # [B]


class Observer:
    """The hooks come in this order. None of them may wait for the device while serving."""

    def warm_up(self, queued: QueuedPass) -> None:
        """Run on a dummy pass whichever graphs `on_pass` would run."""

    def on_ready(self) -> None:
        """Warm-up has ended."""

    def on_schedule(self, scheduled: SchedulerOutput) -> None:
        """A step is about to begin."""

    def on_request(self, request: RequestState) -> None:
        """A new or resumed request has been given its slot."""

    def on_pass(self, queued: QueuedPass) -> None:
        """One of the step's passes has been queued."""

    def on_step(self, output: HPUModelRunnerOutput) -> None:
        """All its passes have been queued. The output has no tokens yet, and may be added to."""

    def on_output(
        self, requests: Sequence[RequestState], num_drafts: list[int], sampled: list[list[int]]
    ) -> None:
        """The step's tokens have reached the host, perhaps in another thread.

        For each request, these are how many drafts were judged and the tokens that it gained.
        """

    def stats(self) -> dict[str, int]:
        return {}

    def samples(self) -> Samples:
        """Counts for Prometheus that are not among `stats`."""
        return Counter()

    def close(self) -> None:
        """The worker is shutting down."""
