"""The MTP head of each family. vLLM's classes take seconds each to import, and so come late."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig

from hpu_specdec.compat.models.qwen3_5 import project_qkv_gate
from hpu_specdec.drafters.mtp.model import MTPHead
from hpu_specdec.models.attention.paged import AttentionOptions
from hpu_specdec.models.loading.weights import LoadWeights


class DeepSeekHead(MTPHead):
    """Its latent attention is always in the absorbed form."""

    @classmethod
    def build(cls, config: VllmConfig) -> tuple[MTPHead, LoadWeights]:
        from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP

        return cls.from_vllm(DeepSeekMTP, config)

    @property
    def attention(self) -> Any:  # a `LatentAttention`
        return self.layers[0].self_attn.mla_attn

    @property
    def cache_options(self) -> AttentionOptions:
        return self.attention.cache_options

    def project(self, normed: Tensor, positions: Tensor) -> Any:  # [T, H], [T]
        queries, rows = self.attention.project(positions, normed)
        return self.attention.absorb_keys(queries), rows, rows

    def project_output(self, attended: Tensor, *extras: Any) -> Tensor:  # [T, Hq * D] -> [T, H]
        return self.attention.project_output(attended)


class GLMFlashHead(DeepSeekHead):
    hands_on_normed = False

    @classmethod
    def build(cls, config: VllmConfig) -> tuple[MTPHead, LoadWeights]:
        from vllm.model_executor.models.glm4_moe_lite_mtp import Glm4MoeLiteMTP

        return cls.from_vllm(Glm4MoeLiteMTP, config)


class GLMHead(MTPHead):
    hands_on_normed = False

    @classmethod
    def build(cls, config: VllmConfig) -> tuple[MTPHead, LoadWeights]:
        from vllm.model_executor.models.glm4_moe_mtp import Glm4MoeMTP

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


class NextNHead(MTPHead):
    """Qwen3.5's and Qwen3-Next's."""

    blanks_first_embedding = False

    @classmethod
    def layer_name(cls, hf_config: Any) -> str:
        return "mtp.layers.0"

    @classmethod
    def reads(cls, name: str, hf_config: Any) -> bool:
        return name.startswith("mtp.layers.0." if name.startswith("mtp.layers.") else "mtp.")

    @classmethod
    def build(cls, config: VllmConfig) -> tuple[MTPHead, LoadWeights]:
        from vllm.model_executor.models import qwen3_5, qwen3_next
        from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

        text, size = config.model_config.hf_text_config, config.model_config.get_hidden_size()
        enorm, hnorm, norm = (qwen3_5.Qwen3_5RMSNorm(size, text.rms_norm_eps) for _ in range(3))
        eh_proj = nn.Linear(2 * size, size, bias=False)
        layer_class, model_class = qwen3_next.Qwen3NextDecoderLayer, qwen3_next.Qwen3NextModel
        if text.model_type != "qwen3_next":
            layer_class, model_class = qwen3_5.Qwen3_5DecoderLayer, qwen3_5.Qwen3_5Model
        layer = layer_class(config, "full_attention", "mtp.layers.0")
        del layer.self_attn.attn
        head = cls(enorm, hnorm, eh_proj, layer, norm)

        def load_weights(weights: Iterable[tuple[str, Tensor]]) -> None:
            norms = {"mtp.pre_fc_norm_embedding.": "enorm.", "mtp.pre_fc_norm_hidden.": "hnorm."}
            ours = WeightsMapper(orig_to_new_prefix=norms | {"mtp.fc.": "eh_proj.", "mtp.": ""})
            mapper = model_class.hf_to_vllm_mapper
            AutoWeightsLoader(head).load_weights(ours.apply(weights), mapper=mapper)

        return head, load_weights

    def project(self, normed: Tensor, positions: Tensor) -> Any:  # [T, H], [T]
        return project_qkv_gate(self.layers[0].self_attn, normed, positions)

    def project_output(self, attended: Tensor, *extras: Any) -> Tensor:  # [T, Hq * D] -> [T, H]
        [gate] = extras
        return super().project_output(attended if gate is None else attended * gate.sigmoid())


# By the target's `model_type`.
HEADS: dict[str, type[MTPHead]] = {
    "deepseek_v3": DeepSeekHead,
    "glm4_moe": GLMHead,
    "glm4_moe_lite": GLMFlashHead,
    "qwen3_next": NextNHead,
    "qwen3_5_text": NextNHead,
    "qwen3_5_moe_text": NextNHead,
}
