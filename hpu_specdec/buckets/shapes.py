"""The static shapes that passes are padded to."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from hpu_specdec.buckets.ladders import MAX_SHAPES, Ranges
from hpu_specdec.config.limits import Limits, cdiv


class Shape(NamedTuple):
    rows: int  # B
    width: int  # W
    blocks: int  # N, over all the rows


class Buckets:
    """One kind of pass's shapes, and the choice among them."""

    def __init__(self, shapes: Iterable[Shape]) -> None:
        self.shapes = sorted(set(shapes))
        if len(self.shapes) > MAX_SHAPES:
            raise ValueError(
                f"The buckets have {len(self.shapes):,} shapes of one kind, with each verify "
                f"width counted, and the limit is {MAX_SHAPES:,}. Raise a VLLM_*_BUCKET_STEP, "
                "or shorten the bucket file."
            )
        # A long run meets millions of sizes of batch, but only a few widths.
        self.fit, self.of_width = lru_cache(4096)(self._fit), cache(self._of_width)

    def _fit(self, rows: int, width: int, blocks: int) -> Shape | None:
        """Return the smallest shape that holds a pass, if any does."""
        for shape in self.shapes:
            if shape.rows >= rows and shape.width >= width and shape.blocks >= blocks:
                return shape
        return None

    @property
    def largest(self) -> Shape:
        return self.shapes[-1]

    def _of_width(self, width: int) -> "Buckets":
        """Keep the shapes of the narrowest width that holds so many tokens."""
        narrowest = min(shape.width for shape in self.shapes if shape.width >= width)
        return Buckets(shape for shape in self.shapes if shape.width == narrowest)


def prefill_buckets(
    limits: Limits, max_rows: int, max_tokens: int, max_len: int, block_size: int, ranges: Ranges
) -> Buckets:
    """A pass is one row of tokens, into which the chunks of up to `max_rows` requests are packed.

    A chunk longer than the widest shape takes several passes.
    """
    queries, contexts = ranges.queries, ranges.contexts
    widest = min(queries.most or limits.max_prefill_tokens, max_tokens, max_len)
    most = cdiv(max_len, block_size)
    shapes, fewest = [], 1
    for width in queries.sizes(limits.min_prefill_tokens, widest, limits.fine_buckets):
        if contexts.given:  # These count only the blocks before the chunk.
            own = cdiv(width, block_size)
            sizes = [own + before for before in contexts.sizes(0, most - own)]
        else:  # Beside a prefill's matrix products, padded context costs little.
            least = cdiv(max(fewest, limits.min_context), block_size)
            # Each of many short prompts has a block of its own.
            sizes = contexts.sizes(least, most)
            sizes += [n for n in contexts.sizes(least, max_rows) if n > most]
        shapes += [Shape(1, width, n) for n in sizes]
        fewest = width + 1
    return Buckets(shapes)


def decode_buckets(
    limits: Limits,
    max_rows: int,
    widths: Sequence[int],
    max_len: int,
    block_size: int,
    ranges: Ranges,
) -> Buckets:
    """A pass has many requests, all of one width."""
    batches, blocks = ranges.batches, ranges.blocks
    per_request, least = cdiv(max_len, block_size), cdiv(limits.min_context, block_size)
    shapes = []
    for width in widths:
        own, fewest = limits.for_width(width), 1
        most_rows = min(batches.most or own.max_decode_rows, max_rows)
        # Shared prefixes are listed once for each row, so the size of the cache bounds nothing.
        most = max(per_request, blocks.most or own.max_decode_context // block_size)
        for rows in batches.sizes(1, most_rows, limits.fine_buckets):
            *sizes, top = blocks.sizes(least, min(rows * per_request, most))
            shapes += [Shape(rows, width, n) for n in sizes if n >= fewest]
            shapes.append(Shape(rows, width, top))
            fewest = rows + 1
    return Buckets(shapes)


def listed_buckets(
    pairs: Iterable[tuple[int, int]],
    largest: int,
    request_blocks: int,
    widths: Sequence[int] | None,
) -> Buckets:
    """Make buckets of a file's (size, blocks). They are decodes if `widths` is given.

    A bucket is added if none has both the largest size and room for a whole sequence. A larger
    batch is split to fit that one, so any file covers every pass.
    """
    sizes = {(min(size, largest), blocks) for size, blocks in pairs}
    sizes = {(n, min(blocks, request_blocks * (n if widths else 1))) for n, blocks in sizes}
    sizes.add((max(sizes)[0], max(request_blocks, *(blocks for _, blocks in sizes))))
    if widths is None:
        return Buckets(Shape(1, size, blocks) for size, blocks in sizes)
    return Buckets(Shape(size, width, blocks) for size, blocks in sizes for width in widths)
