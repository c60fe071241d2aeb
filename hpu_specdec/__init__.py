"""Exact speculative decoding for vLLM on Intel Gaudi."""

import os
from pathlib import Path

__all__ = ["DEMO_HEAD"]

DEMO_HEAD = str(Path(__file__).parent / "assets" / "smollm2-135m-eagle3")
"""Folder of the EAGLE-3 head that ships for HuggingFaceTB/SmolLM2-135M-Instruct."""


def register() -> str | None:
    """vLLM's platform hook: claim the platform only when the user asks for `hpu`."""
    if os.environ.get("VLLM_TARGET_DEVICE", "").lower() != "hpu":
        return None
    return "hpu_specdec.platform.HPUPlatform"
