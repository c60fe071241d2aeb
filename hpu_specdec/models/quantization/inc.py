"""Static scales from the measurements of Intel Neural Compressor (INC), which we do not run.

Its operators name a JSON file in `QUANT_CONFIG`, and that file says where the measurements are.
"""

import json
import math
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from hpu_specdec import logger
from hpu_specdec.config.jsonfiles import first_error
from hpu_specdec.config.textfiles import file_error, read_lines
from hpu_specdec.config.validation import FP8_CACHES
from hpu_specdec.models.quantization.formats import FP8Format, refuse
from hpu_specdec.models.quantization.scheme import Scheme
from hpu_specdec.ops.fp8 import FP8_MAX

_INSTEAD = "unset QUANT_CONFIG and use --quantization fp8_per_channel, which needs no measurements"
# These all take an input's scale from its maximum, and differ only in how they scale weights.
_FROM_MAXIMA = re.compile(
    r"maxabs_arbitrary|maxabs_(hw|pow2)(_opt_weight)?"
    r"|act_maxabs_(hw|pow2)_weights_pcs_(maxabs|opt)_pow2"
)
_HEADROOM = 4  # As in INC, an input may exceed the measured maximum so many times.
_MAX_FILE_BYTES = 2**28


class _Modules(BaseModel):
    model_config = ConfigDict(extra="forbid")

    names: list[re.Pattern] = []
    types: list[str] = []


class IncSettings(BaseModel):
    """INC ignores the case of its values. Any key that is not listed here is refused."""

    model_config = ConfigDict(extra="forbid")

    mode: Literal["quantize"] = "quantize"
    observer: Literal["maxabs"] = "maxabs"
    fp8_config: Literal["e4m3"] = "e4m3"
    hp_dtype: Literal["bf16"] = "bf16"
    dynamic_quantization: bool = False
    scale_method: str = "maxabs_hw"
    dump_stats_path: str = "stats"
    ignore_modules_wo_measures: bool = False
    allowlist: _Modules = Field(_Modules(), validation_alias=AliasChoices("allowlist", "whitelist"))
    blocklist: _Modules = Field(_Modules(), validation_alias=AliasChoices("blocklist", "blacklist"))
    # These tell how INC itself runs, and change no result.
    method: Any = None
    scale_format: Any = None
    use_qdq: Any = None
    recalc_scales: Any = None
    measure_exclude: Any = None
    calibration_sample_interval: Any = None

    @field_validator("mode", "observer", "fp8_config", "hp_dtype", "scale_method", mode="before")
    @classmethod
    def _lower(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @property
    def reads_measurements(self) -> bool:
        return not self.dynamic_quantization and self.scale_method != "unit_scale"

    def covers(self, name: str, kinds: set[str]) -> bool:
        allowed, blocked = self.allowlist, self.blocklist
        return (
            (not allowed.names or any(pattern.search(name) for pattern in allowed.names))
            and (not allowed.types or not kinds.isdisjoint(allowed.types))
            and not any(pattern.search(name) for pattern in blocked.names)
            and kinds.isdisjoint(blocked.types)
        )


def read_settings(path: Path, instead: str = _INSTEAD) -> IncSettings:
    """A refusal ends with the advice `instead`."""
    try:
        settings = IncSettings.model_validate(_read_object(path, instead))
    except ValidationError as error:
        refuse(f"{first_error(error)} (in the QUANT_CONFIG {path}); {instead}")
    if settings.reads_measurements and not _FROM_MAXIMA.fullmatch(settings.scale_method):
        method = f"the scale_method {settings.scale_method} in the QUANT_CONFIG {path}"
        refuse(f"{method}; set it to maxabs_hw, or {instead}")
    return settings


def check_without_inc(config: VllmConfig, path: Path) -> None:
    """Take `QUANT_CONFIG` without `--quantization inc`, which vLLM refuses for an FP8 checkpoint.

    vllm-gaudi would widen such a checkpoint's weights and have INC round them again.
    """
    if config.quant_config is None:
        refuse("QUANT_CONFIG without --quantization inc; add that flag, or unset the variable")
    if not isinstance(config.quant_config, FP8Format) or not config.quant_config.is_stored:
        refuse(f"QUANT_CONFIG with the quantization {config.model_config.quantization}; unset it")
    settings = read_settings(path, "unset QUANT_CONFIG, since the checkpoint has its own scales")
    if settings.reads_measurements and config.cache_config.cache_dtype in FP8_CACHES:
        refuse(
            "INC's measurements for the cache of an FP8 checkpoint; set --kv-cache-dtype auto, "
            "or unset QUANT_CONFIG for the checkpoint's own scales, which are 1 if it has none"
        )
    logger.warning(
        "hpu-specdec ignores QUANT_CONFIG, since it serves an FP8 checkpoint under its own scales "
        "and does not quantise it again."
    )


def _read_object(path: Path, instead: str = _INSTEAD) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path} is not a file; {instead}.")
    try:
        found = json.loads("".join(read_lines(path, _MAX_FILE_BYTES)))
    except json.JSONDecodeError as error:
        raise file_error(path, error) from None
    if not isinstance(found, dict):
        raise file_error(path, "it holds no JSON object")
    return found


@register_quantization_config("inc")
class HPUIncConfig(FP8Format, QuantizationConfig):
    """In vLLM itself, `inc` means the integer weights of AutoRound. On a Gaudi it means this."""

    is_stored = False

    def __init__(self) -> None:
        super().__init__()
        if not (path := os.environ.get("QUANT_CONFIG")):
            refuse("--quantization inc without QUANT_CONFIG; use --quantization fp8_per_channel")
        self.settings = read_settings(Path(path))

    def scheme(self, layer: nn.Module, prefix: str) -> Scheme | None:
        if isinstance(layer, RoutedExperts):  # Their inputs get a scale for each token.
            covered = self.settings.covers(f"{prefix}.moe_op", {"VllmMixtureOfExpertsOp"})
            return Scheme(None) if covered else None
        kind = type(layer).__name__
        # INC knows the experts' router by the name of its base class (vllm-gaudi#1926).
        if not self.settings.covers(prefix, {kind, kind.replace("Gate", "Replicated")}):
            return None
        may_lack = self.settings.ignore_modules_wo_measures and self.settings.reads_measurements
        return None if may_lack and prefix not in self._measurements()[1] else Scheme(None)

    def input_scale(self, prefix: str) -> float | None:
        return None if self.settings.dynamic_quantization else self._scale(prefix)

    def kv_scales(self, prefix: str) -> tuple[float, float]:
        names = [f"{prefix}.impl.{part}_cache" for part in "kv"]
        if not all(self.settings.covers(name, {"VLLMKVCache"}) for name in names):
            refuse("an FP8 cache that QUANT_CONFIG leaves out; set --kv-cache-dtype auto")
        return self._scale(names[0]), self._scale(names[1])

    def _measurements(self) -> tuple[Path, dict[str, Any]]:
        ranks = get_tp_group()
        stem = f"{self.settings.dump_stats_path}_hooks_maxabs"
        path = Path(f"{stem}_{ranks.rank_in_group}_{ranks.world_size}.json")
        if ranks.world_size == 1 and not path.exists() and Path(f"{stem}.json").exists():
            path = Path(f"{stem}.json")
        return path, _nodes(path, path.exists() and path.stat().st_mtime_ns)

    def _scale(self, name: str) -> float:
        if not self.settings.reads_measurements:
            return 1.0
        path, nodes = self._measurements()
        try:
            largest = float(np.asarray(nodes[name]["inputs"][0], np.float64).max())
        except (LookupError, TypeError, ValueError):
            largest = math.nan
        if not 0 < largest < 1e30:
            raise file_error(path, f"it has no finite measurement above 0 of the input of {name}")
        return 2.0 ** math.ceil(math.log2(largest * _HEADROOM / FP8_MAX))

    def get_name(self) -> Any:
        return "inc"

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "HPUIncConfig":
        refuse("--quantization inc on a checkpoint that is already quantised")


@cache
def _nodes(path: Path, modified: int) -> dict[str, Any]:
    """Every layer asks, so a file is read once unless it has been modified."""
    if not isinstance(nodes := _read_object(path).get("Nodes"), dict):
        raise file_error(path, "it has no object Nodes, so it is not a file of INC's measurements")
    return nodes
