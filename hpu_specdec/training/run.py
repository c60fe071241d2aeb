"""`hpu-specdec train`: from its settings to a head, samples for it, and a trainer."""

import json
import os
import shlex
from typing import Any

import torch
from safetensors import SafetensorError
from vllm import EngineArgs
from vllm.config import ModelConfig

from hpu_specdec.config.jsonfiles import read_json
from hpu_specdec.devices import device_class
from hpu_specdec.online.spool import model_name
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data import answers
from hpu_specdec.training.engine_args import engine_args
from hpu_specdec.training.folder import resume, taking
from hpu_specdec.training.migration import migrate
from hpu_specdec.training.prompts import Conversation, read_prompts
from hpu_specdec.training.recipes import head_class
from hpu_specdec.training.recipes.base import TargetWeights, TrainableHead
from hpu_specdec.training.target import open_target, vocabulary_weights
from hpu_specdec.training.trainer import Trainer

_FOR_ANSWERS = {"prompts", "temperature", "max_answer_tokens", "concurrency"}
_BYTES_PER_UNIT = 10  # A token has five hidden states in bfloat16: four layers', and the last.
# These settings shape a scratch head, under these keys of its config.
_SHAPE_KEYS = {
    "draft_vocab_size": "draft_vocab_size",
    "draft_layers": "num_hidden_layers",
    "draft_block_size": "block_size",
}


def train(config: TrainConfig) -> None:
    prompts = read_prompts(config.prompts) if config.prompts and not config.spool else None
    with taking(config):
        target = open_target(config, prompts)
        migrate(config)
        _train(resume(config, prompts), target, prompts)


def _train(config: TrainConfig, target: ModelConfig, prompts: list[Conversation] | None) -> None:
    args = engine_args(config, target, str(config.output.resolve()) if config.with_decode else None)
    head, card = open_head(config, target), _card(config)
    _announce(config, target, head, args)
    if not config.with_decode:  # The engine ends before the trainer takes a device.
        EngineArgs(**args).create_engine_config()  # A refusal shows here, not in the engine's log.
        answers.fill_pool(config, args, prompts)
    trainer = Trainer(config, head, device_class()(card))
    state = trainer.pool.state
    missing = (config.goal or 0) - state.tokens
    if config.with_decode and not config.spool and missing > 0:
        workload = answers.Workload(prompts, answers.answered_prompts(config, prompts), missing)
        with answers.running_engine(config, args, workload) as trainer.engine_finished:
            trainer.run()
    else:
        trainer.run()
    if not trainer.step:
        raise ValueError(f"Only {state.samples} answers had a token to draft. Nothing was trained.")
    print(f"Took {trainer.step:,} steps on {state.tokens:,} answer tokens. See {config.output}.")


def open_head(config: TrainConfig, target: ModelConfig) -> TrainableHead:
    """A new head, or with decode the one that was last published, which a server can start from."""
    weights, keys = vocabulary_weights(config, target), target.hf_text_config.to_dict()
    torch.manual_seed(config.seed)
    if not config.with_decode:
        return head_class(config.method).from_scratch(config, keys, weights)
    if not (config.output / "config.json").exists() or _reshaped(config, keys):
        if config.draft:
            head = _load(config, target, config.draft, weights)
        else:
            head = head_class(config.method).from_scratch(config, keys, weights)
        config.output.mkdir(0o700, parents=True, exist_ok=True)
        head.export(head.tensors(), config.output, untested=True)
        head.export_config(config.output)
        torch.manual_seed(config.seed)  # Loading then gives the same head as after a restart.
    return _load(config, target, str(config.output), weights)


def _reshaped(config: TrainConfig, target: dict[str, Any]) -> bool:
    """Whether the settings call for another scratch head, as they may after a failed start."""
    made = read_json(config.output / "config.json")
    given = {key for name, key in _SHAPE_KEYS.items() if name in config.model_fields_set}
    given |= config.head.as_config().keys()
    if config.draft or not given:
        return False
    wanted = head_class(config.method).scratch_config(config, target)
    made, wanted = (keys.get("transformer_layer_config", {}) | keys for keys in (made, wanted))
    other = sorted(key for key in given if made.get(key) != wanted.get(key))
    if other and config.checkpoint.exists():
        raise ValueError(
            f"The head in {config.output} was trained with {made.get(other[0])} for {other[0]}; "
            "repeat that or use another --output."
        )
    return bool(other)


def _load(
    config: TrainConfig, target: ModelConfig, draft: str, weights: TargetWeights
) -> TrainableHead:
    """vLLM checks the engine's arguments on the way."""
    vllm_config = EngineArgs(**engine_args(config, target, draft)).create_engine_config()
    try:
        return head_class(config.method).from_pretrained(vllm_config, weights)
    except (RuntimeError, SafetensorError) as error:
        raise ValueError(f"The weights of the head {draft} cannot be read: {error}") from None


def _announce(
    config: TrainConfig, target: ModelConfig, head: TrainableHead, args: dict[str, Any]
) -> None:
    """Say what the run will need, before it begins."""
    # A trained weight also has a gradient, a momentum and an average.
    tensors = {*head.parameters(), *head.buffers()}
    weights = sum(each.nbytes * (4 if each.requires_grad else 1) for each in tensors) >> 20
    answer_mb = (config.goal or 0) * _BYTES_PER_UNIT * target.get_hidden_size() >> 20
    disk = f"up to {config.pool_mb:,}" if config.with_decode else f"at least {answer_mb:,}"
    print(f"The trainer needs about {weights:,} MiB on its device, and more for each batch.")
    print(f"Its samples take {disk} MiB in {config.work}.", flush=True)
    if not config.spool:
        when = "beside" if config.with_decode else "before"
        print(f"The engine runs {when} it. `hpu-specdec doctor {config.target}` gives its memory.")
        return
    words = ["vllm", "serve", model_name(config.target)]
    words += ["--language-model-only"] * target.is_multimodal_model
    for name in ("speculative_config", "additional_config"):
        words += [f"--{name.replace('_', '-')}", json.dumps(args[name])]
    print(f"Following {config.spool}. Its server needs:\n  {shlex.join(words)}", flush=True)
    for name in sorted(config.model_fields_set & _FOR_ANSWERS):
        print(f"The setting {name} is ignored, since with a spool the server gives the answers.")


def _card(config: TrainConfig) -> int | None:
    """Choose the trainer's card. The run's own engine takes the first of the listed cards."""
    listed = os.environ.get("HABANA_VISIBLE_MODULES", "").replace(",", " ").split()
    ranks = config.engine.get("tensor_parallel_size", 1) * (config.with_decode and not config.spool)
    if str(config.trainer_card) in listed[:ranks]:
        raise ValueError(f"trainer_card {config.trainer_card} is one that the engine takes.")
    if config.trainer_card is None and ranks and listed[ranks:]:
        return int(listed[ranks])
    return config.trainer_card
