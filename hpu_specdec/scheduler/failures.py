"""Finding all that a request has spoiled, once its numbers are known not to be finite.

vLLM caches a block when it schedules it, and the runner reports a step late. By then other
requests may have hit that block, and the request itself may have been aborted. So blocks are
named by their hashes here, and not by their ids, which may have been given out again.
"""

from collections.abc import Iterable

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash, get_block_hash
from vllm.v1.request import Request


def sharing_block(failed: Request, index: int, requests: Iterable[Request]) -> list[Request]:
    """The other requests that have begun, and whose text is the same to the end of that block."""
    spoiled = failed.block_hashes[index : index + 1]
    return [
        request
        for request in (requests if spoiled else ())
        if request is not failed
        and (request.num_computed_tokens or request.num_in_flight_tokens)
        and request.block_hashes[index : index + 1] == spoiled
    ]


def evict(manager: KVCacheManager, hashes: set[BlockHash]) -> None:
    keys = {block.block_id: block.block_hash for block in manager.block_pool.blocks}
    manager.evict_blocks({n for n, key in keys.items() if key and get_block_hash(key) in hashes})
