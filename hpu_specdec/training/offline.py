"""`hpu-specdec train`: generate all the answers, end the engine, and then train on them."""

import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from tqdm import tqdm
from vllm import EngineArgs

from hpu_specdec.devices import Device, device_class
from hpu_specdec.online.spool import read_captured, request_id_of, waiting
from hpu_specdec.online.tensorfiles import read_tensors, write_tensors
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.engine_args import engine_args
from hpu_specdec.training.evaluation import evaluate
from hpu_specdec.training.feeder import Workload, feeding
from hpu_specdec.training.head import TrainableHead
from hpu_specdec.training.methods import head_class
from hpu_specdec.training.needs import announce_needs
from hpu_specdec.training.prompts import Conversation, digest
from hpu_specdec.training.samples import Sample, answer_tokens
from hpu_specdec.training.target import open_target, vocabulary_weights
from hpu_specdec.training.trainer import Trainer

_HELD_BACK = 50  # One sample in this many is kept for measuring.
_WARM_UP = 0.02  # of the steps
_SHARD = 64  # samples in a file. A process can map only so many files at once.
_TENSORS = ("tokens", "features", "final")  # A shard's names for the tensors of a `Sample`.
# These engine arguments change the answers, so a run that goes on must repeat them.
_ANSWER_ARGS = ("revision", "tokenizer", "hf_overrides", "quantization", "max_model_len")


def train_offline(config: TrainConfig, prompts: list[Conversation] | None) -> None:
    head_class(config.method).check_settings(config)
    _generate(config, prompts)
    # The first token of an answer comes from the target, so a draft needs a second.
    samples = [sample for sample in read_shards(config.work).values() if sample.answer_length > 1]
    if not samples:
        raise ValueError(f"{config.target} gave no answer longer than one token to learn from.")
    held_back = samples[_HELD_BACK - 1 :: _HELD_BACK]
    del samples[_HELD_BACK - 1 :: _HELD_BACK]

    weights, metadata = read_tensors(config.work / "target.safetensors")
    torch.manual_seed(config.seed)
    model = head_class(config.method).from_scratch(config, metadata["config"], weights)
    answers = torch.cat([sample.tokens[sample.prompt_length :] for sample in samples])
    model.choose_vocabulary(answers.bincount(minlength=model.target_vocab))
    model.calibrate(samples[:32])
    device = device_class()()
    OfflineTrainer(config, model, device, samples).run()
    model.save_pretrained(config.output)

    learnt = f"{len(answers):,} tokens in {len(samples):,} answers"
    print(f"Trained on {learnt}, and wrote {config.output}.")
    if held_back:
        accuracy = evaluate(model, held_back, model.num_drafts, device)[1]
        drafts, rates = f"drafts 1 to {len(accuracy)}", ", ".join(f"{x:.0%}" for x in accuracy)
        print(f"On {len(held_back)} held-back answers, {drafts} have the accuracy {rates}.")


class OfflineTrainer(Trainer):
    """Takes every sample once in each epoch, in an order that the seed decides."""

    def __init__(
        self, config: TrainConfig, model: TrainableHead, device: Device, samples: list[Sample]
    ) -> None:
        super().__init__(config, model, device)
        self._recipe = [len(samples), config.epochs, config.learning_rate, config.draft_vocab_size]
        self._recipe += [getattr(config, name) for name in model.own_settings]
        self._batches: list[list[Sample]] = []
        shuffler = random.Random(config.seed)
        for _ in range(config.epochs):
            room = 0
            for sample in shuffler.sample(samples, len(samples)):
                if room <= 0:
                    self._batches.append([])
                    room = config.batch_tokens
                self._batches[-1].append(sample)
                room -= sample.answer_length
        self.total_tokens = config.epochs * answer_tokens(samples)
        if config.checkpoint.exists():
            self._restore()

    def batches(self) -> Iterator[tuple[list[Sample], float]]:
        assert self.config.learning_rate is not None
        for batch in self._batches[self.step :]:
            done = (self.step + 0.5) / len(self._batches)
            yield batch, self.config.learning_rate * min(done / _WARM_UP, 1 - done)
        self.save()

    def save(self) -> None:
        tensors = self.state_dict()
        write_tensors(self.config.checkpoint, tensors, step=self.step, recipe=self._recipe)

    def _restore(self) -> None:
        tensors, metadata = read_tensors(self.config.checkpoint)
        if metadata["recipe"] != self._recipe:
            print("The samples or the training options have changed, so training starts anew.")
            return
        self.step = metadata["step"]
        self.trained_tokens = sum(map(answer_tokens, self._batches[: self.step]))
        for name, scales in self.model.head.named_parameters():
            if name.startswith("fc_norm."):  # Not every checkpoint of format 1 has them.
                scales.fill_(1)
        self.load_state_dict(tensors)


def _generate(config: TrainConfig, prompts: list[Conversation] | None) -> None:
    """Add answers until they have enough tokens, or the user's prompts run out."""
    _move_to_shards(config, everything=True)
    samples, path = read_shards(config.work), config.work / "target.safetensors"
    origin = {"TARGET": config.target, "--prompts": prompts and digest(prompts)}
    for name in ("max_answer_tokens", "temperature", "dtype", "seed", *_ANSWER_ARGS):
        origin[f"--{name.replace('_', '-')}"] = (dict(config) | config.engine).get(name)
    before = read_tensors(path)[1]["origin"] if samples else origin
    for option in (option for option in origin if before.get(option) != origin[option]):
        raise ValueError(
            f"The run in {config.output} was started with another {option} "
            f"({before.get(option)}, not {origin[option]}); repeat it or use another --output."
        )
    have = answer_tokens(samples.values())
    if (missing := (config.goal or 0) - have) <= 0 or (prompts and len(samples) == len(prompts)):
        return

    if not prompts:  # Every answer that is begun is finished, so a short run begins only a few.
        concurrency = min(config.concurrency, 8 + missing // (2 * config.max_answer_tokens))
        config = config.model_copy(update={"concurrency": concurrency})
    target = open_target(config, prompts)
    args = engine_args(config, target, draft=None)
    EngineArgs(**args).create_engine_config()  # A refusal shows here, and not in the engine's log.
    # With these, training can go on without the target's files.
    weights = {name: w.to(target.dtype) for name, w in vocabulary_weights(config, target).items()}
    weights["head"] = weights["head"].clone()  # Safetensors refuses tensors that share memory.
    hf_config = target.hf_text_config.to_dict()
    announce_needs(
        config, target, head_class(config.method).from_scratch(config, hf_config, weights)
    )
    config.work.mkdir(0o700, exist_ok=True)
    write_tensors(path, weights, config=hf_config, origin=origin)
    with (
        feeding(config, args, Workload(prompts, set(samples), missing)) as finished,
        tqdm(desc="Starting the engine", total=config.goal, initial=have, unit="token") as bar,
    ):
        while not finished():
            if bar.n > have or waiting(config.inbox):
                bar.set_description("Answering")
            bar.update(_move_to_shards(config, everything=False))
            time.sleep(0.5)
        bar.update(_move_to_shards(config, everything=True))


def _move_to_shards(config: TrainConfig, everything: bool) -> int:
    """Move samples out of the spool, in full shards or all of them. Count their answer tokens."""
    moved = 0
    while len(paths := waiting(config.inbox)[:_SHARD]) >= (1 if everything else _SHARD):
        samples = {int(request_id_of(p)): Sample.from_spool(read_captured(p)) for p in paths}
        tensors = {
            f"{number}.{name}": tensor
            for number, sample in samples.items()
            for name, tensor in zip(_TENSORS, sample[1:], strict=True)
        }
        lengths = {number: sample.prompt_length for number, sample in samples.items()}
        shard = config.work / f"samples-{next(iter(samples)):08}.safetensors"
        write_tensors(shard, tensors, prompt_lengths=lengths)
        for path in paths:
            path.unlink()
        moved += answer_tokens(samples.values())
    return moved


def read_shards(work: Path) -> dict[int, Sample]:
    """The samples in the order of their prompts' numbers. After a kill, two files may hold one."""
    samples = {}
    for tensors, metadata in map(read_tensors, sorted(work.glob("samples-*.safetensors"))):
        for number, length in metadata["prompt_lengths"].items():
            samples[int(number)] = Sample(length, *(tensors[f"{number}.{n}"] for n in _TENSORS))
    return dict(sorted(samples.items()))
