"""A run's stats, as JSON Lines and as a plot."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hpu_specdec.config.textfiles import file_error, replacing, write_text
from hpu_specdec.online.tensorfiles import FORMAT_VERSION

_MAX_POINTS = 2000  # in a curve


class Metrics:
    def __init__(self, folder: Path, step: int) -> None:
        """Lines after this step are dropped, since a restart takes those steps again."""
        self._path, self._plot = folder / "metrics.jsonl", folder / "metrics.png"
        self._lines: list[dict[str, Any]] = []
        texts = self._path.read_bytes().splitlines() if self._path.exists() else []
        for number, text in enumerate(texts, 1):
            try:
                self._lines += [line] if (line := json.loads(text.decode()))["step"] <= step else []
            except json.JSONDecodeError:
                continue  # A kill may have cut it short.
            except (ValueError, TypeError, KeyError, RecursionError):
                raise file_error(self._path, "not the metrics of a step", number) from None
        write_text(
            self._path, "".join(f"{json.dumps(line)}\n" for line in self._lines), private=True
        )

    def add(self, **stats: Any) -> None:
        self._lines.append({"version": FORMAT_VERSION, **stats})
        with self._path.open("a") as file:
            print(json.dumps(self._lines[-1]), file=file)

    def plot(self) -> None:
        figure = Figure(figsize=(12, 3.6), layout="constrained")
        length, accuracy, loss = figure.subplots(1, 3, sharex=True)
        length.plot(*self._curve("served_acceptance_length"), ".-", label="served")
        length.plot(*self._curve("held_back_acceptance_length"), "--", label="held back")
        minutes, rates = self._curve("accuracy")
        for number, own in enumerate(zip(*rates, strict=True), 1):
            accuracy.plot(minutes, own, linewidth=0.8, label=f"draft {number}")
        loss.plot(*self._curve("loss"), linewidth=0.8)
        titles = {length: "Acceptance length", accuracy: "Accuracy in training", loss: "Loss"}
        for axes, title in titles.items():
            axes.set(title=title, xlabel="minutes")
            axes.grid(alpha=0.3)
        for axes in (length, accuracy)[: 1 + bool(rates)]:
            axes.legend(loc="lower right")
        with replacing(self._plot, private=True) as partial:
            figure.savefig(partial, format="png", dpi=90)

    def _curve(self, name: str) -> tuple[list[float], list[Any]]:
        lines = [line for line in self._lines if line.get(name) is not None]
        lines = lines[:: 1 + len(lines) // _MAX_POINTS]
        return [line["seconds"] / 60 for line in lines], [line[name] for line in lines]
