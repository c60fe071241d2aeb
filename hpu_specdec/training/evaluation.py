"""Measuring a head on samples that it was not trained on."""

from collections.abc import Sequence

import torch

from hpu_specdec.devices import Device
from hpu_specdec.training.head import TrainableHead
from hpu_specdec.training.samples import Sample, micro_batches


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
    num_committed, row, steps = (1 + right.sum(0)).tolist(), 0, 0
    while row < len(num_committed):  # A step starts where the one before it left off.
        row, steps = row + num_committed[row], steps + 1
    return row / steps, (right.sum(1) / tried.sum(1).clamp_min(1)).tolist()
