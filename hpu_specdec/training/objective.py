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

    At step j, a row sees the prompt's keys, those of step 0 causally, and of steps 1 to j only
    its own.
    """

    def __init__(
        self,
        keys: Tensor,  # [prompt rows, Hkv * D]
        values: Tensor,  # [prompt rows, Hkv * D]
        head_size: int,
    ) -> None:
        self._prompt = keys, values
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._kv_heads, self._head_size = keys.shape[1] // head_size, head_size

    def __call__(
        self,
        queries: Tensor,  # [T, Hq * D]; later steps drop rows from the end
        keys: Tensor,  # [T, Hkv * D]
        values: Tensor,  # [T, Hkv * D]
    ) -> Tensor:  # [T, Hq * D]
        rows = len(queries)
        self._steps.append((keys, values))
        first, *later = ([half[:rows] for half in step] for step in self._steps)
        keys, values = (self._by_head(torch.cat(p)) for p in zip(self._prompt, first, strict=True))
        queries = self._by_head(queries) * self._head_size**-0.5

        seen = keys.shape[2]
        causal = torch.full((rows, seen), float("-inf")).triu(seen - rows + 1)
        scores = [queries @ keys.mT + causal]
        scores += [(queries * self._by_head(own)).sum(3, keepdim=True) for own, _ in later]
        weights = torch.cat(scores, 3).softmax(3).split([seen] + [1] * len(later), 3)
        output = weights[0] @ values
        for weight, (_, own) in zip(weights[1:], later, strict=True):
            output = output + weight * self._by_head(own)
        return output.permute(2, 0, 1, 3).reshape(rows, -1)

    def _by_head(self, projection: Tensor) -> Tensor:  # [T, heads * D] -> [Hkv, group, T, D]
        return projection.unflatten(1, (self._kv_heads, -1, self._head_size)).permute(1, 2, 0, 3)


def unroll(head: EagleHead, sample: Sample, steps: int) -> list[Tensor]:  # [rows - step, H] each
    """The head's final states. Row t of step j stands for the target's at answer token t + j."""
    start = sample.prompt_length
    # As in serving, each token goes with the features before it, and the prompt gives only KV.
    hidden = head.fuse(sample.features[:-1].float())
    prompt = head.last_keys_values(
        sample.tokens[1:start], hidden[: start - 1], torch.arange(1, start), []
    )
    attention = [UnrolledAttention(*prompt, head.config.head_size)]
    hidden, finals = hidden[start - 1 :], []
    for step in range(min(steps, len(hidden))):
        tokens = sample.tokens[start + step : -1]
        positions = torch.arange(len(tokens)) + start + step
        final, hidden = head(tokens, hidden[: len(tokens)], positions, attention)
        finals.append(final)
    return finals


def score(head: EagleHead, sample: Sample, steps: int = UNROLL) -> Score:
    wanted = sample.final[sample.prompt_length :].float()
    teacher = head.lm_head(wanted).softmax(1)
    ids = torch.arange(len(head.d2t)) + head.d2t
    answer = sample.tokens[sample.prompt_length + 1 :]
    size = wanted.square().mean().sqrt()

    loss, right, rows = torch.zeros(()), torch.zeros(steps), torch.zeros(steps)
    for step, final in enumerate(unroll(head, sample, steps)):
        logits = head.lm_head(final)
        distance = F.smooth_l1_loss(final / size, wanted[step:] / size, reduction="none")
        loss = loss + _STEP_DECAY**step * (
            F.cross_entropy(logits, teacher[step:], reduction="sum")
            + _REGRESSION_WEIGHT * distance.mean(1).sum()
        )
        right[step] = (ids[logits.argmax(1)] == answer[step:]).sum()
        rows[step] = len(final)
    return Score(loss, right, rows)
