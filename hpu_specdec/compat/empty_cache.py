"""vLLM's shutdown empties PyTorch's caches on every platform but its own CPU one.

With Intel's bridge loaded, one of its calls raises and the other crashes (vllm-gaudi#1762).
"""

import torch


def disable_empty_cache() -> None:
    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None
