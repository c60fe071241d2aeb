"""Our own settings: the `hpu_specdec` entry of `--additional-config`."""

from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict, Field, ValidationError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MAX_WIDTHS = 4  # Each multiplies the target's decode graphs.
# A request is not captured if its `extra_args` has 0 for this.
CAPTURE = "hpu_specdec_capture"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    adaptive: bool = False
    lookup: bool = False
    buckets: str | None = None
    trace: str | None = None
    spool: str | None = Field(default=None, min_length=1)
    spool_mb: int = Field(default=4096, ge=1)
    watch: str | None = Field(default=None, min_length=1)


def settings_of(config: "VllmConfig") -> Settings:
    extra = config.additional_config
    given = extra.get("hpu_specdec", {}) if isinstance(extra, dict) else {}
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
    if not first["loc"]:
        fault = f"{given!r} as its --additional-config entry, which must be an object"
    elif first["type"] == "extra_forbidden":
        known = ", ".join(Settings.model_fields)
        fault = f"the setting {first['loc'][0]!r} in --additional-config, only {known}"
    else:
        fault = f"{first['input']!r} for the setting {first['loc'][0]!r}: {first['msg'].lower()}"
    raise ValueError(f"hpu-specdec does not support {fault}.")


def draft_counts(config: "VllmConfig") -> list[int]:
    """The numbers of drafts whose verify is warmed, in order. Any other is padded up to one."""
    most = config.num_speculative_tokens
    if config.speculative_config is None:
        return [0]
    if settings_of(config).adaptive:
        return sorted({0, max(most // 4, 1), (most + 1) // 2, most})
    table = config.speculative_config.num_speculative_tokens_per_batch_size or ()
    counts = sorted({most, *(min(count, most) for _, _, count in table)})
    # Padding costs most where few drafts are asked for, which is at high load.
    return [*counts[:-1][: MAX_WIDTHS - 1], most]
