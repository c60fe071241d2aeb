"""Our own settings: the `hpu_specdec` entry of `--additional-config`."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from hpu_specdec.config.jsonfiles import first_error
from hpu_specdec.config.limits import MAX_TREE_NODES

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import VllmConfig

ENTRY = "hpu_specdec"
# The key in a request's `extra_args` by which it stays out of the spool and the history.
CAPTURE = "hpu_specdec_capture"
# The key there for its predicted output. The engine gets that as token ids.
PREDICTION = "hpu_specdec_prediction"
FIXED_K = {"adaptive": False, "lookup": False}  # One drafter then makes k drafts at a time.
_ROOM_FOR_PREDICTIONS = 2**18
_YES = ("1", "1.0", "true", "yes", "on")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    # `settings_of` turns these two on wherever they apply.
    adaptive: bool = False
    lookup: bool = False
    history: Literal["off", "salt", "all"] = "off"
    history_tokens: int = Field(default=2**20, ge=2**8, le=2**24)
    tree_nodes: int | None = Field(default=None, ge=2, le=MAX_TREE_NODES)
    draft_vocab_size: int | None = Field(default=None, ge=2)
    buckets: str | None = None
    trace: str | None = None
    snapshot_mb: int | None = Field(default=None, ge=1)
    spool: str | None = Field(default=None, min_length=1)
    spool_mb: int = Field(default=4096, ge=1)
    spool_all_routes: bool = False
    # `hpu-specdec train` has no drafter yet, so it names the target's layers to record itself.
    spool_layers: list[int] | None = None
    watch: str | None = Field(default=None, min_length=1)

    @field_validator("buckets", "trace", "spool", "watch")
    @classmethod
    def _check_home(cls, path: str | None) -> str | None:
        try:
            Path(path or "").expanduser()
        except RuntimeError:
            raise ValueError("the home folder that it starts with is unknown") from None
        return path

    @property
    def keeps_requests(self) -> bool:
        """Whether the server keeps anything that a client may opt out of."""
        return self.spool is not None or self.history != "off"


def settings_of(config: "VllmConfig") -> Settings:
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    # Other entries are vLLM's or another plugin's, unless they were plainly meant for us.
    for key in map(str, extra.keys() - {ENTRY}):
        name = _letters(key)
        if (
            key in Settings.model_fields
            or "specdec" in name
            or get_close_matches(ENTRY, [name], cutoff=0.75)
        ):
            raise ValueError(
                f"hpu-specdec does not support the entry {key!r} in --additional-config. "
                f'Its settings go in {{"{ENTRY}": {{...}}}}.'
            )
    if not isinstance(given := extra.get(ENTRY, {}), dict):
        fault = f"{given!r} as its --additional-config entry, which must be an object"
    elif unknown := [key for key in given if key not in Settings.model_fields]:
        known = ", ".join(Settings.model_fields)
        fault = f"the setting {unknown[0]!r} in --additional-config, only {known}"
    else:
        try:
            return Settings.model_validate(_defaults(config) | given)
        except ValidationError as error:
            fault = first_error(error, "the setting {!r}")
    raise ValueError(f"hpu-specdec does not support {fault}.")


def _defaults(config: "VllmConfig") -> dict[str, bool]:
    # A load test with synthetic acceptance asks for a certain number of drafts at every step.
    speculation = config.speculative_config
    applies = speculation is not None and speculation.rejection_sample_method != "synthetic"
    return {"adaptive": applies, "lookup": applies}


def corpus_size(settings: Settings) -> int:
    """The tokens that the corpus holds, which is a power of two."""
    size = _ROOM_FOR_PREDICTIONS if settings.history == "off" else settings.history_tokens
    return 1 << (size - 1).bit_length()


def is_capture_option(key: object) -> bool:
    """Whether a key is `CAPTURE`, in any case and with any separators."""
    return _letters(key) == _letters(CAPTURE)


def capture_options(params: "SamplingParams") -> list[object]:
    return [value for key, value in (params.extra_args or {}).items() if is_capture_option(key)]


def allows_capture(params: "SamplingParams") -> bool:
    """A request that gives the option is captured only if the value clearly says yes."""
    return all(str(value).lower() in _YES for value in capture_options(params))


def opt_out(params: "SamplingParams") -> None:
    params.extra_args = {**(params.extra_args or {}), CAPTURE: 0}


def _letters(name: object) -> str:
    return re.sub("[^a-z]", "", str(name).lower())
