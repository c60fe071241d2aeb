"""What every head learns: the target's distribution of the next token, and its hidden state."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.ops.sample.logits_processors import count_tokens
from hpu_specdec.training.data.samples import MicroBatch
from hpu_specdec.training.recipes.base import TrainableHead

# With little data, the target's whole hidden state teaches more than its distribution alone.
_REGRESSION_WEIGHT = 4.0
_SHARPNESS = 2.0  # A draft is one token, so the target's best matters most.
# The loss sees only the tokens that could matter in its answer, which saves most of its cost.
_CANDIDATES = 1024
_CANDIDATE_STRIDE = 4  # They are chosen by the target's logits at one row in this many.


class Distillation:
    """The target's side of the loss for one micro-batch, over N candidate tokens."""

    ids: Tensor  # [N] in the target's vocabulary
    weights: Tensor  # [N, H] the head's rows of `lm_head`
    target_probs: Tensor  # [A, N]

    @torch.no_grad()
    def __init__(self, model: TrainableHead, inputs: MicroBatch) -> None:
        self._aligned = model.aligned
        self._wanted = wanted = inputs.hidden_states.float()
        chosen = _candidates(model, inputs)
        self.ids, self.weights, rows = (t.index_select(0, chosen) for t in model.vocabulary())
        self.target_probs = (F.linear(wanted, rows) * _SHARPNESS).softmax(1)
        self._size = (wanted.square().mean(1).sum() / inputs.mask[inputs.context :].sum()).sqrt()

    def loss(
        self,
        output: Tensor,  # [T, H] the head's hidden states
        logits: Tensor,  # [T, N]
        rows: Tensor,  # [T] the answer's row that each stands for
    ) -> Tensor:  # [T]
        loss = -(logits.log_softmax(1) * self.target_probs.index_select(0, rows)).sum(1)
        if not self._aligned:
            return loss
        states = output / self._size, self._wanted.index_select(0, rows) / self._size
        return loss + _REGRESSION_WEIGHT * F.smooth_l1_loss(*states, reduction="none").mean(1)


def _candidates(model: TrainableHead, inputs: MicroBatch) -> Tensor:  # [N]
    """Choose draft tokens: those in the text itself, then those that the target ranks high."""
    ids, _, target_rows = model.vocabulary()
    wanted = inputs.hidden_states[::_CANDIDATE_STRIDE].float()
    likely = F.linear(wanted, target_rows).log_softmax(1).amax(0)
    own = torch.cat([inputs.tokens, inputs.labels]).int().unsqueeze(0)
    counts = count_tokens(own, own.unsqueeze(0) >= 0, model.target_vocab).flatten()
    return (likely + 1e3 * counts.index_select(0, ids)).topk(min(_CANDIDATES, len(ids))).indices
