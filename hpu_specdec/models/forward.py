"""A model's own `forward`, in the one form that `cut_into_regions` takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from vllm.model_executor.models.interfaces import EagleModelMixin

from hpu_specdec.models.transformers_backend import TransformersForward
from hpu_specdec.models.vision.pool import ImagePool, WithImages


class ModelForward(nn.Module):
    def __init__(
        self, model: nn.Module, aux_layer_ids: Sequence[int], pool: ImagePool | None
    ) -> None:
        super().__init__()
        self.model = model if pool is None else WithImages(model, pool)
        if isinstance(getattr(model, "model", None), PreTrainedModel):
            self.model = TransformersForward(model, tuple(aux_layer_ids))
        elif aux_layer_ids:
            body = _body_with_aux_layers(model)
            if 0 in aux_layer_ids and not isinstance(body, EagleModelMixin):
                raise ValueError(f"vLLM's {type(body).__name__} cannot return layer 0's input.")
            body.aux_hidden_state_layers = tuple(aux_layer_ids)

    def forward(self, input_ids: Tensor, positions: Tensor) -> tuple[Tensor, ...]:  # [B, W], [T]
        """Return the final hidden states [T, H], and any aux hidden states side by side [T, F]."""
        output = self.model(input_ids.flatten(), positions)
        return (output[0], torch.cat(output[1], 1)) if isinstance(output, tuple) else (output,)


def _body_with_aux_layers(model: nn.Module) -> Any:
    for module in model.modules():
        if hasattr(module, "aux_hidden_state_layers"):
            return module
    raise ValueError(
        f"vLLM's {type(model).__name__} returns no hidden states of inner layers, which EAGLE-3 "
        "and block heads need. Choose another method."
    )
