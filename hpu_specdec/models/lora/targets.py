"""Which projections of a model an adapter may change, and which part of each this rank has."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import nn
from vllm.config import VllmConfig
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.models.interfaces import supports_lora

from hpu_specdec.compat.models.patches import loaded_order
from hpu_specdec.models.experts import ExpertSizes, SparseMoE
from hpu_specdec.models.loading.loader import LoadedModel
from hpu_specdec.models.vocabulary import LMHead, input_embedding
from hpu_specdec.ops.experts import UNGATED


class Part(NamedTuple):
    """One side of a matrix in an adapter's file."""

    size: int
    own: Sequence[int]  # in the order of the layer's weight


class Target(NamedTuple):
    """One projection of a linear layer, of a table of the vocabulary, or of a layer's experts."""

    name: str  # of the adapter's module, which may be fused and so have further targets
    inputs: Part
    outputs: Part
    layer: nn.Module
    layer_index: int  # of the decoder layer, or -1 outside them
    experts: Part = Part(0, ())
    # The experts' gate and up projection are one target, of twice the rank.
    num_projections: int = 1
    is_embedding: bool = False

    @property
    def key(self) -> str:
        return f"{self.name}.{self.outputs.own[0]}"


def find_targets(model: LoadedModel, config: VllmConfig) -> list[Target]:
    """List every projection that --lora-target-modules allows. A layer's are in its own order."""
    assert config.lora_config is not None
    if not supports_lora(model.whole):
        raise ValueError(f"vLLM's {type(model.whole).__name__} does not support LoRA.")
    fused, wanted = model.whole.packed_modules_mapping, config.lora_config.target_modules
    indices = {each: n for n, layer in enumerate(model.layers) for each in layer.modules()}
    embedding, head = input_embedding(model.language_model), LMHead(model.language_model).tables[0]
    targets: list[Target] = []
    for name, layer in model.whole.named_modules():
        if not is_in_target_modules(name, wanted, fused):
            continue
        if isinstance(layer, LinearBase) and layer in indices:
            found = _targets_of(name, layer, indices[layer], fused)
            targets += (_reordered(target, model.language_model) for target in found)
        elif isinstance(layer, SparseMoE | MoERunner):
            targets += _experts_targets(layer, indices[layer])
        elif layer is embedding:
            targets.append(Target(name, *_table_parts(layer), layer, -1, is_embedding=True))
    if is_in_target_modules("lm_head", wanted, fused):  # Some models score with their embedding.
        tokens, hidden = _table_parts(head)
        targets.append(Target("lm_head", hidden, tokens, head, -1))
    if not targets:
        raise ValueError(f"No layer of the model is among --lora-target-modules {wanted}.")
    return targets


def _table_parts(table: Any) -> tuple[Part, Part]:
    """This rank's rows may reach beyond the vocabulary, which vLLM pads."""
    start, size = table.shard_indices.padded_org_vocab_start_index, table.embedding_dim
    own = range(start, start + table.num_embeddings_per_partition)
    return Part(table.org_vocab_size, own), Part(size, range(size))


def experts_name(layer_index: int, is_down: bool) -> str:
    """vLLM and each release of `transformers` have their own name for the module between."""
    return f"layers.{layer_index}.experts.{'down_proj' if is_down else 'gate_up_proj'}"


def _experts_targets(layer: Any, index: int) -> Iterator[Target]:
    if isinstance(layer, SparseMoE) and not layer.experts.can_project:
        return
    sizes = layer.sizes if isinstance(layer, SparseMoE) else ExpertSizes.of(layer)
    hidden, inner = Part(sizes.hidden_size, range(sizes.hidden_size)), sizes.own_inner
    count, experts = 1 if sizes.activation == UNGATED else 2, Part(sizes.total, sizes.own)
    rows = [half * sizes.inner_size + row for half in range(count) for row in inner]
    if sizes.activation == "swigluoai":  # Its two halves alternate.
        rows = list(range(2 * inner.start, 2 * inner.stop))
    both = Part(count * sizes.inner_size, rows)
    yield Target(experts_name(index, False), hidden, both, layer, index, experts, count)
    down = Part(sizes.inner_size, inner), hidden
    yield Target(experts_name(index, True), *down, layer, index, experts)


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
