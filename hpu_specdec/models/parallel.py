"""What tensor parallelism needs beyond vLLM's own layers."""

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group


class Summed(nn.Module):
    """A projection of which each rank has some of the inputs."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, inputs: Tensor) -> Tensor:  # [T, in / ranks] -> [T, out]
        return get_tp_group().all_reduce(self.part(inputs))


class Gathered(Summed):
    """A projection of which each rank has some of the outputs."""

    def forward(self, inputs: Tensor) -> Tensor:  # [T, in] -> [T, out]
        return get_tp_group().all_gather(self.part(inputs))


def keep_outputs(linear: nn.Linear, part: int, parts: int) -> nn.Linear:
    for name, whole in list(linear.named_parameters()):
        setattr(linear, name, nn.Parameter(whole.tensor_split(parts)[part].clone()))
    return linear


def keep_inputs(linear: nn.Linear, part: int, parts: int) -> Summed:
    linear.weight = nn.Parameter(linear.weight.tensor_split(parts, dim=1)[part].contiguous())
    if linear.bias is not None and part > 0:  # The sum must hold it once.
        linear.bias = nn.Parameter(torch.zeros_like(linear.bias))
    return Summed(linear)


def from_first_rank(values: Tensor) -> Tensor:  # [B, ...] -> [B, ...]
    """Return the first rank's values on every rank."""
    return get_tp_group().all_gather(values, dim=0)[: len(values)].clone()
