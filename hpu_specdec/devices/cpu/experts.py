"""Running only the chosen experts, within one operator, so that a trace fixes no choice."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hpu_specdec.devices.cpu.kernels import operator
from hpu_specdec.devices.cpu.linear import PanelLinear, panel_linear
from hpu_specdec.devices.layers import Experts, FP8Linear, MXFP4Linear
from hpu_specdec.ops.experts import activate


@operator(
    "chosen_experts(Tensor hidden, Tensor chosen, Tensor weights, Tensor[] panels, "
    "Tensor[] scales, Tensor[] biases, int[] outputs, int[] group_sizes, str activation, "
    "int first_expert) -> Tensor",
    is_recordable=False,
)
def _chosen_experts(
    hidden: Tensor,  # [T, H]
    chosen: Tensor,  # [T, k]
    weights: Tensor,  # [T, k]
    panels: Sequence[Tensor],  # of each expert's first projection, and then of each one's second
    scales: Sequence[Tensor],  # as many, if they are in FP8
    biases: Sequence[Tensor],  # as many, or none
    outputs: Sequence[int],  # of the two projections
    group_sizes: Sequence[int],  # of the two projections' scales
    activation: str,
    first_expert: int,
) -> Tensor:  # [T, H]
    num_experts = len(panels) // 2

    def project(inputs: Tensor, index: int) -> Tensor:
        own = (each[index] if each else None for each in (panels, scales, biases))
        sizes = outputs[index // num_experts], group_sizes[index // num_experts]
        return panel_linear(inputs.float(), *own, *sizes).to(inputs.dtype)

    def run(expert: int, inputs: Tensor) -> Tensor:  # [n, H] -> [n, H]
        if not 0 <= expert < num_experts:  # Another rank has it.
            return torch.zeros_like(inputs)
        return project(activate(project(inputs, expert), activation), num_experts + expert)

    experts, order = (chosen.flatten() - first_expert).sort(stable=True)
    experts, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
    by_expert = hidden[order // chosen.shape[1]].split(counts)
    results = torch.cat(list(map(run, experts, by_expert)))
    by_token = results[order.argsort()].unflatten(0, chosen.shape)
    return (by_token * weights.unsqueeze(2)).sum(1)


class ChosenExperts(nn.Module):
    def __init__(self, plain: Experts) -> None:
        super().__init__()
        parts = [_in_panels(each) for each in (*plain.gate_ups, *plain.downs)]
        self.first_expert = plain.first_expert
        self.projections, self.activation = nn.ModuleList(parts), plain.activation
        self.outputs = [parts[0].outputs, parts[-1].outputs]
        self.group_sizes = [parts[0].group_size, parts[-1].group_size]

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # as in `Experts`
        def of_all(name: str) -> list[Tensor]:
            tensors = (getattr(projection, name) for projection in self.projections)
            return [tensor for tensor in tensors if tensor is not None]

        lists = map(of_all, ("panels", "scales", "bias"))
        options = self.outputs, self.group_sizes, self.activation, self.first_expert
        return _chosen_experts(hidden, chosen, weights, *lists, *options)


def _in_panels(projection: Any) -> PanelLinear:
    if isinstance(projection, MXFP4Linear):
        return PanelLinear.of_fp8(projection.in_fp8())
    if isinstance(projection, FP8Linear):
        return PanelLinear.of_fp8(projection)
    return PanelLinear(projection.weight.float(), projection.bias)
