"""Turning a shape trace or a request log into passes to tune on, and passes to score on."""

import json
import math
import re
from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from tqdm import tqdm

from hpu_specdec.buckets import trace
from hpu_specdec.config.jsonfiles import first_error
from hpu_specdec.config.limits import MAX_DRAFTS, MAX_TREE_NODES, cdiv
from hpu_specdec.config.textfiles import file_error, read_lines
from hpu_specdec.config.widths import MAX_WIDTHS
from hpu_specdec.tools.tuning.args import MAX_BLOCK_SIZE, TuningArgs
from hpu_specdec.tools.tuning.demand import Demand, no_demand
from hpu_specdec.tools.tuning.logs import MAX_BYTES, read_log

_FOR_LOGS = ("acceptance", "load", "step_ms", "token_ms")
# A width is common from this share of the decodes. Under a fixed k, only those at the end of the
# context are narrower than the rest.
_COMMON = 0.05
_MOST_WIDTHS = 32  # in a header, with the budgets
_PASS = re.compile(r'\[ *"[pd]"( *, *(0|[1-9][0-9]{0,8}))+ *\]')
_Width = Annotated[int, Field(ge=1, le=MAX_TREE_NODES)]


class Traffic(NamedTuple):
    args: TuningArgs  # with a trace's widths
    tuning: tuple[Demand, Demand]
    scoring: tuple[Demand, Demand]
    notes: list[str]


class TraceHeader(BaseModel, strict=True):
    # Before version 3 no width is recorded, and before version 2 a prefill has one chunk.
    version: Literal[1, 2, 3]
    block_size: int = Field(ge=1, le=MAX_BLOCK_SIZE)
    drafts: int = Field(ge=0, le=MAX_DRAFTS)
    widths: tuple[_Width, ...] = Field((), min_length=1, max_length=_MOST_WIDTHS)


def trace_header(path: Path) -> TraceHeader | None:
    """Return what a shape trace says of its engine, or None if the file is not one."""
    line = next((line for line in read_lines(path, MAX_BYTES) if line.strip()), "")
    return _header(path, 1, line) if trace.FORMAT in line[:256] else None


def _header(path: Path, number: int, line: str) -> TraceHeader:
    try:
        return TraceHeader.model_validate_json(line)
    except ValidationError as error:
        raise file_error(path, f"not a trace header ({first_error(error)})", number) from None


def load_traffic(args: TuningArgs) -> Traffic:
    if is_trace := trace_header(args.source) is not None:
        items, args, notes = _from_trace(args)
    else:
        from hpu_specdec.tools.tuning.replay import replay  # Importing it may compile it.

        items, notes = _from_log(args)
    parts, first = [items], round(len(items) * (1 - args.hold_out))
    if args.hold_out:
        parts = [items[:first], items[first:]]
        notes.append(f"Tuned on the first {first:,}, and scored on the last {len(parts[1]):,}.")
    demands = [_count(args, part, notes) if is_trace else replay(args, part) for part in parts]
    if not all(prefill.tokens + decode.tokens for prefill, decode in demands):
        raise ValueError(f"{args.source} leaves nothing to tune or score on. {' '.join(notes)}")
    return Traffic(args, demands[0], demands[-1], notes)


def _from_log(args: TuningArgs) -> tuple[Any, list[str]]:
    requests = read_log(args.source, args.time_unit)
    _, prompts, outputs = requests.T
    notes = [f"{len(requests):,} requests over {requests[-1, 0]:,.0f} s."]
    if args.time_unit is None:
        notes.append("If the log is not that long, give the unit of its times with --time-unit.")
    limit = f"--max-model-len {args.max_model_len}"
    empty, refused = (prompts == 0) | (outputs == 0), prompts >= args.max_model_len
    cut = ~refused & (prompts + outputs > args.max_model_len)
    for these, fate in [
        (empty, "have no prompt or no output, and are left out."),
        (refused & ~empty, f"have a prompt too long for {limit}, and are left out."),
        (cut & ~empty, f"would run past {limit}, and are cut short."),
    ]:
        notes += [f"{these.sum():,} {fate}"] if these.any() else []
    np.minimum(outputs, args.max_model_len - prompts, out=outputs)
    return requests[~empty & ~refused], notes


def _from_trace(args: TuningArgs) -> tuple[Any, TuningArgs, list[str]]:
    if args.time_unit:
        raise ValueError(f"{args.source} is a shape trace, which has no times for --time-unit.")
    passes, args = _read_passes(args)
    notes = [f"{len(passes):,} recorded passes."]
    for name in (name for name in _FOR_LOGS if getattr(args, name) != getattr(TuningArgs, name)):
        notes.append(f"--{name.replace('_', '-')} is ignored, since only a log is replayed.")
    return passes, _with_widths(args, passes, notes), notes


def _count(args: TuningArgs, passes: list[tuple], notes: list[str]) -> tuple[Demand, Demand]:
    (prefill, decode), too_large = no_demand(args), 0
    for (kind, *sizes), count in Counter(passes).items():
        if kind == "p":
            demand, width_index, own = prefill, 0, _prefills(args, sizes)
        elif args.for_vllm_gaudi:  # Its rows are always full.
            demand, width_index, own = decode, 0, [[sizes[0], sizes[0] * args.widths[0], sizes[2]]]
        else:
            width = sizes[3] if len(sizes) > 3 else cdiv(sizes[1], sizes[0])
            demand, width_index, own = decode, bisect_left(args.widths, width), [sizes[:3]]
        for size, tokens, blocks in own:
            if size > demand.top[0] or blocks > demand.top[1]:
                too_large += count
            else:
                demand.counts[width_index, size, blocks] += count
                demand.tokens += count * tokens
    if too_large:
        notes.append(f"{too_large:,} exceed --max-model-len or the batch sizes, and are left out.")
    return prefill, decode


def _with_widths(args: TuningArgs, passes: list[tuple], notes: list[str]) -> TuningArgs:
    """A trace before version 3 has no widths, so they are told from the tokens in its rows."""
    chain = (1 + args.drafts,)
    widths = {*args.recorded_widths}
    if old := [fields[2] / fields[1] for fields in passes if fields[0] == "d" and len(fields) == 4]:
        filled = Counter(old).most_common(MAX_WIDTHS)
        common = {int(n) for n, count in filled if n.is_integer() and count >= _COMMON * len(old)}
        widths |= {*common, max(math.ceil(max(old)), *chain)} - {0}
    args = replace(args, recorded_widths=tuple(sorted(widths)))
    if args.widths == chain:
        return args
    if args.for_vllm_gaudi:
        notes.append(f"vllm-gaudi has no trees or adaptive k, so each row counts as {chain[0]}.")
        return replace(args, recorded_widths=())
    listed = ", ".join(map(str, args.widths))
    notes.append(f"A decode's rows have the width{'s' * (len(args.widths) > 1)} {listed}.")
    if old:
        notes.append("That is an estimate, since a trace before version 3 records no widths.")
    return args


def _prefills(args: TuningArgs, sizes: list[int]) -> list[list[int]]:
    """The size, tokens and blocks of each pass that one recorded prefill takes."""
    chunks = list(zip(sizes[::2], sizes[1::2], strict=True))
    if args.for_vllm_gaudi:  # It batches no prefills, and counts only the blocks before a chunk.
        return [[count, count, cdiv(start, args.block_size)] for start, count in chunks]
    passes: list[list[int]] = []
    for start, count in chunks:
        own = [count, count, cdiv(start + count, args.block_size)]
        # The default buckets hold more blocks than one sequence has, which a bucket file cannot.
        if passes and passes[-1][2] + own[2] <= args.request_blocks:
            own = [a + b for a, b in zip(passes.pop(), own, strict=True)]
        passes.append(own)
    return passes


def _read_passes(args: TuningArgs) -> tuple[list[tuple], TuningArgs]:
    """Return the passes, and `args` with any widths that the headers name."""
    passes, cut_short = [], None
    parse = cache(_parse_pass)  # Most lines repeat.
    lines = tqdm(read_lines(args.source, MAX_BYTES), "Reading", unit="pass", unit_scale=True)
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith("{") and line.endswith("}"):
            args, cut_short = _with_header(args, number, _header(args.source, number, line)), None
        elif not line:
            continue
        elif not (cut_short or (line.startswith("[") and "]" in line)):
            cut_short = number  # A kill may do that, but only before a restart's header or the end.
        elif not cut_short and (sizes := parse(line, args.recorded_widths)):
            passes.append(sizes)
        else:
            raise file_error(args.source, "not the sizes of a pass", cut_short or number)
    return passes, args


def _with_header(args: TuningArgs, number: int, header: TraceHeader) -> TuningArgs:
    if header.widths and not args.recorded_widths:  # It may follow an older server's trace.
        args = replace(args, recorded_widths=header.widths)
    for name, size in header.model_dump(exclude={"version"}, exclude_unset=True).items():
        if size != (wanted := getattr(args, name)):
            cause = f"it was recorded with {name} {size}, not {wanted}"
            raise file_error(args.source, cause, number)
    return args


def _parse_pass(line: str, widths: tuple[int, ...]) -> tuple | None:
    match json.loads(line) if _PASS.fullmatch(line) else None:
        case ["p", _, _, *others] as fields if len(others) % 2 == 0:
            return tuple(fields)
        case ["d", rows, _, _] as fields if rows:
            return tuple(fields)
        case ["d", rows, tokens, _, width] as fields if width in widths and tokens <= rows * width:
            return tuple(fields)
    return None
