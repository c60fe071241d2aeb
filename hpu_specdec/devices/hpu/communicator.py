"""Collectives over HCCL."""

import habana_frameworks.torch as htorch
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

_LAZY = htorch.utils.internal.is_lazy()


class HCCLCommunicator(DeviceCommunicatorBase):
    """In lazy mode, a collective must not share a recipe with what computes its input."""

    def all_reduce(self, input_: Tensor) -> Tensor:  # any shape
        if _LAZY:
            htorch.core.mark_step()
        dist.all_reduce(input_, group=self.device_group)
        return input_

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:  # any shape
        gathered = input_.new_zeros(self.world_size * len(input_), *input_.shape[1:])
        if _LAZY:
            htorch.core.mark_step()
        dist.all_gather_single(gathered, input_, group=self.device_group)
        return torch.cat(gathered.split(len(input_)), dim)
