"""The encoder's outputs, and a language model that reads them in the place of embeddings.

The token of an image comes with its row of the pool, negated, for an id. So one graph serves passes
with images and without.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.devices import Device


class _Level(nn.Module):
    rows: Tensor  # [1 + capacity + 1, H]

    def forward(self, input_ids: Tensor) -> Tensor:  # [T] -> [T, H]
        return self.rows.index_select(0, (input_ids * -1).clamp_min(0))


class ImagePool(nn.Module):
    """Text reads the first row, which stays zero, and the encoder's padding writes the last."""

    def __init__(self, capacity: int, num_levels: int, config: VllmConfig, device: Device) -> None:
        super().__init__()
        self.capacity, self.spare_row = capacity, capacity + 1
        self.levels: Any = nn.ModuleList(_Level() for _ in range(num_levels))
        shape = capacity + 2, config.model_config.get_hidden_size()
        for level in self.levels:
            rows = device.reserve(shape, cast(torch.dtype, config.model_config.dtype))
            level.register_buffer("rows", rows)
        device.launch()


class WithImages(nn.Module):
    """It is called like the language model."""

    def __init__(self, language_model: Any, pool: ImagePool) -> None:
        super().__init__()
        self.body, self.levels = language_model.model, pool.levels

    def forward(self, input_ids: Tensor, positions: Tensor) -> Any:  # [T] each
        images, *added = (level(input_ids) for level in self.levels)
        text = self.body.embed_input_ids(input_ids.clamp_min(0))
        inputs = {"inputs_embeds": torch.where(input_ids.unsqueeze(1) < 0, images, text)}
        if added:
            name = "deepstack_input_embeds"
            inputs[name] = cast(Any, {f"{name}_{n}": each for n, each in enumerate(added)})
        return self.body(None, positions, None, **inputs)
