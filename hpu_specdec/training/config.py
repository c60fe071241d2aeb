"""The settings of a training run, from the command line and from a file."""

import reprlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hpu_specdec.config.limits import MAX_DRAFTS
from hpu_specdec.config.textfiles import file_error, read_lines

MAX_FILE_BYTES = 2**20
MAX_VALUES = 10_000
MAX_DRAFT_LAYERS = 16

Method = Literal["eagle3", "eagle", "dspark"]
BLOCK_SETTINGS = ("draft_layers", "draft_block_size")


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


class TrainConfig(_Checked):
    """The defaults are those of `train --with-decode`."""

    with_decode: ClassVar[bool] = True

    target: str = Field(min_length=1)
    output: Path
    spool: Path | None = None  # of a server to follow; without one, the run has its own engine
    seed: int = Field(default=0, ge=0, lt=2**31)
    tokens: int | None = Field(default=None, ge=1)
    minutes: float | None = Field(default=None, gt=0)

    # The head
    draft: str | None = Field(default=None, min_length=1)
    method: Method | None = None
    draft_vocab_size: int = Field(default=8192, ge=1)
    head: HeadShape = HeadShape()
    draft_layers: int = Field(default=2, ge=1, le=MAX_DRAFT_LAYERS)
    draft_block_size: int = Field(default=7, ge=1, le=MAX_DRAFTS)

    # The engine
    prompts: Path | None = None
    num_speculative_tokens: int = Field(default=3, ge=1, le=MAX_DRAFTS)
    concurrency: int = Field(default=32, ge=1, le=4096)
    max_answer_tokens: int = Field(default=256, ge=2, le=8192)
    temperature: float = Field(default=0.0, ge=0, le=2)
    dtype: Literal["float32", "bfloat16"] = "float32"
    spool_mb: int = Field(default=4096, ge=1)
    engine: dict[str, Any] = {}  # further arguments of vLLM's `LLM`

    # The trainer
    epochs: int = Field(default=4, ge=1)
    learning_rate: float | None = Field(default=None, gt=0, le=1)
    batch_tokens: int = Field(default=2048, ge=1)
    sync_steps: int = Field(default=25, ge=1)
    pool_mb: int = Field(default=8192, ge=1)
    trainer_card: int | None = Field(default=None, ge=0)

    @property
    def work(self) -> Path:
        """Everything that a restart needs. vLLM does not look into subfolders of a checkpoint."""
        return self.output / ("decode" if self.with_decode else "work")

    @property
    def checkpoint(self) -> Path:
        return self.work / "trainer.safetensors"

    @property
    def inbox(self) -> Path:
        return self.spool or self.work / "spool"

    @property
    def goal(self) -> int | None:
        """Answer tokens to learn from. By default, a server is followed without end."""
        return self.tokens or (None if self.spool else 500_000)

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Raise an error if the user has given one of these settings."""
        for name in (name for name in names if name in self.model_fields_set):
            raise ValueError(f"The setting {name} {reason}.")


class OfflineConfig(TrainConfig):
    with_decode: ClassVar[bool] = False

    tokens: int | None = 500_000
    method: Literal["eagle3", "dspark"] = "eagle3"
    epochs: int = 2
    learning_rate: float | None = 3e-3
    concurrency: int = Field(default=128, ge=1, le=4096)
    spool_mb: int = 2**40  # Every answer is kept, so only the disk sets a limit.


def read_train_config(
    path: Path | None, options: dict[str, Any], with_decode: bool = True
) -> TrainConfig:
    """Options outrank the file, and so does each engine argument among them."""
    if not with_decode and options.get("method") == "eagle":
        raise ValueError("--method eagle needs --with-decode.")
    given = {} if path is None else _read_file(path)
    try:
        config = (TrainConfig if with_decode else OfflineConfig).model_validate(
            given | {name: value for name, value in options.items() if name != "engine"}
        )
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        where = f"{path}: " if first["loc"][0] in given.keys() - options.keys() else ""
        if first["type"] == "missing":
            otherwise = ", or a --config that has one" if with_decode else ""
            raise ValueError(f"Give a TARGET{otherwise}.") from None
        if first["type"] in ("extra_forbidden", "invalid_key"):
            raise ValueError(f"{where}there is no setting {name!r}.") from None
        value = reprlib.repr(first["input"])  # It shortens a long one.
        raise ValueError(f"{where}{name} is {value}: {first['msg'].lower()}.") from None
    if config.spool is not None and "prompts" in options:
        raise ValueError("With --spool the server's traffic is the data, so --prompts has no use.")
    return config.model_copy(update={"engine": config.engine | options.get("engine", {})})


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
        if _is_small(yaml.compose(text, yaml.SafeLoader)):
            return yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise file_error(path, f"not YAML or JSON ({problem})", mark and mark.line + 1) from None
    except RecursionError:
        raise file_error(path, "it is nested too deeply") from None
    except Exception as error:  # PyYAML passes on whatever its conversion of a value raises.
        raise file_error(path, f"a value does not fit its type ({error!s:.80})") from None
    raise file_error(path, f"the limit is {MAX_VALUES:,} keys and values, with aliases written out")


def _is_small(root: yaml.Node | None) -> bool:
    """Aliases let a few lines stand for billions of values, so these are counted before loading."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            nodes += chain.from_iterable(node.value)
        if len(nodes) > MAX_VALUES:
            return False
    return True
