"""Running a block head as serving will, but from many rows of an answer and with no cache."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_specdec.drafters.dflash.model import BlockHead, block_mask, context_reach
from hpu_specdec.training.samples import MicroBatch
from hpu_specdec.training.unrolling import MASKED


class Blocks(NamedTuple):
    """Blocks of which only the first few drafts are wanted."""

    anchors: Tensor  # [B] rows of the answer
    drafts: int


class Drafts(NamedTuple):
    """The drafts of some blocks. Each follows the answer's own token, as one that counts does."""

    hidden_states: Tensor  # [T, H] block after block
    rows: Tensor  # [T] the answer's row that holds the token before each, and its label
    real: Tensor  # [T] 1 if the answer has such a row, and otherwise 0


def draft_blocks(head: BlockHead, inputs: MicroBatch, groups: Sequence[Blocks]) -> Drafts:
    """`BlockHead.forward` runs whole blocks. Here a causal block ends at its last wanted draft."""
    config, context = head.config, len(inputs.tokens) - len(inputs.labels)
    text = torch.arange(len(inputs.tokens), dtype=torch.int32, device=inputs.tokens.device)
    skipped = config.block_size - config.max_drafts
    is_causal = all(config.causal_layers)
    widths = [skipped + drafts if is_causal else config.block_size for _, drafts in groups]
    starts = [(anchors + context).unsqueeze(1) for anchors, _ in groups]
    tokens, positions = [], []
    for start, width in zip(starts, widths, strict=True):
        anchors = inputs.tokens.index_select(0, start.flatten()).unsqueeze(1)
        tokens.append(torch.where(text[:width] == 0, anchors, config.mask_token_id).flatten())
        # A row's auxiliary states are those of the token before it, so its own token is one on.
        positions.append((start + 1 + text[:width]).flatten())

    hidden, sizes = head.embed_tokens(torch.cat(tokens)), list(map(len, tokens))
    cache = head.context_keys_values(inputs.aux_hidden_states.float(), text)
    for index, layer in enumerate(head.layers):
        biases = [
            _biases(head, index, start - text, inputs.mask, width)
            for start, width in zip(starts, widths, strict=True)
        ]
        attend = partial(_attend, cache=cache[index], biases=biases, head_size=config.head_size)
        hidden = layer(hidden, torch.cat(positions), attend)

    states, wanted = [], []
    for (anchors, drafts), own in zip(groups, hidden.split(sizes), strict=True):
        states.append(own.unflatten(0, (len(anchors), -1))[:, skipped : skipped + drafts])
        wanted.append((anchors.unsqueeze(1) + text[:drafts]).flatten())
    rows = torch.cat(wanted).clamp_max(len(inputs.labels) - 1)
    real = inputs.mask.index_select(0, rows + context) * (rows == torch.cat(wanted))
    return Drafts(head.norm(torch.cat([own.flatten(0, 1) for own in states])), rows, real)


def _biases(
    head: BlockHead,
    layer: int,
    distances: Tensor,  # [B, C + A] from each anchor's row back to each row of the text
    mask: Tensor,  # [C + A]
    width: int,
) -> tuple[Tensor, Tensor]:  # [B, R, C + A] on the text, and [R, R] on the block itself
    seen = ((distances >= 0) & (mask > 0)).unsqueeze(1).expand(-1, width, -1)
    if (reach := context_reach(head.config, layer)) is not None:
        seen = seen & (distances.unsqueeze(1) < reach[:width].unsqueeze(1).to(mask.device))
    own = torch.where(block_mask(head.config, layer)[:width, :width], 0.0, MASKED)
    return torch.where(seen, 0.0, MASKED), own.to(mask.device)


def _attend(
    queries: Tensor,  # [T, Hq * D]
    keys: Tensor,  # [T, Hkv * D]
    values: Tensor,  # [T, Hkv * D]
    cache: tuple[Tensor, Tensor],  # [C + A, Hkv * D] each: the text's keys and values
    biases: Sequence[tuple[Tensor, Tensor]],  # from `_biases`, for each group of blocks
    head_size: int,
) -> Tensor:  # [T, Hq * D]
    kv_heads = keys.shape[1] // head_size
    text_keys, text_values = (t.unflatten(1, (kv_heads, -1)).transpose(0, 1) for t in cache)
    sizes = [bias.shape[0] * bias.shape[1] for bias, _ in biases]
    projections = (t.split(sizes) for t in (queries * head_size**-0.5, keys, values))
    outputs = []
    for (bias, own_bias), *group in zip(biases, *projections, strict=True):
        blocks, width, length = bias.shape
        # These are [Hkv, B, heads of each key head * R, D].
        q, k, v = (
            t.view(blocks, width, kv_heads, -1, head_size).permute(2, 0, 3, 1, 4).flatten(2, 3)
            for t in group
        )
        on_text = (q.flatten(1, 2) @ text_keys.mT).view(kv_heads, blocks, -1, width, length)
        on_own = (q @ k.mT).unflatten(2, (-1, width))
        scores = torch.cat([on_text + bias.unsqueeze(1), on_own + own_bias], 4)
        on_text, on_own = scores.softmax(4).flatten(2, 3).split([length, width], 3)
        output = (on_text.flatten(1, 2) @ text_values).view_as(q) + on_own @ v
        outputs.append(output.unflatten(2, (-1, width)).permute(1, 3, 0, 2, 4).flatten(2))
    return torch.cat([output.flatten(0, 1) for output in outputs])
