"""Piecing the states of many passes together into one sample for each request."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from hpu_specdec.online.spool import RecordedRequest


class FinishedRequest(NamedTuple):
    token_ids: list[int]
    num_prompt_tokens: int


@dataclass
class Recording:
    """The states at positions `first` to `end`, as int16, since NumPy has no bfloat16."""

    first: int = 0
    end: int = 0
    pieces: list[np.ndarray] = field(default_factory=list)
    verifies: list[tuple[int, int]] = field(default_factory=list)  # position, accepted tokens

    def rewind(self, position: int) -> None:
        """Go on from where a prefill starts. A cache hit may have left a gap before it."""
        if not self.first < position <= self.end:
            self.first, self.pieces = position, []
        elif position < self.end:  # It is being computed again, after a preemption.
            self.pieces = [np.concatenate(self.pieces)[: position - self.first].copy()]
        self.end = position

    def add(self, rows: np.ndarray, drafted: bool = False) -> None:  # [rows, columns]
        self.verifies += [(self.end, len(rows))] * drafted
        self.pieces.append(rows)
        self.end += len(rows)

    def sample(
        self, request: FinishedRequest, hidden_size: int, aux_layer_ids: list[int], keep_all: bool
    ) -> RecordedRequest | None:
        """None if the target read no token of the completion, unless every sample is wanted."""
        end = min(self.end, len(request.token_ids) - 1)
        if end <= max(request.num_prompt_tokens, self.first + 1) and not keep_all:
            return None
        rows = np.concatenate(self.pieces)[: end - self.first]
        # Copied by NumPy, since PyTorch would start a second pool of threads for it.
        aux_hidden_states, hidden_states = (
            torch.from_numpy(np.ascontiguousarray(part)).view(torch.bfloat16)
            for part in (rows[:, :-hidden_size], rows[:, -hidden_size:])
        )
        num_sampled = [count for position, count in self.verifies if position < end]
        return RecordedRequest(
            tokens=torch.tensor(request.token_ids[: end + 1], dtype=torch.int32),
            loss_mask=torch.arange(self.first, end) >= request.num_prompt_tokens,
            aux_hidden_states=aux_hidden_states if aux_layer_ids else hidden_states,
            final=hidden_states,
            aux_layer_ids=aux_layer_ids,
            verifies=len(num_sampled),
            accepted=sum(num_sampled) - len(num_sampled),
        )
