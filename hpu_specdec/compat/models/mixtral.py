"""vLLM's Mixtral returns no aux hidden states, although EAGLE-3 heads exist for it."""

from vllm.model_executor.models.interfaces import EagleModelMixin
from vllm.model_executor.models.llama import LlamaModel
from vllm.model_executor.models.mixtral import MixtralModel


class MixtralModelWithAux(MixtralModel, EagleModelMixin):
    forward = LlamaModel.forward  # type: ignore[assignment]  # It is Mixtral's, with those added.
