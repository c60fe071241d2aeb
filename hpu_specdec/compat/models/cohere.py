"""The norm of vLLM's Cohere models calls `torch.compile`, and a capture cannot hold another."""

from inspect import unwrap
from typing import Any

from torch import Tensor
from vllm.model_executor.models.commandr import LayerNorm, layer_norm_func

_normalise = unwrap(layer_norm_func)


class UncompiledLayerNorm(LayerNorm):
    def forward(self, hidden_states: Tensor, residuals: Any = None) -> Any:  # [..., H]
        return _normalise(hidden_states, self.weight, self.variance_epsilon), residuals
