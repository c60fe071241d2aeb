"""Finding all that a request has spoiled, once its numbers are known not to be finite.

vLLM caches a block when it schedules it, and the runner reports a step late. By then other
requests may have hit that block, and the request itself may have been aborted. So blocks are
named by their hashes here, and not by their ids, which may have been given out again.
"""

from collections.abc import Collection, Iterable

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash, get_block_hash
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import Request

from hpu_specdec import logger
from hpu_specdec.scheduler.messages import StepResult

NOT_FINITE_REASON = "The model's numbers for it are not finite."


def take_failed(
    result: StepResult, scheduled: Iterable[Request], requests: Collection[Request], block_size: int
) -> set[Request]:
    """Return those whose numbers are not finite, and those that have read their blocks.

    Whatever they computed from such numbers is taken out of the result.
    """
    failed: set[Request] = set()
    for request in scheduled if result.not_finite else ():
        if request.request_id in result.not_finite:
            index = result.not_finite[request.request_id] // block_size
            failed |= {request, *_sharing_block(request, index, requests)}
    for req_id in (request.request_id for request in failed):
        result.prompt_logprobs_dict.pop(req_id, None)
        if req_id in result.req_id_to_index and req_id not in result.not_finite:
            result.sampled_token_ids[result.req_id_to_index[req_id]] = []
    return failed


def report_errors(by_client: dict[int, EngineCoreOutputs]) -> list[str]:
    """Log why each request has ended with an error, whatever the cause, and return the reasons."""
    reasons = []
    for output in (output for outputs in by_client.values() for output in outputs.outputs):
        if output.error is not None:
            # An offline caller gets no exception, and so finds the cause here.
            output.stop_reason = reason = output.error.message
            logger.error("Request %s ends with an error. %s", output.request_id, reason)
            reasons.append(reason)
    return reasons


def evict_hashes(manager: KVCacheManager, hashes: set[BlockHash]) -> None:
    keys = {block.block_id: block.block_hash for block in manager.block_pool.blocks}
    manager.evict_blocks({n for n, key in keys.items() if key and get_block_hash(key) in hashes})


def _sharing_block(failed: Request, index: int, requests: Iterable[Request]) -> list[Request]:
    """The other requests that have begun, and whose text is the same to the end of that block."""
    spoiled = failed.block_hashes[index : index + 1]
    return [
        request
        for request in (requests if spoiled else ())
        if request is not failed
        and (request.num_computed_tokens or request.num_in_flight_tokens)
        and request.block_hashes[index : index + 1] == spoiled
    ]
