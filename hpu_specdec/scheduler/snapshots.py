"""Prefix caching for a recurrent model, whose state is in no KV block.

A hit is of use only as far as a snapshot of the state was kept. The scheduler decides which are
kept, under the hashes of the blocks that they follow, and the worker holds them.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from hpu_specdec.config.snapshots import NULL_SNAPSHOT, num_snapshots

# A chat template ends a prompt with a few tokens that it leaves out of the next turn.
_UNSHARED_TAIL = 8


class SnapshotCache:
    def __init__(self, config: VllmConfig, block_size: int) -> None:
        self.block_size = block_size
        self._snapshots: OrderedDict[BlockHash, int] = OrderedDict()  # the least recent first
        self._unused = list(range(NULL_SNAPSHOT + 1, num_snapshots(config)))
        self.is_enabled = bool(self._unused)

    def usable_blocks(self, block_hashes: list[BlockHash]) -> int:
        """How many leading blocks of a hit a request can start from."""
        counts = range(len(block_hashes), 0, -1)
        return next((n for n in counts if block_hashes[n - 1] in self._snapshots), 0)

    def chunk_ends(self, request: Request) -> set[int]:
        """One snapshot is for the next turn, and one is where this prompt left a cached one."""
        tail = min(_UNSHARED_TAIL, self.block_size)
        last = (request.num_prompt_tokens - tail) // self.block_size * self.block_size
        return {last, request.shared_prefix_boundary}

    def forget(self, block_hashes: set[BlockHash]) -> None:
        self._unused += map(self._snapshots.pop, block_hashes & self._snapshots.keys())

    def to_restore(self, output: SchedulerOutput, requests: dict[str, Request]) -> dict[str, int]:
        restores = {}
        for new in output.scheduled_new_reqs if self.is_enabled else ():
            key = self._hash_before(requests[new.req_id], new.num_computed_tokens)
            if key in self._snapshots:
                self._snapshots.move_to_end(key)
                restores[new.req_id] = self._snapshots[key]
        return restores

    def to_save(self, scheduled: Sequence[Request]) -> dict[str, int]:
        """The worker restores before any pass of a step, so a save may take a restored place."""
        saves = {}
        for request in scheduled if self.is_enabled else ():
            if (end := request.num_computed_tokens) in self.chunk_ends(request):
                key = self._hash_before(request, end)
                if key is not None and key not in self._snapshots:
                    index = (
                        self._unused.pop() if self._unused else self._snapshots.popitem(False)[1]
                    )
                    saves[request.request_id] = self._snapshots[key] = index
        return saves

    def _hash_before(self, request: Request, position: int) -> Any:
        return request.block_hashes[position // self.block_size - 1] if position else None
