"""Exact speculative decoding for vLLM on Intel Gaudi."""

import logging
import os
from functools import cache
from pathlib import Path
from typing import Any

from hpu_specdec.config.plugins import SELECT_US, gaudi_plugins

__all__ = ["DEMO_HEAD", "allow_all_options"]

DEMO_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_HEAD = str(Path(__file__).parent / "assets" / "smollm2-135m-eagle3")
"""Folder of the EAGLE-3 head that ships for HuggingFaceTB/SmolLM2-135M-Instruct."""

# Under vLLM's name, so that its logging settings apply.
logger = logging.getLogger("vllm.hpu_specdec")


@cache
def log_once(message: str, level: int = logging.WARNING) -> None:
    logger.log(level, message)


def allow_all_options(engine: Any) -> None:
    """Let an `LLM`, `LLMEngine` or `AsyncLLM` take `min_p` and `logit_bias` under speculation.

    vLLM refuses the two, before it calls a plugin, if its input processor knows of a drafter. The
    processor has no other use for that knowledge. `vllm serve` does this by itself.
    """
    getattr(engine, "llm_engine", engine).input_processor.speculative_config = None


def register() -> str | None:
    """vLLM's platform hook: claim the platform only when the user asks for `hpu`."""
    if os.environ.get("VLLM_TARGET_DEVICE", "").lower() != "hpu":
        listed = os.environ.get("VLLM_PLUGINS", "").split(",")
        if os.environ.get("HPU_SPECDEC_DEVICE") or "hpu_specdec" in listed:
            log_once(
                "hpu-specdec is selected but stays off. To use it, set VLLM_TARGET_DEVICE=hpu."
            )
        return None
    if gaudi_plugins("platform"):  # vLLM does not start if two claim it.
        log_once(f"hpu-specdec stands down for vllm-gaudi. To use it, set {SELECT_US}.")
        return None
    return "hpu_specdec.platform.HPUPlatform"
