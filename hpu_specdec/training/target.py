"""What a trainer needs of its target. It reads the target's files, since it has no engine."""

from torch import Tensor, nn
from vllm import EngineArgs
from vllm.config import ModelConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.tokenizers import cached_tokenizer_from_config

from hpu_specdec.drafters.vocabulary import vocabulary_tables
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data.tokenizing import check_prompts, prompt_limit, report_long_prompts
from hpu_specdec.training.engine_args import max_model_len, target_args
from hpu_specdec.training.prompts import Conversation


def open_target(config: TrainConfig, prompts: list[Conversation] | None) -> ModelConfig:
    """Read its config, and check that it can take the run's prompts."""
    target = EngineArgs(**target_args(config)).create_model_config()
    if not config.spool:
        check_prompts(tokenizer := cached_tokenizer_from_config(target), prompts, config.prompts)
        length = max_model_len(config, target)  # It is -1 for `auto`.
        limit = prompt_limit(length if length > 0 else target.max_model_len)
        report_long_prompts(tokenizer, prompts or [], limit)
    return target


def vocabulary_weights(config: TrainConfig, target: ModelConfig) -> dict[str, Tensor]:
    """Its "embedding" and its "head", [V, H] each."""
    args = EngineArgs(**target_args(config))
    args.use_tqdm_on_load = False
    loader = DefaultModelLoader(args.create_load_config())
    return vocabulary_tables(loader.get_all_weights(target, nn.Module()), target.get_vocab_size())
