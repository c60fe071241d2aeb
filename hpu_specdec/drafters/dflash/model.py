"""The network of DFlash, DSpark and DFlash 2.

One pass over a block of R rows, the anchor and then mask tokens, gives the hidden states of all
the drafts. The rows attend to each other, and to keys and values that are made from the target's
aux hidden states before the anchor.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpu_specdec.devices.layers import RMSNorm, Rotary, linear_of
from hpu_specdec.drafters.dflash.config import BlockConfig
from hpu_specdec.drafters.heads.fp8 import join_scales
from hpu_specdec.drafters.heads.layers import (
    Attend,
    DraftAttention,
    DraftMLP,
    HeadModel,
    build_rotary,
)
from hpu_specdec.ops.layers import rms_norm


class BlockConv(nn.Module):
    """DFlash 2 mixes each row with those just before it, on both sides of a sublayer."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        size, self.taps, self.rows = config.hidden_size, config.conv_kernel_size, config.block_size
        self.groups = size // config.conv_group_size
        identity = torch.zeros(2, self.taps, size)
        identity[:, 0] = 1
        self.base_kernel = nn.Parameter(identity)
        self.kernel_projection = nn.Linear(size, 2 * self.taps * self.groups, bias=False)

    def forward(
        self,
        hidden: Tensor,  # [B * R, H]
        sublayer: Callable[[Tensor], Tensor],
    ) -> Tensor:  # [B * R, H]
        shared = self.kernel_projection(hidden).view(-1, 2 * self.taps, self.groups, 1)
        kernels = (shared + self.base_kernel.view(2 * self.taps, self.groups, -1)).flatten(2)
        before, after = kernels.split(self.taps, 1)
        return self._convolve(sublayer(self._convolve(hidden, before)), after)

    def _convolve(self, hidden: Tensor, kernel: Tensor) -> Tensor:  # [T, H], [T, taps, H] -> [T, H]
        blocks, mixed = hidden.unflatten(0, (-1, self.rows)), hidden * kernel[:, 0]
        for tap in range(1, self.taps):
            earlier = F.pad(blocks[:, :-tap], (0, 0, tap, 0))
            mixed = mixed + earlier.flatten(0, 1) * kernel[:, tap]
        return mixed


class BlockLayer(nn.Module):
    def __init__(self, config: BlockConfig, rotary: Rotary) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.eps)
        self.self_attn = DraftAttention(config, config.hidden_size, rotary)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.eps)
        self.mlp = DraftMLP(config)
        self.attention_conv = BlockConv(config) if config.conv_kernel_size else None
        self.mlp_conv = BlockConv(config) if config.conv_kernel_size else None

    def forward(
        self,
        hidden: Tensor,  # [B * R, H]
        positions: Tensor,  # [B * R]
        attend: Attend,
    ) -> Tensor:  # [B * R, H]
        attention = partial(self.self_attn, positions=positions, attend=attend)
        for norm, conv, sublayer in (
            (self.input_layernorm, self.attention_conv, attention),
            (self.post_attention_layernorm, self.mlp_conv, self.mlp),
        ):
            normed = norm(hidden)
            hidden = hidden + (sublayer(normed) if conv is None else conv(normed, sublayer))
        return hidden


class MarkovHead(nn.Module):
    """DSpark adds to a draft's logits a term that depends on the token before it."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        rank, is_gated = config.markov_rank, config.markov_head_type == "gated"
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, config.draft_vocab_size, bias=False)
        self.gate_proj = nn.Linear(config.hidden_size + rank, rank) if is_gated else None

    def forward(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """From hidden states [T, H] and target ids [T, A], return [T, A, draft vocabulary]."""
        embeds = self.markov_w1(previous)
        if self.gate_proj is not None:
            joined = torch.cat([hidden.unsqueeze(1).expand(-1, previous.shape[1], -1), embeds], 2)
            embeds = embeds * self.gate_proj(joined.flatten(0, 1)).sigmoid().view_as(embeds)
        return self.markov_w2(embeds.flatten(0, 1)).unflatten(0, previous.shape)


class CandidateSelector(nn.Module):
    """DFlash 2 scores a draft's few likeliest tokens by how well each follows the token before."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        shape = config.vocab_size, config.selector_rank
        self.predecessor_codebook = nn.Parameter(torch.empty(shape).normal_(std=0.02))
        self.successor_codebook = nn.Parameter(torch.empty(shape).normal_(std=0.02))
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)

    def forward(
        self,
        projected: Tensor,  # [T, rank] by `hidden_projection`
        previous: Tensor,  # [T, A]
        candidates: Tensor,  # [T, C]
    ) -> Tensor:  # [T, A, C] to add to the candidates' logits
        queries = F.embedding(previous, self.predecessor_codebook) * projected.unsqueeze(1)
        return queries @ F.embedding(candidates, self.successor_codebook).transpose(1, 2)


class ContextProjection(nn.Module):
    """`BlockHead.context_keys_values` for all the layers in one product, from a copy of weights."""

    k_norms: Tensor  # [layers, 1, D]

    def __init__(self, head: HeadModel) -> None:
        super().__init__()
        layers = [layer.self_attn for layer in head.layers]
        parts = [each.k_proj for each in layers] + [each.v_proj for each in layers]
        bias = torch.cat([part.bias.data for part in parts]) if head.config.qkv_bias else None
        self.kv_proj = linear_of(torch.cat([part.weight.data for part in parts]), bias)
        join_scales(self.kv_proj, parts)
        norms = torch.stack([each.k_norm.weight.data for each in layers])
        self.register_buffer("k_norms", norms.unsqueeze(1))
        self.rotary, self.eps = layers[0].rotary, head.config.eps

    def forward(
        self,
        context: Tensor,  # [T, H] from `BlockHead.fuse`
        positions: Tensor,  # [T]
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:  # [T, Hkv * D] for each layer, twice
        layers, _, head_size = self.k_norms.shape
        keys, values = self.kv_proj(context).chunk(2, 1)
        keys = rms_norm(keys.unflatten(1, (layers, -1, head_size)), self.k_norms, self.eps)
        # Some scalings fix the table's length. Past it, drafts get worse and nothing else does.
        [keys] = self.rotary(positions.clamp_max(self.rotary.table.shape[0] - 1), keys.flatten(1))
        return keys.chunk(layers, 1), values.chunk(layers, 1)


class BlockHead(HeadModel):
    mask_embedding: Tensor | None  # [H] in the place of the embedding of `mask_token_id`

    def __init__(self, config: BlockConfig, max_len: int) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.fc = nn.Linear(config.aux_hidden_size, size, bias=False)
        self.hidden_norm = RMSNorm(size, config.eps)
        # The whole block runs even where most of it lies past the end of the context.
        rotary = build_rotary(config, max_len + config.block_size)
        self.layers = nn.ModuleList(BlockLayer(config, rotary) for _ in range(config.layers))
        self.norm = RMSNorm(size, config.eps)
        self.lm_head = nn.Linear(size, config.draft_vocab_size, bias=False)
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.candidate_selector = CandidateSelector(config) if config.selector_rank else None
        self.confidence_head: nn.ModuleDict | None = None
        if config.enable_confidence_head:
            inputs = size + config.markov_rank * config.confidence_head_with_markov
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(inputs, 1)})
        self.register_buffer("mask_embedding", None)

    def process_weights_after_loading(self) -> None:
        self.confidence_head = None  # No drafter reads it.
        self.context_projection = ContextProjection(self)

    def fuse(self, aux_hidden_states: Tensor) -> Tensor:  # [T, F] -> [T, H]
        """Every layer makes the context's keys and values from this, and from nothing else."""
        return self.hidden_norm(self.fc(aux_hidden_states))

    def context_keys_values(
        self,
        aux_hidden_states: Tensor,  # [T, F] of the tokens themselves, and not of those before
        positions: Tensor,  # [T]
    ) -> list[tuple[Tensor, Tensor]]:  # [T, Hkv * D] each, for each layer
        context = self.fuse(aux_hidden_states)
        return [layer.self_attn.keys_values(context, positions) for layer in self.layers]

    def forward(
        self,
        anchors: Tensor,  # [B] token ids
        positions: Tensor,  # [B] of the anchors
        attends: Sequence[Attend],  # one for each layer, which gets the B * R rows of the blocks
    ) -> Tensor:  # [B, `max_drafts`, H] for the tokens from `positions` + 1 on
        config = self.config
        rows = torch.arange(config.block_size, dtype=torch.int32, device=anchors.device)
        tokens = torch.where(rows == 0, anchors.unsqueeze(1), config.mask_token_id).flatten()
        hidden = self.embed_tokens(self.known(tokens))
        if self.mask_embedding is not None:
            is_mask = (tokens == config.mask_token_id).unsqueeze(1)
            hidden = torch.where(is_mask, self.mask_embedding, hidden)
        if config.input_embedding_scale != 1:
            hidden = hidden * config.input_embedding_scale
        positions = (positions.unsqueeze(1) + rows).flatten()
        for layer, attend in zip(self.layers, attends, strict=True):
            hidden = layer(hidden, positions, attend)
        return self.norm(hidden).unflatten(0, (-1, config.block_size))[:, -config.max_drafts :]

    def logits(self, hidden: Tensor) -> Tensor:  # [T, H] -> [T, draft vocabulary]
        """These are DFlash's logits. The Markov head and the selector add to them."""
        logits, config = self.lm_head(hidden)[:, : self.d2t.shape[0]], self.config
        if config.output_multiplier != 1:
            logits = logits * config.output_multiplier
        if cap := config.final_logit_softcapping:
            logits = (logits / cap).tanh() * cap
        return logits

    def markov_bias(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """From hidden states [T, H] and target ids [T, A], return [T, A, draft vocabulary]."""
        assert self.markov_head is not None
        return self.markov_head(hidden, self.known(previous))[:, :, : self.d2t.shape[0]]


def block_mask(config: BlockConfig, layer: int) -> Tensor:  # [R, R] bool
    """Return which rows of its own block each row sees in that layer."""
    rows = torch.arange(config.block_size)
    distances, window = rows.unsqueeze(1) - rows, config.sliding_windows[layer]
    is_seen = (distances >= 0) | (not config.causal_layers[layer])
    if window and not config.window_from_anchor:
        return is_seen & (distances.abs() < window)
    return is_seen


def context_reach(config: BlockConfig, layer: int) -> Tensor | None:  # [R]
    """Return how many tokens before the anchor each row sees in that layer, or None for all."""
    if (window := config.sliding_windows[layer]) is None:
        return None
    rows = torch.arange(config.block_size, dtype=torch.int32)
    if config.window_from_anchor:
        return torch.full_like(rows, window)
    return (window - 1 - rows).clamp_min(0)
