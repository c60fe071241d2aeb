"""`hpu-specdec tune-buckets`: from its options to its files."""

import json
from typing import Any

from tqdm import tqdm

from hpu_specdec.buckets.files import BucketFile
from hpu_specdec.config.limits import cdiv
from hpu_specdec.config.textfiles import write_text
from hpu_specdec.tools.tuning.args import TuningArgs
from hpu_specdec.tools.tuning.baselines import BASELINES, our_defaults
from hpu_specdec.tools.tuning.demand import Bucket, waste
from hpu_specdec.tools.tuning.optimiser import best_by_count, share_budget
from hpu_specdec.tools.tuning.report import Result, Scored, as_page, as_text
from hpu_specdec.tools.tuning.traffic import load_traffic, trace_header


def tune_buckets(**options: Any) -> None:
    given = {name: value for name, value in options.items() if value is not None}
    if header := trace_header(given["source"]):
        given = {"block_size": header.block_size, "drafts": header.drafts} | given
    args = TuningArgs(**given)
    page = args.report or args.output.with_suffix(".html")
    if len({path.resolve() for path in (args.source, args.output, page)}) < 3:
        raise ValueError("The input, --output and --report must be three different files.")
    for path in (args.output, page):
        path.parent.mkdir(parents=True, exist_ok=True)

    result = tune(args)
    spell = _as_vllm_gaudis if args.for_vllm_gaudi else _as_ours
    write_text(args.output, spell(args, *result.compared["tuned"].buckets))
    page.write_text(as_page(result), encoding="utf-8", errors="replace")
    print(f"\n{as_text(result)}\n\nWrote {args.output} and {page}.")


def tune(args: TuningArgs) -> Result:
    """Tune buckets for the traffic, and score them beside the usual ones."""
    traffic = load_traffic(args)

    def scored(buckets: list[list[Bucket]]) -> Scored:
        graphs = sum(d.graphs * len(own) for d, own in zip(traffic.scoring, buckets, strict=True))
        return Scored(graphs, waste(traffic.scoring, buckets), buckets)

    least, most, curves = sum(demand.graphs for demand in traffic.tuning), 2 * args.max_graphs, {}
    for name, method in tqdm({"tuned": best_by_count, **BASELINES}.items(), "Optimising"):
        by_count = [method(demand, most // demand.graphs) for demand in traffic.tuning]
        budgets = range(least, most + 1)
        curves[name] = [scored(share_budget(traffic.tuning, by_count, n)) for n in budgets]
    compared = {name: curve[args.max_graphs - least] for name, curve in curves.items()}
    if not args.for_vllm_gaudi:
        buckets, graphs = our_defaults(traffic.args)
        compared["our defaults"] = scored(buckets)._replace(graphs=graphs)
    return Result(traffic, compared, curves)


def _as_ours(args: TuningArgs, prefill: list[Bucket], decode: list[Bucket]) -> str:
    file = BucketFile(version=1, block_size=args.block_size, prefill=prefill, decode=decode)
    fields = (f'  "{key}": {json.dumps(value)}' for key, value in file.model_dump().items())
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _as_vllm_gaudis(args: TuningArgs, prefill: list[Bucket], decode: list[Bucket]) -> str:
    # vllm-gaudi drops a prompt bucket with more blocks than can precede a token, and a decode
    # bucket with fewer blocks than requests, so both are brought within those bounds.
    most = cdiv(args.max_model_len - 1, args.block_size)
    lines = ["# For VLLM_BUCKETING_FROM_FILE: (batch, query, blocks)"]
    lines += [f"(1, {size}, {min(blocks, most)})" for size, blocks in prefill]
    lines += [f"({rows}, 1, {max(blocks, rows)})" for rows, blocks in decode]
    return "\n".join(lines) + "\n"
