"""Writing the corpus. The host works out every cell, so the device only copies them in."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from hpu_specdec.ops.corpus import (
    LONGEST_MATCH,
    ORDERS,
    START,
    UNREADABLE,
    WAYS,
    WRITE_SIZE,
    hash_of,
    hash_weights,
    hashes_of,
    num_cells,
)

_PIECE = 1024  # tokens whose cells are sent together
_MOST_WAITING = 1024  # pieces. Any more are lost, which costs only drafts.
_RECENT = 2**15  # The commonest tokens are counted among so many places.


class CorpusWriter:
    """Each text takes the places of the oldest in the ring, and its rows' oldest entries."""

    def __init__(self, size: int) -> None:
        self._size, self._end, self._weights = size, 0, hash_weights()
        self._ring = np.zeros((size, 2), np.int32)  # tokens and tags
        self._hashes = np.zeros((size, WAYS), np.int32)  # of what each entry of the index is for
        self._next_ways = np.zeros(size, np.uint8)
        self._waiting: deque[np.ndarray] = deque(maxlen=_MOST_WAITING)

    def add(self, token_ids: Sequence[int], tag: int, num_starts: int) -> None:
        """An answer that begins as this text does has a match that is `num_starts` longer."""
        token_ids = token_ids[: self._size - num_starts - 1]
        text = np.array([*[START] * num_starts, *token_ids, UNREADABLE], np.int32)
        padded = np.pad(text, (LONGEST_MATCH, 0), constant_values=UNREADABLE)
        endings = np.lib.stride_tricks.sliding_window_view(padded, LONGEST_MATCH)[:-1, ::-1]
        for start in range(0, len(text), _PIECE):
            piece = text[start : start + _PIECE]
            places = (self._end + np.arange(len(piece))) % self._size
            self._end += len(piece)
            self._ring[places, 0], self._ring[places, 1] = piece, tag
            cells = WAYS * self._size + 2 * places[:, None] + np.arange(2)
            self._waiting.append(np.stack([cells.ravel(), self._ring[places].ravel()]))
            # A request's first token is sampled before it drafts, so no search ends before that.
            is_found = (piece >= 0) & (endings[start : start + _PIECE, 0] >= 0)
            hashes = self._hash(endings[start : start + _PIECE][is_found], tag)[:, 1:]
            self._index(hashes.ravel(), places[is_found].repeat(len(ORDERS) - 1))

    def count_tokens(self, tag: int) -> None:
        """List a place of each of that tag's commonest tokens, in the row for no context."""
        places = (self._end - 1 - np.arange(min(_RECENT, self._size))) % self._size
        tokens, tags = self._ring[places].T
        is_own = (tags == tag) & (tokens >= 0)
        _, latest, counts = np.unique(tokens[is_own], return_index=True, return_counts=True)
        places = places[is_own][latest[np.argsort(-counts, kind="stable")[:WAYS]]]
        row = hash_of([], tag) % self._size
        self._waiting.append(np.stack([WAYS * row + np.arange(len(places)), places]))

    def match(self, last_tokens: Sequence[int], tag: int) -> int:
        """The length of a long match that the index has for the end of this answer, or 0."""
        ending, found = [*last_tokens[::-1], *[START] * LONGEST_MATCH], 0
        for order in ORDERS[-2:]:  # A shorter match says little.
            own = hash_of(ending[:order], tag)
            if own not in self._hashes[own % self._size].tolist():
                break
            found = order
        return found

    def take_cells(self) -> np.ndarray | None:  # [2, WRITE_SIZE] their indices, and their values
        """What one step is to write, if anything."""
        if not self._waiting:
            return None
        parts, room = [], WRITE_SIZE
        while self._waiting and self._waiting[0].shape[1] <= room:
            parts.append(self._waiting.popleft())
            room -= parts[-1].shape[1]
        # A device writes a repeated index in any order, so only its last value is sent.
        cells = np.concatenate(parts, 1)[:, ::-1]
        cells = cells[:, np.unique(cells[0], return_index=True)[1]]
        padded = np.zeros((2, WRITE_SIZE), np.int32)
        padded[0] = num_cells(self._size) - 1
        padded[:, : cells.shape[1]] = cells
        return padded

    def _hash(self, endings: np.ndarray, tag: int) -> np.ndarray:  # [Q, L] -> [Q, orders]
        tags = torch.tensor([tag], dtype=torch.int32)
        return hashes_of(torch.from_numpy(endings), tags, self._weights).numpy()

    def _index(self, hashes: np.ndarray, places: np.ndarray) -> None:
        order = np.argsort(hashes % self._size, kind="stable")
        hashes, places, rows = hashes[order], places[order], hashes[order] % self._size
        # Those of one row take its ways in turn.
        ways = (self._next_ways[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)) % WAYS
        self._hashes[rows, ways], self._next_ways[rows] = hashes, (ways + 1) % WAYS
        self._waiting.append(np.stack([WAYS * rows + ways, places]))
