"""Log-probabilities, in one table with their token ids, so that one read brings them all."""

import torch
from torch import Tensor

# What vLLM's API gives for a token that cannot occur.
_IMPOSSIBLE = -9999.0


def logprobs_table(
    logits: Tensor,  # [T, V] float32
    tokens: Tensor,  # [T]
    count: int,
    asked: Tensor | None = None,  # [T, n]
) -> Tensor:  # [T, 2 * count + 3 + n] float32, which holds any id below 2**24 exactly
    """List the ids of the token and the `count` best, their logprobs, and the token's rank.

    The logprobs of any tokens that were `asked` for by their ids come last.
    """
    logprobs = logits.log_softmax(1).nan_to_num(_IMPOSSIBLE, _IMPOSSIBLE, _IMPOSSIBLE)
    own = logprobs.gather(1, tokens.long().unsqueeze(1))
    best, ids = logprobs.topk(count, dim=1)
    ranks = (logprobs >= own).float().sum(1, keepdim=True)
    others = [] if asked is None else [logprobs.gather(1, asked.long())]
    return torch.cat([tokens.float().unsqueeze(1), ids.int().float(), own, best, ranks, *others], 1)
