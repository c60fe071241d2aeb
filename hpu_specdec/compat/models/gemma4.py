"""The `forward` of vLLM's Gemma 4 cannot be cut into regions that are alike.

It asks whether a layer has returned None, which `torch.fx` cannot tell. And it slices each layer's
input out of one tensor by the layer's number, which would make every region a function of its own.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.models.gemma4 import Gemma4Model


class Unbind(nn.Module):
    def forward(self, by_layer: Tensor) -> tuple[Tensor, ...]:  # [T, layers, n] -> [T, n] each
        return tuple(x.clone(memory_format=torch.contiguous_format) for x in by_layer.unbind(1))


class TraceableGemma4Model(Gemma4Model):
    unbind: Unbind

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        input_ids, positions, *_ = args  # [T] each
        hidden, inputs = self.embed_input_ids(input_ids), [None] * len(self.layers)
        if self.embed_tokens_per_layer is not None:
            inputs = self.unbind(self._per_layer_inputs(input_ids, hidden))
        aux = []
        for index, layer in enumerate(self.layers):
            aux += [hidden] * (index in self.aux_hidden_state_layers)
            hidden = layer(positions, hidden, None, per_layer_input=inputs[index])[0]
        aux += [hidden] * (len(self.layers) in self.aux_hidden_state_layers)
        return (self.norm(hidden), aux) if aux else self.norm(hidden)

    def _per_layer_inputs(self, input_ids: Tensor, hidden: Tensor) -> Tensor:  # [T], [T, H]
        own: Any = self.self_decoder
        by_layer = len(self.layers), -1
        known = torch.where(input_ids < own.vocab_size_per_layer_input, input_ids, 0)
        embeds = own.embed_tokens_per_layer(known) * own.embed_scale_per_layer
        projected = own.per_layer_model_projection(hidden) * own.per_layer_projection_scale
        normed = own.per_layer_projection_norm(projected.unflatten(1, by_layer))
        return (normed + embeds.unflatten(1, by_layer)) * own.per_layer_input_scale
