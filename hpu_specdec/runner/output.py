"""A step's result, on its way to the host."""

from collections.abc import Callable, Sequence

from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from hpu_specdec.runner.batches import Row
from hpu_specdec.runner.slots import NO_TOKEN


class StepOutput(AsyncModelRunnerOutput):
    """The engine schedules the next step before it asks for this."""

    def __init__(self, rows: Sequence[Row], outbox: Callable[[], Tensor]) -> None:
        # Taken now, because the next step may give a slot to someone else.
        self._slots = {row.request.id: row.request.slot if row.samples else None for row in rows}
        self._outbox = outbox

    def get_output(self) -> ModelRunnerOutput:
        outbox = self._outbox().numpy()
        return ModelRunnerOutput(
            req_ids=list(self._slots),
            req_id_to_index={request_id: index for index, request_id in enumerate(self._slots)},
            sampled_token_ids=[
                [] if slot is None else [t for t in outbox[slot].tolist() if t != NO_TOKEN]
                for slot in self._slots.values()
            ],
        )
