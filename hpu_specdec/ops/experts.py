"""Routing tokens to E experts of inner size I, with no shape that depends on the routing."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpu_specdec.ops.layout import arange, operand

UNGATED = "relu2_no_mul"  # Such an expert has an up projection, but no gate.
ACTIVATIONS = ("silu", "gelu_tanh", "swigluoai", UNGATED)  # by vLLM's names
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0  # of swigluoai


class Routing(NamedTuple):
    """The options of vLLM's routers."""

    top_k: int
    renormalize: bool = True
    scoring_func: str = "softmax"  # or else sigmoid
    num_groups: int = 1
    top_groups: int = 1  # A token chooses among the experts of so many groups.


def route(
    logits: Tensor,  # [T, E]
    routing: Routing,
    bias: Tensor | None = None,  # [E] counts in the choice, but not in the weights
) -> tuple[Tensor, Tensor]:  # [T, k] each: the experts, and their weights in float32
    logits = logits.float()
    scores = logits.sigmoid() if routing.scoring_func == "sigmoid" else logits.log_softmax(1).exp()
    ranked = scores if bias is None else scores + bias
    if routing.top_groups < routing.num_groups:
        by_group = ranked.unflatten(1, (routing.num_groups, -1))
        merits = by_group.topk(1 if bias is None else 2)[0].sum(2)
        is_open = is_chosen(merits.topk(routing.top_groups)[1], routing.num_groups)
        is_open = is_open.sum(1, dtype=torch.int32).unsqueeze(2) == 1
        ranked = torch.where(is_open, by_group, float("-inf")).flatten(1)
    chosen = ranked.topk(routing.top_k)[1]
    weights = scores.gather(1, chosen)
    return chosen, weights / weights.sum(1, keepdim=True) if routing.renormalize else weights


def mix_unfused(
    project: Callable[[int, Tensor, Tensor], Tensor],
    experts: range,  # those of this rank
    activation: str,
    hidden: Tensor,  # [T, H]
    chosen: Tensor,  # [T, k]
    weights: Tensor,  # [T, k]
) -> Tensor:  # [T, H]
    """Run experts one projection at a time, where no kernel does all that they need.

    `project` takes 0 for the first or 1 for the down projection, the inputs [T, k, in], and the
    experts [T, k] as this rank numbers them. It may give anything for one that the rank lacks.
    """
    own = chosen.int() - operand(experts.start, chosen)
    inputs = hidden.unsqueeze(1).expand(-1, chosen.shape[1], -1)
    outputs = project(1, activate(project(0, inputs, own), activation), own)
    is_here = (own >= 0) & (own < len(experts))
    return torch.where(is_here.unsqueeze(2), outputs * weights.unsqueeze(2), 0.0).sum(1)


def is_chosen(chosen: Tensor, count: int) -> Tensor:  # [T, k] -> [T, k, count]
    return chosen.int().unsqueeze(2) == arange(count, chosen)


def activate(gate_up: Tensor, activation: str) -> Tensor:  # [..., 2 * I or I] -> [..., I]
    if activation == UNGATED:
        return gate_up.relu() * gate_up
    if activation == "swigluoai":  # In gpt-oss the two halves alternate, and both are clamped.
        gate = gate_up[..., ::2].clamp_max(SWIGLU_LIMIT)
        up = gate_up[..., 1::2].clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
    gate, up = gate_up.chunk(2, dim=-1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up
