"""Sampling a large batch a slice at a time.

The sampler holds nine copies of the logits that it is given, and twice that where the search for a
cut-off is not fused. For a large batch and a real vocabulary that is many gigabytes, which the KV
cache would lose.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_specdec.devices import Device
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.pruning import Pruning
from hpu_specdec.ops.trees import Tree
from hpu_specdec.runner.batch import Batch


class SamplerInput(NamedTuple):
    hidden_states: Tensor  # [T, H]
    input_ids: Tensor  # [B, W] of which only the drafts are read
    positions: Tensor  # [T]
    input_batch: InputBatch
    tree: Tree | None = None  # if there are drafts
    pruning: Pruning | None = None  # A slice has none, since its share of it has no fixed size.


class SamplerOutput(NamedTuple):
    token_ids: Tensor  # [B, K or fewer] the token after each node of `path`, or a failure's mark
    num_committed: Tensor  # [B] how many of those count
    path: Tensor  # [B, K or fewer] the accepted nodes, in order


class BatchSlicer:
    def __init__(self, device: Device) -> None:
        self._limits, self._clone_output = (
            cache(device.limits.for_width),
            device.graphs.clone_output,
        )
        self._split = device.graphs.wrap("inputs", _split)
        self._join = device.graphs.wrap("inputs", _join)

    def __call__(
        self,
        function: Callable[[Batch, SamplerInput], SamplerOutput],
        batch: Batch,
        inputs: SamplerInput,
    ) -> SamplerOutput:
        """Give what `function(batch, inputs)` would, for a function that treats requests apart."""
        size = self._limits(inputs.input_ids.shape[1]).max_sampled_batch
        if batch.num_reqs <= size:
            return function(batch, inputs)
        results = []
        for index, part in enumerate(self._split(inputs, size)):
            requests = batch.requests[index * size : (index + 1) * size]
            results.append(self._clone_output(function(replace(batch, requests=requests), part)))
        return self._join(tuple(results))


def _split(inputs: SamplerInput, size: int) -> tuple[SamplerInput, ...]:
    def parts(tensor: Tensor, size: int, dim: int = 0) -> list[Tensor]:
        return [p.clone(memory_format=torch.contiguous_format) for p in tensor.split(size, dim)]

    num_tokens, input_ids = size * inputs.input_ids.shape[1], parts(inputs.input_ids, size)
    trees: list[Tree | None] = [None] * len(input_ids)
    if inputs.tree is not None:
        trees = list(map(Tree, *(parts(each, size) for each in inputs.tree)))
    by_field = (
        parts(inputs.hidden_states, num_tokens),
        input_ids,
        parts(inputs.positions, num_tokens),
        map(InputBatch, parts(inputs.input_batch.data, size, dim=1)),
        trees,
    )
    return tuple(SamplerInput(*fields) for fields in zip(*by_field, strict=True))


def _join(results: tuple[SamplerOutput, ...]) -> SamplerOutput:
    return SamplerOutput(*(torch.cat(parts) for parts in zip(*results, strict=True)))
