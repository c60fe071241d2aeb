"""Converting the folder of a run from format 1 to format 2.

Each step deletes an old file only after it has written the new ones, and `run.json` comes last. So
a conversion that was interrupted is finished by the next.
"""

import random
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import TypedDict

from hpu_specdec.config.jsonfiles import read_json
from hpu_specdec.online.spool import RecordedRequest, as_stored, waiting
from hpu_specdec.online.tensorfiles import read_tensors, write_tensors
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data.answers import pool_name
from hpu_specdec.training.data.pool import PoolState
from hpu_specdec.training.data.samples import read_sample
from hpu_specdec.training.folder import VERSION, write_run
from hpu_specdec.training.recipes.base import training_aux_layer_ids

_RECIPE = ("epochs", "learning_rate", "draft_vocab_size", "draft_layers", "draft_block_size")


class _DecodeRun(TypedDict):
    target: str
    method: str
    draft: str | None


def migrate(config: TrainConfig) -> None:
    run, target = config.work / "run.json", config.work / "target.safetensors"
    if run.exists() and read_json(run).get("version") == 1:  # It is a run with decode.
        old = read_json(run, _DecodeRun)
        fixed = {"TARGET": old.pop("target"), "--method": old["method"], "--draft": old["draft"]}
        _convert_checkpoint(config, {})
        write_run(config.work, fixed, old)
    elif target.exists() and not run.exists():
        old = read_tensors(target)[1]
        config.pool.mkdir(0o700, exist_ok=True)
        for shard in config.work.glob("samples-*.safetensors"):
            _split(shard, config.pool, training_aux_layer_ids(old["config"]["num_hidden_layers"]))
        _convert_checkpoint(config, old)
        # With these defaults of format 1, the same command goes on and does not train anew.
        write_run(config.work, old["origin"], {"epochs": 2, "learning_rate": 3e-3})


def _split(shard: Path, pool: Path, aux_layer_ids: list[int]) -> None:
    tensors, metadata = read_tensors(shard)
    for number, prompt_length in metadata["prompt_lengths"].items():
        tokens, aux, final = (tensors[f"{number}.{n}"] for n in ("tokens", "features", "final"))
        loss_mask = torch.arange(len(final)) >= prompt_length
        own, facts = as_stored(RecordedRequest(tokens, loss_mask, aux, final, aux_layer_ids, 0, 0))
        write_tensors(pool / pool_name(int(number)), own, **facts)
    shard.unlink()


def _convert_checkpoint(config: TrainConfig, target: dict[str, Any]) -> None:
    """`target` is the metadata of an offline run's `target.safetensors`."""
    if not (path := config.work / "trainer.safetensors").exists():
        return
    tensors, old = read_tensors(path)
    tensors = {name: tensor for name, tensor in tensors.items() if "confidence_head." not in name}
    if target:
        new, tensors["vocabulary"] = _replay(config.pool, old, target)
    else:
        del old["ledger"]["skipped"]
        new = dict(zip(("step", "synced_step", "trained_tokens"), old["counts"], strict=True))
        new |= {"seconds": old["seconds"], "pool": old["ledger"], "recipe": None}
    write_tensors(config.checkpoint, tensors, version=VERSION, **new)
    path.unlink()


def _replay(pool: Path, old: dict[str, Any], target: dict[str, Any]) -> tuple[dict, Tensor]:
    """An offline checkpoint has only its step. Its batches and vocabulary follow from the seed."""
    lengths = {path.name: read_sample(path).answer_length for path in waiting(pool)}
    total, lengths = len(lengths), {name: length for name, length in lengths.items() if length > 1}
    held_back = list(lengths)[49::50]
    uses = {name: 0 for name in lengths if name not in held_back}
    count, *values = old["recipe"]
    settings = dict(zip(_RECIPE, values, strict=False))
    settings["method"] = "dspark" if "draft_layers" in settings else "eagle3"

    shuffler, steps = random.Random(target["origin"]["--seed"]), 0
    for _ in range(settings["epochs"]):
        room = 0
        for name in shuffler.sample(list(uses), len(uses)):
            steps, room = (steps + 1, 2048) if room <= 0 else (steps, room)
            uses[name] += steps <= old["step"]
            room -= lengths[name]
    vocabulary = torch.zeros(target["config"]["vocab_size"]).long()
    for sample in (read_sample(pool / name) for name in uses):
        vocabulary += sample.tokens[sample.prompt_length :].bincount(minlength=len(vocabulary))

    state = PoolState(uses, held_back, len(lengths), sum(lengths[name] for name in uses))
    # If answers were added after the checkpoint, training starts anew, as it would have.
    recipe = TrainConfig.model_construct(**settings).recipe(total if count == len(uses) else 0)
    new = {"step": old["step"], "synced_step": 0, "seconds": 0.0, "recipe": recipe}
    new["trained_tokens"] = sum(uses[name] * lengths[name] for name in uses)
    return new | {"pool": asdict(state)}, vocabulary
