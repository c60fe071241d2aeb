"""Running a head as serving will, but from many rows of an answer at once and with no cache."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_specdec.drafters.dflash.model import BlockHead, block_mask, context_reach
from hpu_specdec.drafters.eagle.model import EagleHead
from hpu_specdec.drafters.heads.layers import Attend
from hpu_specdec.training.data.samples import MicroBatch

_MASKED = -1e9  # Finite, since a row of padding may see no key at all.


class Drafts(NamedTuple):
    """Each draft follows the answer's own tokens, since in serving a wrong one ends its chain."""

    hidden_states: Tensor  # [T, H]
    rows: Tensor  # [T] the answer's row that holds the token before each, and its label
    real: Tensor  # [T] 1 if the answer has such a row, and otherwise 0


def _answer_rows(inputs: MicroBatch, wanted: Tensor) -> tuple[Tensor, Tensor]:  # [T] -> [T] each
    """The `rows` and `real` of drafts, some of which may run past the answer's end."""
    rows = wanted.clamp_max(len(inputs.labels) - 1)
    return rows, inputs.mask.index_select(0, rows + inputs.context) * (rows == wanted)


class _Attention:
    """One layer's attention, over all the S keys that it has been given so far."""

    def __init__(self, kv_heads: int, head_size: int) -> None:
        self._sizes = kv_heads, -1, head_size
        self.cache: list[tuple[Tensor, Tensor]] = []  # keys and values, [rows, Hkv * D] each
        self.weights = torch.empty(0)  # [Hkv, group, T, S] in the latest call

    def __call__(
        self,
        queries: Tensor,  # [T, Hq * D]
        keys: Tensor,  # [T, Hkv * D]
        values: Tensor,  # [T, Hkv * D]
        seen: Tensor,  # [T, S] bool
    ) -> Tensor:  # [T, Hq * D]
        self.cache.append((keys, values))
        keys, values = (self._by_head(torch.cat(half)) for half in zip(*self.cache, strict=True))
        scores = self._by_head(queries * self._sizes[2] ** -0.5) @ keys.mT
        self.weights = (scores + torch.where(seen, 0.0, _MASKED)).softmax(3)
        return (self.weights @ values).permute(2, 0, 1, 3).flatten(1)

    def _by_head(self, projection: Tensor) -> Tensor:  # [T, heads * D] -> [Hkv, group, T, D]
        return projection.unflatten(1, self._sizes).permute(1, 2, 0, 3)


class Chains:
    """An EAGLE head's chain of drafts from each row of an answer."""

    def __init__(self, head: EagleHead, inputs: MicroBatch) -> None:
        self._head, self._inputs, config, context = head, inputs, head.config, inputs.context
        self._layers = [_Attention(config.num_kv_heads, config.head_size) for _ in head.layers]
        positions, hidden = inputs.positions(), head.fuse(inputs.aux_hidden_states.float())
        seen = (positions <= positions.unsqueeze(1)) & (inputs.mask > 0)

        self._key_positions: list[Tensor] = []
        attends = self._attends(seen[:context, :context], positions[:context])[:-1]
        text = inputs.tokens[:context], hidden[:context], positions[:context]
        self._layers[-1].cache.append(head.last_keys_values(*text, attends))
        self._hidden, self._seen_text = hidden[context:], seen[context:]
        self._starts, self._drafts = positions[: len(inputs.labels)], 0
        self._key_starts: list[Tensor] = []  # of the chains that made the keys after the text's

    def draft(self) -> Drafts:
        """Extend each chain by one. It sees the text up to its start, and its own drafts."""
        rows, real = _answer_rows(self._inputs, self._starts + self._drafts)
        positions = rows + self._inputs.context
        if self._drafts:  # The keys of the first drafts are those of the text.
            self._key_starts.append(self._starts)
        own = [self._starts.unsqueeze(1) == starts for starts in self._key_starts]
        attends = self._attends(torch.cat([self._seen_text, *own], 1), positions)
        tokens = self._inputs.tokens.index_select(0, positions)
        states, self._hidden = self._head(tokens, self._hidden, positions, attends)
        self._drafts += 1
        return Drafts(states, rows, real)

    def keep(self, chains: Tensor) -> None:  # [fewer than T]
        """Go on with only these chains."""
        # A product, since the gradient of `index_select` is left to the host on a Gaudi.
        picks = chains.int().unsqueeze(1) == self._inputs.positions()[: len(self._hidden)]
        self._hidden = picks.float() @ self._hidden
        self._starts = self._starts.index_select(0, chains)
        self._seen_text = self._seen_text.index_select(0, chains)

    def copying_loss(self, rows: Tensor, kv_heads: int) -> Tensor:  # [T] -> [T]
        """A loss on where the first heads looked in the latest draft.

        If a token and its label have come in that order before, they should look there.
        """
        inputs = self._inputs
        tokens = inputs.tokens.index_select(0, rows + inputs.context).unsqueeze(1)
        labels = inputs.labels.index_select(0, rows).unsqueeze(1)
        sources = (inputs.previous_tokens == tokens) & (inputs.tokens == labels) & self._seen_text
        found = (self._layers[0].weights[:kv_heads, 0, :, : len(inputs.tokens)] * sources).sum(2)
        return -(found + 1e-6).log().mean(0) * sources.float().amax(1)

    def _attends(self, seen: Tensor, positions: Tensor) -> list[Attend]:  # [T, S], [T]
        """Each layer's attention for new rows at these positions, within its sliding window."""
        self._key_positions.append(positions)
        distances = positions.unsqueeze(1) - torch.cat(self._key_positions)
        return [
            partial(layer, seen=seen & (distances < window) if window else seen)
            for layer, window in zip(self._layers, self._head.config.sliding_windows, strict=True)
        ]


def draft_blocks(head: BlockHead, inputs: MicroBatch, blocks: Sequence[tuple[int, int]]) -> Drafts:
    """Run a block head. Each block is its anchor's row in the answer, and how many drafts it makes.

    `BlockHead.forward` runs whole blocks. Here a causal block ends at its last wanted draft.
    """
    config, device, text = head.config, inputs.tokens.device, inputs.positions()
    skipped = config.block_size - config.max_drafts
    widths = [skipped + n if all(config.causal_layers) else config.block_size for _, n in blocks]
    # The rows of all the blocks are laid out on the host, one block after another.
    anchors, counts = torch.tensor(blocks).int().repeat_interleave(torch.tensor(widths), 0).T
    offsets = torch.cat([torch.arange(width, dtype=torch.int32) for width in widths])
    [drafted] = torch.where((offsets >= skipped) & (offsets < skipped + counts))

    starts = (anchors + inputs.context).to(device)
    is_anchor = (offsets == 0).to(device)
    tokens = torch.where(is_anchor, inputs.tokens.index_select(0, starts), config.mask_token_id)
    # A row's auxiliary states are those of the token before it, so its own token is one on.
    hidden, positions = head.embed_tokens(tokens), starts + 1 + offsets.to(device)
    distances = starts.unsqueeze(1) - text
    cache = head.context_keys_values(inputs.aux_hidden_states.float(), text)
    for index, layer in enumerate(head.layers):
        seen = (distances >= 0) & (inputs.mask > 0)
        if (reach := context_reach(config, index)) is not None:
            seen &= distances < reach[offsets].unsqueeze(1).to(device)
        own = block_mask(config, index)[offsets][:, offsets] & (anchors == anchors.unsqueeze(1))
        attention = _Attention(config.num_kv_heads, config.head_size)
        attention.cache.append(cache[index])
        seen = torch.cat([seen, own.to(device)], 1)
        hidden = layer(hidden, positions, partial(attention, seen=seen))

    if len(drafted) < len(hidden):  # A product, for the reason in `Chains.keep`.
        hidden = torch.eye(len(hidden))[drafted].to(device) @ hidden
    wanted = (anchors + offsets - skipped)[drafted].to(device)
    return Drafts(head.norm(hidden), *_answer_rows(inputs, wanted))
