"""Turning a shape trace or a request log into passes to tune on, and passes to score on."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from hpu_specdec.buckets import trace
from hpu_specdec.config.limits import cdiv
from hpu_specdec.config.textfiles import file_error, read_lines
from hpu_specdec.tools.tuning.demand import Demand, no_demand
from hpu_specdec.tools.tuning.logs import MAX_BYTES, read_log
from hpu_specdec.tools.tuning.plan import ENGINE_RANGES, TuningPlan


@dataclass
class Traffic:
    tuning: tuple[Demand, Demand]
    scoring: tuple[Demand, Demand]
    notes: list[str]


def trace_header(path: Path) -> dict[str, Any] | None:
    """Return the block size and the drafts of a shape trace, or None if the file is not one."""
    line = next((line for line in read_lines(path, MAX_BYTES) if line.strip()), "")
    return _header(path, 1, line) if trace.FORMAT in line[:64] else None


def _header(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        header = json.loads(line)
        version, sizes = header["version"], {key: header[key] for key in ENGINE_RANGES}
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if version not in trace.READABLE_VERSIONS or not all(
        type(size) is int for size in sizes.values()
    ):
        raise file_error(path, f"not a trace header of version 1 to {trace.VERSION}", number)
    for name, (low, high) in ENGINE_RANGES.items():
        if not low <= sizes[name] <= high:
            raise file_error(path, f"{name} must be from {low} to {high:,}", number)
    return sizes


def load_traffic(plan: TuningPlan) -> Traffic:
    return _from_trace(plan) if trace_header(plan.source) else _from_log(plan)


def _from_log(plan: TuningPlan) -> Traffic:
    from hpu_specdec.tools.tuning.replay import replay  # Importing it may compile it.

    requests = read_log(plan.source, plan.time_unit)
    _, prompts, outputs = requests.T
    notes = [f"{len(requests):,} requests over {requests[-1, 0]:,.0f} s."]
    if plan.time_unit is None:
        notes.append("If the log is not that long, give the unit of its times with --time-unit.")
    limit = f"--max-model-len {plan.max_model_len}"
    empty, refused = (prompts == 0) | (outputs == 0), prompts >= plan.max_model_len
    cut = ~refused & (prompts + outputs > plan.max_model_len)
    for these, fate in [
        (empty, "have no prompt or no output, and are left out."),
        (refused & ~empty, f"have a prompt too long for {limit}, and are left out."),
        (cut & ~empty, f"would run past {limit}, and are cut short."),
    ]:
        notes += [f"{these.sum():,} {fate}"] if these.any() else []
    np.minimum(outputs, plan.max_model_len - prompts, out=outputs)

    parts = _split(plan, requests[~empty & ~refused], notes)
    demands = [replay(plan, part) for part in parts]
    return Traffic(demands[0], demands[-1], notes)


def _nothing_left(plan: TuningPlan, notes: list[str]) -> ValueError:
    return ValueError(f"{plan.source} leaves nothing to tune or score on. {' '.join(notes)}")


def _split(plan: TuningPlan, items: Any, notes: list[str]) -> list[Any]:
    first = round(len(items) * (1 - plan.hold_out))
    parts = [items[:first], items[first:]] if plan.hold_out else [items]
    if not all(map(len, parts)):
        raise _nothing_left(plan, notes)
    if plan.hold_out:
        notes.append(f"Tuned on the first {first:,}, and scored on the last {len(parts[1]):,}.")
    return parts


def _from_trace(plan: TuningPlan) -> Traffic:
    if plan.time_unit:
        raise ValueError(f"{plan.source} is a shape trace, which has no times for --time-unit.")
    passes = _read_passes(plan)
    notes = [f"{len(passes):,} recorded passes."]
    demands, too_large = [], 0
    for part in _split(plan, passes, notes):
        prefill, decode = no_demand(plan)
        for (kind, *sizes), count in Counter(part).items():
            demand = prefill if kind == "p" else decode
            for size, tokens, blocks in _prefills(plan, sizes) if kind == "p" else [sizes]:
                if size > demand.top[0] or blocks > demand.top[1]:
                    too_large += count
                else:
                    demand.counts[size, blocks] += count
                    demand.tokens += count * tokens
        demands.append((prefill, decode))
    if too_large:
        notes.append(f"{too_large:,} exceed --max-model-len or the batch sizes, and are left out.")
    if not all(prefill.tokens + decode.tokens for prefill, decode in demands):
        raise _nothing_left(plan, notes)
    return Traffic(demands[0], demands[-1], notes)


def _prefills(plan: TuningPlan, sizes: list[int]) -> list[list[int]]:
    """The size, tokens and blocks of each pass that one recorded prefill takes."""
    chunks = list(zip(sizes[::2], sizes[1::2], strict=True))
    if plan.for_vllm_gaudi:  # It packs nothing, and counts only the blocks before a chunk.
        return [[count, count, cdiv(start, plan.block_size)] for start, count in chunks]
    passes: list[list[int]] = []
    for start, count in chunks:
        own = [count, count, cdiv(start + count, plan.block_size)]
        # The default buckets pack more blocks than one sequence has, which a bucket file cannot.
        if passes and passes[-1][2] + own[2] <= plan.request_blocks:
            own = [a + b for a, b in zip(passes.pop(), own, strict=True)]
        passes.append(own)
    return passes


def _read_passes(plan: TuningPlan) -> list[tuple]:
    passes, broken = [], None
    known: dict[str, tuple] = {}  # Most lines repeat, so each is parsed once.
    lines = tqdm(read_lines(plan.source, MAX_BYTES), "Reading", unit="pass", unit_scale=True)
    for number, line in enumerate(lines, 1):
        if line.startswith("{") and line.rstrip().endswith("}"):
            for name, size in _header(plan.source, number, line).items():
                if size != getattr(plan, name):
                    cause = f"it was recorded with {name} {size}, not {getattr(plan, name)}"
                    raise file_error(plan.source, cause, number)
            # A kill may cut a line short, but only just before a restart's header or the end.
            broken = None
        elif line.strip():
            if broken:
                raise file_error(plan.source, "not the sizes of a pass", broken)
            try:
                passes.append(known.get(line) or known.setdefault(line, _parse_pass(line)))
            except json.JSONDecodeError:
                broken = number
            except (ValueError, RecursionError):  # No kill leaves such a line.
                raise file_error(plan.source, "not the sizes of a pass", number) from None
    return passes


def _parse_pass(line: str) -> tuple:
    match json.loads(line):
        case (["p", _, _, *_] | ["d", _, _, _]) as fields:
            is_whole = fields[0] == "d" or len(fields) % 2
            if is_whole and all(type(size) is int and 0 <= size < 2**31 for size in fields[1:]):
                return tuple(fields)
    raise ValueError(line)
