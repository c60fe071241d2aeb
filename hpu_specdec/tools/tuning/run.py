"""`hpu-specdec tune-buckets`: from its options to its files."""

import json
from typing import Any

from hpu_specdec.buckets.files import BucketFile
from hpu_specdec.config.limits import cdiv
from hpu_specdec.config.textfiles import write_text
from hpu_specdec.tools.tuning.demand import Bucket
from hpu_specdec.tools.tuning.plan import TuningPlan
from hpu_specdec.tools.tuning.report import print_report, write_page
from hpu_specdec.tools.tuning.traffic import trace_header
from hpu_specdec.tools.tuning.tune import tune


def tune_buckets(**options: Any) -> None:
    given = {name: value for name, value in options.items() if value is not None}
    # A trace's header gives the widths, and the defaults for the block size and the drafts.
    plan = TuningPlan(**(trace_header(given["source"]) or {}) | given)
    page = plan.report or plan.output.with_suffix(".html")
    if len({path.resolve() for path in (plan.source, plan.output, page)}) < 3:
        raise ValueError("The input, --output and --report must be three different files.")
    for path in (plan.output, page):
        path.parent.mkdir(parents=True, exist_ok=True)

    result = tune(plan)
    spell = _as_vllm_gaudis if plan.for_vllm_gaudi else _as_ours
    write_text(plan.output, spell(plan, *result.compared["tuned"].buckets))
    write_page(result, page)
    print_report(result)
    print(f"\nWrote {plan.output} and {page}.")


def _as_ours(plan: TuningPlan, prefill: list[Bucket], decode: list[Bucket]) -> str:
    file = BucketFile(version=1, block_size=plan.block_size, prefill=prefill, decode=decode)
    fields = (f'  "{key}": {json.dumps(value)}' for key, value in file.model_dump().items())
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _as_vllm_gaudis(plan: TuningPlan, prefill: list[Bucket], decode: list[Bucket]) -> str:
    # vllm-gaudi drops a prompt bucket with more blocks than can precede a token, and a decode
    # bucket with fewer blocks than requests, so both are brought within those bounds.
    most = cdiv(plan.max_model_len - 1, plan.block_size)
    lines = ["# For VLLM_BUCKETING_FROM_FILE: (batch, query, blocks)"]
    lines += [f"(1, {size}, {min(blocks, most)})" for size, blocks in prefill]
    lines += [f"({rows}, 1, {max(blocks, rows)})" for rows, blocks in decode]
    return "\n".join(lines) + "\n"
