"""Writing the size of every pass to a shape trace, for the bucket tuner."""

from pathlib import Path

from vllm.config import VllmConfig

from hpu_specdec.buckets.trace import TraceWriter
from hpu_specdec.runner.batch import QueuedPass
from hpu_specdec.runner.batcher import Batcher
from hpu_specdec.runner.observers.base import Observer


class ShapeTracer(Observer):
    def __init__(self, config: VllmConfig, batcher: Batcher, name: str) -> None:
        # Replicas may share a disk, so all but the first add their number.
        replica = config.parallel_config.data_parallel_index
        path = Path(f"{name}.{replica}" if replica else name).expanduser()
        block_size, num_drafts = config.cache_config.block_size, config.num_speculative_tokens
        # A budget has graphs of its own and costs what so many tokens do, so it counts as a width.
        shapes = batcher.decode_buckets.shapes
        widths = {width for each in shapes for width in (each.query_len, *batcher.budgets(each))}
        self._writer = TraceWriter(path, block_size, num_drafts, sorted(widths))

    def on_pass(self, queued: QueuedPass) -> None:
        batch, requests = queued.batch, queued.batch.requests
        if batch.is_prefill:
            self._writer.prefill([(r.start, r.num_tokens) for r in requests])
        else:
            width = batch.padded_tokens // batch.num_reqs
            num_tokens = min(sum(r.query_len for r in requests), len(requests) * width)
            self._writer.decode(len(requests), num_tokens, batch.num_blocks, width)
