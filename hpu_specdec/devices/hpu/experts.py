"""Experts on a Gaudi: Intel's fused operator, or for a few tokens a gather of the chosen ones."""

from typing import Any

import torch
from torch import Tensor, nn

from hpu_specdec.config.environment import flag
from hpu_specdec.devices.hpu.fp8 import BlockFP8Linear, RowFP8Linear, keeps_blocks, look_up, moved
from hpu_specdec.devices.layers import Experts, FP8Linear, MXFP4Linear, linear_of
from hpu_specdec.ops import mxfp4
from hpu_specdec.ops.experts import UNGATED, is_chosen, mix_unfused
from hpu_specdec.ops.layout import take

# Gaudi's GELU is the one with tanh.
_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu", UNGATED: "relu2"}
# The fused operator takes time for each expert in its lists, chosen or not. From vllm-gaudi#1731 we
# infer 2.5 µs, in which a card copies and multiplies over 1 MiB. The share is theirs too.
_GATHERED_BYTES_PER_EXPERT, _GATHERED_SHARE = 2**20, 0.4


def has_native_mxfp4() -> bool:
    """As in vllm-gaudi, it is an option. Intel reports it only from one Gaudi 3, and it is slow."""
    return flag("HPU_MXFP4_NATIVE")


class FusedExperts(Experts):
    """The kernels take a list of weights, since slicing one tensor in a graph could copy it."""

    def __init__(self, plain: Experts, largest_fp8_code: float, device: str) -> None:
        both = [*plain.gate_ups, *plain.downs]
        in_blocks = all(
            isinstance(each, FP8Linear)
            and keeps_blocks(each)
            and len(each.weight) % each.group_size == 0
            for each in both
        )

        def converted(each: Any) -> nn.Module:
            if isinstance(each, FP8Linear):
                kind = BlockFP8Linear if in_blocks else RowFP8Linear
                return kind(each, largest_fp8_code, device)
            is_widened = isinstance(each, MXFP4Linear) and not has_native_mxfp4()
            return _widened(each, device) if is_widened else each

        gate_ups, downs = (list(map(converted, each)) for each in (plain.gate_ups, plain.downs))
        super().__init__(gate_ups, downs, plain.activation, plain.first_expert)
        first = gate_ups[0]
        # Each expert's own input scale, like MXFP4, is known only to the fused operator.
        self.can_project = isinstance(first, nn.Linear | FP8Linear)
        self.can_project &= getattr(first, "input_scale", None) is None
        # vllm-gaudi shows that operator without a gate only in FP8, with a scale for each row.
        self.can_fuse = self.activation != UNGATED or isinstance(first, RowFP8Linear)
        self.max_gathered = self._worth_gathering()
        if self.can_project and (self.max_gathered or plain.is_adapted or not self.can_fuse):
            self.stacks = nn.ModuleList(_Stack(each, device) for each in (gate_ups, downs))

    def _worth_gathering(self) -> int:
        """Up to so many choices of an expert, gathering them is expected to be quicker."""
        size = self.gate_ups[0].weight.nbytes + self.downs[0].weight.nbytes
        most = int(len(self.downs) * min(_GATHERED_BYTES_PER_EXPERT / size, _GATHERED_SHARE))
        return most if self.can_project and flag("VLLM_HPU_MOE_GATHER", True) else 0

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # as in `Experts`
        is_few = self.max_gathered and chosen.numel() <= self.max_gathered
        if self.can_fuse and not is_few:
            return self._fused(hidden, chosen, weights).to(hidden.dtype)
        own = range(self.first_expert, self.first_expert + len(self.downs))
        mixed = mix_unfused(self.project, own, self.activation, hidden, chosen, weights)
        return mixed.to(hidden.dtype)

    def project(self, stage: int, inputs: Tensor, experts: Tensor) -> Tensor:  # see `mix_unfused`
        """Gather the chosen weights if they are few, or else run every expert on every token."""
        stack, count = self.stacks[stage], len(self.downs)
        known = experts.clamp(0, count - 1)
        if experts.numel() <= count * _GATHERED_SHARE:
            outputs = stack(inputs.flatten(0, 1).unsqueeze(1), known.flatten())
            return outputs.view(*experts.shape, -1)
        one_hot = torch.where(is_chosen(experts, count), 1.0, 0.0).to(inputs.dtype)
        outputs = stack((one_hot.transpose(1, 2) @ inputs).transpose(0, 1), None)
        return take(outputs.transpose(0, 1), known)

    def _fused(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # as above
        def lists(name: str) -> list[list[Tensor]]:
            return [[getattr(p, name) for p in each] for each in (self.gate_ups, self.downs)]

        kernels, first = torch.ops.hpu.mixture_of_experts, self.gate_ups[0]
        options: dict[str, Any] = {
            "permuted_weights": True,  # They are [out, in], as in a linear layer.
            "experts_min": self.first_expert,
            "experts_max": self.first_expert + len(self.downs) - 1,
        }
        # The kernels with biases have gpt-oss's activation built in.
        if isinstance(first, MXFP4Linear):
            inputs = hidden.bfloat16(), chosen.int(), weights.bfloat16(), *lists("weight")
            biases = ([bias.bfloat16() for bias in each] for each in lists("bias"))
            options |= {"block_size": mxfp4.GROUP_SIZE, "is_fp4": True}
            scales = lists("weight_scale")
            return kernels.bias_mxfp4_fused_weights(*inputs, *biases, *scales, **options)
        if self.activation == "swigluoai":
            projections = *lists("weight"), *lists("bias")
            return kernels.bias_fused_weights(hidden, chosen, weights, *projections, **options)
        options["activation"] = _ACTIVATIONS[self.activation]
        if self.activation == UNGATED:  # Earlier bridges lack this argument.
            options["is_gated"] = False
        if not isinstance(first, FP8Linear):
            return kernels.fused_weights(hidden, chosen, weights, *lists("weight"), **options)

        inputs, scales = (chosen, weights.bfloat16(), *lists("weight")), lists("weight_scale")
        if not isinstance(first, RowFP8Linear):
            options["block_size"] = first.group_size
            return kernels.fp8_fused_weights_blockwise(
                hidden.bfloat16(), *inputs, *scales, **options
            )
        codes, scale = first.encode(hidden)  # All experts have the same input scale, or none.
        if first.input_scale is None:
            return kernels.fp8_fused_weights_dynamic(codes, *inputs, scale, *scales, **options)
        inner_scales = lists("input_scale")[1]
        return kernels.fp8_fused_weights(codes, *inputs, scale, inner_scales, *scales, **options)


class _Stack(nn.Module):
    """One projection of all the experts. Their own tensors become views of it, as in vllm-gaudi."""

    weight: Tensor  # [E, out, in]
    weight_scale: Tensor  # [E, ...] in FP8
    bias: Tensor | None  # [E, out]

    def __init__(self, projections: list[Any], device: str) -> None:
        super().__init__()
        self.first = projections[0]
        for name in ("weight", "weight_scale", "bias"):
            stack = None
            if getattr(self.first, name, None) is not None:
                stack = torch.stack(
                    [moved(getattr(each, name).data, device) for each in projections]
                )
                for each, view in zip(projections, stack.unbind(), strict=True):
                    delattr(each, name)
                    each.register_buffer(name, view)
            self.register_buffer(name, stack)

    def forward(
        self,
        inputs: Tensor,  # [n, m, in]
        experts: Tensor | None,  # [n], or else each in turn
    ) -> Tensor:  # [n, m, out]
        """Round as the fused operator does, so that it hardly matters which of the two runs."""

        def own(stack: Tensor) -> Tensor:
            return stack if experts is None else stack.index_select(0, experts)

        weights = own(self.weight)
        if isinstance(self.first, RowFP8Linear):
            codes, scales = self.first.encode(inputs.flatten(0, 1))
            operands = codes.view(inputs.shape), False, weights, True
            products = torch.ops.hpu.fp8_gemm_v2(*operands, None, torch.float32)
            by_output = own(self.weight_scale).unsqueeze(1)
            return products * scales.view(*inputs.shape[:2], 1) * by_output
        if isinstance(self.first, BlockFP8Linear):
            scales = own(self.weight_scale)
            weights = torch.ops.hpu.cast_from_fp8(weights, scales, scales.dtype)
        outputs = inputs.to(weights.dtype) @ weights.transpose(1, 2)
        return outputs if self.bias is None else outputs + own(self.bias).unsqueeze(1)


def _widened(packed: MXFP4Linear, device: str) -> nn.Linear:
    """bfloat16 holds every value exactly."""
    pairs, scales = (table.to(packed.bias.dtype) for table in mxfp4.tables())
    groups = look_up(pairs, packed.weight, device).view(*packed.weight_scale.shape, -1)
    weight = groups * look_up(scales.unsqueeze(1), packed.weight_scale, device)
    return linear_of(weight.flatten(1), packed.bias)
