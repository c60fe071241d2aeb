"""Driving the runner with dummy requests, to measure its memory and to capture its graphs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tqdm import tqdm
from vllm import SamplingParams
from vllm.distributed.parallel_state import is_global_first_rank

from hpu_specdec.buckets.shapes import Shape
from hpu_specdec.config.limits import cdiv
from hpu_specdec.runner.batches import Batch, Row
from hpu_specdec.runner.model_runner import HPUModelRunner
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.spec_decode_runner import HPUSpecDecodeModelRunner
from hpu_specdec.runner.states import RequestState

_NO_FLAGS, _ALL_FLAGS = SamplingFlags.NONE, ~SamplingFlags.NONE
# Between them, requests with these flags reach every graph of the sampler.
_SAMPLER_VARIANTS = _ALL_FLAGS, ~(SamplingFlags.RANDOM | SamplingFlags.BAD_WORDS), _NO_FLAGS
# Only these flags matter to the graphs that vary with the blocks.
_DRAFTER_VARIANTS = SamplingFlags.RANDOM | SamplingFlags.GRAMMAR, _NO_FLAGS


def measure_working_memory(runner: HPUModelRunner) -> int:
    """The bytes that the largest prefill or decode needs, drafting and sampling included."""
    runner.initialize_kv_cache(num_blocks=1)
    batcher = runner.batcher

    def largest_passes() -> None:
        dummy_prefill(runner, batcher.prefill_buckets.largest, batcher.prefill_rows[-1], _ALL_FLAGS)
        # A narrower pass needs less memory, unless it may have more rows or blocks.
        largest = (batcher.decode_buckets.of_width(width).largest for width in runner.widths)
        for shape in {(each.rows, each.blocks): each for each in largest}.values():
            dummy_decode(runner, shape, _ALL_FLAGS)

    return runner.device.peak_memory(largest_passes)


def warm_up_passes(runner: HPUModelRunner) -> list[Callable[[], None]]:
    return [*_prefills(runner), *_decodes(runner)]


def capture_graphs(runner: HPUModelRunner) -> None:
    runs, passes = range(runner.device.warm_up_runs), warm_up_passes(runner)
    with runner.device.compile_only(runner.state()):
        for flags in (_ALL_FLAGS, _NO_FLAGS) * len(runs):
            runner.add_request(request := dummy_request(flags))
            runner.sampler.read_output([Row(request, 0, 1)])()
        for run in tqdm(passes, "Capturing graphs", unit="pass", disable=is_quiet(runner)):
            for _ in runs:
                run()


# The largest shapes come first, so that smaller ones reuse their memory.


def _prefills(runner: HPUModelRunner) -> Iterator[Callable[[], None]]:
    buckets, row_counts = runner.batcher.prefill_buckets, runner.batcher.prefill_rows
    # The sampler sees one token of each row, whatever the shape.
    for num_rows in reversed(row_counts):
        for flags in _SAMPLER_VARIANTS:
            yield partial(dummy_prefill, runner, buckets.shapes[0], num_rows, flags)
    lengths = range(1, buckets.largest.width + 1)
    without_context = {buckets.fit(1, n, cdiv(n, runner.block_size)) for n in lengths}
    for shape in reversed(buckets.shapes):
        for num_rows in row_counts:
            yield partial(dummy_prefill, runner, shape, num_rows, _NO_FLAGS)
        if shape in without_context:
            yield partial(dummy_prefill, runner, shape, 1, _NO_FLAGS, start=0)


def _decodes(runner: HPUModelRunner) -> Iterator[Callable[[], None]]:
    sampled = set()
    for shape in reversed(runner.batcher.decode_buckets.shapes):
        variants = _DRAFTER_VARIANTS if shape[:2] in sampled else _SAMPLER_VARIANTS
        if isinstance(runner, HPUSpecDecodeModelRunner) and shape[:2] not in sampled:
            yield partial(_read_drafts, runner, shape)
        sampled.add(shape[:2])
        for flags in variants:
            yield partial(dummy_decode, runner, shape, flags)


def dummy_request(flags: SamplingFlags) -> RequestState:
    """It has the null slot, and options that change no logit whichever stages run."""
    return RequestState("", SamplingParams(), flags=flags, prefill_token_ids=[0, 0])


def dummy_prefill(
    runner: HPUModelRunner, shape: Shape, num_rows: int, flags: SamplingFlags, start: int = 1
) -> None:
    # The chunk ends its prompt, so it samples. If it has two tokens, it has a logprob too.
    length = min(shape.width, 2)
    request = replace(
        dummy_request(flags), prefill_token_ids=[0] * (start + length), prompt_logprobs=[]
    )
    batch = _with_row(runner.batcher.build_prefill(shape, num_rows), Row(request, start, length))
    queued = runner.prefill(batch)
    if length == 1:  # Such a chunk has a logprob only if its prompt goes on.
        request.prefill_token_ids.append(0)
        runner.prefill(batch)
    for read in request.prompt_logprobs or ():
        read()
    for observer in runner.observers:
        observer.warm_up(queued)


def dummy_decode(runner: HPUModelRunner, shape: Shape, flags: SamplingFlags) -> None:
    batch = _with_row(runner.batcher.build_decode(shape), Row(dummy_request(flags), 2, shape.width))
    queued = runner.decode(batch)
    for observer in runner.observers:
        observer.warm_up(queued)


def _read_drafts(runner: HPUSpecDecodeModelRunner, shape: Shape) -> None:
    """A grammar does this, and the copy may have to be compiled."""
    if shape.width > 1:
        row = Row(dummy_request(SamplingFlags.GRAMMAR), 2, shape.width)
        runner.read_drafts(_with_row(runner.batcher.build_decode(shape), row))()


def _with_row(padding: Batch, row: Row) -> Batch:
    """The row steers the host's code. The device sees only padding, so no slot advances."""
    return replace(padding, rows=[row], flags=row.request.flags)


def is_quiet(runner: HPUModelRunner) -> bool:
    """Whether to draw no progress bar."""
    return not (runner.config.load_config.use_tqdm_on_load and is_global_first_rank())
