"""The tuner's report, in the terminal and as one page that needs no other file."""

import io
from html import escape
from itertools import groupby
from typing import NamedTuple

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from hpu_specdec.tools.tuning.demand import Bucket, Totals
from hpu_specdec.tools.tuning.traffic import Traffic


class Scored(NamedTuple):
    graphs: int
    waste: Totals
    buckets: list[list[Bucket]]  # for prefill, and for decode


class Result(NamedTuple):
    traffic: Traffic
    compared: dict[str, Scored]  # "tuned" first
    curves: dict[str, list[Scored]]  # for each budget, up to twice the one given


def as_text(result: Result) -> str:
    tuned, theirs = result.compared["tuned"], result.compared["exponential"]
    lines = [*result.traffic.notes, ""]
    for demand, buckets in zip(result.traffic.scoring, tuned.buckets, strict=True):
        for size, own in groupby(buckets, lambda bucket: bucket[0]):
            edges = ", ".join(str(blocks) for _, blocks in own)
            lines.append(f"{demand.name} of up to {size} {demand.unit}: {edges} blocks")
    row = ("{:<12}" + 4 * " {:>12}").format
    lines += ["", row("Buckets", "Graphs", "Waste", "of tokens", "of KV blocks")]
    for name, scored in result.compared.items():
        lines.append(row(name, scored.graphs, *(f"{share:.1%}" for share in scored.waste)))

    verdict = "Exponential buckets waste less on the traffic that was held out."
    if enough := [s.graphs for s in result.curves["tuned"] if s.waste.cost <= theirs.waste.cost]:
        graphs = f"{enough[0]} graphs instead of {theirs.graphs}"
        verdict = f"Tuned buckets match exponential ones with {graphs}."
    return "\n".join([*lines, "", verdict])


def as_page(result: Result) -> str:
    args = result.traffic.args
    title = escape(f"Buckets for {args.source.name}")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: auto; padding: 1rem }}
pre {{ overflow-x: auto }} svg {{ width: 100%; height: auto }}
</style>
<h1>{title}</h1>
<p>The engine has {args.drafts} drafts, up to {args.max_num_seqs} requests of {args.max_model_len:,}
tokens, and blocks of {args.block_size}. Waste is the share of the estimated cost that is padding.
<pre>{escape(as_text(result))}</pre>
<h2>Waste against graphs</h2>
{_svg(_curves(result))}
<h2>The traffic, with the tuned buckets</h2>
<p>A pass is padded up and to the right, to a marked corner.</p>
{_svg(_traffic(result))}
</html>
"""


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
        axes.set(title=demand.name, xlabel=f"{demand.unit} in the pass", ylabel="KV blocks")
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
