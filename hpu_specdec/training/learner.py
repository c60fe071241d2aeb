"""A head and its optimiser on a device: a step of training, and a measure of what it can do."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_specdec.devices import Device
from hpu_specdec.training.files import Sample
from hpu_specdec.training.head import Student
from hpu_specdec.training.lessons import Lesson, lessons
from hpu_specdec.training.objective import hits, score
from hpu_specdec.training.optimiser import Optimiser


class Progress(NamedTuple):
    loss: float
    accuracy: list[float]  # of each draft, where those before it were right


class Ability(NamedTuple):
    acceptance_length: float  # as greedy serving would find it
    accuracy: list[float]


class Learner:
    def __init__(self, student: Student, device: Device) -> None:
        self.student = student.to(device.torch_device)
        self._device = device
        self.trained = {n: p for n, p in student.head.named_parameters() if p.requires_grad}
        self._optimiser = Optimiser(dict(self.trained))

    def step(self, samples: Sequence[Sample], rate: float) -> Progress:
        tokens = torch.tensor(float(sum(sample.answer_length for sample in samples)))
        share, sums = self._device.upload(1 / tokens), []
        self.student.zero_grad()
        # One at a time needs little padding, and keeps its logits in the processor's cache.
        for lesson in self._lessons(samples):
            result = score(self.student, lesson)
            (loss := result.loss * share).backward()
            sums.append(torch.cat([loss.detach().view(1), result.right, result.tried]))
            self._device.launch()
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), 1.0)
        if not self._device.read(norm)().isfinite():
            raise ValueError("Training has diverged; lower the learning rate.")
        self._optimiser.step(rate)
        self._device.launch()

        totals = torch.stack([self._device.read(part)() for part in sums]).sum(0)
        right, tried = totals[1:].chunk(2)
        return Progress(totals[0].item(), (right / tried.clamp_min(1)).tolist())

    def ability(self, samples: Sequence[Sample], drafts: int) -> Ability:
        reads = (self._device.read(hits(self.student, x, drafts)) for x in self._lessons(samples))
        found = torch.cat([read() for read in reads], 1)
        found = found[:, found[0] >= 0]
        right = (found > 0).cumprod(0)
        tried = torch.cat([torch.ones_like(right[:1]), right[:-1]]) * (found >= 0)

        bursts, row, steps = (1 + right.sum(0)).tolist(), 0, 0
        while row < len(bursts):  # A step starts where the one before it left off.
            row, steps = row + bursts[row], steps + 1
        return Ability(row / steps, (right.sum(1) / tried.sum(1).clamp_min(1)).tolist())

    def _lessons(self, samples: Sequence[Sample]) -> Iterator[Lesson]:
        for sample in samples:
            for lesson in lessons(sample, self._device.limits.min_prefill_tokens):
                yield Lesson(*map(self._device.upload, lesson))

    def state(self) -> dict[str, Tensor]:
        """The weights that training sets, in full precision, and the optimiser's state."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.student.head.named_parameters():
            if name in self.trained or name.startswith("fc_norm."):
                own = {"value": parameter.detach(), **self._optimiser.state[name]}
                tensors |= {f"{name}/{key}": tensor.cpu() for key, tensor in own.items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for label, tensor in tensors.items():
            name, key = label.split("/")
            parameter = self.student.head.get_parameter(name)
            if key == "value":
                parameter.data.copy_(tensor)
            else:
                self._optimiser.state[name][key] = tensor.to(parameter.device, copy=True)
