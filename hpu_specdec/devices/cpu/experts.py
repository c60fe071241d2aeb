"""Running only the chosen experts. Their inputs are sorted, so each weight is read once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hpu_specdec.devices.cpu.kernels import empty, launch
from hpu_specdec.devices.cpu.layers import FusedSiluAndMul
from hpu_specdec.devices.cpu.linear import PanelLinear, joined_biases
from hpu_specdec.devices.cpu.loops.compiling import INT, INTS, LONGS, kernel, unpack
from hpu_specdec.devices.layers import Experts, FP8Linear, MXFP4Linear
from hpu_specdec.ops.experts import activate


@kernel
def _sort(arguments: Any, thread: int, threads: int) -> None:
    """Give each choice a place among its expert's, and each place its token. The rest keep 0."""
    experts, places, tokens, ends, top_k = unpack(arguments, (LONGS, INTS, INTS, INTS, INT))
    places[:], tokens[:], ends[:] = 0, 0, 0
    for expert in experts:
        if 0 <= expert < len(ends) - 1:
            ends[expert + 1] += 1
    for expert in range(1, len(ends)):
        ends[expert] += ends[expert - 1]
    for choice, expert in enumerate(experts):
        if 0 <= expert < len(ends):
            places[choice], tokens[ends[expert]] = ends[expert], choice // top_k
            ends[expert] += 1


class ChosenExperts(nn.Module):
    can_project = True

    def __init__(self, plain: Experts) -> None:
        super().__init__()
        self.gate_ups, self.downs = _in_panels(plain.gate_ups), _in_panels(plain.downs)
        self.first_expert, self.num_experts = plain.first_expert, len(plain.downs)
        self.activation, self.silu = plain.activation, FusedSiluAndMul()

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # as in `Experts`
        experts = chosen - self.first_expert
        places, tokens, ends = self._sorted(experts, chosen.shape[1])
        both = self.gate_ups(hidden.index_select(0, tokens), ends=ends)
        active = self.silu(both) if self.activation == "silu" else activate(both, self.activation)
        results = self.downs(active, ends=ends).index_select(0, places).unflatten(0, chosen.shape)
        is_here = (experts >= 0) & (experts < self.num_experts)  # Other ranks have the rest.
        return torch.where(is_here.unsqueeze(2), results * weights.unsqueeze(2), 0.0).sum(1)

    def project(self, stage: int, inputs: Tensor, experts: Tensor) -> Tensor:  # see `mix_unfused`
        places, rows, ends = self._sorted(experts.long(), 1)
        panels = self.downs if stage else self.gate_ups
        outputs = panels(inputs.flatten(0, 1).index_select(0, rows), ends=ends)
        return outputs.index_select(0, places).unflatten(0, experts.shape)

    def _sorted(self, experts: Tensor, top_k: int) -> list[Tensor]:  # [T, k] -> as in `_sort`
        sizes = experts.numel(), experts.numel(), self.num_experts
        results = [empty(size, dtype=torch.int32) for size in sizes]
        launch(_sort, 0, experts.flatten(), *results, top_k)
        return results


def _in_panels(projections: Sequence[Any]) -> PanelLinear:
    if isinstance(projections[0], MXFP4Linear):
        return PanelLinear.of_fp8(*(each.in_fp8() for each in projections))
    if isinstance(projections[0], FP8Linear):
        return PanelLinear.of_fp8(*projections)
    return PanelLinear([each.weight.data for each in projections], joined_biases(projections))
