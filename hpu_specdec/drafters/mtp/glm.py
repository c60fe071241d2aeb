"""GLM-4.5's MTP head."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.glm4_moe_mtp import Glm4MoeMTP

from hpu_specdec.drafters.mtp.model import MTPHead
from hpu_specdec.models.loading.weights import LoadWeights


class GLMHead(MTPHead):
    hands_on_normed = False

    @classmethod
    def build(cls, config: VllmConfig) -> tuple[MTPHead, LoadWeights]:
        head, load_weights = cls.from_vllm(Glm4MoeMTP, config)
        del head.layers[0].self_attn.attn
        return head, load_weights

    def project(self, normed: Tensor, positions: Tensor) -> Any:  # [T, H], [T]
        attention = self.layers[0].self_attn
        sizes = [attention.q_size, attention.kv_size, attention.kv_size]
        queries, keys, values = attention.qkv_proj(normed)[0].split(sizes, 1)
        if attention.use_qk_norm:
            by_head = (-1, attention.head_dim)
            queries = attention.q_norm(queries.unflatten(1, by_head)).flatten(1)
            keys = attention.k_norm(keys.unflatten(1, by_head)).flatten(1)
        return *attention.rotary_emb(positions, queries, keys), values
