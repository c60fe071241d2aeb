"""What an EAGLE-3 head learns: the target's next distribution, also from its own earlier drafts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.drafters.eagle_head import EagleHead
from hpu_specdec.training.files import Sample

UNROLL = 2
_STEP_DECAY = 0.8
# With little data, the target's whole final state teaches more than its distribution alone.
_REGRESSION_WEIGHT = 2.0


class Score(NamedTuple):
    """Sums over a sample's answer."""

    loss: Tensor  # []
    right: Tensor  # [steps] rows whose draft is the answer's token
    rows: Tensor  # [steps]


class UnrolledAttention:
    """Attention as serving will see it, for every starting row at once.

    At step j, a row sees the keys of step 0 causally, and of steps 1 to j only its own.
    """

    def __init__(self, head_size: int) -> None:
        self._head_size = head_size
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def __call__(
        self,
        queries: Tensor,  # [T, Hq * D]; later steps drop rows from the end
        keys: Tensor,  # [T, Hkv * D]
        values: Tensor,  # [T, Hkv * D]
    ) -> Tensor:  # [T, Hq * D]
        rows, kv_heads = len(queries), keys.shape[1] // self._head_size

        def by_head(projection: Tensor) -> Tensor:  # -> [Hkv, group, T, D]
            return projection.view(rows, kv_heads, -1, self._head_size).permute(1, 2, 0, 3)

        self._keys = [*(earlier[:, :, :rows] for earlier in self._keys), by_head(keys)]
        self._values = [*(earlier[:, :, :rows] for earlier in self._values), by_head(values)]
        queries = by_head(queries) * self._head_size**-0.5

        causal = torch.full((rows, rows), float("-inf")).triu(1)
        scores = [queries @ self._keys[0].mT + causal]
        scores += [(queries * own).sum(3, keepdim=True) for own in self._keys[1:]]
        weights = torch.cat(scores, 3).softmax(3).split([score.shape[3] for score in scores], 3)
        output = weights[0] @ self._values[0]
        for weight, own in zip(weights[1:], self._values[1:], strict=True):
            output = output + weight * own
        return output.permute(2, 0, 1, 3).reshape(rows, -1)


def unroll(head: EagleHead, sample: Sample, steps: int) -> list[Tensor]:  # [L - 1 - step, H] each
    """The head's final states. Row t of step j should match the target's at t + 1 + j."""
    attention = [UnrolledAttention(head.config.head_size)]
    hidden, finals = head.fuse(sample.features.float()), []
    for step in range(min(steps, len(sample.features) - 1)):
        tokens = sample.tokens[step + 1 : -1]
        positions = torch.arange(step, step + len(tokens))
        final, hidden = head(tokens, hidden[: len(tokens)], positions, attention)
        finals.append(final)
    return finals


def score(head: EagleHead, sample: Sample, steps: int = UNROLL) -> Score:
    # Drafting starts from the prompt's last row, paired with the answer's first token.
    first = sample.prompt_length - 1
    wanted = sample.final[first + 1 :].float()
    teacher = head.lm_head(wanted).softmax(1)
    ids = torch.arange(len(head.d2t)) + head.d2t
    answer = sample.tokens[first + 2 :]
    size = wanted.square().mean().sqrt()

    loss, right, rows = torch.zeros(()), torch.zeros(steps), torch.zeros(steps)
    for step, final in enumerate(unroll(head, sample, min(steps, len(wanted)))):
        final = final[first:]
        logits = head.lm_head(final)
        distance = F.smooth_l1_loss(final / size, wanted[step:] / size, reduction="none")
        loss = loss + _STEP_DECAY**step * (
            F.cross_entropy(logits, teacher[step:], reduction="sum")
            + _REGRESSION_WEIGHT * distance.mean(1).sum()
        )
        right[step] = (ids[logits.argmax(1)] == answer[step:]).sum()
        rows[step] = len(final)
    return Score(loss, right, rows)
