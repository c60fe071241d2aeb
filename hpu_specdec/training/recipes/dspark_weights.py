"""Forms of DSpark's weights that learn faster than the published ones, and fold into them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FITTED_TOKENS = 16384  # at most
_FOLDED_TOKENS = 8192  # at a time


class ScaledLinear(nn.Module):
    """`fc`, with a fixed scale for each input, since the target's states differ much in size."""

    def __init__(self, weight: Tensor) -> None:  # [H, F]
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.scales = nn.Parameter(torch.ones(weight.shape[1]), requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:  # [T, F] -> [T, H]
        return F.linear(inputs * self.scales, self.weight)


class TiedMarkovHead(nn.Module):
    """The Markov head's two tables, as frozen ones plus functions of the target's embeddings.

    A row of a table would learn only where its token occurs, and its gradient is left to the host
    on a Gaudi. Here a small MLP of a token's embedding adds to its row of `markov_w1`, and a
    projection of its row of `lm_head` to that of `markov_w2`. So similar tokens learn from each
    other, and the draft vocabulary can change.
    """

    def __init__(
        self,
        w1: Tensor,  # [V, rank]
        w2: Tensor,  # [draft vocabulary, rank]
        ids: Tensor,  # [draft vocabulary] in the target's
        lm_head: Tensor,  # [draft vocabulary, H]
    ) -> None:
        super().__init__()
        rank, size = w1.shape[1], lm_head.shape[1]
        self.gate_proj, self.up_proj = (nn.Linear(size, size, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(size, rank, bias=False)
        self.projection = nn.Parameter(_fit(lm_head, w2))  # [H, rank]
        self.w1, self.w2 = (nn.Parameter(torch.zeros_like(w1), False) for _ in range(2))
        self.set_tables(w1, w2, ids, lm_head)

    @torch.no_grad()
    def set_tables(self, w1: Tensor, w2: Tensor, ids: Tensor, lm_head: Tensor) -> None:
        """Have it fold into these tables. The arguments are as in the constructor."""
        self.down_proj.weight.zero_()
        self.w1.copy_(w1)
        rest = w2.cpu().float() - (lm_head @ self.projection).cpu()
        self.w2.copy_(torch.zeros(self.w2.shape).index_put((ids.cpu().long(),), rest))

    def embed(self, tokens: Tensor, embeddings: Tensor) -> Tensor:  # [T], [T, H] -> [T, rank]
        """The tokens' rows of `markov_w1`."""
        normed = embeddings * (embeddings.square().mean(1, keepdim=True) + 1e-12).rsqrt()
        learnt = self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))
        return self.w1.index_select(0, tokens) + learnt

    def folded_w1(self, embedding: Tensor) -> Tensor:  # [V, H] -> [V, rank]
        ids = torch.arange(len(embedding), dtype=torch.int32, device=embedding.device)
        return torch.cat(
            list(map(self.embed, *(t.split(_FOLDED_TOKENS) for t in (ids, embedding))))
        )

    def folded_w2(self, ids: Tensor, lm_head: Tensor) -> Tensor:  # [N], [N, H] -> [N, rank]
        return self.w2.index_select(0, ids) + lm_head @ self.projection


def _fit(lm_head: Tensor, w2: Tensor) -> Tensor:  # [N, H], [N, rank] -> [H, rank]
    """The projection that explains most of `markov_w2`. Of one that we trained, that is all."""
    stride = 1 + (len(w2) - 1) // _FITTED_TOKENS
    rows, wanted = lm_head[::stride].double(), w2[::stride].double()
    gram = rows.T @ rows
    ridge = 1e-4 * gram.diagonal().mean() * torch.eye(len(gram))
    return torch.linalg.solve(gram + ridge, rows.T @ wanted).float().contiguous()
