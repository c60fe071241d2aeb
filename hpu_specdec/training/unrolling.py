"""Running a head as serving will, but from every row of an answer at once and with no cache."""

from functools import partial

import torch
from torch import Tensor

from hpu_specdec.drafters.eagle.model import Attend, EagleHead
from hpu_specdec.training.samples import MicroBatch

MASKED = -1e9  # Finite, since a row of padding may see no key at all.


class _Attention:
    """A layer's attention. A draft sees the text up to its chain's start, and its own chain."""

    def __init__(self, kv_heads: int, head_size: int, sliding_window: int | None) -> None:
        self._sliding_window = sliding_window
        self._sizes = kv_heads, -1, head_size
        self._text: list[tuple[Tensor, Tensor]] = []
        self.chain: list[tuple[Tensor, Tensor]] = []
        self.weights = torch.empty(0)  # [Hkv, group, T, C + A] on the text, in the latest call

    def remember(self, keys: Tensor, values: Tensor) -> None:  # [T, Hkv * D] each
        self._text.append((keys, values))

    def attend(
        self,
        queries: Tensor,  # [T, Hq * D]
        keys: Tensor,  # [T, Hkv * D]
        values: Tensor,  # [T, Hkv * D]
        bias: Tensor,  # [T, rows of the text so far]
        distances: Tensor,  # [T, rows of the text so far] from each query back to each row
        drafted: bool,
    ) -> Tensor:  # [T, Hq * D]
        (self.chain if drafted else self._text).append((keys, values))
        if self._sliding_window:
            bias = torch.where(distances < self._sliding_window, bias, MASKED)
            del self.chain[: -self._sliding_window]
        keys, values = (self._by_head(torch.cat(half)) for half in zip(*self._text, strict=True))
        queries = self._by_head(queries) * self._sizes[2] ** -0.5

        scores = [queries @ keys.mT + bias]
        scores += [(queries * self._by_head(own)).sum(3, keepdim=True) for own, _ in self.chain]
        sizes = [part.shape[3] for part in scores]
        self.weights, *own_weights = torch.cat(scores, 3).softmax(3).split(sizes, 3)
        output = self.weights @ values
        for weight, (_, own) in zip(own_weights, self.chain, strict=True):
            output = output + weight * self._by_head(own)
        return output.permute(2, 0, 1, 3).flatten(1)

    def _by_head(self, projection: Tensor) -> Tensor:  # [T, heads * D] -> [Hkv, group, T, D]
        return projection.unflatten(1, self._sizes).permute(1, 2, 0, 3)


class Chains:
    """A chain of drafts from each row of an answer, fed the answer's own tokens.

    That is all that serving needs of a head, since a wrong draft ends its chain.
    """

    def __init__(self, head: EagleHead, inputs: MicroBatch) -> None:
        self._head, self._inputs, self._drafts = head, inputs, 0
        self._layers = [
            _Attention(head.config.kv_heads, head.config.head_size, sliding_window)
            for sliding_window in head.config.sliding_windows
        ]
        self._context = context = len(inputs.tokens) - len(inputs.labels)
        positions = torch.arange(len(inputs.tokens), dtype=torch.int32, device=inputs.tokens.device)
        seen = (positions <= positions.unsqueeze(1)) & (inputs.mask > 0)
        bias, hidden = torch.where(seen, 0.0, MASKED), head.fuse(inputs.aux_hidden_states.float())

        attends = self._attends(bias[:context, :context], positions[:context])[:-1]
        text = inputs.tokens[:context], hidden[:context], positions[:context]
        self._layers[-1].remember(*head.last_keys_values(*text, attends))
        self._starts = positions[: len(inputs.labels)]
        self._hidden, self._bias = hidden[context:], bias[context:]

    def draft(self) -> tuple[Tensor, Tensor, Tensor]:
        """Extend each chain by one.

        Returns the head's hidden states [T, H], the answer's row that each stands for [T], and
        whether the answer has such a row [T].
        """
        inputs, wanted = self._inputs, self._starts + self._drafts
        rows = wanted.clamp_max(len(inputs.labels) - 1)
        positions = rows + self._context
        tokens = inputs.tokens.index_select(0, positions)
        attends = self._attends(self._bias, positions)
        states, self._hidden = self._head(tokens, self._hidden, positions, attends)
        self._drafts += 1
        return states, rows, inputs.mask.index_select(0, positions) * (rows == wanted)

    def keep(self, chains: Tensor) -> None:  # [fewer than T]
        """Go on with only these chains."""
        self._starts, self._bias = (t.index_select(0, chains) for t in (self._starts, self._bias))
        # A product, since the gradient of `index_select` is left to the host on a Gaudi.
        indices = torch.arange(len(self._hidden), dtype=torch.int32, device=chains.device)
        picks = (chains.int().unsqueeze(1) == indices).float()
        self._hidden = picks @ self._hidden
        for layer in self._layers:
            layer.chain = [(picks @ keys, picks @ values) for keys, values in layer.chain]

    def copying_loss(self, rows: Tensor, kv_heads: int) -> Tensor:  # [T] -> [T]
        """A loss on where the first heads looked in the latest draft.

        If a token and its label have come in that order before, they should look there.
        """
        inputs = self._inputs
        tokens = inputs.tokens.index_select(0, rows + self._context).unsqueeze(1)
        labels = inputs.labels.index_select(0, rows).unsqueeze(1)
        sources = (
            (inputs.previous_tokens == tokens) & (inputs.tokens == labels) & (self._bias == 0)
        ).float()
        found = (self._layers[0].weights[:kv_heads, 0] * sources).sum(2)
        return -(found + 1e-6).log().mean(0) * sources.amax(1)

    def _attends(
        self,
        bias: Tensor,  # [T, rows of the text]
        positions: Tensor,  # [T] of the queries
    ) -> list[Attend]:
        text = torch.arange(bias.shape[1], dtype=torch.int32, device=bias.device)
        distances = positions.unsqueeze(1) - text
        return [
            partial(layer.attend, bias=bias, distances=distances, drafted=self._drafts > 0)
            for layer in self._layers
        ]
