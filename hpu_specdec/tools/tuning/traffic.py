"""Turning a shape trace or a request log into passes to tune on, and passes to score on."""

import json
import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from hpu_specdec.buckets import trace
from hpu_specdec.config.limits import MAX_TREE_NODES, cdiv
from hpu_specdec.config.textfiles import file_error, read_lines
from hpu_specdec.config.widths import MAX_WIDTHS
from hpu_specdec.tools.tuning.demand import Demand, no_demand
from hpu_specdec.tools.tuning.logs import MAX_BYTES, read_log
from hpu_specdec.tools.tuning.plan import ENGINE_RANGES, TuningPlan

_FOR_LOGS = ("acceptance", "load", "step_ms", "token_ms")
_COMMON = (
    0.05  # of the decodes. Under a fixed k, only those at the end of the context are narrower.
)


@dataclass
class Traffic:
    tuning: tuple[Demand, Demand]
    scoring: tuple[Demand, Demand]
    notes: list[str]


def trace_header(path: Path) -> dict[str, Any] | None:
    """Return what a shape trace says of its engine, or None if the file is not one."""
    line = next((line for line in read_lines(path, MAX_BYTES) if line.strip()), "")
    return _header(path, 1, line) if trace.FORMAT in line[:256] else None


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
    if version < 3:
        return sizes
    widths, packed = header.get("widths"), header.get("packed_widths")
    if not (_are_widths(widths) and widths and _are_widths(packed) and {*packed} <= {*widths}):
        cause = f"it needs up to {MAX_WIDTHS} widths of 1 to {MAX_TREE_NODES}, with the packed ones"
        raise file_error(path, cause, number)
    return sizes | {"recorded_widths": tuple(sorted({*widths})), "packed_widths": tuple(packed)}


def _are_widths(found: Any) -> bool:
    is_list = isinstance(found, list) and len(found) <= MAX_WIDTHS
    return is_list and all(type(each) is int and 1 <= each <= MAX_TREE_NODES for each in found)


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
    passes, plan = _read_passes(plan)
    notes = [f"{len(passes):,} recorded passes."]
    for name in (name for name in _FOR_LOGS if getattr(plan, name) != getattr(TuningPlan, name)):
        notes.append(f"--{name.replace('_', '-')} is ignored, since only a log is replayed.")
    plan = _with_widths(plan, passes, notes)
    demands, too_large = [], 0
    for part in _split(plan, passes, notes):
        prefill, decode = no_demand(plan)
        for (kind, *sizes), count in Counter(part).items():
            if kind == "p":
                demand, index, own = prefill, 0, _prefills(plan, sizes)
            else:
                demand, (index, *own) = decode, _decode(plan, *sizes)
            for size, tokens, blocks in own:
                if size > demand.top[0] or blocks > demand.top[1]:
                    too_large += count
                else:
                    demand.counts[index, size, blocks] += count
                    demand.tokens += count * tokens
        demands.append((prefill, decode))
    if too_large:
        notes.append(f"{too_large:,} exceed --max-model-len or the batch sizes, and are left out.")
    if not all(prefill.tokens + decode.tokens for prefill, decode in demands):
        raise _nothing_left(plan, notes)
    return Traffic(demands[0], demands[-1], notes)


def _with_widths(plan: TuningPlan, passes: list[tuple], notes: list[str]) -> TuningPlan:
    """A trace before version 3 has no widths, so they are told from the tokens in its rows."""
    chain = (1 + plan.drafts,)
    if old := [fields[2] / fields[1] for fields in passes if fields[0] == "d" and len(fields) == 4]:
        filled = Counter(old).most_common(MAX_WIDTHS)
        common = {int(n) for n, count in filled if n.is_integer() and count >= _COMMON * len(old)}
        widths = {*plan.recorded_widths, *common, max(math.ceil(max(old)), *chain)} - {0}
        plan = replace(plan, recorded_widths=tuple(sorted(widths)))
    if plan.widths == chain:
        return plan
    if plan.for_vllm_gaudi:
        notes.append(f"vllm-gaudi has no trees or adaptive k, so each row counts as {chain[0]}.")
        return replace(plan, recorded_widths=(), pruned_widths=())
    listed = ", ".join(map(str, plan.widths))
    notes.append(f"A decode's rows have the width{'s' * (len(plan.widths) > 1)} {listed}.")
    if old:
        notes.append("That is an estimate, since a trace before version 3 records no widths.")
    return plan


def _decode(
    plan: TuningPlan, rows: int, tokens: int, blocks: int, width: int | None = None
) -> tuple[int, list[int]]:
    """The index of a recorded decode's width, and its size, tokens and blocks."""
    if plan.for_vllm_gaudi:
        return 0, [rows, rows * plan.widths[0], blocks]
    return bisect_left(plan.widths, width or cdiv(tokens, rows)), [rows, tokens, blocks]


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


def _read_passes(plan: TuningPlan) -> tuple[list[tuple], TuningPlan]:
    """Return the passes, and the plan with any widths that the headers name."""
    passes, broken = [], None
    known: dict[str, tuple] = {}  # Most lines repeat, so each is parsed once.
    lines = tqdm(read_lines(plan.source, MAX_BYTES), "Reading", unit="pass", unit_scale=True)
    for number, line in enumerate(lines, 1):
        if line.startswith("{") and line.rstrip().endswith("}"):
            header = _header(plan.source, number, line)
            if not plan.recorded_widths:  # A newer server may have added to an older one's trace.
                plan = replace(plan, **{key: header[key] for key in header.keys() - ENGINE_RANGES})
            for name, size in header.items():
                if size != getattr(plan, name):
                    what = name.removeprefix("recorded_")
                    cause = f"it was recorded with {what} {size}, not {getattr(plan, name)}"
                    raise file_error(plan.source, cause, number)
            # A kill may cut a line short, but only just before a restart's header or the end.
            broken = None
        elif line.strip():
            if broken:
                raise file_error(plan.source, "not the sizes of a pass", broken)
            try:
                passes.append(known.get(line) or known.setdefault(line, _parse_pass(line, plan)))
            except (ValueError, RecursionError) as error:
                is_whole = line.startswith("[") and "]" in line
                if is_whole or not isinstance(error, json.JSONDecodeError):  # No kill leaves these.
                    raise file_error(plan.source, "not the sizes of a pass", number) from None
                broken = number
    return passes, plan


def _parse_pass(line: str, plan: TuningPlan) -> tuple:
    match fields := json.loads(line):
        case [_, *sizes] if not all(type(size) is int and 0 <= size < 2**31 for size in sizes):
            is_valid = False
        case ["p", _, _, *others]:
            is_valid = len(others) % 2 == 0
        case ["d", rows, _, _]:
            is_valid = rows > 0
        case ["d", rows, tokens, _, width]:
            is_valid = width in plan.recorded_widths and tokens <= rows * width
        case _:
            is_valid = False
    if not is_valid:
        raise ValueError(line)
    return tuple(fields)
