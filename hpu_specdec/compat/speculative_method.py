"""Keeping the speculation method that the user named.

The fault (vllm#47486): if the drafter's path holds `eagle-`, `eagle3` or `dspark`, vLLM takes it
for such a head, even under `method: draft_model`.
"""

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.configs.eagle import EAGLEConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from hpu_specdec.compat.callers import nearest_caller


def restore_draft_model_method(config: VllmConfig) -> None:
    speculation, args = config.speculative_config, nearest_caller(EngineArgs)
    if speculation is None or args is None:
        return
    asked, draft = args.speculative_config or {}, speculation.draft_model_config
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
