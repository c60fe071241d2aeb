"""The state of recurrent layers, in slot tables.

A verify cannot know how many of its tokens will be accepted. So it stores the state from before
the pass, beside each token's small update, and the next pass applies the accepted updates. A step
reads and writes each state once, as plain decoding does, and more drafts need no copy of it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.devices import Device
from hpu_specdec.models.attention.target import CurrentPass
from hpu_specdec.ops import recurrence as ops
from hpu_specdec.ops.finite import zero_overflow
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.layout import TokenLayout, arange

_MAX_SHARE = 0.75  # of the memory that the weights leave


class LayerState(nn.Module):
    """What one layer remembers: the inputs of its convolution, and the state of its scan."""

    conv_weight: Tensor  # [K, C]
    conv_bias: Tensor | None  # [C]
    # These have a row for each slot. Here W is the width of the widest decode.
    states: Tensor  # [slots, Hv, Dk, Dv] before the slot's latest pass
    updates: Tensor  # [slots, Hv, W, Dk + Dv + 1] of that pass
    inputs: Tensor  # [slots, K - 1 + W, C] of the convolution, before and in that pass

    def __init__(self, conv: Any, shape: tuple[int, int, int], current: CurrentPass) -> None:
        super().__init__()
        self.shape, self.current = shape, current  # Hv, Dk, Dv
        self.register_buffer("conv_weight", conv.weight.data[:, 0].T.float().contiguous())
        self.register_buffer("conv_bias", None if conv.bias is None else conv.bias.data.float())

    def slot_shapes(self, max_width: int) -> dict[str, tuple[int, ...]]:
        (kernel_size, channels), (heads, key_size, value_size) = self.conv_weight.shape, self.shape
        return {
            "states": self.shape,
            "updates": (heads, max_width, key_size + value_size + 1),
            "inputs": (kernel_size - 1 + max_width, channels),
        }

    def forward(
        self,
        inputs: Tensor,  # [T, C] of the convolution
        steps: Tensor,  # [T, n] which bypass it
        rule: Callable[[Tensor, Tensor, Tensor], ops.ScanInputs],  # of those two, and `is_real`
    ) -> tuple[Tensor, Tensor]:  # the outputs of the scan [B, W, Hv, Dv], and of the convolution
        assert self.current.input_batch is not None
        slots, num_tokens = self.current.input_batch.slots, self.current.input_batch.query_lens
        inputs, steps = (
            zero_overflow(part.float()).unflatten(0, (slots.shape[0], -1))
            for part in (inputs, steps)
        )
        (state, history), self.current.states = self.current.states[0], self.current.states[1:]
        joined = torch.cat([history, inputs], 1)
        mixed = ops.causal_conv(joined, self.conv_weight, self.conv_bias)
        is_real = arange(mixed.shape[1], mixed) < num_tokens.unsqueeze(1)
        tokens = rule(mixed, steps, is_real.unsqueeze(2))

        if inputs.shape[1] <= self.updates.shape[2]:
            outputs, updates = ops.deferred_scan(state, tokens)
            self.updates.index_copy_(0, slots.long(), padded(torch.cat(updates, 3), self.updates))
        else:  # A prefill accepts all its tokens, so `commit_state` leaves none pending.
            outputs, state = ops.chunked_scan(state, tokens)
            joined = ops.slice_rows(joined, num_tokens, history.shape[1])
        self.states.index_copy_(0, slots.long(), state)
        self.inputs.index_copy_(0, slots.long(), padded(joined, self.inputs))
        return outputs.transpose(1, 2), mixed

    def gather_state(
        self,
        slots: Tensor,  # [B]
        num_committed: Tensor,  # [B] in the slot's latest pass
        is_fresh: Tensor,  # [B, 1, 1] whether the request starts at position 0
    ) -> tuple[Tensor, Tensor]:  # [B, Hv, Dk, Dv], [B, K - 1, C]
        """Return each request's state and convolution inputs as of its last accepted token."""
        tables = self.states, self.updates, self.inputs
        state, updates, inputs = (table.index_select(0, slots) for table in tables)
        pending = ops.StateUpdates(*updates.split([*self.shape[1:], 1], 3))
        history = ops.slice_rows(inputs, num_committed, len(self.conv_weight) - 1)
        state = ops.apply_updates(state, pending, num_committed)
        # At position 0, what the slot holds is another request's.
        return torch.where(is_fresh.unsqueeze(3), 0.0, state), torch.where(is_fresh, 0.0, history)


def padded(values: Tensor, table: Tensor) -> Tensor:  # [B, ..., w, n], [slots, ..., widest, n]
    return F.pad(values, (0, 0, 0, table.shape[-2] - values.shape[-2]))


def reserve_tables(
    holders: Iterable[nn.Module], rows: int, shapes: Mapping[str, Sequence[int]], device: Device
) -> None:
    """Give each module a table in float32 for each name, whose rows have that shape."""
    for holder in holders:
        for name, shape in shapes.items():
            holder.register_buffer(name, device.reserve((rows, *shape), torch.float32))
    device.launch()


def _states_in(model: nn.Module) -> list[LayerState]:
    return [module for module in model.modules() if isinstance(module, LayerState)]


class Recurrence(nn.Module):
    """The states of all of a model's recurrent layers."""

    num_committed: Tensor  # [slots] how many of the slot's stored updates are to be applied

    def __init__(self, model: nn.Module, config: VllmConfig, device: Device) -> None:
        """This runs before the KV cache is sized, so the cache gets the memory that is left."""
        super().__init__()
        self._max_width = 1 + config.num_speculative_tokens
        self.layers = _states_in(model)
        slots = 1 + config.scheduler_config.max_num_seqs
        self.register_buffer("num_committed", device.zeros((slots,), torch.int32))
        self._layers_by_region: dict[nn.Module, nn.ModuleList] = {}
        self._gather = device.graphs.wrap("recall", self._gather_states, self)

        shapes = self.layers[0].slot_shapes(self._max_width)
        size = 4 * sum(map(math.prod, shapes.values())) * len(self.layers)
        if slots > (most := int(device.free_memory() * _MAX_SHARE) // size):
            raise ValueError(
                f"The recurrent layers take {size / 2**20:.3g} MiB for each request, so "
                f"{slots - 1} do not fit beside a KV cache; set --max-num-seqs {max(most - 1, 1)}."
            )
        reserve_tables(self.layers, slots, shapes, device)

    def gather_states(
        self, region: nn.Module, input_batch: InputBatch | None, layout: TokenLayout
    ) -> tuple[tuple[Tensor, ...], ...]:
        """Gather the requests' states for each recurrent layer of a region, in a graph of its own.

        Gaudi's compiler may copy a whole table that one graph first reads and then writes.
        """
        if (layers := self._layers_by_region.get(region)) is None:
            layers = self._layers_by_region[region] = nn.ModuleList(_states_in(region))
        return self._gather(layers, input_batch, layout.positions) if layers else ()

    def written_tensors(self) -> Iterator[Tensor]:
        yield self.num_committed
        for layer in self.layers:
            yield from (layer.states, layer.updates, layer.inputs)

    # What follows runs inside graphs.

    def commit_state(
        self, input_batch: InputBatch, num_committed: Tensor, query_len: int
    ) -> None:  # [B]
        pending = num_committed if query_len <= self._max_width else num_committed * 0
        self.num_committed.index_copy_(0, input_batch.slots.long(), pending)

    def _gather_states(
        self, layers: Any, input_batch: Any, positions: Tensor
    ) -> tuple[Any, ...]:  # [T]
        num_committed = self.num_committed.index_select(0, input_batch.slots)
        is_fresh = positions.view(input_batch.num_reqs, -1, 1)[:, :1] == 0
        return tuple(
            layer.gather_state(input_batch.slots, num_committed, is_fresh) for layer in layers
        )
