"""What the configs of all heads share: how they are read, and how a wrong one is reported."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from vllm.config import ModelConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, try_get_local_file

One = Annotated[float, Field(ge=1, le=1)]  # for a factor that we do not apply

USE_THE_RIGHT_HEAD = "Use a head that was trained for this target."
_WEIGHTS = "model.safetensors"  # the one file that our trainer writes them to
_MAX_HEADER_BYTES = 2**24


class StrictConfig(BaseModel):
    """Part of a `config.json`. A value of the wrong type is refused, and never converted."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def known_keys(cls) -> list[str]:
        """The keys that it reads."""
        return [str(field.validation_alias or name) for name, field in cls.model_fields.items()]

    @classmethod
    def parse(cls, keys: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(without_nulls(keys))
        except ValidationError as error:
            first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        if first["type"] == "missing":
            raise ValueError(f"The drafter's config.json lacks {key}.")
        reason = first["msg"].replace("Input", "it").replace("valid tuple", "list")
        value = f"{first['input']!r:.80}"
        raise ValueError(f"The drafter's config.json has {value} in {key}: {reason}.")


class HeadConfig(StrictConfig):
    # vLLM scales a head's logits by this. No trainer that we know of does.
    logit_scale: One = 1.0

    def layout_keys(self) -> dict[str, Any]:
        """The keys that a trainer must state, since a reader would otherwise have to infer them."""
        return {}

    def check_same(self, other: Self) -> None:
        """New weights of the right shapes may still be for other layers, or other norms."""
        for key, new in other:
            if new != (current := getattr(self, key)):
                raise ValueError(f"Its config has {new} for {key}, not {current}.")


def without_nulls(keys: dict[str, Any]) -> dict[str, Any]:
    """A null in a config means the same as no key."""
    return {name: value for name, value in keys.items() if value is not None}


def published_config(model: ModelConfig) -> dict[str, Any]:
    """The head's `config.json`, before `transformers` and vLLM fill in defaults of their own."""
    published = get_hf_file_to_dict("config.json", model.model, model.revision)
    return published or model.hf_config.to_dict()


def exported_by_us(model: str | Path, revision: str | None = None) -> bool:
    """Whether our trainer wrote a head's weights.

    The header is read and not mapped, since a watched file may be cut short meanwhile.
    """
    if not isinstance(file := try_get_local_file(model, _WEIGHTS, revision), Path):
        return False
    try:
        with file.open("rb") as stream:
            size = min(int.from_bytes(stream.read(8), "little"), _MAX_HEADER_BYTES)
            return "hpu_specdec" in json.loads(stream.read(size))["__metadata__"]
    except (OSError, ValueError, KeyError, TypeError):  # Reading its tensors will report damage.
        return False


def check_hidden_size(head: int, target: int) -> None:
    if head != target:
        raise ValueError(
            f"This head is for another model: it reads hidden states of size {head}, "
            f"but the target's have size {target}. {USE_THE_RIGHT_HEAD}"
        )
