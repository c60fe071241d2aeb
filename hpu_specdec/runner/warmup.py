"""Driving the runner with dummy requests, to measure its memory and to capture its graphs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from tqdm import tqdm
from vllm import SamplingParams
from vllm.distributed.parallel_state import is_global_first_rank

from hpu_specdec.buckets.prefill_batching import takes_several
from hpu_specdec.buckets.shapes import Shape
from hpu_specdec.config.limits import cdiv
from hpu_specdec.config.snapshots import NULL_SNAPSHOT
from hpu_specdec.config.widths import DraftPlan, Proposers, proposer_choices, proposers_of
from hpu_specdec.ops.corpus import WRITE_SIZE
from hpu_specdec.ops.input_batch import NULL_BLOCK
from hpu_specdec.runner.batch import Batch, ScheduledRequest
from hpu_specdec.runner.model_runner import HPUModelRunner
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.spec_decode_runner import HPUSpecDecodeModelRunner
from hpu_specdec.runner.states.requests import NULL_SLOT, RequestState
from hpu_specdec.scheduler.history import CorpusTags

_NO_FLAGS, _ALL_FLAGS = SamplingFlags.NONE, ~SamplingFlags.NONE
# Between them, requests with these flags reach every graph of the sampler.
_SAMPLER_VARIANTS = (
    _ALL_FLAGS,
    ~(SamplingFlags.RANDOM | SamplingFlags.BAD_WORDS),
    SamplingFlags.RANDOM,
    _NO_FLAGS,
)
# Only these flags matter to the graphs that vary with the blocks.
_DRAFTER_VARIANTS = SamplingFlags.RANDOM | SamplingFlags.GRAMMAR, _NO_FLAGS


def measure_working_memory(runner: HPUModelRunner) -> int:
    """The bytes that the largest prefill or decode needs, drafting and sampling included."""
    runner.initialize_kv_cache(num_blocks=1)
    batcher = runner.batcher

    def largest_passes() -> None:
        prefills = batcher.prefill_buckets
        shapes = {prefills.largest}
        # Latent attention holds all the scores of a short chunk, and of no longer one.
        if runner.config.model_config.use_mla:
            shapes |= {prefills.of_query_len(n).largest for n in prefills.query_lens}
        for shape in sorted(shapes):
            dummy_prefill(runner, shape, _batch_sizes(runner, shape)[-1], _ALL_FLAGS)
        # A narrower pass needs less memory, unless it may have more requests or blocks.
        decodes = batcher.decode_buckets
        largest = (decodes.of_query_len(query_len).largest for query_len in decodes.query_lens)
        for shape in {(each.batch_size, each.blocks): each for each in largest}.values():
            dummy_decode(runner, shape, _ALL_FLAGS, gathers_all=True)
        for run in islice(_images(runner), 1):
            run()

    return runner.device.peak_memory(largest_passes)


def warm_up_passes(runner: HPUModelRunner) -> list[Callable[[], None]]:
    passes, lora = [*_prefills(runner), *_decodes(runner)], runner.target.lora
    if lora is not None and lora.has_experts:
        # Each pass has graphs with adapters in its experts, and graphs without.
        adapting = partial(setattr, lora, "adapts_experts")
        passes = [partial(adapting, True), *passes, partial(adapting, False), *passes]
    return [*_images(runner), *passes]


def capture_graphs(runner: HPUModelRunner) -> None:
    runs, passes = range(runner.device.graphs.warm_up_runs), warm_up_passes(runner)
    with runner.device.graphs.compile_only(runner.written_tensors()):
        for flags in (_ALL_FLAGS, _NO_FLAGS) * len(runs):
            runner.add_request(request := dummy_request(flags))
            runner.sampler.read_output([ScheduledRequest(request, 0, 1)])()
            if runner.snapshots is not None:
                runner.snapshots.save(NULL_SLOT, NULL_SNAPSHOT)
                runner.snapshots.restore(NULL_SLOT, NULL_SNAPSHOT)
            if runner.target.places is not None:
                runner.target.places.exchange(*np.full((2, 1), NULL_BLOCK))
            if isinstance(runner, HPUSpecDecodeModelRunner):  # The first cell holds a place.
                runner.write_corpus(torch.zeros(2, WRITE_SIZE, dtype=torch.int32))
        for run in tqdm(passes, "Capturing graphs", unit="pass", disable=is_quiet(runner)):
            for _ in runs:
                run()


def capture_mrope(runner: HPUModelRunner) -> None:
    """These graphs have to run, since they write a table that could not be cleared afterwards."""
    if (mrope := runner.target.mrope) is not None:
        for size in runner.batcher.prefill_buckets.query_lens * runner.device.graphs.warm_up_runs:
            mrope.rows_for(torch.zeros(3, size, dtype=torch.int32))


# The largest shapes come first, so that smaller ones reuse their memory.


def _images(runner: HPUModelRunner) -> Iterator[Callable[[], None]]:
    if (encoder := runner.target.encoder) is not None:
        for size in reversed(encoder.bucket_sizes):
            yield partial(encoder.encode_blank, size)


def _prefills(runner: HPUModelRunner) -> Iterator[Callable[[], None]]:
    buckets, batch_sizes = runner.batcher.prefill_buckets, runner.batcher.prefill_batch_sizes
    # The sampler sees one token of each request, whatever the shape.
    for num_reqs in reversed(batch_sizes):
        for flags in _SAMPLER_VARIANTS:
            yield partial(dummy_prefill, runner, buckets.shapes[0], num_reqs, flags)
    lengths = range(1, buckets.largest.query_len + 1)
    without_context = {buckets.fit(1, n, cdiv(n, runner.block_size)) for n in lengths}
    for shape in reversed(buckets.shapes):
        for num_reqs in _batch_sizes(runner, shape):
            yield partial(dummy_prefill, runner, shape, num_reqs, _NO_FLAGS)
        if shape in without_context:
            yield partial(dummy_prefill, runner, shape, 1, _NO_FLAGS, start=0)


def _batch_sizes(runner: HPUModelRunner, shape: Shape) -> Sequence[int]:
    sizes = runner.batcher.prefill_batch_sizes
    is_shared = takes_several(shape, runner.block_size, runner.device.limits)
    return sizes if is_shared else sizes[:1]


def _decodes(runner: HPUModelRunner) -> Iterator[Callable[[], None]]:
    sampled = set()
    for shape in reversed(runner.batcher.decode_buckets.shapes):
        size = shape.batch_size, shape.query_len
        variants = _DRAFTER_VARIANTS if size in sampled else _SAMPLER_VARIANTS
        if isinstance(runner, HPUSpecDecodeModelRunner) and size not in sampled:
            yield partial(_other_plans, runner, shape)
        sampled.add(size)
        for budget in (None, *runner.batcher.budgets(shape)):
            for flags in variants:
                yield partial(dummy_decode, runner, shape, flags, budget)
            if _reads_in_place(runner, shape) and runner.batcher.can_gather_all(shape):
                yield partial(dummy_decode, runner, shape, _NO_FLAGS, budget, gathers_all=True)
    if isinstance(runner, HPUSpecDecodeModelRunner):
        for num_tokens in runner.backlog.sizes:
            yield partial(_catch_up, runner, num_tokens)


def _reads_in_place(runner: HPUModelRunner, shape: Shape) -> bool:
    return runner.target.places is not None and shape.batch_size > 1


def dummy_request(flags: SamplingFlags) -> RequestState:
    """It has the null slot, and options that change no logit whichever stages run."""
    tags = CorpusTags(prediction=1)  # No text has it yet, and the corpus is searched for it.
    return RequestState(
        "", SamplingParams(), flags=flags, corpus_tags=tags, prefill_token_ids=[0, 0]
    )


def dummy_prefill(
    runner: HPUModelRunner, shape: Shape, num_reqs: int, flags: SamplingFlags, start: int = 1
) -> None:
    # The chunk ends its prompt, so it samples. If it has two tokens, it has a logprob too.
    length = min(shape.query_len, 2)
    request = replace(
        dummy_request(flags), prefill_token_ids=[0] * (start + length), prompt_logprobs=[]
    )
    batch = _with_request(
        runner.batcher.build_prefill(shape, num_reqs), ScheduledRequest(request, start, length)
    )
    queued = runner.prefill(batch)
    if length == 1:  # Such a chunk has a logprob only if its prompt goes on.
        request.prefill_token_ids.append(0)
        runner.prefill(batch)
    for read in request.prompt_logprobs or ():
        read()
    for observer in runner.observers:
        observer.warm_up(queued)


def dummy_decode(
    runner: HPUModelRunner,
    shape: Shape,
    flags: SamplingFlags,
    budget: int | None = None,
    proposers: Proposers = (),
    gathers_all: bool = False,
) -> None:
    order = np.arange(0) if _reads_in_place(runner, shape) and not gathers_all else None
    batch = _with_request(
        runner.batcher.build_decode(shape, (), budget, order),
        ScheduledRequest(replace(dummy_request(flags), num_computed_tokens=2), 2, shape.query_len),
    )
    queued = runner.decode(batch, DraftPlan(proposers=proposers or proposers_of(runner.config)))
    for observer in runner.observers:
        observer.warm_up(queued)


def _other_plans(runner: HPUSpecDecodeModelRunner, shape: Shape) -> None:
    """Their graphs vary with the batch size and the query length, but not with the blocks."""
    if shape.query_len > 1:
        # A grammar reads its drafts, and the copy may have to be compiled.
        request = ScheduledRequest(dummy_request(SamplingFlags.GRAMMAR), 2, shape.query_len)
        batch = _with_request(runner.batcher.build_decode(shape), request)
        runner.read_drafts(batch, DraftPlan(proposers=tuple(runner.proposers)))()
        for proposers in proposer_choices(runner.config)[1:]:
            dummy_decode(runner, shape, _NO_FLAGS, proposers=proposers)


def _catch_up(runner: HPUSpecDecodeModelRunner, num_tokens: int) -> None:
    """The device's own count says which tokens are real, and all of those are padding."""
    runner.backlog.num_tokens = num_tokens
    runner.catch_up()
    runner.backlog.length.zero_()  # The graph that does so may not have run.


def _with_request(padding: Batch, request: ScheduledRequest) -> Batch:
    """The request steers the host's code. The device sees only padding, so no slot advances."""
    return replace(padding, requests=[request], flags=request.state.flags)


def is_quiet(runner: HPUModelRunner) -> bool:
    """Whether to draw no progress bar."""
    return not (runner.config.load_config.use_tqdm_on_load and is_global_first_rank())
