"""The attention back end that vLLM builds its layers with, and the options that it refuses."""

from collections.abc import Iterator
from typing import Any, ClassVar, NoReturn, cast

import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from hpu_specdec.compat.models.patches import sliding_window
from hpu_specdec.ops.attention.metadata import Window


class HPUAttentionImpl(AttentionImpl):
    """Holds a layer's options from when vLLM builds it until `TargetAttention` takes its place."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,  # [Hq]
        **others: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.sinks, self.soft_cap = sinks, logits_soft_cap or None  # Some models write 0 for none.
        self.unsupported = others | {"alibi_slopes": alibi_slopes}

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("This attention back end runs only under hpu-specdec's model runner.")


def unsupported_in_attention(layer: Any, model: ModelConfig) -> Iterator[str]:
    """Name each option of one of vLLM's `Attention` layers that we would not apply."""
    from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention

    if type(layer) not in (Attention, ChunkedLocalAttention):  # Others change the metadata.
        yield f"attention or recurrence of the class {type(layer).__name__}"
        return
    impl = cast(HPUAttentionImpl, layer.impl)
    yield from (f"attention with {n}" for n, value in impl.unsupported.items() if value is not None)
    if impl.soft_cap and impl.sinks is not None:
        yield "attention with both logits_soft_cap and sinks"
    if layer.attn_type != AttentionType.DECODER:
        yield f"attention with the attn_type {layer.attn_type}"
    if layer.sliding_window and type(layer) is ChunkedLocalAttention:
        yield "attention with both a sliding_window and chunks"
    if layer.head_size_v != layer.head_size:
        yield "attention with a head_size_v other than its head_size"
    if impl.sinks is not None and layer.kv_sharing_target_layer_name:
        yield "attention with both sinks and another layer's cache"
    by_layer = model.model_arch_config  # Gemma 4 has two sizes.
    sizes = {by_layer[index].head_size for index in range(by_layer.total_num_hidden_layers)}
    if layer.head_size not in sizes:
        # Qwen2's class ignores the key, and its loader cuts the weights to fit.
        wanted, built = model.get_head_size(), layer.head_size
        yield f"a head_dim of {wanted}, since vLLM's {model.architecture} builds heads of {built}"


def window_of(layer: Any, model: ModelConfig) -> Window | None:
    """A window that is as long as the context hides nothing, and so counts as none."""
    chunk_size = getattr(layer, "attention_chunk_size", None)
    size = chunk_size or sliding_window(layer, model.hf_text_config)
    return Window(size, bool(chunk_size)) if size and size < model.max_model_len else None


class HPUAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM reserves this name for plugins.

    @staticmethod
    def get_impl_cls() -> type[HPUAttentionImpl]:
        return HPUAttentionImpl

    @staticmethod
    def get_builder_cls() -> Any:
        # We build the metadata on the device, but chunked attention makes a subclass of this.
        return AttentionMetadataBuilder
