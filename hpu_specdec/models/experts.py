"""A mixture of experts, in place of vLLM's `MoERunner`.

Each rank has a slice of every expert, or under expert parallelism a run of whole experts. Either
way every rank routes every token, and one all-reduce adds up their parts.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import ReplicatedLinear

from hpu_specdec.compat.models.experts import has_hash_routing, plain_routing, shared_experts
from hpu_specdec.devices.layers import Experts, linear_of
from hpu_specdec.ops.experts import ACTIVATIONS, Routing, route

# All that these do is told by the options on their `RoutedExperts`.
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CustomRoutingRouter")
# These differ only in how they load. Others may number or compute their experts in another way.
_EXPERTS = ("RoutedExperts", "GptOssRoutedExperts", "DbrxExperts", "TransformersRoutedExperts")


def unsupported_in_experts(runner: Any) -> Iterator[str]:
    """Name each option of one of vLLM's `MoERunner` layers that `SparseMoE` would leave out."""
    routed, activation = runner.routed_experts, runner.activation.value
    if (router := type(runner.router).__name__) not in _ROUTERS or has_hash_routing(runner):
        yield f"experts that are chosen by {router}, or by a table of tokens"
    if type(runner).__name__ == "TransformersMoERunner":
        yield "experts whose router vLLM's Transformers back end could not take over"
    if (kind := type(routed).__name__) not in _EXPERTS:
        yield f"experts of the class {kind}"
    if routed.scoring_func not in ("softmax", "sigmoid"):
        yield f"experts with the scoring_func {routed.scoring_func}"
    if activation not in ACTIVATIONS:
        yield f"experts with the activation {activation}"
    if runner.moe_config.has_bias != (activation == "swigluoai"):  # A Gaudi has no such kernel.
        yield "experts with only one of biases and the activation swigluoai"
    if routed.apply_router_weight_on_input and routed.top_k > 1:
        yield "experts with apply_router_weight_on_input and a top_k above 1"
    for name in ("swiglu_limit", "swiglu_alpha", "swiglu_beta"):
        if getattr(routed, name) is not None:
            yield f"experts with the option {name}"
    if runner.shared_expert_gate is not None:
        yield "experts with the option shared_expert_gate"
    # The ranks' parts are added up after the second of these, so it has to be linear.
    for name in ("routed_input_transform", "routed_output_transform"):
        layer = getattr(runner, name)
        if layer is not None and not (isinstance(layer, ReplicatedLinear) and layer.bias is None):
            yield f"experts with a {name} other than a matrix"


class ExpertSizes(NamedTuple):
    """What a layer's experts are, and which part of them this rank has."""

    total: int
    own: range
    hidden_size: int
    inner_size: int
    own_inner: range
    activation: str

    @classmethod
    def of(cls, runner: Any) -> "ExpertSizes":
        moe, count = runner.moe_config, runner.routed_experts.local_num_experts
        inner = moe.intermediate_size_per_partition
        own = range(moe.ep_rank * count, (moe.ep_rank + 1) * count)
        own_inner = range(moe.tp_rank * inner, (moe.tp_rank + 1) * inner)
        inner_size, activation = moe.tp_size * inner, runner.activation.value
        return cls(moe.num_experts, own, moe.hidden_dim, inner_size, own_inner, activation)


class SparseMoE(nn.Module):
    """It is called like vLLM's runner, which finds its layer by name and needs Triton."""

    score_bias: Tensor | None  # [E]
    moe_config = SimpleNamespace(is_sequence_parallel=False)  # The Transformers back end asks.

    def __init__(self, runner: Any, is_adapted: bool) -> None:
        super().__init__()
        routed, bias = runner.routed_experts, runner.routed_experts.e_score_correction_bias
        groups = (routed.num_expert_group, routed.topk_group) if routed.use_grouped_topk else ()
        self.routing = Routing(routed.top_k, routed.renormalize, routed.scoring_func, *groups)
        self.custom_routing_function = plain_routing(routed.custom_routing_function)
        self.register_buffer("score_bias", None if bias is None else bias.data.float())
        # vLLM applies one of these to the weights, and the other to the sum, which is the same.
        self.factor = routed.routed_scaling_factor * runner.routed_scaling_factor
        self.weights_input = routed.apply_router_weight_on_input
        self.gate, self.shared_experts = runner.gate, shared_experts(runner)
        # Nemotron's experts work in a smaller space than the hidden states have.
        self.to_latent = runner.routed_input_transform
        self.from_latent = runner.routed_output_transform
        gate_ups, downs = _take_projections(routed)
        moe = runner.moe_config
        self.sizes = sizes = ExpertSizes.of(runner)
        self.experts: Any = Experts(gate_ups, downs, sizes.activation, sizes.own.start, is_adapted)
        self.reduces = moe.tp_size * moe.ep_size > 1 and not moe.skip_final_all_reduce

    def forward(
        self,
        hidden_states: Tensor,  # [T, H]
        router_logits: Tensor,  # [T, E], unless there is a `gate`
    ) -> Tensor:  # [T, H]
        logits = router_logits if self.gate is None else self.gate(hidden_states)[0]
        chosen, weights = self._route(hidden_states, logits)
        weights = (weights * self.factor).to(hidden_states.dtype)
        inputs = hidden_states if self.to_latent is None else self.to_latent(hidden_states)[0]
        if self.weights_input:
            weights, inputs = weights.new_full(weights.shape, 1.0), inputs * weights
        output = self.experts(inputs, chosen, weights)
        if self.from_latent is not None:
            output = self.from_latent(output)[0]
        if self.shared_experts is not None:
            output = output + self.shared_experts(hidden_states)
        return get_tp_group().all_reduce(output) if self.reduces else output

    def _route(self, hidden: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:  # as in `route`
        if self.custom_routing_function is None:
            return route(logits, self.routing, self.score_bias)
        top_k, renormalize = self.routing[:2]
        weights, chosen = self.custom_routing_function(hidden, logits, top_k, renormalize)
        return chosen.to(torch.int64), weights


def _take_projections(routed: Any) -> Iterator[list[nn.Module]]:
    """vLLM keeps references to its module, so the weights are taken out of it."""
    for name in ("w13", "w2"):
        if (quantised := getattr(routed, f"{name}_quantised", None)) is not None:
            yield [quantised.pop(0) for _ in range(len(quantised))]
            continue
        weights, biases = (
            getattr(routed, f"{name}_weight").data,
            getattr(routed, f"{name}_bias", None),
        )
        delattr(routed, f"{name}_weight")
        biases = [None] * len(weights) if biases is None else biases.data
        yield list(map(linear_of, weights, biases))
