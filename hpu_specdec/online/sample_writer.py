"""A thread that turns the hidden states of passes into samples, and writes them to a spool."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig

from hpu_specdec import logger
from hpu_specdec.config.settings import settings_of
from hpu_specdec.online.recordings import FinishedRequest, Recording
from hpu_specdec.online.spool import Spool, model_name

MAX_QUEUED_BYTES = 2**29  # of copies under way, which also hold the device's memory
MAX_HELD_BYTES = 2**32  # of unfinished requests, or the size of the spool if that is more
_CLOSE_SECONDS = 5


class RecordedTokens(NamedTuple):
    tokens: slice  # of those in its pass
    req_id: str
    start: int | None  # None in a decode, which goes on from the request's last recorded token
    has_drafts: bool


class SampleWriter:
    def __init__(self, config: VllmConfig, aux_layer_ids: Sequence[int]) -> None:
        settings = settings_of(config)
        assert settings.spool is not None
        source = {"target": model_name(config.model_config.model)}
        if (speculation := config.speculative_config) is not None:
            source.update(method=str(speculation.method), draft=model_name(str(speculation.model)))
        self._folder = Path(settings.spool).expanduser()
        self._spool = Spool(self._folder, settings.spool_mb << 20, source)
        self._max_held_bytes = max(MAX_HELD_BYTES, settings.spool_mb << 20)
        # Offline training has no client to keep waiting, and needs to know each answer's prompt.
        self._keep_all = settings.spool_layers is not None
        self._aux_layer_ids = list(aux_layer_ids)
        self._hidden_size = config.model_config.get_hidden_size()

        # Only the runner's thread writes these two, and only our own thread writes the rest.
        self._queued_bytes = 0
        self._lost: set[str] = set()
        self._recordings: dict[str, Recording | None] = {}  # None once it has been given up
        self._copied_bytes = self._held_bytes = self.written = self.dropped = 0
        self._dropping = False

        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="spool", daemon=True)
        self._thread.start()

    def admit(self, parts: Sequence[RecordedTokens]) -> list[RecordedTokens]:
        """Those that are worth copying. If the thread has fallen behind, a server drops all."""
        parts = [part for part in parts if part.req_id not in self._lost]
        if self._queued_bytes - self._copied_bytes <= MAX_QUEUED_BYTES:
            return parts
        if self._keep_all:
            self.flush()
            return parts
        for part in parts:
            self._lost.add(part.req_id)
            self._jobs.put(partial(self._give_up, part.req_id, "writing has fallen behind"))
        return []

    def add(self, read: Callable[[], Tensor], nbytes: int, parts: list[RecordedTokens]) -> None:
        """`read` waits for a pass's states, [T, 1 + F + H]."""
        self._queued_bytes += nbytes
        self._jobs.put(partial(self._record, read, parts))

    def finish(self, requests: dict[str, FinishedRequest]) -> None:
        self._lost -= requests.keys()
        for req_id, request in requests.items():
            self._jobs.put(partial(self._write, req_id, request))

    def flush(self) -> None:
        """Wait until the thread has done all that it has been given."""
        self._jobs.put((done := threading.Event()).set)
        done.wait()

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_CLOSE_SECONDS)

    # What follows runs in our own thread.

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:  # Serving matters more than recording.
                logger.exception("hpu-specdec failed to record a pass.")
                for req_id in list(self._recordings):
                    self._give_up(req_id, "of that failure")

    def _record(self, read: Callable[[], Tensor], parts: list[RecordedTokens]) -> None:
        copied = read()
        self._copied_bytes += copied.nbytes
        bits = copied.view(torch.int16).numpy()
        for tokens, req_id, start, has_drafts in parts:
            if (recording := self._recordings.setdefault(req_id, Recording())) is None:
                continue
            states, before = bits[tokens], recording.end - recording.first
            if start is not None:
                recording.rewind(start)
            recording.add(states[: states[:, 0].nonzero()[0].size, 1:].copy(), has_drafts)
            self._held_bytes += (recording.end - recording.first - before) * states[0, 1:].nbytes
            if self._held_bytes > self._max_held_bytes:
                self._give_up(req_id, f"open requests hold {self._held_bytes >> 20} MiB of states")

    def _write(self, req_id: str, request: FinishedRequest) -> None:
        if (recording := self._release(req_id)) is None:
            return
        try:
            layers = self._aux_layer_ids
            if sample := recording.sample(request, self._hidden_size, layers, self._keep_all):
                self._spool.write(sample, req_id if self._keep_all else "")
                self.written, self._dropping = self.written + 1, False
        except OSError as error:
            self._count_drop(str(error))

    def _give_up(self, req_id: str, reason: str) -> None:
        if self._recordings.setdefault(req_id, Recording()) is not None:
            self._release(req_id)
            self._recordings[req_id] = None
            self._count_drop(reason)

    def _release(self, req_id: str) -> Recording | None:
        if (recording := self._recordings.pop(req_id, None)) is not None:
            self._held_bytes -= sum(piece.nbytes for piece in recording.pieces)
        return recording

    def _count_drop(self, reason: str) -> None:
        if not self._dropping:  # The warning comes again only after a sample has been written.
            logger.warning("hpu-specdec drops samples for %s, because %s.", self._folder, reason)
        self.dropped, self._dropping = self.dropped + 1, True
