"""vLLM's engine arguments for a run: those that the user gives, and those that the run sets."""

from argparse import Namespace
from dataclasses import fields
from typing import Any

from vllm import EngineArgs
from vllm.config import ModelConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hpu_specdec.config.settings import ENTRY, FIXED_K
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data.tokenizing import MAX_PROMPT_TOKENS
from hpu_specdec.training.recipes.base import training_aux_layer_ids

_SET_BY_THE_RUN = {"model", "dtype", "max_num_seqs", "speculative_config"}
_SET_BY_THE_RUN |= {"spec_method", "spec_model", "spec_tokens"}  # Short forms of the last one.


def parse_engine_args(words: list[str], command: str) -> dict[str, Any]:
    """Parse the TARGET and vLLM's arguments as `vllm serve` would. Return only the given ones."""
    parser = FlexibleArgumentParser(prog=f"hpu-specdec {command}", usage="see %(prog)s --help")
    EngineArgs.add_cli_args(parser).add_argument("target", nargs="?")
    unset = Namespace(**dict.fromkeys(vars(parser.parse_args([]))))
    return {name: v for name, v in vars(parser.parse_args(words, unset)).items() if v is not None}


def target_args(config: TrainConfig) -> dict[str, Any]:
    """The arguments of `LLM` or `EngineArgs` for the target alone."""
    for name in config.engine.keys() - {field.name for field in fields(EngineArgs)}:
        raise ValueError(f"engine.{name} is not an argument of vLLM's.")
    for name in config.engine.keys() & _SET_BY_THE_RUN:
        raise ValueError(f"The engine argument {name} is set by the run itself.")
    ours = {"model": config.target, "dtype": config.dtype, "max_num_seqs": config.concurrency}
    return {"language_model_only": True} | config.engine | ours


def max_model_len(config: TrainConfig, model: ModelConfig) -> int:
    longest = min(model.max_model_len, MAX_PROMPT_TOKENS + config.max_answer_tokens)
    return config.engine.get("max_model_len") or longest


def engine_args(config: TrainConfig, model: ModelConfig, draft: str | None) -> dict[str, Any]:
    """The arguments for an engine that fills the run's spool, with this head or with none."""
    args = target_args(config) | {"max_model_len": max_model_len(config, model)}
    ours: dict[str, Any] = {"spool": str(config.inbox.resolve()), "spool_mb": config.spool_mb}
    if draft is None:
        ours["spool_layers"] = training_aux_layer_ids(model.hf_text_config.num_hidden_layers)
        if args.setdefault("enable_prefix_caching", False):
            raise ValueError("enable_prefix_caching would leave a prompt's states unrecorded.")
    else:
        ours["watch"] = str(config.output.resolve())
        drafts = {"num_speculative_tokens": config.num_speculative_tokens}
        args["speculative_config"] = {"method": config.method, "model": draft, **drafts}

    extra = args.get("additional_config", {})
    if not isinstance(extra, dict) or not isinstance(theirs := extra.get(ENTRY, {}), dict):
        raise ValueError(f"engine.additional_config must be a mapping, and so must its {ENTRY}.")
    for name in theirs.keys() & ours.keys():
        raise ValueError(f"The setting {name} in additional_config is set by the run itself.")
    if draft is not None and not config.spool:  # The served acceptance is to be the head's own.
        theirs = FIXED_K | theirs
    return args | {"additional_config": extra | {ENTRY: theirs | ours}}
