"""Making the output folder a checkpoint that a server can start from, and loading it to train."""

import json
from typing import Any

import torch
from safetensors import SafetensorError
from typing_extensions import TypedDict
from vllm import EngineArgs
from vllm.config import ModelConfig

from hpu_specdec.config.jsonfiles import FORMAT_VERSION, read_json, read_versioned
from hpu_specdec.config.textfiles import write_text
from hpu_specdec.online.spool import model_name, read_source, same_model
from hpu_specdec.training.config import Method, TrainConfig
from hpu_specdec.training.engine_args import engine_args
from hpu_specdec.training.head import TargetWeights, TrainableHead
from hpu_specdec.training.methods import head_class
from hpu_specdec.training.target import vocabulary_weights

# These settings shape a scratch head, under these keys of its config.
_SHAPE_KEYS = {
    "draft_vocab_size": "draft_vocab_size",
    "draft_layers": "num_hidden_layers",
    "draft_block_size": "block_size",
}


class _Origin(TypedDict):
    """What a run was started with, as `run.json` keeps it."""

    target: str
    method: Method
    draft: str | None


def resolve_draft(config: TrainConfig) -> TrainConfig:
    """Fill in the draft and the method: from the run so far, or else from the followed server."""
    source = read_source(config.spool) if config.spool else {}
    asked = {"target": model_name(config.target), "method": config.method}
    asked["draft"] = config.draft and model_name(config.draft)
    if config.draft and asked["draft"] == model_name(str(config.output)):
        raise ValueError("--draft is where a run starts from, so --output must be another folder.")

    origin = read_versioned(config.work / "run.json", _Origin)
    if origin and (config.output / "config.json").exists():
        _refuse_other(origin, asked, f"The run in {config.output} was started with")
    else:
        if source.get("draft") == str(config.output.resolve()):  # That run has been deleted.
            del source["draft"]
        origin = {"method": "eagle3", "draft": None} | source
        origin |= {key: value for key, value in asked.items() if value}
    config = config.model_copy(update={"method": origin["method"], "draft": origin["draft"]})
    head_class(config.method).check_settings(config)
    check_server(config)
    return config


def check_server(config: TrainConfig) -> None:
    """Refuse a server with another head, which the published ones were not compared with."""
    source = read_source(config.spool) if config.spool else {}
    who = f"The server that fills {config.spool} has"
    _refuse_other(source, {"target": model_name(config.target), "method": config.method}, who)
    served = source.get("draft", config.draft)
    if not same_model(served, config.draft) and served != str(config.output.resolve()):
        raise ValueError(
            f"{who} the draft {served}, but this run began with "
            f"{config.draft or 'a scratch head'}. Serve {config.output}, or use another --output."
        )


def _refuse_other(found: dict[str, Any], asked: dict[str, Any], who: str) -> None:
    for key, value in asked.items():
        if value and not same_model(found.get(key, value), value):
            raise ValueError(f"{who} the {key} {found[key] or 'of a scratch head'}, not {value}.")


def open_run(config: TrainConfig, model: ModelConfig) -> TrainableHead:
    """Load the head that was last published. vLLM checks the engine's arguments on the way."""
    weights = vocabulary_weights(config, model)
    torch.manual_seed(config.seed)
    if not (config.output / "config.json").exists() or _reshaped(config, model):
        if config.draft:
            head = _load(config, model, config.draft, weights)
        else:
            target = model.hf_text_config.to_dict()
            head = head_class(config.method).from_scratch(config, target, weights)
        config.work.mkdir(0o700, parents=True, exist_ok=True)
        origin = {"version": FORMAT_VERSION, "target": model_name(config.target)}
        origin |= {"method": config.method, "draft": config.draft}
        write_text(config.work / "run.json", json.dumps(origin), private=True)
        head.save_pretrained(config.output, untested=True)
        torch.manual_seed(config.seed)  # Loading then gives the same head as after a restart.
    return _load(config, model, str(config.output), weights)


def _reshaped(config: TrainConfig, model: ModelConfig) -> bool:
    """Whether the settings call for another scratch head, as they may after a failed start."""
    made = read_json(config.output / "config.json")
    given = {key for name, key in _SHAPE_KEYS.items() if name in config.model_fields_set}
    given |= config.head.as_config().keys()
    if config.draft or not given:
        return False
    wanted = head_class(config.method).scratch_config(config, model.hf_text_config.to_dict())
    made, wanted = (keys.get("transformer_layer_config", {}) | keys for keys in (made, wanted))
    other = sorted(key for key in given if made.get(key) != wanted.get(key))
    if other and config.checkpoint.exists():
        raise ValueError(
            f"The head in {config.output} was trained with {made.get(other[0])} for {other[0]}; "
            "repeat that or use another --output."
        )
    return bool(other)


def _load(
    config: TrainConfig, model: ModelConfig, draft: str, weights: TargetWeights
) -> TrainableHead:
    vllm_config = EngineArgs(**engine_args(config, model, draft)).create_engine_config()
    try:
        return head_class(config.method).from_pretrained(vllm_config, weights)
    except (RuntimeError, SafetensorError) as error:
        raise ValueError(f"The weights of the head {draft} cannot be read: {error}") from None
