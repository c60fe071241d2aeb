"""The static shapes that passes are padded to."""

import math
from collections.abc import Container, Iterable, Sequence
from functools import cache, lru_cache
from itertools import compress, pairwise
from typing import NamedTuple

from hpu_specdec.buckets.ranges import MAX_SHAPES, Ranges
from hpu_specdec.config.limits import Limits, cdiv

_USUAL_CONTEXT = 4096


class Shape(NamedTuple):
    batch_size: int  # B, or 1 in a prefill, whose requests are flattened into one
    query_len: int  # W
    blocks: int  # N, of all the requests
    # If only attention stops at N, the rest of the pass has so many. Several shapes
    # then share all their other graphs.
    listed_blocks: int = 0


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
        self._by_query_len: dict[int, Buckets] = {}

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

    @property
    def query_lens(self) -> list[int]:
        return sorted({shape.query_len for shape in self.shapes})

    def _of_query_len(self, query_len: int, num_reqs: int = 1) -> "Buckets":
        """Keep the shapes of the shortest query length that holds so many tokens.

        One that has only small batches is passed over if a longer one holds more of the requests.
        """
        shapes = [shape for shape in self.shapes if shape.query_len >= query_len]
        best = min(shapes, key=lambda shape: (-min(shape.batch_size, num_reqs), shape.query_len))
        if (query_len := best.query_len) not in self._by_query_len:
            self._by_query_len[query_len] = Buckets(s for s in shapes if s.query_len == query_len)
        return self._by_query_len[query_len]


def prefill_buckets(
    limits: Limits,
    max_num_reqs: int,
    max_tokens: int,
    max_len: int,
    block_size: int,
    ranges: Ranges,
    sparse_blocks: bool = False,  # as in `decode_buckets`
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
            if query_len == widest:  # All but the last chunk of a long prompt have this length.
                sliced = limits.max_masked_context // block_size
                sizes += [n for n in contexts.sizes(least, most, fine=True) if n > sliced]
            sizes = sorted(sizes[::-3]) if sparse_blocks else sizes
        # Only attention depends on the blocks, so the longest list can serve them all.
        listed = max(sizes) if limits.min_trimmed_context and not contexts.given else 0
        shapes += [Shape(1, query_len, n, listed) for n in sizes]
        fewest = query_len + 1
    return Buckets(shapes)


def decode_buckets(
    limits: Limits,
    max_num_reqs: int,
    widths: Sequence[int],
    max_len: int,
    block_size: int,
    ranges: Ranges,
    sparse_widths: Container[int] = (),
    sparse_blocks: bool = False,
    small_widths: Container[int] = (),
) -> Buckets:
    """A pass has many requests, all of one query length.

    Each further width would multiply the graphs. So `sparse_widths` get about half of the batch
    sizes, and those among `small_widths` only the batches whose tokens are all but free. Under
    `sparse_blocks`, all get a third of the sizes in blocks. A range that was given is kept whole.
    """
    batches, blocks = ranges.batches, ranges.blocks
    per_request, least = cdiv(max_len, block_size), cdiv(limits.min_context, block_size)
    shapes, free = [], limits.free_tokens
    for query_len in widths:
        own, fewest = limits.for_width(query_len), 1
        largest = min(batches.most or own.max_decode_batch, max_num_reqs)
        # Shared prefixes are listed once for each request, so the size of the cache bounds nothing.
        most = max(per_request, blocks.most or own.max_decode_context // block_size)
        batch_sizes = batches.sizes(1, largest, limits.fine_buckets)
        if query_len in sparse_widths and not batches.given:
            batch_sizes = _sparse(batch_sizes, query_len, limits)
        if query_len in small_widths:
            batch_sizes = [n for n in batch_sizes if n * query_len <= max(free, query_len)]
        is_sparse = sparse_blocks and not blocks.given
        for batch_size in batch_sizes:
            sizes = blocks.sizes(least, min(batch_size * per_request, most))
            *sizes, top = sorted(sizes[::-3]) if is_sparse else sizes
            is_trimmed = limits.min_trimmed_context is not None and not blocks.given
            if is_trimmed:  # With fewer blocks, a batch spends little of its time on them.
                fewest = 2 * batch_size
            sizes = [*(n for n in sizes if n >= fewest), top]
            shapes += [Shape(batch_size, query_len, n) for n in sizes]
            for below, size in pairwise(sizes) if is_trimmed else ():
                trimmed = _trimmed(below, size, batch_size, block_size, limits)
                shapes += [Shape(batch_size, query_len, n, size) for n in trimmed]
            fewest = batch_size + 1
    return Buckets(shapes)


def _trimmed(below: int, size: int, batch_size: int, block_size: int, limits: Limits) -> list[int]:
    """Sizes between two buckets. Most go to the contexts that most requests have."""
    if size * block_size < (limits.min_trimmed_context or 0):
        return []
    is_usual = size * block_size <= batch_size * _USUAL_CONTEXT
    sixteenths = (20, 25) if is_usual else (23,)  # These cut a doubling in three, or in two.
    sizes = (below * each // 16 for each in sixteenths)
    return [n for n in sizes if 1.1 * n < size]  # The last bucket may be less than a doubling.


def _sparse(batch_sizes: list[int], query_len: int, limits: Limits) -> list[int]:
    """A small batch is padded with free tokens, and a large one sheds its padding by a budget."""
    if limits.fine_buckets:
        is_kept = (query_len == 1 or size.bit_count() == 1 for size in batch_sizes[:-1])
        return [*compress(batch_sizes, is_kept), batch_sizes[-1]]
    num_free = max(sum(size * query_len <= limits.free_tokens for size in batch_sizes), 1)
    return sorted(batch_sizes[:num_free][::-2] + batch_sizes[num_free:][::-2])


def token_budgets(shape: Shape, limits: Limits) -> list[int]:
    """The budgets that a decode has graphs for, in order, as in `DraftPlan`.

    The smallest uses up the free tokens, and the next lies midway between that and all the drafts.
    """
    least = max(limits.free_tokens // shape.batch_size, 2)
    budgets = sorted({least, round(math.sqrt(least * shape.query_len))})
    return [budget for budget in budgets if budget < 0.75 * shape.query_len]


def fit_budget(shape: Shape, budget: int | None, limits: Limits) -> int | None:
    """A plan may have expected another bucket, so its budget is rounded up as a size is."""
    budgets = token_budgets(shape, limits) if budget else ()
    return next((each for each in budgets if budget and each >= budget), None)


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
