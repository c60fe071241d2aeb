"""Cutting a step into passes that fit the buckets, and uploading the description of each."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate, chain, repeat
from operator import or_

import numpy as np
import torch
from torch import Tensor

from hpu_specdec.buckets.prefill_batching import batch_chunks
from hpu_specdec.buckets.shapes import Buckets, Shape, fit_budget, token_budgets
from hpu_specdec.config.images import chunk_end
from hpu_specdec.config.limits import cdiv
from hpu_specdec.devices import Device
from hpu_specdec.models.attention.places import BlockPlaces
from hpu_specdec.ops.beams import FROM_GRAMMAR
from hpu_specdec.ops.input_batch import NULL_BLOCK, new_upload
from hpu_specdec.runner.batch import Batch, ScheduledRequest
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.states.requests import NULL_SLOT
from hpu_specdec.runner.states.slot_tables import PLACEHOLDER_TOKEN_ID, SOURCE_UNIT


class Batcher:
    def __init__(
        self,
        prefill: Buckets,
        decode: Buckets,
        prefill_batch_sizes: Sequence[int],
        block_size: int,
        device: Device,
        prunes_drafts: bool = False,
    ) -> None:
        self.prefill_buckets, self.decode_buckets = prefill, decode
        self.prefill_batch_sizes = prefill_batch_sizes  # A prefill is padded to one of these.
        self._block_size, self._device, self._prunes_drafts = block_size, device, prunes_drafts
        self._most_blocks = {shape[:2]: shape.blocks for shape in decode.shapes}
        # Dynamo would trace anew for a tensor that was not made in the mode of a step's uploads.
        with torch.inference_mode():
            sizes = {(s.batch_size, s.query_len) for s in decode.shapes if s.query_len > 1}
            self._placeholders = {size: device.upload(_placeholders(size)) for size in sizes}

    def prefills(self, chunks: Sequence[ScheduledRequest]) -> Iterator[Batch]:
        buckets, limits = self.prefill_buckets, self._device.limits
        longest, batch_sizes = buckets.largest.query_len, self.prefill_batch_sizes
        pieces = [piece for chunk in chunks for piece in _pieces(chunk, longest)]
        sizes = [(piece.num_tokens, self.num_blocks(piece)) for piece in pieces]
        for part in batch_chunks(sizes, buckets, batch_sizes[-1], self._block_size, limits):
            tokens, blocks = map(sum, zip(*sizes[part], strict=True))
            num_reqs = next(size for size in batch_sizes if size >= len(pieces[part]))
            yield self.build_prefill(_fit(buckets, 1, tokens, blocks), num_reqs, pieces[part])

    def decodes(
        self,
        requests: Sequence[ScheduledRequest],
        budget: int | None = None,
        places: BlockPlaces | None = None,  # if the target is to run, and reads blocks in place
    ) -> Iterator[Batch]:
        longest = max((request.query_len for request in requests), default=1)
        largest = self.decode_buckets.of_query_len(longest, len(requests)).largest
        group: list[ScheduledRequest] = []
        blocks, is_first = 0, True
        for request in requests:
            needed = self.num_blocks(request)
            if len(group) == largest.batch_size or blocks + needed > largest.blocks:
                yield self._decode(group, blocks, budget, places, is_first)
                group, blocks, is_first = [], 0, False
            group.append(request)
            blocks += needed
        if group:
            yield self._decode(group, blocks, budget, places, is_first)

    def build_prefill(
        self, shape: Shape, num_reqs: int, chunks: Sequence[ScheduledRequest] = ()
    ) -> Batch:
        starts = list(accumulate((chunk.num_tokens for chunk in chunks[:-1]), initial=0))
        # A request of padding starts after the last token, so that no token is taken to be its own.
        return self._build(shape, chunks, starts + [shape.query_len] * (num_reqs - len(starts)))

    def build_decode(
        self,
        shape: Shape,
        requests: Sequence[ScheduledRequest] = (),
        budget: int | None = None,
        order: np.ndarray | None = None,
    ) -> Batch:
        starts = range(0, shape.batch_size * shape.query_len, shape.query_len)
        budget = fit_budget(shape, budget, self._device.limits)
        return self._build(shape, requests, starts, budget and budget * shape.batch_size, order)

    def grammar_drafts(self, batch: Batch) -> Tensor:  # [B, W] on the device
        """The drafts that grammars have allowed, marked, with placeholders everywhere else."""
        size = batch.shape.batch_size, batch.shape.query_len
        if SamplingFlags.GRAMMAR not in batch.flags:  # This needs no upload.
            return self._placeholders[size]
        token_ids = _placeholders(size)
        for own, request in zip(token_ids.numpy(), batch.requests, strict=False):
            own[1 : 1 + len(request.draft_token_ids)] = _marked(request)
        return self._device.upload(token_ids)

    def budgets(self, shape: Shape) -> list[int]:
        return token_budgets(shape, self._device.limits) if self._prunes_drafts else []

    def num_blocks(self, request: ScheduledRequest) -> int:
        return cdiv(request.start + request.query_len, self._block_size)

    def can_gather_all(self, shape: Shape) -> bool:
        """Whether a decode that reads in place has graphs that do not, for blocks that do not fit.

        That happens where many are shared, and in a step's later passes. A small pass had better
        take a larger bucket than have more graphs.
        """
        top = self._most_blocks[shape[:2]]
        is_large = shape.batch_size > 2 and shape.blocks >= 8 * max(shape.batch_size, 64)
        return shape.blocks == top or (
            is_large and not shape.listed_blocks and shape.blocks <= top / 2
        )

    def _decode(
        self,
        requests: Sequence[ScheduledRequest],
        blocks: int,
        budget: int | None,
        places: BlockPlaces | None,
        is_first: bool,
    ) -> Batch:
        longest = max(request.query_len for request in requests)
        buckets = self.decode_buckets.of_query_len(longest, len(requests))
        shape, order = _fit(buckets, len(requests), longest, blocks), None
        if places is not None and shape.batch_size > 1:  # Dense attention gathers every block.
            block_ids = np.concatenate([r.state.block_ids[: self.num_blocks(r)] for r in requests])
            # If later passes exchanged blocks too, they would take the places from one another.
            order_for = partial(places.order, block_ids, may_exchange=is_first)
            while (order := order_for(shape.blocks)) is None and not self.can_gather_all(shape):
                shape = _fit(buckets, len(requests), longest, shape.blocks + 1)
        return self.build_decode(shape, requests, budget, order)

    def _build(
        self,
        shape: Shape,
        requests: Sequence[ScheduledRequest],
        query_start_loc: Sequence[int],
        num_kept_tokens: int | None = None,
        order: np.ndarray | None = None,  # as `BlockPlaces.order` gives it
    ) -> Batch:
        num_reqs, block_size, real = len(query_start_loc), self._block_size, slice(len(requests))
        upload, input_batch, blocks = new_upload(num_reqs, shape.listed_blocks or shape.blocks)
        input_batch.query_start_loc[:] = query_start_loc
        input_batch.slots[real] = [r.state.slot for r in requests]
        input_batch.sampled_slots[real] = [
            r.state.slot if r.samples_token else NULL_SLOT for r in requests
        ]
        input_batch.query_lens[real] = [r.query_len for r in requests]
        input_batch.num_drafts[real] = [r.num_tokens - 1 for r in requests]
        input_batch.is_tree[real] = [r.num_nodes is not None for r in requests]
        input_batch.previous_block_ids[real] = list(map(self._previous_block, requests))

        counts = list(map(self.num_blocks, requests))
        *starts, num_blocks = accumulate(counts, initial=0)
        input_batch.block_start_loc[real] = starts
        for index, (start, count) in enumerate(zip(starts, counts, strict=True)):
            own = slice(start, start + count)
            blocks.block_ids[own] = requests[index].state.block_ids[:count]
            blocks.req_indices[own] = index
            blocks.positions[own] = np.arange(count) * block_size
        if order is not None:
            blocks.in_cache_order.data[:, order] = blocks.data[:3, :num_blocks]
        return Batch(
            shape=shape,
            requests=requests,
            num_reqs=num_reqs,
            query_start_loc=query_start_loc,
            num_blocks=num_blocks,
            upload=self._device.upload(upload),
            flags=reduce(or_, {r.state.flags for r in requests}, SamplingFlags.NONE),
            num_kept_tokens=num_kept_tokens,
            is_ordered=order is not None,
        )

    def _previous_block(self, request: ScheduledRequest) -> int:
        index, offset = divmod(request.start, self._block_size)
        follows_block = request.state.is_prefilling and index and not offset
        return request.state.block_ids[index - 1] if follows_block else NULL_BLOCK


def _pieces(chunk: ScheduledRequest, longest: int) -> Iterator[ScheduledRequest]:
    start = chunk.start
    while start < chunk.end:
        end = min(chunk_end(start + longest, chunk.state.spans), chunk.end)
        yield chunk._replace(start=start, num_tokens=end - start)
        start = end


def _marked(request: ScheduledRequest) -> list[int]:
    """A draft that the scheduler was not shown is one that its grammar forces."""
    sent = request.draft_token_ids
    made = chain(request.state.grammar_drafts, repeat(PLACEHOLDER_TOKEN_ID))
    return [
        shown if shown % SOURCE_UNIT == token else token + FROM_GRAMMAR * SOURCE_UNIT
        for token, shown in zip(sent, made, strict=False)
    ]


def _placeholders(size: tuple[int, int]) -> Tensor:  # [B, W]
    return torch.full(size, PLACEHOLDER_TOKEN_ID, dtype=torch.int32)


def _fit(buckets: Buckets, batch_size: int, query_len: int, blocks: int) -> Shape:
    shape = buckets.fit(batch_size, query_len, blocks)
    assert shape is not None, "the buckets cover every pass"
    return shape
