"""The cheapest buckets for each number of graphs.

A bucket has a size (tokens or requests) and a number of KV blocks. Either is called an edge, since
passes are padded up to it. A `Choice` has a few sizes, each with its own edges in blocks. A pass
takes the next size up, and is charged as the largest bucket if it has more blocks than that size's
last edge. Dynamic programming finds the best of all such choices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_specdec.tools.tuning.demand import Bucket, Demand

# At most this many sizes and block counts are tried as edges, unless only one of the two varies.
_CANDIDATES = 48, 96
_MAX_EDGES_PER_SIZE = 24
_ALIGNMENT = 16  # A prefill bucket's tokens are a multiple of this.


class Choice(NamedTuple):
    cost: float
    buckets: list[Bucket]


def best_edges(
    passes: np.ndarray,  # [W, n] how many of each width fit each candidate edge and no smaller one
    prices: np.ndarray,  # [W, n] the price of a pass that is padded to that edge
    overflow: np.ndarray,  # [W] the price of a pass above the last edge chosen
    most: int,
) -> list[tuple[float, list[int]]]:
    """For each number of edges from 0, the least cost and the indices of the edges that give it."""
    below = passes.cumsum(1)
    rest = overflow @ (below[:, -1:] - below)
    # This is the least cost of the passes up to each edge, if that is the largest chosen so far.
    costs = (below * prices).sum(0)
    previous: list[np.ndarray] = []
    results: list[tuple[float, list[int]]] = [(float(overflow @ below[:, -1]), [])]
    between = below[:, :, None] - below[:, None]  # [W, edge, the edge before it]
    steps = (between * prices[:, :, None]).sum(0)
    steps[np.triu_indices(len(costs))] = np.inf
    for _ in range(min(most, len(costs))):
        edges = [int((costs + rest).argmin())]
        for earlier in reversed(previous):
            edges.append(int(earlier[edges[-1]]))
        results.append((float((costs + rest).min()), edges[::-1]))
        totals = steps + costs
        previous.append(totals.argmin(1))
        costs = totals.min(1)
    return results


def best_by_count(demand: Demand, most: int) -> list[Choice]:
    """Find the best choice of at most n buckets beside the largest, for each n up to `most`."""
    by_size, by_blocks = demand.counts.sum((0, 2)), demand.counts.sum((0, 1))
    sizes = _candidates(by_size, 1 if demand.decoding else _ALIGNMENT)
    blocks = _candidates(by_blocks, 1)
    if not len(sizes):
        return [Choice(0.0, [demand.top])] * (most + 1)
    if min(len(sizes), len(blocks)) > 1:
        sizes, blocks = map(_thinned, (sizes, blocks), _CANDIDATES, (by_size, by_blocks))
    # table[s, w, b] counts the passes within the first s sizes whose next edge up is blocks[b].
    table = np.diff(demand.up_to_size[:, sizes].cumsum(2)[:, :, blocks], prepend=0)
    table = np.pad(table, [(0, 0), (1, 0), (0, 0)]).swapaxes(0, 1)
    overflow = demand.price(*demand.top)
    per_size = most if len(sizes) == 1 else min(most, _MAX_EDGES_PER_SIZE)

    # costs[s, n] is the least cost of the passes within the first s sizes, with n buckets.
    costs = np.full((len(sizes) + 1, most + 1), np.inf)
    costs[0, 0] = 0
    chosen: dict[tuple[int, int], list[Bucket]] = {(0, 0): []}  # the buckets that have that cost
    for end, size in enumerate(sizes.tolist(), 1):
        prices, buckets = demand.price(size, blocks), [(size, edge) for edge in blocks.tolist()]
        for start in range(end):
            for cost, edges in best_edges(table[end] - table[start], prices, overflow, per_size):
                own = [buckets[edge] for edge in edges]
                totals = costs[start, : most + 1 - len(own)] + cost
                for before in np.flatnonzero(totals < costs[end, len(own) :]).tolist():
                    costs[end, before + len(own)] = totals[before]
                    chosen[end, before + len(own)] = chosen[start, before] + own
    counts = [int(costs[-1, : n + 1].argmin()) for n in range(most + 1)]  # Fewer may be as good.
    return [Choice(costs[-1, n], sorted({*chosen[end, n], demand.top})) for n in counts]


def _candidates(passes: np.ndarray, alignment: int) -> np.ndarray:
    """The values that occur, rounded up. An edge anywhere else would only add padding."""
    return np.unique(np.minimum(-(-passes.nonzero()[0] // alignment) * alignment, len(passes) - 1))


def _thinned(candidates: np.ndarray, most: int, passes: np.ndarray) -> np.ndarray:
    """Keep half at quantiles of the passes, and half spaced geometrically for rare, large ones."""
    if len(candidates) <= most:
        return candidates
    below = passes.cumsum()
    common = below.searchsorted(np.linspace(0, below[-1], most // 2 + 1)[1:])
    spread = np.geomspace(max(candidates[0], 1), candidates[-1], most // 2).round()
    return np.unique(candidates[candidates.searchsorted(np.concatenate([common, spread]))])


def share_budget(
    demands: Sequence[Demand], by_count: Sequence[Sequence[Choice]], graphs: int
) -> list[list[Bucket]]:
    """The best prefill and decode buckets that together take at most that many graphs."""
    (prefills, decodes), decode_graphs = by_count, demands[1].graphs
    splits = [
        (prefills[min(graphs - 1 - count * decode_graphs, len(prefills) - 1)], decode)
        for count, decode in enumerate(decodes[: (graphs - 1) // decode_graphs], 1)
    ]
    best = min(splits, key=lambda split: sum(choice.cost for choice in split))
    return [choice.buckets for choice in best]
