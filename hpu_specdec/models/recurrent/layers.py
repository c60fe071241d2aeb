"""Qwen's gated delta rule and Mamba-2. vLLM's layers have built, sharded and loaded the weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpu_specdec.models.attention.target import CurrentPass
from hpu_specdec.models.recurrent.states import LayerState
from hpu_specdec.ops.finite import nan_on_overflow
from hpu_specdec.ops.layers import rms_norm
from hpu_specdec.ops.recurrence import ScanInputs


class GatedDeltaNet(nn.Module):
    rates: Tensor  # [Hv] of decay
    time_bias: Tensor  # [Hv]
    norm_weight: Tensor  # [Dv]

    def __init__(self, layer: Any, current: CurrentPass) -> None:
        super().__init__()
        self.in_proj_qkvz, self.in_proj_ba = layer.in_proj_qkvz, layer.in_proj_ba
        self.out_proj = layer.out_proj
        shape = len(layer.A_log), layer.head_k_dim, layer.head_v_dim
        self.state = LayerState(layer.conv1d, shape, current)
        self.key_heads = layer.num_k_heads // layer.tp_size
        keys, values = self.key_heads * layer.head_k_dim, shape[0] * layer.head_v_dim
        self.sizes = [keys, keys, values]
        self.is_interleaved = layer.gqa_interleaved_layout
        self.eps, self.sigmoid_gate = layer.norm.eps, layer.norm.activation == "sigmoid"
        self.register_buffer("rates", layer.A_log.data.float().exp())
        self.register_buffer("time_bias", layer.dt_bias.data.float())
        self.register_buffer("norm_weight", layer.norm.weight.data.float())

    def forward(self, hidden_states: Tensor) -> Tensor:  # [T, H] -> [T, H]
        mixed, steps = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        if self.is_interleaved:
            mixed = self._by_kind(mixed, [*self.sizes, self.sizes[2]])
            steps = self._by_kind(steps, [len(self.rates)] * 2)
        inputs, gate = mixed.split([sum(self.sizes), self.sizes[2]], dim=1)
        outputs, _ = self.state(inputs, steps, self._scan_inputs)
        normed = rms_norm(outputs, self.norm_weight, self.eps).reshape(gate.shape)
        opening = gate.float().sigmoid() if self.sigmoid_gate else F.silu(gate.float())
        return self.out_proj(nan_on_overflow((normed * opening).to(gate.dtype), inputs, steps))[0]

    def _by_kind(self, values: Tensor, sizes: list[int]) -> Tensor:  # [T, sum(sizes)] -> the same
        """Qwen3-Next orders a projection's outputs by key head, and Qwen3.5 by what they are."""
        by_head = values.unflatten(1, (self.key_heads, -1))
        parts = by_head.split([size // self.key_heads for size in sizes], 2)
        return torch.cat([part.flatten(1) for part in parts], 1)

    def _scan_inputs(
        self,
        mixed: Tensor,  # [B, W, C] queries, keys and values
        steps: Tensor,  # [B, W, 2 * Hv] the strength of each token's update, then of its decay
        is_real: Tensor,  # [B, W, 1]
    ) -> ScanInputs:
        heads, (queries, keys, values) = len(self.rates), mixed.split(self.sizes, 2)

        def unit(vectors: Tensor) -> Tensor:  # [B, W, Hk * Dk] -> [B, W, Hv, Dk]
            vectors = vectors.unflatten(2, (self.key_heads, -1))
            vectors = vectors * torch.rsqrt((vectors * vectors).sum(3, keepdim=True) + 1e-6)
            return _for_each_head(vectors, heads)

        betas, times = steps.chunk(2, dim=2)
        log_decays = -self.rates * F.softplus(times + self.time_bias)
        return ScanInputs.by_head(
            unit(queries) * (self.sizes[0] // self.key_heads) ** -0.5,
            unit(keys),
            values.unflatten(2, (heads, -1)),
            torch.where(is_real, log_decays, 0.0).unsqueeze(3),
            torch.where(is_real, betas.sigmoid(), 0.0).unsqueeze(3),
        )


class Mamba2(nn.Module):
    """Its B and C are keys and queries, which a group of heads shares, and its x are values."""

    rates: Tensor  # [Hv] of decay, which are -A
    time_bias: Tensor  # [Hv]
    skips: Tensor  # [Hv, 1] D, the share of each value that goes straight to the output

    def __init__(self, layer: Any, current: CurrentPass) -> None:
        super().__init__()
        if layer.activation not in ("silu", "swish"):
            raise ValueError(f"hpu-specdec does not support Mamba-2 with {layer.activation}.")
        self.in_proj, self.norm, self.out_proj = layer.in_proj, layer.norm, layer.out_proj
        shape = len(layer.A), layer.ssm_state_size, layer.head_dim
        self.state = LayerState(layer.conv1d, shape, current)
        self.groups = layer.n_groups // layer.tp_size
        self.sizes = [shape[0] * layer.head_dim, *[self.groups * layer.ssm_state_size] * 2]
        self.register_buffer("rates", -layer.A.data)
        self.register_buffer("time_bias", layer.dt_bias.data.float())
        self.register_buffer("skips", layer.D.data.float().unsqueeze(1))

    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        """Falcon-H1 gives a factor for each output of `in_proj`. The rest is [T, H] -> [T, H]."""
        projected = self.in_proj(hidden_states)[0]
        projected = projected if mup_vector is None else projected * mup_vector
        gate, inputs, times = projected.split([self.sizes[0], sum(self.sizes), len(self.rates)], 1)
        outputs, mixed = self.state(inputs, times, self._scan_inputs)
        outputs = outputs + mixed[..., : self.sizes[0]].unflatten(2, outputs.shape[2:]) * self.skips
        outputs = nan_on_overflow(outputs.reshape(gate.shape).to(gate.dtype), inputs, times)
        return self.out_proj(self.norm(outputs, gate))[0]

    def _scan_inputs(
        self,
        mixed: Tensor,  # [B, W, C] values, keys and queries
        times: Tensor,  # [B, W, Hv]
        is_real: Tensor,  # [B, W, 1]
    ) -> ScanInputs:
        heads, (values, keys, queries) = len(self.rates), mixed.split(self.sizes, 2)
        times = torch.where(is_real, F.softplus(times + self.time_bias), 0.0)
        return ScanInputs.by_head(
            _for_each_head(queries.unflatten(2, (self.groups, -1)), heads),
            _for_each_head(keys.unflatten(2, (self.groups, -1)), heads),
            values.unflatten(2, (heads, -1)) * times.unsqueeze(3),
            (-self.rates * times).unsqueeze(3),
        )


def _for_each_head(vectors: Tensor, heads: int) -> Tensor:  # [B, W, G, Dk] -> [B, W, Hv, Dk]
    return vectors.unsqueeze(3).expand(-1, -1, -1, heads // vectors.shape[2], -1).flatten(2, 3)


# These go by the names of vLLM's classes, each of which takes seconds to import.
RECURRENT_LAYERS = {"QwenGatedDeltaNetAttention": GatedDeltaNet, "MambaMixer2": Mamba2}
