"""The adapters on the device. Its L slots have room for `max_lora_rank`, which is R.

Each projection stacks the matrices of all the slots, and a mask keeps each token's own part of the
first product. So no shape depends on which adapters a pass has.
"""

import math
from collections.abc import Container, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from hpu_specdec.devices import Device
from hpu_specdec.models.attention.target import CurrentPass
from hpu_specdec.models.loading.loader import LoadedModel
from hpu_specdec.models.lora.targets import Target, find_targets
from hpu_specdec.ops.experts import is_chosen, mix_unfused
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.layout import arange, operand
from hpu_specdec.ops.pruning import Pruning, gather_kept

NO_ADAPTER = 0  # in the slot table, where the adapters' slots count from 1

# A is [E, r, in], and B is [E, r, out] and has the adapter's scaling. Both are this rank's parts,
# and E is 1 unless they are for experts.
Matrices = tuple[Tensor, Tensor]


class _Stack(nn.Module):
    """One projection's matrices. A fused layer, such as `qkv_proj`, has several of these."""

    lora_a: Tensor  # [L * E * R, in]
    lora_b: Tensor  # [L * E * R, out]


class _LoRAMethod(UnquantizedLinearMethod):
    """It adds to a layer's own result, and so comes before any all-reduce.

    A drafter that shares one of the target's tables calls it without a mask, and gets no adapter.
    """

    def __init__(self, base: Any, current: CurrentPass, device: Device) -> None:
        self.base, self.current, self.device = base, current, device

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:  # x: [T, in]
        output, mask = self.base.apply(layer, x, bias), self.current.lora_mask
        if mask is None or not layer.lora_stacks:
            return output
        inputs = x.to(layer.lora_stacks[0].lora_a.dtype)  # Some routers are in float32.
        matrices = [(stack.lora_a, stack.lora_b) for stack in layer.lora_stacks]
        return self.device.kernels.add_lora(output, inputs, mask, matrices)

    def embedding(self, layer: Any, tokens: Tensor) -> Tensor:  # [T] -> [T, H]
        output, mask = self.base.embedding(layer, tokens), self.current.lora_mask
        if mask is None or not layer.lora_embedding_stacks:
            return output
        [stack] = layer.lora_embedding_stacks
        columns = stack.lora_a.index_select(1, tokens).transpose(0, 1)
        return output + torch.where(mask, columns, 0.0) @ stack.lora_b


class _LoRAExperts(nn.Module):
    """It is called like `Experts`. Each of a token's choices counts as a token of its own."""

    def __init__(self, layer: Any, num_slots: int, current: CurrentPass, device: Device) -> None:
        super().__init__()
        self.base, self.sizes, self.num_slots = layer.experts, layer.sizes, num_slots
        self.lora_stacks: Any = nn.ModuleList()  # for the first projection and the down projection
        self.current, self.device = current, device

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # as in `Experts`
        if not self.current.adapts_experts:
            return self.base(hidden, chosen, weights)
        experts = self.sizes.own, self.sizes.activation
        return mix_unfused(self._project, *experts, hidden, chosen, weights).to(hidden.dtype)

    def _project(self, stage: int, inputs: Tensor, experts: Tensor) -> Tensor:  # see `mix_unfused`
        stack, count, mask = self.lora_stacks[stage], len(self.sizes.own), self.current.lora_mask
        assert mask is not None
        in_slot = mask.view(len(mask), 1, self.num_slots, 1, -1)[..., :1]
        is_own = in_slot & is_chosen(experts, count)[:, :, None, :, None]
        rank = len(stack.lora_a) // (self.num_slots * count)
        is_own = is_own.expand(-1, -1, -1, -1, rank).reshape(experts.numel(), -1)
        output = self.base.project(stage, inputs, experts).flatten(0, 1)
        inputs, matrices = inputs.flatten(0, 1).to(stack.lora_a.dtype), (stack.lora_a, stack.lora_b)
        output = self.device.kernels.add_lora(output, inputs, is_own, [matrices])
        return output.unflatten(0, experts.shape)


class LoRAHead(nn.Module):
    """The target's `LMHead`, for hidden states that have their token's mask in further columns.

    The sampler gathers and slices those rows, and so carries the mask along without knowing of it.
    """

    def __init__(self, base: nn.Module, mask_width: int, current: CurrentPass) -> None:
        super().__init__()
        self.base, self.mask_width, self.current = base, mask_width, current

    def forward(self, with_mask: Tensor) -> Tensor:  # [T, H + L * R] -> [T, V]
        hidden_size = with_mask.shape[1] - self.mask_width
        self.current.lora_mask = with_mask[:, hidden_size:] > 0
        logits = self.base(with_mask[:, :hidden_size].contiguous())
        self.current.lora_mask = None
        return logits


class LoRA(nn.Module):
    lora_slots: Tensor  # [slots] each request's adapter

    def __init__(
        self, model: LoadedModel, config: VllmConfig, device: Device, current: CurrentPass
    ) -> None:
        super().__init__()
        assert config.lora_config is not None
        self.targets, self._device = find_targets(model, config), device
        self.mapper = model.mapper
        self.num_slots, self._rank = config.lora_config.max_loras, config.lora_config.max_lora_rank
        self.mask_width = self.num_slots * self._rank
        self._dtype = cast(torch.dtype, config.model_config.dtype)
        num_requests = 1 + config.scheduler_config.max_num_seqs
        self.register_buffer("lora_slots", device.zeros((num_requests,), torch.int32))

        # One graph writes the stacks of a decoder layer, so that it serves all that are alike.
        # Its experts' are a group of their own, since they are large and most adapters have none.
        self._groups: dict[tuple[int, bool], tuple[list[Target], nn.ModuleList]] = {}
        self._filled: set[tuple[int, tuple[int, bool]]] = set()  # the slots and groups not all zero
        # Adapters keep experts from a device's fused kernel, so there are graphs for both cases.
        self.adapts_experts = self.has_experts = any(each.experts.size for each in self.targets)
        for target in self.targets:
            self._stacks_of(target, current).append(stack := _Stack())
            for name, part in {"lora_a": target.inputs, "lora_b": target.outputs}.items():
                shape = self.num_slots * math.prod(self._rows(target)), len(part.own)
                stack.register_buffer(name, device.reserve(shape, self._dtype))
            group = target.layer_index, bool(target.experts.size)
            members, stacks = self._groups.setdefault(group, ([], nn.ModuleList()))
            members.append(target)
            stacks.append(stack)
        device.launch()

        self.mask = device.graphs.wrap("lora", self._mask, self)
        self._assign = device.graphs.wrap("lora", self._assign_slot, self)
        self._write = device.graphs.wrap("lora", _write_rows)

    def assign(self, request_slot: int, lora_slot: int) -> None:
        slots = torch.tensor([request_slot, lora_slot], dtype=torch.int32)
        self._assign(self._device.upload(slots))

    def choose_graphs(self, slots_in_use: Container[int]) -> None:
        filled = (slot for slot, (_, is_experts) in self._filled if is_experts)
        self.adapts_experts = any(slot in slots_in_use for slot in filled)

    def load(self, lora_slot: int, matrices: dict[str, Matrices]) -> None:
        """Queue a copy of an adapter into a slot, leaving nothing of the one before."""
        index = self._device.upload(torch.tensor([lora_slot - 1], dtype=torch.int32))
        for group, (targets, stacks) in self._groups.items():
            is_needed = any(target.key in matrices for target in targets)
            if is_needed or (lora_slot, group) in self._filled:
                padded = (each for target in targets for each in self._padded(target, matrices))
                self._write(stacks, index, tuple(map(self._device.upload, padded)))
            if is_needed:
                self._filled.add((lora_slot, group))
            else:
                self._filled.discard((lora_slot, group))

    def capture_loading(self) -> None:
        """No dummy request has an adapter, so warm-up does not reach that graph."""
        for _ in range(self._device.graphs.warm_up_runs):
            self._filled = {(1, group) for group in self._groups}
            self.load(1, {})

    def _stacks_of(self, target: Target, current: CurrentPass) -> nn.ModuleList:
        """Make the target's layer apply adapters, if it does not yet."""
        layer: Any = target.layer
        if target.experts.size:
            if not isinstance(layer.experts, _LoRAExperts):
                layer.experts = _LoRAExperts(layer, self.num_slots, current, self._device)
            return layer.experts.lora_stacks
        if not isinstance(layer.quant_method, _LoRAMethod):
            layer.quant_method = _LoRAMethod(layer.quant_method, current, self._device)
            layer.lora_stacks, layer.lora_embedding_stacks = nn.ModuleList(), nn.ModuleList()
        return layer.lora_embedding_stacks if target.is_embedding else layer.lora_stacks

    def _rows(self, target: Target) -> tuple[int, int]:
        """One adapter has so many: for each expert, and for each of the rank."""
        return len(target.experts.own) or 1, target.num_projections * self._rank

    def _padded(self, target: Target, matrices: dict[str, Matrices]) -> Iterator[Tensor]:
        for index, part in enumerate((target.inputs, target.outputs)):
            padded = torch.zeros(*self._rows(target), len(part.own), dtype=self._dtype)
            if own := matrices.get(target.key):
                padded[:, : own[index].shape[1]] = own[index]
            yield padded.flatten(0, 1)

    # What follows runs inside graphs.

    def _mask(
        self, input_batch: InputBatch, req_indices: Tensor, pruning: Pruning | None
    ) -> Tensor:  # [B * W]
        """Return which of the stacks' rows belong to each token's adapter: [T, L * R] bool."""
        by_row = self.lora_slots.index_select(0, input_batch.slots)
        by_token = by_row.index_select(0, gather_kept(req_indices, pruning))
        by_column = torch.floor_divide(arange(self.mask_width, req_indices), self._rank) + 1
        return by_token.unsqueeze(1) == by_column

    def _assign_slot(self, slots: Tensor) -> None:  # [2] the request's, and its adapter's
        self.lora_slots.index_copy_(0, slots[:1].long(), slots[1:])


def _write_rows(stacks: Any, index: Tensor, matrices: tuple[Tensor, ...]) -> None:  # [1], [n, X]
    tables = [table for stack in stacks for table in (stack.lora_a, stack.lora_b)]
    for table, matrix in zip(tables, matrices, strict=True):
        rows = index * operand(matrix.shape[0], index) + arange(matrix.shape[0], index)
        table.index_copy_(0, rows.long(), matrix)
