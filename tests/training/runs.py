"""Running the trainer in the test's own process, which has imported vLLM already."""

import gc
import json
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from vllm import LLM, EngineArgs

from hpu_specdec.cli import main
from hpu_specdec.online.spool import RecordedRequest, Spool, waiting
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data import answers
from hpu_specdec.training.data.samples import Sample, read_sample
from hpu_specdec.training.folder import resume
from hpu_specdec.training.metrics import Metrics
from hpu_specdec.training.run import open_head
from tests.support.checkpoints.reference import load_target, run_target
from tests.support.devices import DEVICE
from tests.support.engine import prompt

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="has nothing to do with the device")


@pytest.fixture(autouse=True, scope="module")
def no_plots():
    """A plot takes longer than the steps that it shows. A module imports this to go without."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Metrics, "plot", lambda _: None)
        yield


def run_engines_in_process(patch):
    """Returns a list, to which the arguments of each engine are added."""

    @contextmanager
    def running_engine(config, engine_args, workload):
        started.append(engine_args)
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(gc, "collect", lambda *_: 0)  # vLLM would spend seconds on it.
            llm = LLM(**engine_args)
            try:
                answers.answer_prompts(config, llm, workload)
            finally:
                llm.llm_engine.engine_core.shutdown()
        yield lambda: True

    started = []
    patch.setenv("VLLM_SKIP_WARMUP", "true")
    patch.setattr(answers, "_CHECK_SECONDS", 600)  # Progress is then saved only at the end.
    patch.setattr(answers, "running_engine", running_engine)
    return started


def interrupt_after(monkeypatch, owner, name, calls):
    original, made = getattr(owner, name), []

    def interrupted(*args):
        if len(made) == calls:
            raise KeyboardInterrupt
        made.append(args)
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)
    return made


@cache
def greedy_text(target, lengths, answer=24):
    model, prompts = load_target(str(target)), torch.tensor([prompt(8, n) for n in range(lengths)])
    return model.generate(prompts, max_new_tokens=answer, do_sample=False, eos_token_id=None)


def sample_of(target, tokens, prompt_length, aux_layer_ids):
    aux_hidden_states, final = (
        run_target(target, tokens[None, :-1], own)[0][0] for own in (aux_layer_ids, ())
    )
    return Sample(prompt_length, tokens, aux_hidden_states, final)


def start(target, output, **settings):
    """Begin a run with decode, as far as its first head."""
    config = TrainConfig(target=str(target), output=output, with_decode=True, **settings)
    return open_head(resume(config, None), EngineArgs(str(target)).create_model_config())


def fill(spool, target, texts, aux_layer_ids=(2, 4, 5, 8), source=None):
    writer = Spool(spool, 2**30, source or {})
    padded = torch.nn.utils.rnn.pad_sequence(list(texts), batch_first=True)
    states = [run_target(target, padded, own)[0].bfloat16() for own in (aux_layer_ids, ())]
    for tokens, *own in zip(texts, *states, strict=True):
        mask = torch.arange(len(tokens) - 1) >= 8
        own = [each[: len(mask)].clone() for each in own]
        writer.write(RecordedRequest(tokens.int(), mask, *own, list(aux_layer_ids), 10, 5))
    return spool


def follow(target, folder, tokens, *options, **settings):
    settings = {"batch_tokens": 96, "sync_steps": 5, "draft_vocab_size": 90, "epochs": 2} | settings
    (folder / "run.json").write_text(json.dumps(settings))
    arguments = ["--with-decode", "--config", folder / "run.json", "--tokens", tokens, *options]
    arguments += ["--spool", folder / "spool", "--output", folder / "out"]
    return main(["train", str(target), *map(str, arguments)])


def lines(folder, key="step"):
    everything = map(json.loads, (folder / "out" / "metrics.jsonl").read_text().splitlines())
    return [line for line in everything if key in line]


def pool_of(folder):
    """An offline run's samples, by the numbers of their prompts."""
    return {int(path.stem): read_sample(path) for path in waiting(folder / "work" / "pool")}
