"""Loading an adapter into a running server without holding up its steps.

The fault: vLLM's engine runs no step until `add_lora` returns, however slow the disk or the Hub.
"""

import asyncio
from typing import Any

from vllm.lora.request import LoRARequest

from hpu_specdec.compat.server.replicas import ask_replicas

_POLL_SECONDS = 0.05


class ReadingAhead:
    """Stands for the engine in vLLM's `OpenAIServingModels`, through which all its routes load."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def add_lora(self, request: LoRARequest) -> bool:
        """The workers read in threads, so that vLLM's own call finds the adapter in memory."""
        fields = request.lora_name, request.lora_int_id, request.lora_path, request.load_inplace
        try:
            (request.lora_name + request.lora_path).encode()
        except UnicodeEncodeError:  # JSON can hold a lone surrogate, which cannot be sent on.
            cause = "its name or its path is not valid Unicode"
            raise ValueError(f"The adapter {request.lora_name!a} is refused: {cause}.") from None
        while True:
            answers = await ask_replicas(self._engine, "hpu_specdec_read_lora_to_add", *fields)
            if all(map(all, answers.values())):
                return await self._engine.add_lora(request)
            await asyncio.sleep(_POLL_SECONDS)
