"""Keeping `prompt_lookup_min` and `prompt_lookup_max` beside a head, where lookup reads them too.

The fault: vLLM checks the two, and then sets both to 0 for any method but its own lookup.
"""

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from hpu_specdec.compat.callers import nearest_caller


def restore_lookup_lengths(config: VllmConfig) -> None:
    """One that was not given stays 0, which stands for the drafter's default."""
    speculation, args = config.speculative_config, nearest_caller(EngineArgs)
    if speculation is None or args is None or speculation.prompt_lookup_max:
        return
    asked = args.speculative_config or {}
    shortest, longest = (int(asked.get(f"prompt_lookup_{end}") or 0) for end in ("min", "max"))
    if shortest > longest > 0:
        raise ValueError(f"prompt_lookup_min={shortest} must be <= prompt_lookup_max={longest}.")
    speculation.prompt_lookup_min, speculation.prompt_lookup_max = shortest, longest
