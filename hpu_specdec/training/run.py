"""`hpu-specdec train`: from its settings to a trainer, with or without an engine."""

import fcntl
import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpu_specdec.devices import device_class
from hpu_specdec.online.spool import model_name
from hpu_specdec.online.tensorfiles import remove_leftovers
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.decode_setup import open_run, resolve_draft
from hpu_specdec.training.engine_args import engine_args
from hpu_specdec.training.feeder import Workload, answered_prompts, feeding
from hpu_specdec.training.needs import announce_needs
from hpu_specdec.training.offline import train_offline
from hpu_specdec.training.online import OnlineTrainer
from hpu_specdec.training.prompts import Conversation, read_prompts
from hpu_specdec.training.target import open_target

_FOR_ANSWERS = {"prompts", "temperature", "max_answer_tokens", "concurrency"}


def train(config: TrainConfig) -> None:
    prompts = read_prompts(config.prompts) if config.prompts and not config.spool else None
    _make_output_private(config)
    with _locked(config.output):
        (_train_with_decode if config.with_decode else train_offline)(config, prompts)


def _make_output_private(config: TrainConfig) -> None:
    """A run holds users' text, and its head may repeat some. Only a run's own folder is changed."""
    output, work = config.output, config.work
    output.mkdir(0o700, parents=True, exist_ok=True)
    # A run writes one of these before it writes anything outside `work`.
    has_run = (work / "run.json").exists() or (work / "target.safetensors").exists()
    if not has_run and any(path != work for path in output.iterdir()):
        run = "run with decode" if config.with_decode else "training run"
        hint = ", and --draft to start from a head" if config.with_decode else ""
        raise ValueError(f"{output} holds files but no {run}. Use another --output{hint}.")
    if has_run and output.stat().st_mode & 0o077:
        print(f"Giving {output} mode 700. A server of another user will need a copy of the head.")
    for folder in (output, work):
        try:
            if folder.exists() and folder.stat().st_mode & 0o077:
                folder.chmod(0o700)
        except PermissionError:
            raise ValueError(
                f"{folder} would hold users' text, but others can open it, and only its owner can "
                "change that. Give --output a new folder, which may be inside that one."
            ) from None


def _train_with_decode(config: TrainConfig, prompts: list[Conversation] | None) -> None:
    config = resolve_draft(config)
    target = open_target(config, prompts)
    args = engine_args(config, target, str(config.output.resolve()))
    announce_needs(config, target, head := open_run(config, target))
    trainer = OnlineTrainer(config, head, device_class()(_card(config)))
    state = trainer.pool.state
    if config.spool:
        words = ["vllm", "serve", model_name(config.target)]
        words += ["--language-model-only"] * target.is_multimodal_model
        for name in ("speculative_config", "additional_config"):
            words += [f"--{name.replace('_', '-')}", json.dumps(args[name])]
        print(f"Following {config.spool}. Its server needs:\n  {shlex.join(words)}", flush=True)
        for name in sorted(config.model_fields_set & _FOR_ANSWERS):
            print(
                f"The setting {name} is ignored, since with a spool the server gives the answers."
            )
    if config.spool or (missing := (config.goal or 0) - state.tokens) <= 0:
        trainer.run()
    else:
        workload = Workload(prompts, answered_prompts(config, prompts), missing)
        with feeding(config, args, workload) as trainer.engine_finished:
            trainer.run()
    if not trainer.step:
        raise ValueError(f"Only {state.samples} answers came, so nothing was trained.")
    print(f"Took {trainer.step:,} steps on {state.tokens:,} answer tokens. See {config.output}.")


def _card(config: TrainConfig) -> int | None:
    """Choose the trainer's card. The run's own engine takes the first of the listed cards."""
    listed = os.environ.get("HABANA_VISIBLE_MODULES", "").replace(",", " ").split()
    ranks = 0 if config.spool else config.engine.get("tensor_parallel_size", 1)
    if str(config.trainer_card) in listed[:ranks]:
        raise ValueError(f"trainer_card {config.trainer_card} is one that the engine takes.")
    if config.trainer_card is None and ranks and listed[ranks:]:
        return int(listed[ranks])
    return config.trainer_card


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other trainers out. The lock ends with the process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another trainer is at work in {folder}.") from None
        for inner in folder.glob("**"):
            remove_leftovers(inner)
        yield
    finally:
        os.close(descriptor)
