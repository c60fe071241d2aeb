"""The static shapes that passes are padded to."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from hpu_specdec.buckets.ranges import MAX_SHAPES, Ranges
from hpu_specdec.config.limits import Limits, cdiv


class Shape(NamedTuple):
    batch_size: int  # B, or 1 in a prefill, whose requests are flattened into one
    query_len: int  # W
    blocks: int  # N, of all the requests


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
        self.fit, self.of_query_len = lru_cache(4096)(self._fit), cache(self._of_query_len)

    def _fit(self, batch_size: int, query_len: int, blocks: int) -> Shape | None:
        """Return the smallest shape that holds a pass, if any does."""
        for shape in self.shapes:
            if (
                shape.batch_size >= batch_size
                and shape.query_len >= query_len
                and shape.blocks >= blocks
            ):
                return shape
        return None

    @property
    def largest(self) -> Shape:
        return self.shapes[-1]

    def _of_query_len(self, query_len: int) -> "Buckets":
        """Keep the shapes of the shortest query length that holds so many tokens."""
        narrowest = min(shape.query_len for shape in self.shapes if shape.query_len >= query_len)
        return Buckets(shape for shape in self.shapes if shape.query_len == narrowest)


def prefill_buckets(
    limits: Limits,
    max_num_reqs: int,
    max_tokens: int,
    max_len: int,
    block_size: int,
    ranges: Ranges,
) -> Buckets:
    """A pass flattens the chunks of up to `max_num_reqs` requests into one list of tokens.

    A chunk longer than the widest shape takes several passes.
    """
    queries, contexts = ranges.queries, ranges.contexts
    widest = min(queries.most or limits.max_prefill_tokens, max_tokens, max_len)
    most = cdiv(max_len, block_size)
    shapes, fewest = [], 1
    for query_len in queries.sizes(limits.min_prefill_tokens, widest, limits.fine_buckets):
        if contexts.given:  # These count only the blocks before the chunk.
            own = cdiv(query_len, block_size)
            sizes = [own + before for before in contexts.sizes(0, most - own)]
        else:  # Beside a prefill's matrix products, padded context costs little.
            least = cdiv(max(fewest, limits.min_context), block_size)
            # Each of many short prompts has a block of its own.
            sizes = contexts.sizes(least, most)
            sizes += [n for n in contexts.sizes(least, max_num_reqs) if n > most]
        shapes += [Shape(1, query_len, n) for n in sizes]
        fewest = query_len + 1
    return Buckets(shapes)


def decode_buckets(
    limits: Limits,
    max_num_reqs: int,
    widths: Sequence[int],
    max_len: int,
    block_size: int,
    ranges: Ranges,
) -> Buckets:
    """A pass has many requests, all of one query length."""
    batches, blocks = ranges.batches, ranges.blocks
    per_request, least = cdiv(max_len, block_size), cdiv(limits.min_context, block_size)
    shapes = []
    for query_len in widths:
        own, fewest = limits.for_width(query_len), 1
        largest = min(batches.most or own.max_decode_batch, max_num_reqs)
        # Shared prefixes are listed once for each request, so the size of the cache bounds nothing.
        most = max(per_request, blocks.most or own.max_decode_context // block_size)
        for batch_size in batches.sizes(1, largest, limits.fine_buckets):
            *sizes, top = blocks.sizes(least, min(batch_size * per_request, most))
            shapes += [Shape(batch_size, query_len, n) for n in sizes if n >= fewest]
            shapes.append(Shape(batch_size, query_len, top))
            fewest = batch_size + 1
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
    return Buckets(Shape(size, query_len, blocks) for size, blocks in sizes for query_len in widths)
