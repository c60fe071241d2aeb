"""Qwen3.5's MTP head, which Qwen calls NextN."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5Model, Qwen3_5RMSNorm
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from hpu_specdec.compat.models.qwen3_5 import project_qkv_gate
from hpu_specdec.drafters.mtp.model import MTPHead
from hpu_specdec.models.loading.weights import LoadWeights

_NAMES = WeightsMapper(
    orig_to_new_prefix={
        "mtp.pre_fc_norm_embedding.": "enorm.",
        "mtp.pre_fc_norm_hidden.": "hnorm.",
        "mtp.fc.": "eh_proj.",
        "mtp.": "",
    }
)


class NextNHead(MTPHead):
    blanks_first_embedding = False

    @classmethod
    def layer_name(cls, hf_config: Any) -> str:
        return "mtp.layers.0"

    @classmethod
    def reads(cls, name: str, hf_config: Any) -> bool:
        return name.startswith("mtp.layers.0." if name.startswith("mtp.layers.") else "mtp.")

    @classmethod
    def build(cls, config: VllmConfig) -> tuple[MTPHead, LoadWeights]:
        text = config.model_config.hf_text_config
        enorm, hnorm, norm = (Qwen3_5RMSNorm(text.hidden_size, text.rms_norm_eps) for _ in range(3))
        eh_proj = nn.Linear(2 * text.hidden_size, text.hidden_size, bias=False)
        layer = Qwen3_5DecoderLayer(config, "full_attention", "mtp.layers.0")
        del layer.self_attn.attn
        head = cls(enorm, hnorm, eh_proj, layer, norm)

        def load_weights(weights: Iterable[tuple[str, Tensor]]) -> None:
            mapper = Qwen3_5Model.hf_to_vllm_mapper
            AutoWeightsLoader(head).load_weights(_NAMES.apply(weights), mapper=mapper)

        return head, load_weights

    def project(self, normed: Tensor, positions: Tensor) -> Any:  # [T, H], [T]
        return project_qkv_gate(self.layers[0].self_attn, normed, positions)

    def project_output(self, attended: Tensor, *extras: Any) -> Tensor:  # [T, Hq * D] -> [T, H]
        [gate] = extras
        return super().project_output(attended if gate is None else attended * gate.sigmoid())
