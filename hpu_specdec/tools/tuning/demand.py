"""The passes that traffic asks for, and what they cost when they are padded to some buckets."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from hpu_specdec.config.limits import GAUDI, cdiv
from hpu_specdec.tools.tuning.args import TuningArgs

# A bucket has a size and KV blocks. The size is a prefill's tokens, or a decode's requests.
Bucket = tuple[int, int]

# Cost is counted in tokens through the target, at the proportions of Llama-3.1-8B on a Gaudi 2.
_READING_CONTEXT = 1 / 700  # reading one cached token's keys and values
_SCORING_CONTEXT = 1 / GAUDI.keys_per_token  # scoring a query against them; the larger one counts
_DRAFT = 0.05  # a token through the drafter


class Totals(NamedTuple):
    cost: float
    tokens: float
    blocks: float


@dataclass
class Demand:
    """One kind of pass: how often each size occurs with each number of blocks, at each width.

    A server has every decode bucket at every width, so one set of buckets must suit them all.
    """

    args: TuningArgs
    name: Literal["prefill", "decode"]
    unit: str  # of a size
    counts: np.ndarray  # [W, largest size + 1, most blocks + 1] A prefill has W = 1.
    tokens: int = 0  # in all those passes, without padding

    @property
    def decoding(self) -> bool:
        return self.name == "decode"

    @property
    def top(self) -> Bucket:
        """The bucket that holds any pass."""
        return self.counts.shape[1] - 1, self.counts.shape[2] - 1

    @property
    def graphs(self) -> int:
        return sum(map(self.args.decode_graphs, self.args.widths)) if self.decoding else 1

    def price(self, sizes: Any, blocks: Any) -> np.ndarray:  # [W, ...]
        """The cost of a pass of that shape, at each width. It takes arrays too."""
        args = self.args
        if self.decoding:
            return np.array([self._decode_price(sizes, blocks, width) for width in args.widths])
        if args.for_vllm_gaudi:  # Its buckets count only the blocks before the chunk.
            blocks = blocks + cdiv(sizes, args.block_size)
        per_context = np.maximum(_READING_CONTEXT, sizes * _SCORING_CONTEXT)
        return np.array([sizes + blocks * args.block_size * per_context])

    def _decode_price(self, rows: Any, blocks: Any, width: int) -> Any:
        tokens, depth = rows * width, min(width - 1, self.args.drafts)
        per_context = max(_READING_CONTEXT, width * _SCORING_CONTEXT) * (1 + depth * _DRAFT)
        return tokens + rows * (width - 1) * _DRAFT + blocks * self.args.block_size * per_context

    @cached_property
    def up_to_size(self) -> np.ndarray:
        """This is `counts`, with the passes of all smaller sizes added."""
        return self.counts.cumsum(1)

    @cached_property
    def _cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # [n], [n], [W, n]
        """The sizes and the blocks that occur together, and their passes."""
        sizes, blocks = np.nonzero(self.counts.any(0))
        return sizes, blocks, self.counts[:, sizes, blocks]

    @cached_property
    def unpadded(self) -> Totals:
        sizes, blocks, passes = self._cells
        cost = float((passes * self.price(sizes, blocks)).sum())
        return Totals(cost, self.tokens, float((passes * blocks).sum()))

    def padded(self, buckets: Iterable[Bucket]) -> Totals:
        """Each pass takes the first bucket in order that holds it, as in the runner."""
        sizes, blocks = np.array(sorted(buckets)).T
        taken = np.zeros_like(self.counts[:, 0])
        passes = np.zeros((len(taken), len(sizes)), np.int64)  # [W, buckets]
        for index, (size, end) in enumerate(zip(sizes, blocks + 1, strict=True)):
            within = self.up_to_size[:, size, :end]
            passes[:, index] = (within - taken[:, :end]).sum(1)
            taken[:, :end] = within
        assert (taken == self.up_to_size[:, -1]).all(), "the buckets hold every pass"
        room = [sizes * width for width in self.args.widths] if self.decoding else sizes
        each = self.price(sizes, blocks), room, blocks
        return Totals(*(float((passes * amounts).sum()) for amounts in each))


def no_demand(args: TuningArgs) -> tuple[Demand, Demand]:
    """Return an empty demand for prefill, and one for decode."""
    tokens, _, rows, blocks = args.pass_limits
    if (cells := max(tokens * args.request_blocks, rows * blocks)) > 2**24:
        raise ValueError(f"These sizes allow {cells:,} shapes of pass, and the limit is {2**24:,}.")
    prefill = np.zeros((1, tokens + 1, args.request_blocks + 1), np.int64)
    decode = np.zeros((len(args.widths), rows + 1, blocks + 1), np.int64)
    demands = Demand(args, "prefill", "tokens", prefill), Demand(args, "decode", "requests", decode)
    if args.max_graphs < (least := sum(demand.graphs for demand in demands)):
        raise ValueError(f"--max-graphs must be at least {least}, to cover every pass.")
    return demands


def waste(demands: Iterable[Demand], buckets: Iterable[list[Bucket]]) -> Totals:
    """Return the share of the padded cost, tokens and blocks that is padding."""
    real, padded = np.zeros(3), np.zeros(3)
    for demand, own in zip(demands, buckets, strict=True):
        real += demand.unpadded
        padded += demand.padded(own)
    return Totals(*(1 - real / np.maximum(padded, 1e-9)).tolist())
