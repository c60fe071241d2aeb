"""Undoing what vLLM does to a config for the sake of its GPU runner's drafters."""

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from hpu_specdec import logger
from hpu_specdec.compat.callers import nearest_caller


def restore_context(config: VllmConfig) -> None:
    """vLLM cuts the context to the drafter's, but a head's tables follow the target's."""
    speculation, model = config.speculative_config, config.model_config
    if speculation is None or speculation.draft_shares_target_positions():
        return
    draft = speculation.draft_model_config
    if draft is None or draft.max_model_len != model.max_model_len:
        return
    if (asked := model.get_and_verify_max_len(model.original_max_model_len)) > model.max_model_len:
        logger.warning("hpu-specdec keeps max_model_len at %d.", asked)
        model.max_model_len = asked
        if not speculation.uses_draft_model():  # That is refused, with the length that would do.
            draft.max_model_len = asked


def restore_quantization(config: VllmConfig) -> None:
    """vLLM takes most DSpark heads to be part of the target's checkpoint, and in its format."""
    if (speculation := config.speculative_config) is not None and speculation.use_dspark():
        draft = speculation.draft_model_config
        stored = getattr(draft.hf_config, "quantization_config", None) or {}
        draft.quantization = speculation.quantization or stored.get("quant_method")


def restore_concurrency(config: VllmConfig) -> None:
    """vLLM fits a block head's queries into the token budget, which our drafter does not use."""
    args, scheduling = nearest_caller(EngineArgs), config.scheduler_config
    if args is not None and scheduling.max_num_active_seqs != args.max_num_active_seqs:
        logger.warning("hpu-specdec keeps max_num_active_seqs as it was.")
        scheduling.max_num_active_seqs = args.max_num_active_seqs
