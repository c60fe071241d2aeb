"""Checks at start-up of what we take on trust from a device, and whose failure would be silent."""

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from hpu_specdec.devices import Device
from hpu_specdec.ops.sample.noise import uniform

_SEEDS = [[0, 0], [2**31 - 1, -(2**31)], [-1, 123456789]]
_POSITIONS = [0, 4095, 131071]
_TOKENS = [0, 1, 50000, 151935]
_KNOWN_NOISE = [
    [1556355, 15464693, 6833439, 10661330],
    [3211281, 12879274, 10103518, 312554],
    [5965403, 7063524, 11899629, 4223629],
]


def check_all_reduce(device: Device) -> None:
    """A broken link should show now, and not as garbage in a captured graph."""
    ranks = get_tp_group()
    total = device.read(ranks.all_reduce(device.upload(torch.ones(1))))().item()
    if total != ranks.world_size:
        raise RuntimeError(f"{ranks.world_size} ranks each added 1, and got {total}.")


def check_noise(device: Device) -> None:
    """Intel does not say whether int32 wraps around or saturates, and the hash needs it to wrap."""
    inputs = (torch.tensor(values, dtype=torch.int32) for values in (_SEEDS, _POSITIONS, _TOKENS))
    found = device.read(device.graphs.wrap("sampler", _noise_bits)(*map(device.upload, inputs)))()
    # A device may round the last bit of the conversion to float32 differently.
    if (found - torch.tensor(_KNOWN_NOISE)).abs().max() > 1:
        raise RuntimeError(
            "The sampler's noise is wrong on this device, so sampled text would be biased. The "
            "likely cause is int32 arithmetic that does not wrap around on overflow. Please "
            "report this with the output of `hpu-specdec doctor`."
        )


def _noise_bits(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:  # as in `uniform`
    return (uniform(seeds, positions, tokens) * 2**24).int()
