"""A model of vLLM's continuous batching, which turns a log of requests into passes."""

import numba
import numpy as np
from tqdm import tqdm

from hpu_specdec.buckets.prefill_batching import prefill_cost
from hpu_specdec.config.limits import GAUDI
from hpu_specdec.config.numba_cache import compile_with_cache
from hpu_specdec.tools.tuning.args import TuningArgs
from hpu_specdec.tools.tuning.demand import Demand, no_demand

# The log is replayed in slices of this many requests, to show progress. Each finds the server idle.
_SLICE = 50_000
_prefill_cost = numba.njit(prefill_cost)
_COST_TERMS = GAUDI.min_prefill_tokens, GAUDI.keys_per_token


def replay(args: TuningArgs, requests: np.ndarray) -> tuple[Demand, Demand]:
    """`requests` is [n, 3] and in order: arrival in seconds, prompt length, output length."""
    prefill, decode = no_demand(args)
    engine = (args.max_num_seqs, args.max_num_batched_tokens, args.block_size, args.drafts)
    batching = args.pass_limits[1], args.for_vllm_gaudi
    rates = (args.step_ms / 1000, args.token_ms / 1000, float(args.acceptance))
    counts = prefill.counts[0], decode.counts[0]  # A replay has one width.
    with tqdm(desc="Replaying", total=len(requests), unit="request", unit_scale=True) as bar:
        for start in range(0, len(requests), _SLICE):
            part = requests[start : start + _SLICE]
            arrivals = (part[:, 0] - part[0, 0]) / args.load
            lengths = np.ascontiguousarray(part[:, 1:], np.int64)
            tokens = _run(arrivals, lengths, engine, rates, *batching, *counts)
            prefill.tokens, decode.tokens = prefill.tokens + tokens[0], decode.tokens + tokens[1]
            bar.update(len(part))
    return prefill, decode


@numba.njit
def _pays_to_batch(tokens: int, keys: int, more_tokens: int, more_keys: int) -> bool:
    """The runner weighs the same costs, but after padding, which is not known before tuning."""
    apart = _prefill_cost(tokens, keys, *_COST_TERMS)
    apart += _prefill_cost(more_tokens, more_keys, *_COST_TERMS)
    return _prefill_cost(tokens + more_tokens, keys + more_keys, *_COST_TERMS) <= apart


@compile_with_cache(
    numba.njit,
    "(f8[::1], i8[:, ::1], UniTuple(i8, 4), UniTuple(f8, 3), i8, b1, i8[:, ::1], i8[:, ::1])",
)
def _run(
    arrivals: np.ndarray,
    lengths: np.ndarray,
    engine: tuple[int, int, int, int],
    rates: tuple[float, float, float],
    max_chunks: int,
    blocks_before: bool,
    prefills: np.ndarray,
    decodes: np.ndarray,
) -> tuple[int, int]:
    """Count each pass in `prefills` or `decodes`, and return the tokens of each kind.

    As in vLLM, running requests get a step's token budget first, and then those that wait.
    """
    np.random.seed(0)
    max_running, budget, block_size, drafts = engine
    step_seconds, token_seconds, acceptance = rates
    widest, tallest, most_blocks = len(prefills) - 1, len(decodes) - 1, decodes.shape[1] - 1
    request_blocks = prefills.shape[1] - 1
    # A running request has its number, its computed tokens, and the drafts just rejected.
    running = np.zeros((max_running, 3), np.int64)
    count = admitted = prefill_tokens = decode_tokens = 0
    now = 0.0
    while count or admitted < len(arrivals):
        now = now if count else max(now, arrivals[admitted])
        left, rows, blocks, index, staying = budget, 0, 0, 0, 0
        chunks = batched_tokens = batched_blocks = 0  # of the prefill that is being filled
        while True:
            if index == count:
                due = admitted < len(arrivals) and arrivals[admitted] <= now
                if not (due and left and count < max_running):
                    break
                running[count] = admitted, 0, 0
                count, admitted = count + 1, admitted + 1
            number, computed, rejected = running[index]
            prompt, output = lengths[number]
            index += 1

            if computed < prompt:
                end = min(prompt, computed + left)
                for start in range(computed, end, widest):
                    size = min(widest, end - start)
                    own = -(-(start if blocks_before else start + size) // block_size)
                    fits = (
                        batched_tokens + size <= widest and batched_blocks + own <= request_blocks
                    )
                    sizes = batched_tokens, batched_blocks * block_size, size, own * block_size
                    if chunks and not (chunks < max_chunks and fits and _pays_to_batch(*sizes)):
                        prefills[batched_tokens, batched_blocks] += 1
                        chunks = batched_tokens = batched_blocks = 0
                    chunks += 1
                    batched_tokens, batched_blocks = batched_tokens + size, batched_blocks + own
                left, prefill_tokens = left - (end - computed), prefill_tokens + end - computed
                computed = end
            elif left:
                # Asynchronous scheduling gives out blocks as if the last drafts were all accepted.
                width = min(1 + drafts, left)
                own = min(-(-(computed + rejected + width) // block_size), request_blocks)
                if rows == tallest or blocks + own > most_blocks:
                    decodes[rows, blocks] += 1
                    rows = blocks = 0
                rows, blocks = rows + 1, blocks + own
                left, decode_tokens = left - width, decode_tokens + width
                # It also runs a request for one step after its last token.
                if computed >= prompt + output - 1:
                    continue
                sampled = 1
                while sampled < width and np.random.random() < acceptance:
                    sampled += 1
                computed, rejected = computed + sampled, width - sampled
            running[staying] = number, computed, rejected
            staying += 1
        count = staying
        prefills[batched_tokens, batched_blocks] += chunks > 0
        decodes[rows, blocks] += rows > 0
        now += step_seconds + token_seconds * (budget - left)
    return prefill_tokens, decode_tokens
