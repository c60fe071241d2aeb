"""Undoing what vLLM does to a speculative config for the sake of its GPU runner's drafters."""

from typing import Any

from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.configs.eagle import EAGLEConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from hpu_specdec import logger
from hpu_specdec.compat.callers import nearest_caller


def restore_speculative_config(config: VllmConfig) -> None:
    if (speculation := config.speculative_config) is None:
        return
    _restore_quantization(speculation)
    if (args := nearest_caller(EngineArgs)) is not None:
        _restore_draft_model_method(speculation, args.speculative_config or {})
        _restore_lookup_lengths(speculation, args.speculative_config or {})
    _restore_context(speculation, config.model_config)
    # A block's hash would cover the token after it, on which our draft KV does not depend.
    speculation.disable_lookahead_block_hashes = True


def _restore_context(speculation: SpeculativeConfig, model: ModelConfig) -> None:
    """vLLM cuts the context to the drafter's, but a head's tables follow the target's."""
    if speculation.draft_shares_target_positions():
        return
    draft = speculation.draft_model_config
    if draft is None or draft.max_model_len != model.max_model_len:
        return
    if (asked := model.get_and_verify_max_len(model.original_max_model_len)) > model.max_model_len:
        logger.warning("hpu-specdec keeps max_model_len at %d.", asked)
        model.max_model_len = asked
        if not speculation.uses_draft_model():  # That is refused, with the length that would do.
            draft.max_model_len = asked


def _restore_quantization(speculation: SpeculativeConfig) -> None:
    """vLLM takes most DSpark heads to be part of the target's checkpoint, and in its format."""
    if speculation.use_dspark():
        draft = speculation.draft_model_config
        stored = getattr(draft.hf_config, "quantization_config", None) or {}
        draft.quantization = speculation.quantization or stored.get("quant_method")


def restore_concurrency(config: VllmConfig) -> None:
    """vLLM fits a block head's queries into the token budget, which our drafter does not use."""
    args, scheduling = nearest_caller(EngineArgs), config.scheduler_config
    if args is not None and scheduling.max_num_active_seqs != args.max_num_active_seqs:
        logger.warning("hpu-specdec keeps max_num_active_seqs as it was.")
        scheduling.max_num_active_seqs = args.max_num_active_seqs


def _restore_lookup_lengths(speculation: SpeculativeConfig, asked: dict[str, Any]) -> None:
    """vLLM sets both to 0 beside a head. Alone it takes 5, or the other, for one not given.

    Here one that was not given is 0, for lookup's default.
    """
    shortest, longest = (int(asked.get(f"prompt_lookup_{end}") or 0) for end in ("min", "max"))
    if shortest > longest > 0:
        raise ValueError(f"prompt_lookup_min={shortest} must be <= prompt_lookup_max={longest}.")
    speculation.prompt_lookup_min, speculation.prompt_lookup_max = shortest, longest


def _restore_draft_model_method(speculation: SpeculativeConfig, asked: dict[str, Any]) -> None:
    """vLLM takes a model whose path holds `eagle-`, `eagle3` or `dspark` for such a head.

    It does so even under `method: draft_model` (vllm#47486).
    """
    draft = speculation.draft_model_config
    if asked.get("method") != "draft_model":
        return
    if speculation.method in ("eagle", "eagle3") and isinstance(draft.hf_config, EAGLEConfig):
        assert draft.hf_config.model is not None  # The checkpoint's own config, which vLLM wrapped.
        draft.hf_config = draft.hf_config.model
    elif speculation.method == "dspark" and draft.architectures == ["DSparkDraftModel"]:
        # vLLM has written DeepSeek-V4's names over these two.
        published = get_hf_file_to_dict("config.json", draft.model, draft.revision)
        draft.hf_config.update({key: published[key] for key in ("model_type", "architectures")})
        speculation.parallel_drafting = asked.get("parallel_drafting", False)
    else:
        return
    speculation.method = "draft_model"
    speculation.update_arch_()
    speculation.verify_equal_vocab_size_if_draft_model()
