"""The tuner's report, in the terminal and as one page that needs no other file."""

import io
from collections.abc import Iterable
from html import escape
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from hpu_specdec.tools.tuning.tune import Result

_HEADINGS = ("Buckets", "Graphs", "Waste", "of tokens", "of KV blocks")
_SIZES = {"prefill": "Tokens in the pass", "decode": "Requests in the pass"}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem;
  color: #1b1b1b; background: #fff; overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #ccc; text-align: right;
  overflow-wrap: normal }
th:first-child, td:first-child { text-align: left }
tbody tr:first-child { font-weight: 600 }
svg { width: 100%; height: auto }
"""


def _table(result: Result) -> list[list[str]]:
    return [
        [name, str(scored.graphs), *(f"{share:.1%}" for share in scored.waste)]
        for name, scored in result.compared.items()
    ]


def _verdict(result: Result) -> str:
    theirs = result.compared["exponential"]
    enough = (s.graphs for s in result.curves["tuned"] if s.waste.cost <= theirs.waste.cost)
    if (graphs := next(enough, None)) is None:
        return "Exponential buckets waste less on the traffic that was held out."
    return f"Tuned buckets match exponential ones with {graphs} graphs instead of {theirs.graphs}."


def _bucket_lines(result: Result) -> list[str]:
    lines, tuned = [], result.compared["tuned"].buckets
    for demand, buckets in zip(result.traffic.scoring, tuned, strict=True):
        unit = "requests" if demand.decoding else "tokens"
        for size, own in groupby(buckets, lambda bucket: bucket[0]):
            edges = ", ".join(str(blocks) for _, blocks in own)
            lines.append(f"{demand.name} of up to {size} {unit}: {edges} blocks")
    return lines


def print_report(result: Result) -> None:
    print("", *result.traffic.notes, "", *_bucket_lines(result), "", sep="\n")
    for name, *figures in [_HEADINGS, *_table(result)]:
        print(f"{name:<12}", *(f"{figure:>12}" for figure in figures))
    print(f"\n{_verdict(result)}")


def write_page(result: Result, path: Path) -> None:
    def tagged(tag: str, texts: Iterable[str]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    plan, title = result.plan, escape(f"Buckets for {result.plan.source.name}")
    rows = "".join(f"<tr>{tagged('td', row)}</tr>" for row in _table(result))
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
<p>{escape(" ".join(result.traffic.notes))} The engine has {plan.drafts} drafts, up to
{plan.max_num_seqs} requests of {plan.max_model_len:,} tokens, and blocks of {plan.block_size}.</p>
<h2>Comparison</h2>
<table><thead><tr>{tagged("th", _HEADINGS)}</tr></thead><tbody>{rows}</tbody></table>
<p>Waste is the share of the estimated cost that is padding. {_verdict(result)}</p>
<h2>Waste against graphs</h2>
{_svg(_curves(result))}
<h2>The traffic, with the tuned buckets</h2>
<p>A pass is padded up and to the right, to a marked corner.</p>
{_svg(_traffic(result))}
<ul>{tagged("li", _bucket_lines(result))}</ul>
</html>
"""
    path.write_text(page, encoding="utf-8", errors="replace")


def _svg(figure: Figure) -> str:
    text, no_metadata = io.StringIO(), dict.fromkeys(("Date", "Creator", "Type", "Format"))
    figure.savefig(text, format="svg", metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def _curves(result: Result) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, curve in result.curves.items():
        axes.plot([s.graphs for s in curve], [100 * s.waste.cost for s in curve], label=name)
    for name, label, style in [("tuned", "chosen", "oC0"), ("our defaults", "our defaults", "sk")]:
        if scored := result.compared.get(name):
            axes.plot(scored.graphs, 100 * scored.waste.cost, style, markersize=8, label=label)
    axes.set(xlabel="Graphs", ylabel="Waste, %", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _traffic(result: Result) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    pairs = zip(result.traffic.scoring, result.compared["tuned"].buckets, strict=True)
    for axes, (demand, buckets) in zip(figure.subplots(1, 2), pairs, strict=True):
        sizes, blocks = (counts := demand.counts.sum(0)).nonzero()
        axes.set(title=demand.name.capitalize(), xlabel=_SIZES[demand.name], ylabel="KV blocks")
        if not len(sizes):
            continue
        # The axes span only the traffic, since the largest bucket may lie far beyond it.
        reach = sizes.max(), blocks.max()
        bins = [np.arange(-0.5, most + 1 + most // 96, 1 + most // 96) for most in reach]
        passes = counts[sizes, blocks]
        *_, image = axes.hist2d(
            sizes, blocks, bins, weights=passes, norm=LogNorm(), cmap="Blues", rasterized=True
        )
        figure.colorbar(image, label="Passes", location="bottom")
        left = 0
        for size, own in groupby(buckets, lambda bucket: bucket[0]):
            edges = [edge for _, edge in own]
            axes.hlines(edges, left, size, "C1", linewidth=0.9)
            axes.vlines(size, 0, edges[-1], "C1", linewidth=0.9)
            axes.plot([size] * len(edges), edges, "oC1", markersize=4)
            left = size
        axes.set(xlim=(0, 1.04 * reach[0] + 1), ylim=(0, 1.04 * reach[1] + 1))
    return figure
