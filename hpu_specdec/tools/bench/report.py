"""From timed answers to a benchmark's results: a table, a JSON file and a plot."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from statistics import mean, median
from typing import Any

from matplotlib.figure import Figure

from hpu_specdec.tools.bench.args import BenchArgs
from hpu_specdec.tools.bench.backends import Answer

FORMAT_VERSION = 1


@dataclass
class Timings:
    """Those of one configuration at one concurrency. The keys are the rounds that it ran."""

    answers: dict[int, list[Answer]] = field(default_factory=dict)
    seconds: dict[int, float] = field(default_factory=dict)
    step_seconds: dict[str, float] | None = None

    def speed(self, rounds: Collection[int]) -> float:
        tokens = sum(len(answer.tokens) for number in rounds for answer in self.answers[number])
        return tokens / sum(self.seconds[number] for number in rounds)


def write_report(
    args: BenchArgs, device: dict[str, str], timings: dict[tuple[int, str], Timings]
) -> None:
    results = [
        {"configuration": name, "concurrency": concurrency}
        | _summarise(own, timings[concurrency, "plain"])
        for concurrency in args.concurrency
        for name in args.configurations
        if (own := timings.get((concurrency, name)))
    ]
    title = f"{args.target} on {device['device']}, {device['dtype'].removeprefix('torch.')}"
    rows = list(map(_table_row, results))
    print(f"\n{title}\n\n| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|")
    for row in rows:
        print("|", " | ".join(row.values()), "|")

    saved = {"version": FORMAT_VERSION, "plan": asdict(args), "device": device, "results": results}
    (args.output / "bench.json").write_text(json.dumps(saved, indent=2, default=str) + "\n")
    _plot(args, title, results).savefig(args.output / "bench.png", dpi=130)
    print(f"\nWrote bench.json and bench.png to {args.output}.")


def _summarise(own: Timings, plain: Timings) -> dict[str, Any]:
    """Compare a configuration with plain decoding, on the rounds that it ran."""
    rounds = own.answers.keys()
    answers, plains = ([a for n in rounds for a in each.answers[n]] for each in (own, plain))
    # The first burst is the prefill's, and the last may have been cut short.
    bursts = [burst for answer in answers for burst in answer.bursts[1:-1]] or [1]
    gaps = [
        (answer.arrivals[-1] - answer.arrivals[0]) / (len(answer.tokens) - answer.bursts[0])
        for answer in answers
        if len(answer.bursts) > 1
    ]
    ratios = [own.speed([number]) / plain.speed([number]) for number in rounds]
    return {
        "requests": len(answers),
        "tokens": sum(len(answer.tokens) for answer in answers),
        "tokens_per_second": own.speed(rounds),
        "against_plain": own.speed(rounds) / plain.speed(rounds),
        "against_plain_range": [min(ratios), max(ratios)],
        "first_token_seconds": median(answer.arrivals[0] - answer.began for answer in answers),
        "inter_token_seconds": median(gaps) if gaps else None,
        "acceptance_length": mean(bursts),
        "acceptance_by_position": [mean(b > n for b in bursts) for n in range(1, max(bursts))],
        "same_as_plain": sum(a.tokens == b.tokens for a, b in zip(answers, plains, strict=True)),
        "step_seconds": own.step_seconds,
    }


def _table_row(result: dict[str, Any]) -> dict[str, str]:
    between, (worst, best) = result["inter_token_seconds"], result["against_plain_range"]
    ratio = f"{result['against_plain']:.2f}x ({worst:.2f} to {best:.2f})"
    rates = (f"{100 * rate:.0f}" for rate in result["acceptance_by_position"])
    split = (f"{1000 * seconds:.1f}" for seconds in (result["step_seconds"] or {}).values())
    return {
        "Configuration": result["configuration"],
        "Concurrency": str(result["concurrency"]),
        "Tokens/s": f"{result['tokens_per_second']:.1f}",
        "Against plain, and its range over the rounds": ratio,
        "First token, ms": f"{1000 * result['first_token_seconds']:.0f}",
        "Between tokens, ms": "" if between is None else f"{1000 * between:.1f}",
        "Acceptance length": f"{result['acceptance_length']:.2f}",
        "Accepted by position, %": ", ".join(rates),
        "Same answer": f"{result['same_as_plain']} of {result['requests']}",
        "Step, ms: draft + verify + sampling + other graphs + host": " + ".join(split),
    }


def _plot(args: BenchArgs, title: str, results: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = {"tokens_per_second": "Tokens a second", "against_plain": "Against plain decoding"}
    for axes, (key, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name in args.configurations:
            own = [result for result in results if result["configuration"] == name]
            axes.plot([r["concurrency"] for r in own], [r[key] for r in own], "o-", label=name)
        axes.set(xscale="log", xlabel="Concurrent requests", ylabel=label)
        axes.set_xticks(args.concurrency, map(str, args.concurrency))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylim(bottom=0)
    legend = figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    for text in legend.get_texts():  # A name may hold a path.
        text.set_parse_math(False)
    return figure
