"""Writing the size of every pass to a shape trace, for the bucket tuner."""

from pathlib import Path

from vllm.config import VllmConfig

from hpu_specdec.buckets.trace import TraceWriter
from hpu_specdec.config.widths import pruned_widths, verify_widths
from hpu_specdec.runner.batch import QueuedPass
from hpu_specdec.runner.observers.base import Observer


class ShapeTracer(Observer):
    def __init__(self, config: VllmConfig, name: str) -> None:
        # Replicas may share a disk, so all but the first add their number.
        replica = config.parallel_config.data_parallel_index
        path = Path(f"{name}.{replica}" if replica else name).expanduser()
        block_size, num_drafts = config.cache_config.block_size, config.num_speculative_tokens
        widths = [width.num_nodes for width in verify_widths(config)]
        self._writer = TraceWriter(path, block_size, num_drafts, widths, pruned_widths(config))

    def on_pass(self, queued: QueuedPass) -> None:
        batch, requests = queued.batch, queued.batch.requests
        if batch.is_prefill:
            self._writer.prefill([(r.start, r.num_tokens) for r in requests])
        else:
            num_tokens = sum(r.query_len for r in requests)
            self._writer.decode(len(requests), num_tokens, batch.num_blocks, batch.shape.query_len)
