"""vLLM's own model, running on our attention."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.model_loader import get_model

from hpu_specdec.attention import CurrentPass, PagedAttention, TargetAttention, cache_spec
from hpu_specdec.devices import Device
from hpu_specdec.layers import swap_modules
from hpu_specdec.ops.layout import Layout
from hpu_specdec.parallel import ShardedEmbedding


class States(NamedTuple):
    final: Tensor  # [T, H] what the head reads
    features: Tensor  # [T, F] the tapped layers side by side; without taps, `final` again


class Target:
    def __init__(self, config: VllmConfig, device: Device) -> None:
        self.model = cast(Any, get_model(vllm_config=config))
        self.attention: dict[str, PagedAttention] = {}
        self._current = CurrentPass(Layout(*[torch.empty(0)] * len(Layout._fields)))

        def paged(layer: nn.Module) -> nn.Module | None:
            if not isinstance(layer, Attention):
                return None
            # A sliding window is no shorter than a sequence can get, so it never applies.
            spec = cache_spec(config, layer.num_kv_heads, layer.head_size)
            ours = TargetAttention(spec, layer.impl.scale, device, self._current)
            self.attention[layer.layer_name] = ours
            return ours

        swap_modules(self.model, paged)
        device.adopt(self.model)
        if config.parallel_config.tensor_parallel_size > 1:
            self.model.model.embed_tokens = ShardedEmbedding(self.model.model.embed_tokens)
        self.forward = device.layered_graph(
            "target", self._forward, self.model.model.layers, lambda: self._current.layout
        )

    def tap(self, layers: Sequence[int]) -> None:
        """Have `features` hold the residual stream as it enters each of these layers."""
        self.model.set_aux_hidden_state_layers(tuple(layers))

    def release(self) -> None:
        """Free the weights, although vLLM keeps references to the model."""
        for module in self.model.modules():
            if not isinstance(module, RotaryEmbeddingBase):  # vLLM lends those to later models.
                own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
                for name, _ in own:
                    delattr(module, name)

    def _forward(self, tokens: Tensor, layout: Layout) -> States:  # tokens: [B, W]
        self._current.layout = layout
        output = self.model(tokens.flatten(), layout.positions, None)
        if isinstance(output, Tensor):
            return States(output, output)
        final, taps = output
        return States(final, torch.cat(taps, dim=1))
