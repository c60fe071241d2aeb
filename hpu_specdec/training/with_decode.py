"""`hpu-specdec train --with-decode`: from its plan to a trainer, with or without an engine."""

import fcntl
import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm import EngineArgs
from vllm.tokenizers import cached_tokenizer_from_config

from hpu_specdec.devices import device_class
from hpu_specdec.prompts import read_prompts
from hpu_specdec.training.asking import check_prompts, user_turn_opening
from hpu_specdec.training.decode_plan import DecodePlan
from hpu_specdec.training.decode_setup import engine_options, max_model_len, open_run, settle
from hpu_specdec.training.feeder import feeding
from hpu_specdec.training.online import OnlineTrainer


def train_with_decode(plan: DecodePlan) -> None:
    prompts = read_prompts(plan.prompts) if plan.prompts and not plan.spool else None
    plan = settle(plan)
    model = EngineArgs(**engine_options(plan, None)).create_model_config()
    if prompts:
        check_prompts(cached_tokenizer_from_config(model), prompts, plan.prompts)
    elif not plan.spool:
        user_turn_opening(cached_tokenizer_from_config(model))

    with _alone_in(plan.output):
        trainer = OnlineTrainer(plan, open_run(plan, model), device_class()(plan.trainer_card))
        if plan.spool:
            print(f"Following {plan.spool}. Its server needs:\n  {_serve(plan)}", flush=True)
            trainer.run(lambda: False, dict)
        elif (missing := plan.goal - trainer.pool.ledger.tokens) > 0:  # type: ignore[operator]
            options = engine_options(plan, str(plan.output))
            options["max_model_len"] = max_model_len(plan, model)
            with feeding(plan, options, prompts, missing) as feeder:
                trainer.run(feeder.finished, feeder.figures)
        else:
            trainer.run(lambda: True, dict)

    ledger = trainer.pool.ledger
    if not trainer.step:
        raise ValueError(f"Only {ledger.samples} answers came, so nothing was trained.")
    print(f"Took {trainer.step:,} steps on {ledger.tokens:,} answer tokens. See {plan.output}.")


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another trainer is at work in {folder}.") from None
        for partial in folder.rglob(".*.partial"):  # what a kill has left
            partial.unlink()
        yield
    finally:
        os.close(descriptor)


def _serve(plan: DecodePlan) -> str:
    options = engine_options(plan, str(plan.output))
    words = ["vllm", "serve", plan.target]
    for name in ("speculative_config", "additional_config"):
        words += [f"--{name.replace('_', '-')}", json.dumps(options[name])]
    return shlex.join(words)
