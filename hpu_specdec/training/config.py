"""The settings of a training run, from the command line and from a file."""

import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hpu_specdec.config.jsonfiles import first_error
from hpu_specdec.config.limits import MAX_DEPTH
from hpu_specdec.config.textfiles import file_error, read_lines

MAX_FILE_BYTES = 2**20
MAX_ALIASES = 12  # Aliases of aliases would let a few lines of YAML stand for billions of values.

Method = Literal["eagle3", "eagle", "dspark"]
_WITH_DECODE = ("spool", "draft", "minutes", "sync_steps", "num_speculative_tokens")
_DISK_LIMITS = ("spool_mb", "pool_mb")
_SHAPE = {"method", "head", "draft_vocab_size", "draft_layers", "draft_block_size"}


class _Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class HeadShape(_Checked):
    """How a scratch head differs from one layer of its target."""

    num_attention_heads: int | None = Field(default=None, ge=1)
    num_key_value_heads: int | None = Field(default=None, ge=1)
    head_dim: int | None = Field(default=None, ge=2, multiple_of=2)
    intermediate_size: int | None = Field(default=None, ge=1)
    rope_theta: float | None = Field(default=None, gt=1)

    def as_config(self) -> dict[str, Any]:
        keys = self.model_dump(exclude_none=True)
        if theta := keys.pop("rope_theta", None):
            keys["rope_parameters"] = {"rope_type": "default", "rope_theta": theta}
        return keys


def _option(default: Any, meaning: str, **limits: Any) -> Any:
    """A setting that is also an option of the command line."""
    return Field(default, description=meaning, **limits)


class TrainConfig(_Checked):
    target: str = Field(min_length=1)
    output: Path = _option(..., "the head's folder")
    with_decode: bool = _option(False, "train the head while it drafts")
    spool: Path | None = _option(None, "with decode, follow the server that fills this folder")
    seed: int = _option(0, "of the prompts, the answers and the training", ge=0, lt=2**31)
    tokens: int | None = _option(None, "of answers (default: 500000, or a spool's all)", ge=1)
    minutes: float | None = _option(None, "with decode, stop after this long", gt=0)

    # The head
    draft: str | None = _option(None, "with decode, the head to start from", min_length=1)
    method: Method | None = _option(None, "eagle3 (default), dspark or, with decode, eagle")
    draft_vocab_size: int = _option(8192, "tokens that a new head can draft", ge=1)
    head: HeadShape = HeadShape()
    draft_layers: int = _option(2, "of a new DSpark head", ge=1, le=16)
    draft_block_size: int = _option(7, "drafts that a new DSpark head makes", ge=1, le=MAX_DEPTH)

    # The engine
    prompts: Path | None = _option(None, "text or JSON (default: the target invents them)")
    num_speculative_tokens: int = Field(default=3, ge=1, le=MAX_DEPTH)
    concurrency: int = Field(default=32, ge=1, le=4096)
    max_answer_tokens: int = _option(256, "the longest answer", ge=2, le=8192)
    temperature: float = _option(0.0, "of the answers", ge=0, le=2)
    dtype: Literal["float32", "bfloat16"] = _option("float32", "of the target, or bfloat16")
    spool_mb: int = Field(default=4096, ge=1)
    engine: dict[str, Any] = {}  # further arguments of vLLM's `LLM`

    # The trainer
    epochs: int = _option(4, "passes over the answers", ge=1)
    learning_rate: float | None = _option(None, "(default: 0.01; from a draft, 0.002)", gt=0, le=1)
    batch_tokens: int = Field(default=2048, ge=1)
    sync_steps: int = _option(25, "with decode, steps between offers of new weights", ge=1)
    pool_mb: int = Field(default=8192, ge=1)
    trainer_card: int | None = Field(default=None, ge=0)

    @property
    def work(self) -> Path:
        """Everything that a restart needs. vLLM does not look into subfolders of a checkpoint."""
        return self.output / ("decode" if self.with_decode else "work")

    @property
    def checkpoint(self) -> Path:
        return self.work / "checkpoint.safetensors"

    @property
    def pool(self) -> Path:
        return self.work / "pool"

    @property
    def inbox(self) -> Path:
        return self.spool or self.work / "spool"

    @property
    def goal(self) -> int | None:
        """Answer tokens to learn from. By default, a server is followed without end."""
        return self.tokens or (None if self.spool else 500_000)

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (2e-3 if self.draft else 1e-2)

    def recipe(self, samples: int) -> dict[str, Any] | None:
        """If any of this changes, an offline run trains anew. A run with decode never does."""
        keys = self.model_dump(include=_SHAPE | {"epochs", "batch_tokens"})
        return None if self.with_decode else keys | {"rate": self.peak_rate, "samples": samples}

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Raise an error if the user has given one of these settings."""
        for name in (name for name in names if name in self.model_fields_set):
            raise ValueError(f"The setting {name} {reason}.")


def read_train_config(path: Path | None, options: dict[str, Any]) -> TrainConfig:
    """Options outrank the file, and so does each engine argument among them."""
    given = {} if path is None else _read_file(path)
    if "target" not in given | options:
        raise ValueError("Give a TARGET, or a --config that has one.")
    try:
        config = TrainConfig.model_validate(given | options | {"engine": given.get("engine", {})})
    except ValidationError as error:
        where = f"{path}: " * (error.errors()[0]["loc"][0] in given.keys() - options.keys())
        raise ValueError(f"{where}{first_error(error)}.") from None
    if config.spool is not None and "prompts" in options:
        raise ValueError("With --spool the server's traffic is the data, so --prompts has no use.")
    changes = {"engine": config.engine | options.get("engine", {})}
    if not config.with_decode:
        config.refuse((*_WITH_DECODE, *_DISK_LIMITS), "needs --with-decode")
        if config.method == "eagle":
            raise ValueError("--method eagle needs --with-decode.")
        # Every answer is kept, and the head is published only at the end.
        changes |= dict.fromkeys((*_DISK_LIMITS, "sync_steps"), 2**40)
    return config.model_copy(update=changes)


def _read_file(path: Path) -> dict[str, Any]:
    if not isinstance(given := _read_yaml(path), dict):
        raise ValueError(f"{path} must map the names of settings to their values.")
    for name in ("prompts", "spool", "target", "draft"):
        if not isinstance(value := given.get(name), str):
            continue
        try:
            beside = path.parent / Path(value).expanduser()
            if name in ("prompts", "spool"):
                given[name] = beside
            elif value and beside.is_dir():  # Otherwise it is a model's name on the Hub.
                given[name] = str(beside)
        except (RuntimeError, OSError, ValueError) as error:  # For a ~user who is unknown, say.
            cause = getattr(error, "strerror", error)
            raise file_error(path, f"{name} is {reprlib.repr(value)}: {cause}") from None
    return given


def _read_yaml(path: Path) -> Any:
    # JSON is valid YAML, except that it may be indented with tabs.
    text = "".join(read_lines(path, MAX_FILE_BYTES)).expandtabs(2)
    try:
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)) <= MAX_ALIASES:
            return yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise file_error(path, f"not YAML or JSON ({problem})", mark and mark.line + 1) from None
    except RecursionError:
        raise file_error(path, "it is nested too deeply") from None
    except Exception as error:  # PyYAML passes on whatever its conversion of a value raises.
        raise file_error(path, f"a value does not fit its type ({error!s:.80})") from None
    raise file_error(path, f"the limit is {MAX_ALIASES} aliases")
