"""Timing decode passes on this device: for adaptive k, and to tell whether drafts pay."""

import time
from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import accumulate
from typing import Any, NamedTuple

from tqdm import tqdm
from vllm import SamplingParams

from hpu_specdec.config.widths import Proposers, tree_nodes
from hpu_specdec.ops.input_batch import NULL_BLOCK
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.spans import SpanEnd
from hpu_specdec.runner.spec_decode_runner import HPUSpecDecodeModelRunner
from hpu_specdec.runner.states.requests import RequestState
from hpu_specdec.runner.warmup import dummy_request, is_quiet
from hpu_specdec.scheduler.adaptive import Choice, StepCosts

_CONTEXT = 128
_LONG_CONTEXT = 4096  # over all the requests of the pass that prices context
_ROUNDS = 3  # This must be the same on every rank, since passes hold collectives.

Case = tuple[Choice, int, int]  # with the requests of a pass, and the context of each


class TargetCosts(NamedTuple):
    """Seconds of the target and its sampler, by the tokens of a pass."""

    tokens: list[int]  # in order
    seconds: list[float]
    per_token: float  # of context

    def plain_share(self, num_reqs: int, tokens: int, context: int) -> float:
        """How much of the time for so many tokens a pass of plain decoding would need."""
        attention = self.per_token * context
        return min((self._seconds(num_reqs) + attention) / (self._seconds(tokens) + attention), 1)

    def _seconds(self, tokens: int) -> float:
        """A line through the two nearest sizes, since plain passes may have no graphs to time."""
        if len(self.tokens) == 1:
            return self.seconds[0]
        high = min(max(bisect_left(self.tokens, tokens), 1), len(self.tokens) - 1)
        (x0, x1), (y0, y1) = self.tokens[high - 1 : high + 1], self.seconds[high - 1 : high + 1]
        return max(y0 + (y1 - y0) * (tokens - x0) / (x1 - x0), self.seconds[0] / 2)


class _Sizes(NamedTuple):
    batch_sizes: list[int]  # that are timed, each with the `short` context
    short: int
    few: int  # This batch size is timed with the `long` context too.
    long: int

    @classmethod
    def of(cls, runner: HPUSpecDecodeModelRunner) -> "_Sizes":
        max_len = runner.config.model_config.max_model_len
        batch_sizes = sorted({shape.batch_size for shape in runner.batcher.decode_buckets.shapes})
        batch_sizes = batch_sizes[
            : max(bisect_right(batch_sizes, runner.device.limits.max_timed_batch), 1)
        ]
        short = min(_CONTEXT, max_len)
        few = next((n for n in batch_sizes if n * max_len >= _LONG_CONTEXT), batch_sizes[-1])
        return cls(batch_sizes, short, few, min(max(_LONG_CONTEXT // few, 2 * short), max_len))

    def per_token(self, with_short: float, with_long: float) -> float:
        return max(with_long - with_short, 0) / max(self.few * (self.long - self.short), 1)


def time_passes(runner: HPUSpecDecodeModelRunner) -> dict[Proposers, StepCosts]:
    """Greedy passes through the runner's own code, with every request in the null slot."""
    sizes, widths, every = _Sizes.of(runner), runner.widths, tuple(runner.proposers)
    choices = [Choice(width.num_drafts, every) for width in widths]
    # The others may draft without the first, except that they would leave most of a tree empty.
    if others := every[1:] if tree_nodes(runner.config) is None else ():
        choices.append(Choice(widths[1].num_drafts, others))
    shapes = [*((n, sizes.short) for n in sizes.batch_sizes), (sizes.few, sizes.long)]
    found = _time_all(runner, [(choice, *shape) for shape in shapes for choice in choices])

    def seconds(num_drafts: int, proposers: Proposers, shape: tuple[int, int]) -> float:
        spans = found[(Choice(num_drafts, every), *shape)]
        # Lookup takes as long for any number of drafts.
        drafting = spans if proposers == every else found[(choices[-1], *shape)]
        return spans["pass"] - spans.get("draft", 0) + drafting.get("draft", 0)

    max_unpruned_batch = {}
    batch_sizes = sorted({shape.batch_size for shape in runner.batcher.decode_buckets.shapes})
    for width in widths:
        unpruned = [
            n for n in batch_sizes if not runner.batcher.num_kept_tokens(n, width.num_nodes)
        ]
        if unpruned != batch_sizes:
            max_unpruned_batch[width.num_drafts] = max(unpruned, default=0)

    def costs(proposers: Proposers, counts: list[int]) -> StepCosts:
        # A wider pass is never cheaper.
        by_shape = (accumulate((seconds(k, proposers, s) for k in counts), max) for s in shapes)
        *times, long = map(list, by_shape)
        short = times[sizes.batch_sizes.index(sizes.few)]
        per_token = dict(
            zip(counts, accumulate(map(sizes.per_token, short, long), max), strict=True)
        )
        passes = {k: [each[index] for each in times] for index, k in enumerate(counts)}
        return StepCosts(sizes.batch_sizes, sizes.short, passes, per_token, max_unpruned_batch)

    counts = [width.num_drafts for width in widths]
    return {every: costs(every, counts)} | ({others: costs(others, counts[1:])} if others else {})


def time_target(runner: HPUSpecDecodeModelRunner) -> TargetCosts:
    """Time the narrowest passes, up to as many tokens as the largest timed batch has requests."""
    narrowest, sizes = runner.widths[0], _Sizes.of(runner)
    width, choice = narrowest.num_nodes, Choice(narrowest.num_drafts, tuple(runner.proposers))
    timed = sizes.batch_sizes
    batch_sizes = timed[: 1 + max(bisect_left(timed, timed[-1] / width), 1)]
    shapes = [*((n, sizes.short) for n in (*batch_sizes, sizes.few)), (sizes.few, sizes.long)]
    found = _time_all(runner, [(choice, *shape) for shape in shapes])
    by_shape = (found[(choice, *shape)] for shape in shapes)
    *times, short, long = (spans["verify"] + spans["accept"] for spans in by_shape)
    tokens = [n * width for n in batch_sizes]
    return TargetCosts(tokens, list(accumulate(times, max)), sizes.per_token(short, long))


def _time_all(runner: HPUSpecDecodeModelRunner, cases: list[Case]) -> dict[Case, dict[str, float]]:
    """The spans of each case's quickest round. They take turns, so that drift affects all alike."""
    runner.span.is_timing, rounds = True, {case: list[dict[str, float]]() for case in cases}
    for case in tqdm([*rounds] * _ROUNDS, "Timing", unit="pass", disable=is_quiet(runner)):
        rounds[case].append(_time_pass(runner, *case))
    runner.span.is_timing = False
    runner.add_request(dummy_request(SamplingFlags.NONE))
    return {case: min(own, key=lambda spans: spans["pass"]) for case, own in rounds.items()}


def _time_pass(
    runner: HPUSpecDecodeModelRunner, choice: Choice, num_reqs: int, context: int
) -> dict[str, float]:
    drafts, proposers = choice
    num_nodes = next(w.num_nodes for w in runner.widths if w.num_drafts == drafts)
    # Attention may skip the keys that no token sees, so the requests must stand at their end.
    start, params = max(context - num_nodes, 0), SamplingParams(temperature=0)
    request = RequestState("", params, block_ids=[NULL_BLOCK] * context, first_position=start)
    runner.add_request(request)
    scheduled = runner.scheduled_decode(request, start, min(1 + drafts, context))
    passes: list[list[SpanEnd]] = []
    runner.device.synchronize()
    began = time.perf_counter()
    for batch in runner.batcher.decodes([scheduled] * num_reqs):
        if passes:  # The pass before has moved the null slot on, and out of its blocks.
            runner.add_request(request)
        runner.decode(batch, proposers)
        passes.append(runner.span.ends)
    runner.device.synchronize()
    spans: Any = Counter({"pass": time.perf_counter() - began})
    for ends in passes:
        spans.update(runner.span.seconds(ends))
    return spans
