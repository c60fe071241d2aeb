"""The layer that stands in vLLM's models in the place of their attention."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from hpu_specdec.models.attention.paged import PagedAttention
from hpu_specdec.ops.attention.metadata import AttentionMetadata
from hpu_specdec.ops.finite import nan_on_overflow
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.pruning import Pruning, gather_kept, scatter_kept


@dataclass
class CurrentPass:
    """Carries a pass's metadata past vLLM's layers, which have no argument for it."""

    attn_metadata: tuple[AttentionMetadata, ...] = ()  # one for each of the model's windows
    pruning: Pruning | None = None
    lora_mask: Tensor | None = None  # as `LoRA.mask` makes it
    adapts_experts = False  # whether any of the pass's adapters may change routed experts
    # Only recurrent layers read these two. Each takes the first of the states that are left.
    input_batch: InputBatch | None = None
    states: tuple[tuple[Tensor, ...], ...] = ()


class TargetAttention(nn.Module):
    """Stands in for vLLM's `Attention`, whose look-up by name makes each layer trace anew."""

    def __init__(self, cache: PagedAttention, window_index: int, current: CurrentPass) -> None:
        super().__init__()
        self.cache, self.window_index, self.current = cache, window_index, current

    @property
    def is_dense(self) -> bool:
        """Whether every token of the pass is scored against every key."""
        return self.current.attn_metadata[self.window_index].req_indices is None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, output_shape: object = None
    ) -> Tensor:
        """As in `attend`, but some models pass each head apart: [T, heads, D].

        `output_shape` only helps vLLM to allocate the result, which is [T, Hq * D] in any case.
        """
        flat = [each if each.dim() == 2 else each.flatten(1) for each in (query, key, value)]
        attn_metadata, pruning = self.current.attn_metadata[self.window_index], self.current.pruning
        query, key, value = (scatter_kept(each, pruning) for each in flat)
        output = gather_kept(self.cache.attend(query, key, value, attn_metadata), pruning)
        return self.cache.nan_on_overflow(output, *flat)

    def attend_expanded(
        self,
        queries: Tensor,  # [T, heads, D]
        latents: Tensor,  # [T, X]
        expand: Callable[[Tensor], tuple[Tensor, Tensor]],  # [K, X] -> [heads, K, D] each
    ) -> Tensor:  # [T, heads, D]
        """Dense attention over the keys and values that are made of a latent cache's rows."""
        cache, attn_metadata = self.cache, self.current.attn_metadata[self.window_index]
        keys, values = expand(cache.write_and_read_keys(latents, attn_metadata))
        heads = queries.transpose(0, 1)[None], keys[None], values[None]
        output = cache.attend_densely(*heads, attn_metadata.mask, attn_metadata.slices)
        output = output[0].transpose(0, 1).flatten(1)
        return nan_on_overflow(output, queries.flatten(1), latents).view(queries.shape)


class SharedAttention(nn.Module):
    """A layer that has only queries, and reads what an earlier layer has cached in this pass."""

    cache: PagedAttention  # that layer's

    def __init__(self, window_index: int, current: CurrentPass) -> None:
        super().__init__()
        self.window_index, self.current = window_index, current

    def forward(self, query: Tensor, *_: object) -> Tensor:  # [T, Hq * D] -> [T, Hq * D]
        attn_metadata, pruning = self.current.attn_metadata[self.window_index], self.current.pruning
        output = self.cache.attend_written(scatter_kept(query, pruning), attn_metadata)
        return nan_on_overflow(gather_kept(output, pruning), query)
