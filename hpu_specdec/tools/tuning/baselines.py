"""The buckets that tuned ones are compared with."""

from collections.abc import Callable

import numpy as np

from hpu_specdec.buckets.ladders import Ranges
from hpu_specdec.buckets.shapes import decode_buckets, prefill_buckets
from hpu_specdec.config.limits import GAUDI, cdiv
from hpu_specdec.tools.tuning.demand import Bucket, Demand
from hpu_specdec.tools.tuning.optimiser import Choice
from hpu_specdec.tools.tuning.plan import TuningPlan

SPACINGS: dict[str, Callable] = {"exponential": np.geomspace, "linear": np.linspace}
_MAX_GRID_SIDE = 24  # the most sizes in a grid, and the most edges in blocks for each size


def our_defaults(plan: TuningPlan) -> list[list[Bucket]]:
    sizes = plan.max_model_len, plan.block_size, Ranges()
    prefills = prefill_buckets(
        GAUDI, plan.max_prefill_batch, plan.max_prefill_tokens, *sizes
    ).shapes
    decodes = decode_buckets(GAUDI, plan.max_decode_batch, [1], *sizes).shapes
    return [
        [(s.query_len, s.blocks) for s in prefills],
        [(s.batch_size, s.blocks) for s in decodes],
    ]


def our_default_graphs(plan: TuningPlan) -> int:
    """Wide rows have fewer of the default buckets than narrow ones."""
    sizes = plan.max_model_len, plan.block_size, Ranges()
    decodes = decode_buckets(GAUDI, plan.max_decode_batch, plan.widths, *sizes).shapes
    return len(our_defaults(plan)[0]) + sum(
        plan.decode_graphs(shape.query_len) for shape in decodes
    )


def best_grids(demand: Demand, spacing: Callable, most: int) -> list[Choice]:
    """Work as `best_by_count` does, but choose only among grids with that spacing."""
    grids = {
        tuple(grid)
        for sizes in range(1, min(most + 1, _MAX_GRID_SIDE) + 1)
        for edges in range(1, min(2 * (most + 1) // sizes, _MAX_GRID_SIDE) + 1)
        if len(grid := _grid(demand, spacing, sizes, edges)) <= most + 1
    }
    choices = [Choice(demand.padded(grid).cost, list(grid)) for grid in sorted(grids)]
    return [min(c for c in choices if len(c.buckets) <= count + 1) for count in range(most + 1)]


def _grid(demand: Demand, spacing: Callable, sizes: int, edges: int) -> list[Bucket]:
    """Space out that many sizes, and for each that many edges over the blocks that it can have."""
    plan, (largest, most) = demand.plan, demand.top

    def ladder(low: int, high: int, count: int) -> list[int]:
        return np.ceil(spacing(high, min(low, high), count).round(6)).astype(int).tolist()

    grid = set()
    for size in ladder(1 if demand.decoding else plan.block_size, largest, sizes):
        low = size if demand.decoding else cdiv(size, plan.block_size)
        high = min(size * plan.request_blocks, most) if demand.decoding else most
        if plan.for_vllm_gaudi and not demand.decoding:  # It counts only earlier blocks, from 0.
            grid |= {(size, n - 1) for n in ladder(1, most + 1, edges)}
        else:
            grid |= {(size, n) for n in ladder(low, high, edges)}
    return sorted(grid)
