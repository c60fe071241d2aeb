"""Which projections of a model an adapter may change, and which part of each this rank has."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import nn
from vllm.config import VllmConfig
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.models.interfaces import supports_lora

from hpu_specdec.compat.models.patches import loaded_order
from hpu_specdec.models.loading.loader import LoadedModel


class Part(NamedTuple):
    """One side of a matrix in an adapter's file."""

    size: int
    own: Sequence[int]  # in the order of the layer's weight


class Target(NamedTuple):
    """One projection of a linear layer."""

    name: str  # of the adapter's module, which may be fused and so have further targets
    inputs: Part
    outputs: Part
    layer: nn.Module
    layer_index: int  # of the decoder layer

    @property
    def key(self) -> str:
        return f"{self.name}.{self.outputs.own[0]}"


def find_targets(model: LoadedModel, config: VllmConfig) -> list[Target]:
    """List every linear layer's projections, in the order of its outputs."""
    assert config.lora_config is not None
    if not supports_lora(model.whole):
        raise ValueError(f"vLLM's {type(model.whole).__name__} does not support LoRA.")
    fused, wanted = model.whole.packed_modules_mapping, config.lora_config.target_modules
    indices = {each: n for n, layer in enumerate(model.layers) for each in layer.modules()}
    targets = [
        _reordered(target, model.language_model)
        for name, layer in model.whole.named_modules()
        if isinstance(layer, LinearBase) and layer in indices
        if is_in_target_modules(name, wanted, fused)
        for target in _targets_of(name, layer, indices[layer], fused)
    ]
    if not targets:
        raise ValueError(f"No linear layer of the model is among --lora-target-modules {wanted}.")
    return targets


def _reordered(target: Target, model: Any) -> Target:
    size, own = target.outputs
    order = loaded_order(model, target.name, size)
    return target if order is None else target._replace(outputs=Part(size, order[own].tolist()))


def _targets_of(path: str, layer: Any, index: int, fused: dict[str, list[str]]) -> Iterator[Target]:
    parent, _, leaf = path.rpartition(".")
    own_sizes = layer.output_partition_sizes
    sizes = getattr(layer, "output_sizes", [layer.output_size])
    if isinstance(layer, QKVParallelLinear):
        # Its `output_sizes` count a shared head once for each rank.
        heads = layer.total_num_heads, layer.total_num_kv_heads, layer.total_num_kv_heads
        sizes = [count * layer.head_size for count in heads]
    own_inputs = layer.input_size
    if isinstance(layer, RowParallelLinear):
        own_inputs = layer.input_size_per_partition

    def part(size: int, own_size: int, start: int = 0, total: int = 0) -> Part:
        start += layer.tp_rank * (size // own_size) // layer.tp_size * own_size
        return Part(total or size, range(start, start + own_size))

    # With fewer names than projections, the first is of a module that the checkpoint has fused.
    first, *others = fused.get(leaf, [leaf])
    count = len(sizes) - len(others)
    starts, total = [0, *accumulate(sizes[: count - 1])], sum(sizes[:count])
    places = [(first, start, total) for start in starts] + [(name, 0, 0) for name in others]
    inputs = part(layer.input_size, own_inputs)
    for (name, *place), size, own_size in zip(places, sizes, own_sizes, strict=True):
        yield Target(f"{parent}.{name}", inputs, part(size, own_size, *place), layer, index)
