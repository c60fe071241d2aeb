"""Speculative decoding: draft, verify, accept and ingest, all without leaving the device."""

from typing import cast

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds

from hpu_specdec.attention import PagedAttention
from hpu_specdec.devices import Device
from hpu_specdec.drafters import DraftStart, load_drafter
from hpu_specdec.ops.layout import Layout, pick
from hpu_specdec.ops.sampling import count_kept
from hpu_specdec.parallel import agreed
from hpu_specdec.runner.batches import Batch
from hpu_specdec.runner.model_runner import HPUModelRunner
from hpu_specdec.runner.output import StepOutput
from hpu_specdec.runner.target import States


class HPUSpecDecodeModelRunner(HPUModelRunner):
    """Drafts at the start of a step, from what the target left at the end of the one before.

    That hand-over is `previous_hidden_states`: for each slot, the target's features at the last
    position that stands. A request may sit out any number of steps and find its row unchanged.
    """

    rerun_tokens = 1  # The prefix cache holds no states, and the hand-over needs the last.

    def __init__(self, config: VllmConfig, device: Device) -> None:
        super().__init__(config, device)
        self.drafter = load_drafter(config, self.target.model, device)
        self.target.tap(self.drafter.taps)

        shape = (len(self.tables.lengths), self.drafter.feature_size)
        self.previous_hidden_states = device.zeros(
            shape, cast(torch.dtype, config.model_config.dtype)
        )
        # As one of the slot tables, it is reset with them.
        self.tables.register_buffer("previous_hidden_states", self.previous_hidden_states)
        self._next_drafts: dict[str, int] = {}

        self._draft_start = device.graph("glue", self._gather_draft_start, self.tables)
        self._agreed = device.graph("glue", agreed)
        self._accept = device.graph("accept", _accept)
        self._hand_over = device.graph("slots", self._swap_live_rows, self.tables)

    @property
    def attention(self) -> dict[str, PagedAttention]:
        return super().attention | self.drafter.attention

    def execute_model(self, scheduled: SchedulerOutput) -> StepOutput | None:
        self._next_drafts = dict.fromkeys(
            scheduled.num_scheduled_tokens, scheduled.num_spec_tokens_to_schedule
        )
        return super().execute_model(scheduled)

    def draft_placeholders(self) -> DraftTokenIds:
        """The synchronous scheduler asks for drafts, but needs only to know how many."""
        drafts = self._next_drafts
        return DraftTokenIds(list(drafts), [[-1] * count for count in drafts.values()])

    def decode(self, batch: Batch) -> None:
        longest = max((row.count for row in batch.members), default=self.width)
        window = self.drafter.propose(self._draft_start(batch.rows), batch.blocks, longest - 1)
        if self.config.parallel_config.tensor_parallel_size > 1:
            # Ranks that rounded a draft differently would accept different numbers of tokens.
            window = self._agreed(window)

        layout = self._lay_out(batch.rows, batch.blocks, self.width)
        states = self.target.forward(window, layout)
        sampled = self.sample(states.final, layout.positions, batch)
        kept = self._accept(window, sampled, batch.rows)
        self.finish(batch, window, layout, states, kept, sampled)

    def finish(
        self,
        batch: Batch,
        tokens: Tensor,  # [B, W]
        layout: Layout,
        states: States,
        computed: Tensor,  # [B]
        sampled: Tensor,  # [B, W] or [1, 1]
    ) -> None:
        super().finish(batch, tokens, layout, states, computed, sampled)
        preceding = self._hand_over(batch.rows, states.features, computed)
        # In every pass, drafted or not: a full block may be shared at once, holes and all.
        self.drafter.ingest(tokens, preceding, layout)

    # What follows runs inside graphs.

    def _gather_draft_start(self, rows: Tensor) -> DraftStart:  # [3, B]
        slots, counts, first_blocks = rows.unbind()
        return DraftStart(
            # Any valid token will do as padding: the rows' counts keep it from being accepted.
            window=torch.stack([self.tables.last_tokens.index_select(0, slots)] * self.width, 1),
            features=self.previous_hidden_states.index_select(0, slots),
            positions=self.tables.lengths.index_select(0, slots),
            counts=counts - 1,
            first_blocks=first_blocks.clone(),
        )

    def _swap_live_rows(
        self,
        rows: Tensor,  # [3, B]
        features: Tensor,  # [T, F]
        computed: Tensor,  # [B]
    ) -> Tensor:  # [T, F]
        """Keep each row's last features that stand, and return those that precede each token."""
        slots, by_row = rows[0].long(), features.unflatten(0, (rows.shape[1], -1))
        previous = self.previous_hidden_states.index_select(0, slots).unsqueeze(1)
        self.previous_hidden_states.index_copy_(0, slots, pick(by_row, computed))
        return torch.cat([previous, by_row[:, :-1]], dim=1).flatten(0, 1)


def _accept(window: Tensor, sampled: Tensor, rows: Tensor) -> Tensor:  # [B, W] twice, [3, B]
    return count_kept(window, sampled, rows[1])
