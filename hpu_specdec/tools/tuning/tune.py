"""Tuning buckets for some traffic, and scoring them beside the usual ones."""

from dataclasses import dataclass
from typing import NamedTuple

from tqdm import tqdm

from hpu_specdec.tools.tuning.baselines import (
    SPACINGS,
    best_grids,
    our_default_graphs,
    our_defaults,
)
from hpu_specdec.tools.tuning.demand import Bucket, Totals, waste
from hpu_specdec.tools.tuning.optimiser import best_by_count, share_budget
from hpu_specdec.tools.tuning.plan import TuningPlan
from hpu_specdec.tools.tuning.traffic import Traffic, load_traffic


class Scored(NamedTuple):
    graphs: int
    waste: Totals
    buckets: list[list[Bucket]]  # for prefill, and for decode


@dataclass
class Result:
    plan: TuningPlan
    traffic: Traffic
    compared: dict[str, Scored]  # "tuned" first
    curves: dict[str, list[Scored]]  # for each budget, up to twice the one given


def tune(plan: TuningPlan) -> Result:
    traffic = load_traffic(plan)
    plan = traffic.tuning[0].plan  # It has a trace's widths too.
    least = sum(demand.graphs for demand in traffic.tuning)

    def scored(buckets: list[list[Bucket]]) -> Scored:
        graphs = sum(d.graphs * len(own) for d, own in zip(traffic.scoring, buckets, strict=True))
        return Scored(graphs, waste(traffic.scoring, buckets), buckets)

    budgets, curves = range(least, 2 * plan.max_graphs + 1), {}
    for name in tqdm(["tuned", *SPACINGS], "Optimising", unit="method"):
        by_count = [
            best_by_count(demand, budgets[-1] // demand.graphs)
            if name == "tuned"
            else best_grids(demand, SPACINGS[name], budgets[-1] // demand.graphs)
            for demand in traffic.tuning
        ]
        curves[name] = [scored(share_budget(traffic.tuning, by_count, n)) for n in budgets]
    compared = {name: curve[plan.max_graphs - least] for name, curve in curves.items()}
    if not plan.for_vllm_gaudi:
        defaults = scored(our_defaults(plan))
        compared["our defaults"] = defaults._replace(graphs=our_default_graphs(plan))
    return Result(plan, traffic, compared, curves)
