"""vLLM's Gemma 3 returns no aux hidden states, which EAGLE-3 and block heads need."""

from vllm.model_executor.models.gemma3 import Gemma3Model
from vllm.model_executor.models.interfaces import EagleModelMixin
from vllm.model_executor.models.llama import LlamaModel


class Gemma3ModelWithAux(Gemma3Model, EagleModelMixin):
    forward = LlamaModel.forward  # type: ignore[assignment]  # It is Gemma's, with those added.
