"""Training on the pool's samples, and publishing each head that is no worse than the last."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from hpu_specdec.devices import Device
from hpu_specdec.online.spool import waiting
from hpu_specdec.online.tensorfiles import read_tensors, write_tensors
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data.answers import read_progress
from hpu_specdec.training.data.pool import Pool, PoolState
from hpu_specdec.training.data.samples import Sample, micro_batches
from hpu_specdec.training.folder import VERSION, check_server
from hpu_specdec.training.metrics import Metrics
from hpu_specdec.training.optimiser import Optimiser
from hpu_specdec.training.recipes.base import TrainableHead

_WARM_UP_STEPS = 3
_IDLE_SECONDS, _SAVE_SECONDS = 0.2, 60.0
_BACKLOG = 64  # batches of new samples; beyond that they wait in the spool, which has a cap
_AVERAGED_STEPS = 12  # at most. The average of a head's latest weights is better than the last.
_COUNTERS = ("step", "synced_step", "trained_tokens", "seconds")


class Trainer:
    engine_finished: Callable[[], bool] | None = None  # Set while the run's own engine runs.

    def __init__(self, config: TrainConfig, model: TrainableHead, device: Device) -> None:
        most = model.num_drafts if config.with_decode and config.method == "dspark" else math.inf
        if config.num_speculative_tokens > most:
            raise ValueError(
                f"A run cannot judge num_speculative_tokens above {most} with this head."
            )
        self._published = model.tensors() if config.with_decode else None
        self.config, self.model, self.device = config, model.to(device.torch_device), device
        self.parameters = {n: p for n, p in model.head.named_parameters() if p.requires_grad}
        self._optimiser = Optimiser(dict(self.parameters))
        self._average = {name: p.detach().clone() for name, p in self.parameters.items()}
        self.step = self.synced_step = self.trained_tokens = 0
        self.seconds, self._recipe = 0.0, config.recipe(len(waiting(config.pool)))
        state = self._restore() if config.checkpoint.exists() else PoolState()
        self.pool = Pool(config.pool, config.pool_mb << 20, model, state)
        self.metrics = Metrics(config.output, self.step)
        self._began, self._served = time.monotonic() - self.seconds, "?"

    def run(self) -> None:
        config, saved_at = self.config, time.monotonic()
        print(f"Training's total is the answer tokens times epochs ({config.epochs}).", flush=True)
        with tqdm(initial=self.trained_tokens, unit="token") as bar:
            for batch, rate in self._batches(bar):
                bar.set_description("Training")
                loss, accuracy = self.train_step(batch, rate)
                self._log(loss=round(loss, 4), accuracy=[round(rate, 4) for rate in accuracy])
                bar.set_postfix(loss=f"{loss:.2f}", served=self._served, refresh=False)
                bar.update(self.trained_tokens - bar.n)
                if self.step - self.synced_step >= config.sync_steps:
                    self._sync(bar)
                if time.monotonic() - saved_at > _SAVE_SECONDS:
                    self.save()
                    saved_at = time.monotonic()
            # An offline run that had finished writes its head again.
            if self.step > (self.synced_step if config.with_decode else 0):
                self._sync(bar)

    def _batches(self, bar: tqdm) -> Iterator[tuple[list[Sample], float]]:
        """Yield each step's samples and learning rate.

        Stop when time is up, or when no more samples will come and all have had their epochs.
        """
        config, pool, state = self.config, self.pool, self.pool.state
        deadline = time.monotonic() + 60 * (config.minutes or math.inf)
        while time.monotonic() < deadline:
            room = config.batch_tokens * _BACKLOG - pool.unseen_tokens()
            if config.spool:
                check_server(config)  # It may start late, or again with another head.
                missing = (config.goal or math.inf) - state.tokens
                room, last = int(min(room, missing)), missing <= 0
            else:  # This is asked first, so that no sample can come after the last collection.
                last = self.engine_finished is None or self.engine_finished()
            behind = pool.collect(config.inbox, room)
            pool.shrink()
            last &= bool(config.spool) or not behind

            owed = config.epochs * state.tokens - self.trained_tokens
            if last and owed <= 0:
                break
            if not (last or behind) and (ready := min(owed, state.tokens)) < config.batch_tokens:
                phase = f"Collecting a batch, {max(ready, 0):,} of {config.batch_tokens:,} tokens"
                bar.set_description(phase if state.samples else "Waiting for the first answer")
                time.sleep(_IDLE_SECONDS)
                continue
            total = bar.total = config.epochs * (state.tokens if last else config.goal or 0)
            batch = pool.draw(config.batch_tokens, random.Random(self._seed()))
            if self.step == 0 and config.draft is None:
                inputs = torch.cat([s.aux_hidden_states[s.prompt_length :] for s in batch])
                outputs = torch.cat([s.hidden_states[s.prompt_length :] for s in batch])
                self.model.calibrate(inputs.float(), outputs.float())
            self.model.choose_vocabulary(pool.counts)
            left = max(1 - self.trained_tokens / total, 0.01) if total else 1
            yield batch, config.peak_rate * min((self.step + 1) / _WARM_UP_STEPS, left)

    def _seed(self) -> str:
        return f"{self.config.seed}/{self.step}"

    def train_step(self, batch: Sequence[Sample], rate: float) -> tuple[float, list[float]]:
        """Return the loss, and the accuracy of each draft where those before it were right."""
        device, tokens = self.device, sum(sample.answer_length for sample in batch)
        scale, sums = device.upload(1 / torch.tensor(float(tokens))), []
        self.model.zero_grad()
        # One sample at a time needs little padding, and keeps its logits in the processor's cache.
        for loss, right, tried in self.model.losses(batch, device, self._seed()):
            (loss := loss * scale).backward()
            sums.append(torch.cat([loss.detach().view(1), right, tried]))
            device.launch()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), 1.0)
        if not device.read(norm)().isfinite():
            raise ValueError("Training has diverged; lower the learning rate.")
        self._optimiser.step(rate)
        weight = torch.tensor(1 / min(1 + self.step // 8, _AVERAGED_STEPS))
        for name, parameter in self.parameters.items():
            self._average[name].lerp_(parameter.detach(), weight.to(parameter.device))
        device.launch()
        self.step += 1
        self.trained_tokens += tokens

        totals = torch.stack([device.read(part)() for part in sums]).sum(0)
        right, tried = totals[1:].chunk(2)
        return totals[0].item(), (right / tried.clamp_min(1)).tolist()

    def _sync(self, bar: tqdm) -> None:
        """Publish the averaged weights, unless they do worse than the last on held-back samples."""
        config, pool, model = self.config, self.pool, self.model
        bar.set_description("Judging the new head")
        line: dict[str, Any] = {"answer_tokens": pool.state.tokens}
        if self.engine_finished is not None:
            line |= read_progress(config).get("figures", {})
        if pool.verifies:
            served = 1 + pool.accepted / pool.verifies
            line["served_acceptance_length"], self._served = round(served, 4), f"{served:.2f}"
        pool.verifies = pool.accepted = 0
        with model.restoring():
            for name, parameter in self.parameters.items():
                parameter.data.copy_(self._average[name])
            candidate = model.tensors()

        publish = self._published is None  # Offline there is no head to beat.
        if pool.state.held_back:
            length, accuracy = self._evaluate(candidate)
            line["held_back_acceptance_length"] = round(length, 4)
            line["held_back_accuracy"] = [round(rate, 4) for rate in accuracy]
            if self._published is None:
                rates = ", ".join(f"{rate:.0%}" for rate in accuracy)
                bar.write(f"Held back, drafts 1 to {len(accuracy)} have the accuracy {rates}.")
            else:
                incumbent = self._evaluate(self._published)[0]
                line["incumbent_acceptance_length"] = round(incumbent, 4)
                if publish := length >= incumbent:
                    self._published = candidate
        if publish:
            model.export(candidate, config.output)
        if not config.with_decode:
            model.export_config(config.output)
        self.synced_step = self.step
        self._log(published=publish, **line)
        self.save()
        self.metrics.plot()

    def _evaluate(self, tensors: dict[str, Tensor]) -> tuple[float, list[float]]:
        config, model = self.config, self.model
        drafts = config.num_speculative_tokens if config.with_decode else model.num_drafts
        with model.restoring():
            model.load(tensors)
            return evaluate(model, self.pool.held_back(), drafts, self.device)

    def _log(self, **stats: Any) -> None:
        self.seconds = round(time.monotonic() - self._began, 1)
        self.metrics.add(step=self.step, seconds=self.seconds, tokens=self.trained_tokens, **stats)

    def save(self) -> None:
        """Write a checkpoint, in full precision, from which training goes on exactly."""
        model = self.model
        tensors = {f"average/{name}": value.cpu() for name, value in self._average.items()}
        tensors["vocabulary"] = model.vocabulary()[0].cpu().bincount(minlength=model.target_vocab)
        for name, parameter in model.head.named_parameters():
            if name in self.parameters or name.startswith(model.calibrated):
                own = {"value": parameter.detach(), **self._optimiser.state[name]}
                tensors |= {f"{name}/{key}": tensor.cpu() for key, tensor in own.items()}
        facts = {name: getattr(self, name) for name in _COUNTERS}
        facts |= {"version": VERSION, "pool": asdict(self.pool.state), "recipe": self._recipe}
        write_tensors(self.config.checkpoint, tensors, **facts)

    def _restore(self) -> PoolState:
        tensors, facts = read_tensors(self.config.checkpoint, VERSION)
        if facts["recipe"] != self._recipe:
            print("The samples or the training options have changed, so training starts anew.")
            return PoolState()
        # A checkpoint that was converted from format 1 lacks the vocabulary or the averages.
        if (vocabulary := tensors.pop("vocabulary", None)) is not None:
            self.model.choose_vocabulary(vocabulary)
        for name, average in self._average.items():
            average.copy_(tensors.pop(f"average/{name}", tensors[f"{name}/value"]))
        for label, tensor in tensors.items():
            name, key = label.split("/")
            parameter = self.model.head.get_parameter(name)
            if key == "value":
                parameter.data.copy_(tensor)
            else:
                self._optimiser.state[name][key] = tensor.to(parameter.device, copy=True)
        for name in _COUNTERS:
            setattr(self, name, facts[name])
        return PoolState(**facts["pool"])


@torch.no_grad()
def evaluate(
    model: TrainableHead, samples: Sequence[Sample], drafts: int, device: Device
) -> tuple[float, list[float]]:
    """The acceptance length that greedy serving would have, and the accuracy of each draft."""
    found = [device.read(model.hits(x, drafts))() for x in micro_batches(samples, device)]
    hits = torch.cat(found, 1)
    hits = hits[:, hits[0] >= 0]
    right = (hits > 0).cumprod(0)
    tried = torch.cat([torch.ones_like(right[:1]), right[:-1]]) * (hits >= 0)
    lengths, row, steps = (1 + right.sum(0)).tolist(), 0, 0
    while row < len(lengths):  # A step starts where the one before it left off.
        row, steps = row + lengths[row], steps + 1
    return row / steps, (right.sum(1) / tried.sum(1).clamp_min(1)).tolist()
