"""Samples, and their pieces. These have a few fixed shapes, so that a card compiles only those."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.config.limits import cdiv
from hpu_specdec.devices import Device
from hpu_specdec.online.spool import read_recorded

MAX_ANSWER_ROWS = 256
MAX_CONTEXT_ROWS = 768
MAX_ROWS = MAX_ANSWER_ROWS + MAX_CONTEXT_ROWS


class Sample(NamedTuple):
    """A prompt with its answer. The last token has no states, since the target never read it."""

    prompt_length: int
    tokens: Tensor  # [L + 1]
    aux_hidden_states: Tensor  # [L, F] bfloat16
    hidden_states: Tensor  # [L, H] bfloat16

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length


def read_sample(path: Path) -> Sample:
    """Keep the tokens that have states. The first has none before it, so it is prompt."""
    tokens, loss_mask, aux_hidden_states, final, *_ = read_recorded(path)
    prompt_length = max(len(final) - int(loss_mask.sum()), 1)
    return Sample(prompt_length, tokens[-len(final) - 1 :], aux_hidden_states, final)


class MicroBatch(NamedTuple):
    """C rows of context, padded before, and then A rows of an answer, padded after.

    As in serving, a row holds a token and the target's auxiliary states at the token before.
    """

    tokens: Tensor  # [C + A]
    previous_tokens: Tensor  # [C + A]
    aux_hidden_states: Tensor  # [C + A, F] bfloat16
    mask: Tensor  # [C + A] 0 for padding, and otherwise 1
    labels: Tensor  # [A] the token after each
    hidden_states: Tensor  # [A, H] bfloat16: the target's states, which gave the labels

    @property
    def context(self) -> int:
        return len(self.tokens) - len(self.labels)

    def positions(self) -> Tensor:  # [C + A]
        return torch.arange(len(self.tokens), dtype=torch.int32, device=self.tokens.device)


def micro_batches(samples: Iterable[Sample], device: Device) -> Iterator[MicroBatch]:
    """Cut samples up and upload them. C and A are multiples of the device's smallest prefill."""
    unit = device.limits.min_prefill_tokens
    for prompt_length, all_tokens, aux_hidden_states, hidden_states in samples:
        last = len(hidden_states)
        for start in range(prompt_length, last, MAX_ANSWER_ROWS):
            first, end = max(start - MAX_CONTEXT_ROWS, 1), min(start + MAX_ANSWER_ROWS, last)
            left = max(cdiv(start - first, unit), 1) * unit - (start - first)
            right = -(end - start) % unit
            tokens = all_tokens[first - 1 : end + 1].int()
            on_host = MicroBatch(
                F.pad(tokens[1:-1], (left, right)),
                F.pad(tokens[:-2], (left, right)),
                F.pad(aux_hidden_states[first - 1 : end - 1], (0, 0, left, right)),
                F.pad(tokens.new_ones(end - first).float(), (left, right)),
                F.pad(tokens[start - end :], (0, right)),
                F.pad(hidden_states[start:end], (0, 0, 0, right)),
            )
            yield MicroBatch(*map(device.upload, on_host))
