"""The device's record of requests: one row for each slot, in tables that never move."""

import torch
from torch import Tensor, nn

from hpu_specdec.devices import Device
from hpu_specdec.ops.layout import pick

# Fills the outbox after a row's last token.
NO_TOKEN = -1


class SlotTables(nn.Module):
    """Lengths and last tokens advance here, so the host need not know what was accepted."""

    lengths: Tensor  # [slots] the position at which the next pass starts
    cached: Tensor  # [slots] tokens that came from the prefix cache
    last_tokens: Tensor  # [slots] the token at position `length`
    temperatures: Tensor  # [slots]
    seeds: Tensor  # [slots, 2]
    outbox: Tensor  # [slots, widest decode] the tokens of each request's latest step

    def __init__(self, slots: int, width: int, device: Device) -> None:
        super().__init__()
        self.register_buffer("lengths", device.zeros((slots,), torch.int32))
        self.register_buffer("cached", device.zeros((slots,), torch.int32))
        self.register_buffer("last_tokens", device.zeros((slots,), torch.int32))
        self.register_buffer("temperatures", device.zeros((slots,), torch.float32))
        self.register_buffer("seeds", device.zeros((slots, 2), torch.int32))
        self.register_buffer("outbox", device.zeros((slots, width), torch.int32))

    def reset(
        self,
        numbers: Tensor,  # [5] slot, length, cached tokens, the seed's low and high word
        temperature: Tensor,  # [1]
    ) -> None:
        """Give a slot to a request, leaving nothing of the one before."""
        slot = numbers[:1].long()
        given = {
            "lengths": numbers[1:2],
            "cached": numbers[2:3],
            "seeds": numbers[3:].unsqueeze(0),
            "temperatures": temperature,
        }
        for name, table in self.named_buffers():
            row = given[name] if name in given else table.new_zeros(1, *table.shape[1:])
            table.index_copy_(0, slot, row)

    def advance(
        self,
        rows: Tensor,  # [3, B] as in `Batch`
        computed: Tensor,  # [B] tokens whose KV now stands
        sampled: Tensor,  # [B, w] one for each of those and then leftovers, or only the last's
    ) -> None:
        """Move each row past what it computed, and post its new tokens for the host."""
        slots = rows[0].long()
        self.lengths.index_copy_(0, slots, self.lengths.index_select(0, slots) + computed)
        self.last_tokens.index_copy_(0, slots, pick(sampled, computed.clamp_max(sampled.shape[1])))

        steps = torch.arange(sampled.shape[1], dtype=torch.int32, device=sampled.device)
        posted = torch.where(steps < computed.unsqueeze(1), sampled, NO_TOKEN)
        missing = self.outbox.shape[1] - sampled.shape[1]
        self.outbox.index_copy_(0, slots, nn.functional.pad(posted, (0, missing), value=NO_TOKEN))


def seed_words(seed: int) -> tuple[int, int]:
    """Any integer's low 64 bits, as two that fit int32."""
    low, high = ((word + 2**31) % 2**32 - 2**31 for word in (seed, seed >> 32))
    return low, high
