"""Prefix caching for a recurrent model, whose state is in no KV block.

A hit is of use only as far as a snapshot of the state was kept. The scheduler decides which are
kept, under the hashes of the blocks that they follow, and the worker holds them.
"""

from collections import OrderedDict
from typing import Any

from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, StreamingUpdate

from hpu_specdec.compat.prefix_hits import PrefixHitScheduler
from hpu_specdec.config.snapshots import NULL_SNAPSHOT, num_snapshots
from hpu_specdec.scheduler.messages import extended

# A chat template ends a prompt with a few tokens that it leaves out of the next turn.
_UNSHARED_TAIL = 8


class SnapshotScheduler(PrefixHitScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._snapshots: OrderedDict[BlockHash, int] = OrderedDict()  # the least recent first
        self._unused = list(range(NULL_SNAPSHOT + 1, num_snapshots(self.vllm_config)))
        self._keeps_snapshots = bool(self._unused)
        if self._keeps_snapshots:
            self.use_hooks()

    def usable_blocks(self, block_hashes: list[BlockHash]) -> int:
        counts = range(len(block_hashes), 0, -1)
        return next((n for n in counts if block_hashes[n - 1] in self._snapshots), 0)

    def chunk_ends(self, request: Request) -> set[int]:
        """One snapshot is for the next turn, and one is where this prompt left a cached one."""
        tail = min(_UNSHARED_TAIL, self.block_size)
        last = (request.num_prompt_tokens - tail) // self.block_size * self.block_size
        return {last, request.shared_prefix_boundary}

    def forget_snapshots(self, block_hashes: set[BlockHash]) -> None:
        self._unused += map(self._snapshots.pop, block_hashes & self._snapshots.keys())

    def on_streaming_update(self, session: Request, update: StreamingUpdate) -> None:
        super().on_streaming_update(session, update)
        if self._keeps_snapshots:  # It starts anew from a hit, and so rewrites no shared block.
            self._release_blocks(session)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        if not self._keeps_snapshots:
            return output
        # The worker restores before any pass of the step, so a save may then take the place.
        restores = self._restores(output)
        return extended(
            output, snapshots_to_restore=restores, snapshots_to_save=self._saves(output)
        )

    def _restores(self, output: SchedulerOutput) -> dict[str, int]:
        restores = {}
        for new in output.scheduled_new_reqs:
            key = self._hash_before(self.requests[new.req_id], new.num_computed_tokens)
            if key in self._snapshots:
                self._snapshots.move_to_end(key)
                restores[new.req_id] = self._snapshots[key]
        return restores

    def _saves(self, output: SchedulerOutput) -> dict[str, int]:
        saves = {}
        for request in self.live_requests(output.num_scheduled_tokens):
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
