"""The training loop, with checkpoints from which it goes on exactly where it was."""

import random
import time
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from hpu_specdec.drafters.eagle_head import EagleHead
from hpu_specdec.training.files import Sample, read_tensors, write_tensors
from hpu_specdec.training.muon import Muon
from hpu_specdec.training.objective import score
from hpu_specdec.training.plan import Plan

_BATCH_TOKENS = 2048
_WARM_UP = 0.02  # of the steps
_SAVE_SECONDS = 60.0


class Trainer:
    def __init__(self, plan: Plan, head: EagleHead, samples: Sequence[Sample]) -> None:
        self.plan = plan
        self.head = head
        self.batches = _batches(samples, plan.epochs, plan.seed)
        self.step = 0

        self._trained = {name: p for name, p in head.named_parameters() if p.requires_grad}
        matrices = [p for p in self._trained.values() if p.dim() == 2]
        vectors = [p for p in self._trained.values() if p.dim() != 2]
        self._optimisers = [
            Muon(matrices, plan.learning_rate),
            torch.optim.Adam(vectors, plan.learning_rate, betas=(0.9, 0.95)),
        ]
        self._path = plan.work / "trainer.safetensors"
        self._recipe = [len(samples), plan.epochs, plan.learning_rate, plan.draft_vocab_size]

    def run(self) -> None:
        self._restore()
        saved_at = time.monotonic()
        with tqdm(desc="Training", total=len(self.batches), initial=self.step, unit="step") as bar:
            while self.step < len(self.batches):
                bar.set_postfix(self.train_step(), refresh=False)
                bar.update()
                if time.monotonic() - saved_at > _SAVE_SECONDS:
                    self.save()
                    saved_at = time.monotonic()
        self.save()

    def train_step(self) -> dict[str, str]:
        batch = self.batches[self.step]
        tokens = sum(sample.answer_length for sample in batch)
        loss = right = rows = 0.0
        self.head.zero_grad()
        # One sample at a time needs no padding, and keeps its logits in the processor's cache.
        for sample in batch:
            result = score(self.head, sample)
            (result.loss / tokens).backward()
            loss += result.loss.item() / tokens
            right, rows = right + result.right[0].item(), rows + result.rows[0].item()
        torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0, error_if_nonfinite=True)

        progress = (self.step + 0.5) / len(self.batches)
        rate = self.plan.learning_rate * min(progress / _WARM_UP, 1 - progress)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
        self.step += 1
        return {"loss": f"{loss:.3f}", "first draft right": f"{right / rows:.0%}"}

    def save(self) -> None:
        tensors = {f"{name}/value": p.detach() for name, p in self._trained.items()}
        for name, parameter in self._trained.items():
            tensors |= {f"{name}/{key}": value for key, value in self._state(parameter).items()}
        write_tensors(self._path, tensors, step=self.step, recipe=self._recipe)

    def _restore(self) -> None:
        if not self._path.exists():
            return
        tensors, facts = read_tensors(self._path)
        if facts["recipe"] != self._recipe:
            tqdm.write("The samples or the training options have changed, so training starts anew.")
            return
        self.step = facts["step"]
        for label, tensor in tensors.items():
            name, key = label.split("/")
            if key == "value":
                self._trained[name].data.copy_(tensor)
            else:
                self._state(self._trained[name])[key] = tensor.clone()

    def _state(self, parameter: torch.Tensor) -> dict[str, Any]:
        muon, adam = self._optimisers
        return (muon if parameter.dim() == 2 else adam).state[parameter]


def _batches(samples: Sequence[Sample], epochs: int, seed: int) -> list[list[Sample]]:
    shuffler = random.Random(seed)
    batches: list[list[Sample]] = []
    for _ in range(epochs):
        tokens = _BATCH_TOKENS
        for sample in shuffler.sample(samples, len(samples)):
            if tokens >= _BATCH_TOKENS:
                batches.append([])
                tokens = 0
            batches[-1].append(sample)
            tokens += sample.answer_length
    return batches


@torch.no_grad()
def accuracy(head: EagleHead, samples: Sequence[Sample], steps: int) -> list[float]:
    """How often each draft is right, given the right tokens before it."""
    scores = [score(head, sample, steps) for sample in samples]
    right = torch.stack([result.right for result in scores]).sum(0)
    rows = torch.stack([result.rows for result in scores]).sum(0)
    return (right / rows.clamp_min(1)).tolist()
