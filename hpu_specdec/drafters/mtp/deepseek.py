"""DeepSeek-V3's MTP head, whose latent attention is always in the absorbed form."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP

from hpu_specdec.drafters.mtp.model import MTPHead
from hpu_specdec.models.attention.latent import LatentAttention
from hpu_specdec.models.attention.paged import AttentionOptions
from hpu_specdec.models.loading.weights import LoadWeights


class DeepSeekHead(MTPHead):
    @classmethod
    def build(cls, config: VllmConfig) -> tuple[MTPHead, LoadWeights]:
        return cls.from_vllm(DeepSeekMTP, config)

    @property
    def attention(self) -> LatentAttention:
        return self.layers[0].self_attn.mla_attn

    @property
    def cache_options(self) -> AttentionOptions:
        return self.attention.cache_options

    def project(self, normed: Tensor, positions: Tensor) -> Any:  # [T, H], [T]
        queries, rows = self.attention.project(positions, normed)
        return self.attention.absorb_keys(queries), rows, rows

    def project_output(self, attended: Tensor, *extras: Any) -> Tensor:  # [T, Hq * D] -> [T, H]
        return self.attention.project_output(attended)
