"""The adapters on the device. Its L slots have room for `max_lora_rank`, which is R.

Each projection stacks the matrices of all the slots, and a mask keeps each token's own part of the
first product. So no shape depends on which adapters a pass has.
"""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from hpu_specdec.devices import Device
from hpu_specdec.models.attention.target import CurrentPass
from hpu_specdec.models.loading.loader import LoadedModel
from hpu_specdec.models.lora.targets import Target, find_targets
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.layout import arange
from hpu_specdec.ops.pruning import Pruning, gather_kept

NO_ADAPTER = 0  # in the slot table, where the adapters' slots count from 1

# A is [r, in], and B is [r, out] and has the adapter's scaling. Both are this rank's parts.
Matrices = tuple[Tensor, Tensor]


class _Stack(nn.Module):
    """One projection's matrices. A fused layer, such as `qkv_proj`, has several of these."""

    lora_a: Tensor  # [L * R, in]
    lora_b: Tensor  # [L * R, out]


class _LoRAMethod(UnquantizedLinearMethod):
    """It adds to a layer's own product, and so comes before any all-reduce."""

    def __init__(self, base: Any, current: CurrentPass, device: Device) -> None:
        self.base, self.current, self.device = base, current, device

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:  # x: [T, in]
        inputs = x.to(layer.lora_stacks[0].lora_a.dtype)  # Some routers are in float32.
        matrices = [(stack.lora_a, stack.lora_b) for stack in layer.lora_stacks]
        output = self.base.apply(layer, x, bias)
        return self.device.kernels.add_lora(output, inputs, self.current.lora_mask, matrices)


class LoRA(nn.Module):
    lora_slots: Tensor  # [slots] each request's adapter

    def __init__(
        self, model: LoadedModel, config: VllmConfig, device: Device, current: CurrentPass
    ) -> None:
        super().__init__()
        assert config.lora_config is not None
        self.targets, self._device = find_targets(model, config), device
        mapper = getattr(model.whole, "hf_to_vllm_mapper", None)  # for a checkpoint's names
        self.mapper = mapper and mapper.get_rename_mapper()
        self.num_slots, self._rank = config.lora_config.max_loras, config.lora_config.max_lora_rank
        self._dtype = cast(torch.dtype, config.model_config.dtype)
        num_requests = 1 + config.scheduler_config.max_num_seqs
        self.register_buffer("lora_slots", device.zeros((num_requests,), torch.int32))

        # One graph writes the stacks of a decoder layer, so that it serves all that are alike.
        self._groups: dict[int, tuple[list[Target], nn.ModuleList]] = {}
        for target in self.targets:
            layer: Any = target.layer
            if not isinstance(layer.quant_method, _LoRAMethod):
                layer.quant_method = _LoRAMethod(layer.quant_method, current, device)
                layer.lora_stacks = nn.ModuleList()
            layer.lora_stacks.append(stack := _Stack())
            for name, part in {"lora_a": target.inputs, "lora_b": target.outputs}.items():
                shape = self.num_slots * self._rank, len(part.own)
                # The stack is written now, since the CPU would count untouched pages as free.
                stack.register_buffer(name, device.zeros(shape, self._dtype).zero_())
            members, stacks = self._groups.setdefault(target.layer_index, ([], nn.ModuleList()))
            members.append(target)
            stacks.append(stack)
        device.launch()

        self.mask = device.graphs.wrap("lora", self._mask, self)
        self._assign = device.graphs.wrap("lora", self._assign_slot, self)
        self._write = device.graphs.wrap("lora", _write_rows)

    def assign(self, request_slot: int, lora_slot: int) -> None:
        slots = torch.tensor([request_slot, lora_slot], dtype=torch.int32)
        self._assign(self._device.upload(slots))

    def load(self, lora_slot: int, matrices: dict[str, Matrices]) -> None:
        """Queue a copy of an adapter into a slot, leaving nothing of the one before."""
        first = (lora_slot - 1) * self._rank
        rows = self._device.upload(torch.arange(first, first + self._rank))
        for targets, stacks in self._groups.values():
            padded = (each for target in targets for each in self._padded(target, matrices))
            self._write(stacks, rows, tuple(map(self._device.upload, padded)))

    def capture_loading(self) -> None:
        """No dummy request has an adapter, so warm-up does not reach that graph."""
        for _ in range(self._device.graphs.warm_up_runs):
            self.load(1, {})

    def _padded(self, target: Target, matrices: dict[str, Matrices]) -> Iterator[Tensor]:
        for index, part in enumerate((target.inputs, target.outputs)):
            padded = torch.zeros(self._rank, len(part.own), dtype=self._dtype)
            if own := matrices.get(target.key):
                padded[: len(own[index])] = own[index]
            yield padded

    # What follows runs inside graphs.

    def _mask(
        self, input_batch: InputBatch, req_indices: Tensor, pruning: Pruning | None
    ) -> Tensor:  # [B * W]
        """Return which of the stacks' rows belong to each token's adapter: [T, L * R] bool."""
        by_row = self.lora_slots.index_select(0, input_batch.slots)
        by_token = by_row.index_select(0, gather_kept(req_indices, pruning))
        by_column = (
            torch.floor_divide(arange(self.num_slots * self._rank, req_indices), self._rank) + 1
        )
        return by_token.unsqueeze(1) == by_column

    def _assign_slot(self, slots: Tensor) -> None:  # [2] the request's, and its adapter's
        self.lora_slots.index_copy_(0, slots[:1].long(), slots[1:])


def _write_rows(stacks: Any, rows: Tensor, matrices: tuple[Tensor, ...]) -> None:  # [R], [R, X]
    tables = [table for stack in stacks for table in (stack.lora_a, stack.lora_b)]
    for table, matrix in zip(tables, matrices, strict=True):
        table.index_copy_(0, rows, matrix)
