"""The static shapes that passes are padded to."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from vllm.utils.math_utils import cdiv

from hpu_specdec.devices import Limits

# Attention over fewer tokens than this costs too little to be worth another graph.
_MIN_CONTEXT = 128


class Shape(NamedTuple):
    rows: int  # B
    width: int  # W
    blocks: int  # N, over all the rows


class Buckets:
    """One kind of pass's shapes, and the choice among them."""

    def __init__(self, shapes: Iterable[Shape]) -> None:
        self.shapes = sorted(set(shapes))
        self.fit = cache(self._fit)

    def _fit(self, rows: int, width: int, blocks: int) -> Shape | None:
        """The smallest shape that holds a pass, if any does."""
        for shape in self.shapes:
            if shape.rows >= rows and shape.width >= width and shape.blocks >= blocks:
                return shape
        return None

    @property
    def largest(self) -> Shape:
        return self.shapes[-1]


def ladder(low: int, high: int, fine: bool) -> list[int]:
    """Powers of two from `low`, if `fine` with the midpoints between them, ending on `high`."""
    rungs = {1 << power for power in range(high.bit_length())}
    if fine:
        rungs |= {rung * 3 // 2 for rung in rungs}
    return [*sorted(rung for rung in rungs if low <= rung < high), high]


def prefill_buckets(limits: Limits, max_tokens: int, max_len: int, block_size: int) -> Buckets:
    """One request to a pass. A chunk longer than the widest shape takes several."""
    widest = min(limits.max_prefill_tokens, max_tokens, max_len)
    shapes, fewest = [], 1
    for width in ladder(limits.min_prefill_tokens, widest, limits.fine_buckets):
        least = cdiv(max(fewest, _MIN_CONTEXT), block_size)
        # Beside a prefill's matrix products, padded context costs little.
        shapes += [Shape(1, width, n) for n in ladder(least, cdiv(max_len, block_size), False)]
        fewest = width + 1
    return Buckets(shapes)


def decode_buckets(
    limits: Limits, max_rows: int, width: int, max_len: int, block_size: int
) -> Buckets:
    """Many requests to a pass, each of `width` tokens."""
    per_request = cdiv(max_len, block_size)
    # Shared prefixes are listed once for each row, so the size of the cache bounds nothing.
    most = max(per_request, limits.max_decode_context // block_size)
    shapes, fewest = [], 1
    for rows in ladder(1, min(limits.max_decode_rows, max_rows), limits.fine_buckets):
        least = max(fewest, cdiv(_MIN_CONTEXT, block_size))
        sizes = ladder(least, min(rows * per_request, most), limits.fine_buckets)
        shapes += [Shape(rows, width, n) for n in sizes]
        fewest = rows + 1
    return Buckets(shapes)
