"""On several ranks, vLLM's MiniMax-M2 norms its queries and keys in an operator that a Gaudi lacks.

The norms' own `forward` computes the same in plain operators.
"""

from torch import Tensor
from vllm.model_executor.models.minimax_m2 import MiniMaxM2Attention


class MiniMaxM2PlainAttention(MiniMaxM2Attention):
    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:  # [T], [T, H] -> [T, H]
        sizes = [self.q_size, self.kv_size, self.kv_size]
        queries, keys, values = self.qkv_proj(hidden_states)[0].split(sizes, 1)
        rotated = self.rotary_emb(positions, self.q_norm(queries), self.k_norm(keys))
        return self.o_proj(self.attn(*rotated, values))[0]
