"""Running the buckets on padding alone, to measure memory and to capture their graphs."""

from collections.abc import Callable

from tqdm import tqdm
from vllm.distributed.parallel_state import is_global_first_rank

from hpu_specdec.runner.batches import Batch
from hpu_specdec.runner.buckets import Buckets
from hpu_specdec.runner.model_runner import HPUModelRunner


def _passes(runner: HPUModelRunner) -> list[tuple[Callable[[Batch], None], Buckets]]:
    batcher = runner.batcher
    return [(runner.prefill, batcher.prefill_buckets), (runner.decode, batcher.decode_buckets)]


def working_memory(runner: HPUModelRunner) -> int:
    """The bytes that the largest prefill or decode needs, drafting and sampling included."""
    for layer in runner.attention.values():
        layer.allocate(blocks=1)

    def largest_passes() -> None:
        for run, buckets in _passes(runner):
            run(runner.batcher.build(buckets.largest))

    return runner.device.peak_memory(largest_passes)


def capture_graphs(runner: HPUModelRunner) -> None:
    # Largest first, so that smaller shapes reuse its memory.
    work = [(run, shape) for run, buckets in _passes(runner) for shape in buckets.shapes[::-1]]
    quiet = not (runner.config.load_config.use_tqdm_on_load and is_global_first_rank())
    with runner.device.compile_only(runner.state()):
        runner.admit()
        for outbox in (runner.tables.outbox, runner.logprobs.with_outbox()):
            runner.device.read(outbox)()
        for run, shape in tqdm(work, desc="Capturing graphs", unit="bucket", disable=quiet):
            run(runner.batcher.build(shape))
