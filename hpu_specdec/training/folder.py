"""A run's folder: taking it, and deciding whether a command may go on with the run in it."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from hpu_specdec.config.jsonfiles import read_json
from hpu_specdec.config.textfiles import write_text
from hpu_specdec.online.spool import model_name, read_source, same_model
from hpu_specdec.online.tensorfiles import remove_leftovers
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.prompts import Conversation, digest

VERSION = 2  # of `run.json` and of the checkpoint
# These change the answers, so an offline run that goes on must repeat them.
_ANSWER_SETTINGS = ("max_answer_tokens", "temperature", "dtype", "seed")
_ANSWER_ARGS = ("revision", "tokenizer", "hf_overrides", "quantization", "max_model_len")


class _Run(TypedDict):
    """What `run.json` holds beside its version."""

    fixed: dict[str, Any]  # the options that a command must repeat to go on
    defaults: dict[str, Any]  # the settings that it takes from the run, if it leaves them out


@contextmanager
def taking(config: TrainConfig) -> Iterator[None]:
    """Keep other users and trainers out. The lock ends with the process, however that ends."""
    _make_private(config)
    descriptor = os.open(config.output, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another trainer is at work in {config.output}.") from None
        for inner in config.output.glob("**"):
            remove_leftovers(inner)
        yield
    finally:
        os.close(descriptor)


def _make_private(config: TrainConfig) -> None:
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


def resume(config: TrainConfig, prompts: list[Conversation] | None) -> TrainConfig:
    """Fill in settings from the run so far or a followed server, and refuse what does not fit."""
    if config.draft and model_name(config.draft) == model_name(str(config.output)):
        raise ValueError("--draft is where a run starts from, so --output must be another folder.")
    run = _read_run(config)
    served = read_source(config.spool) if config.spool else {}
    if served.get("draft") == str(config.output.resolve()):  # That run may have been deleted.
        del served["draft"]
    defaults = {"method": "eagle3"} | served | run.get("defaults", {})
    given = config.model_dump(exclude_unset=True, exclude_none=True)
    missing = {name: value for name, value in defaults.items() if name not in given}
    draft = config.draft and model_name(config.draft)
    config = config.model_copy(update={"draft": draft} | missing)

    fixed: dict[str, Any] = {"TARGET": model_name(config.target)}
    if config.with_decode:  # A server may be drafting with the head, so it stays the same one.
        defaults = {"method": config.method, "draft": config.draft}
        fixed |= {f"--{name}": value for name, value in defaults.items()}
    else:
        defaults, fixed["--prompts"] = {}, prompts and digest(prompts)
        for name in (*_ANSWER_SETTINGS, *_ANSWER_ARGS):
            fixed[f"--{name.replace('_', '-')}"] = (dict(config) | config.engine).get(name)
    for option, value in fixed.items() if run else ():
        before = run["fixed"].get(option)
        is_model = option in ("TARGET", "--draft") and before
        if before != value and not (is_model and same_model(model_name(before), value)):
            raise ValueError(
                f"The run in {config.output} was started with another {option} "
                f"({before}, not {value}); repeat it or use another --output."
            )

    shape = ["draft_layers", "draft_block_size"]
    if config.method != "dspark":
        config.refuse(shape, f"is for the method dspark, but the method is {config.method}")
    elif config.draft:
        shape += ["draft_vocab_size", "head"]
        config.refuse(shape, f"shapes a new head, but this run starts from {config.draft}")
    check_server(config)
    if not run:
        write_run(config.work, fixed, defaults)
    return config


def _read_run(config: TrainConfig) -> dict[str, Any]:
    """It is empty until a run has a head or a sample, so that a failed start binds nothing."""
    if not (path := config.work / "run.json").exists():
        return {}
    if (version := read_json(path).get("version")) != VERSION:
        raise ValueError(f"{path} has format version {version}, not {VERSION}.")
    has_begun = (config.output / "config.json").exists() or any(config.work.glob("*/*.safetensors"))
    return read_json(path, _Run) if has_begun else {}


def write_run(work: Path, fixed: dict[str, Any], defaults: dict[str, Any]) -> None:
    work.mkdir(0o700, parents=True, exist_ok=True)
    text = json.dumps({"version": VERSION, "fixed": fixed, "defaults": defaults})
    write_text(work / "run.json", text, private=True)


def check_server(config: TrainConfig) -> None:
    """Refuse a server with another head, which the published ones were not compared with."""
    source = read_source(config.spool) if config.spool else {}
    who = f"The server that fills {config.spool} has"
    for key, value in {"target": model_name(config.target), "method": config.method}.items():
        if not same_model(source.get(key, value), value):
            raise ValueError(f"{who} the {key} {source[key]}, not {value}.")
    served = source.get("draft", config.draft)
    if not same_model(served, config.draft) and served != str(config.output.resolve()):
        raise ValueError(
            f"{who} the draft {served}, but this run began with "
            f"{config.draft or 'a scratch head'}. Serve {config.output}, or use another --output."
        )
