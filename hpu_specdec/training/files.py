"""The files of a run's work folder. Each appears whole or not at all, so a kill loses little."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

FORMAT_VERSION = 1


class Sample(NamedTuple):
    """A prompt with its answer. The last token has no states: the target never read it."""

    number: int  # of its prompt
    prompt_length: int
    tokens: Tensor  # [L + 1]
    features: Tensor  # [L, F] bfloat16
    final: Tensor  # [L, H] bfloat16

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length


_TENSORS = ("tokens", "features", "final")


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{path.name}.partial")
    yield partial
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with _replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_tensors(path: Path, tensors: dict[str, Tensor], **facts: Any) -> None:
    metadata = {"format": "pt", "hpu_specdec": json.dumps({"version": FORMAT_VERSION, **facts})}
    with _replacing(path) as partial:
        save_file({name: t.contiguous() for name, t in tensors.items()}, partial, metadata)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, mapped from the file and not loaded, and the facts written with them."""
    with safe_open(path, "pt") as file:
        facts = json.loads((file.metadata() or {}).get("hpu_specdec", "{}"))
        if (version := facts.pop("version", None)) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, not {FORMAT_VERSION}.")
        return {name: file.get_tensor(name) for name in file.offset_keys()}, facts


def write_samples(work: Path, samples: Sequence[Sample]) -> None:
    write_tensors(
        work / f"samples-{samples[0].number:08}.safetensors",
        {f"{s.number}.{name}": getattr(s, name) for s in samples for name in _TENSORS},
        prompt_lengths={sample.number: sample.prompt_length for sample in samples},
    )


def read_samples(work: Path) -> list[Sample]:
    samples = []
    for path in work.glob("samples-*.safetensors"):
        tensors, facts = read_tensors(path)
        for number, length in facts["prompt_lengths"].items():
            samples.append(
                Sample(int(number), length, *(tensors[f"{number}.{n}"] for n in _TENSORS))
            )
    return sorted(samples, key=lambda sample: sample.number)
