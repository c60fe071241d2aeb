"""Reading an adapter as PEFT saves it. One that we would not apply in full is refused."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors.torch import load
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path, parse_fine_tuned_lora_name

from hpu_specdec.models.loading.layerwise import mapped_tensors
from hpu_specdec.models.loading.unused import refuse_unused
from hpu_specdec.models.lora.experts import check_shape, stack_experts
from hpu_specdec.models.lora.layers import Matrices
from hpu_specdec.models.lora.targets import Part, Target
from hpu_specdec.models.vocabulary import is_copy, table_of

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
# These options of PEFT's leave what an adapter computes as it is. Some would add tensors, which
# are refused. Any other must be null, false or empty, as PEFT writes an option that is off.
_HARMLESS_OPTIONS = (
    "auto_mapping|base_model_name_or_path|revision|task_type|peft_version|inference_mode",
    # The tensors' names show which layers it changes.
    "exclude_modules|layers_to_transform|layers_pattern|target_parameters|enable_lora",
    "fan_in_fan_out|ensure_weight_tying|megatron_core|megatron_config|qalora_group_size",
    # Only training reads these. The last three are Unsloth's and ms-swift's.
    "lora_dropout|merge_weights|runtime_config|(loftq|eva|corda|lora_ga|velora)_config",
    "unsloth_.*|lora_dtype|lorap_.*",
)
# The other methods alter the base model too, unless PEFT converted the adapter as it saved it.
_KEEP_THE_BASE = (True, False, "eva", "gaussian", "mica", "nora", "orthogonal")


class _Options(BaseModel):
    """The options that we or vLLM read. vLLM does not check their types."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    peft_type: Literal["LORA"] | None = None
    r: int = Field(ge=1)
    lora_alpha: float
    target_modules: Any
    bias: str = "none"
    modules_to_save: list[str] | None = None
    use_rslora: bool | None = None
    use_dora: bool | None = None
    init_lora_weights: bool | str | None = None


class Adapter(NamedTuple):
    version: int  # It follows from what the adapter computes, and is the same on every rank.
    matrices: dict[str, Matrices]  # by `Target.key`


def read_adapter(
    request: LoRARequest, targets: Sequence[Target], mapper: Any, config: VllmConfig
) -> Adapter:
    """`mapper` is the model's `WeightsMapper` for a checkpoint's names, if it has one."""
    try:
        folder = Path(get_adapter_absolute_path(request.lora_path))  # This may ask Hugging Face.
        files = [file for name in _WEIGHT_FILES if (file := folder / name).is_file()]
        if not (files and (folder / "adapter_config.json").is_file()):
            raise LoRAAdapterNotFoundError(request.lora_name, request.lora_path)
        peft, doubled = _read_config(folder / "adapter_config.json", config)
        tensors = _read_tensors(files[0])
        _drop_copies_of_tables(tensors, config)
        pairs = _pairs(tensors, mapper, targets)
        joined = stack_experts(pairs, {target.name: target for target in targets}, peft.r)
        _split_gate_up(pairs, {target.name for target in targets})
        dtype = cast(torch.dtype, config.model_config.dtype)
        matrices = dict(_own_matrices(pairs, targets, peft, doubled, joined, dtype))
    except LoRAAdapterNotFoundError:
        raise
    except Exception as error:  # Whatever a bad path or file causes, it must not stop the engine.
        cause = str(error).rstrip(".")
        raise ValueError(f"The adapter {request.lora_name} is refused: {cause}.") from error
    digest = hashlib.sha256(repr((peft.vllm_lora_scaling_factor, doubled)).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.float().contiguous().numpy().data)
    return Adapter(1 + int.from_bytes(digest.digest()[:7], "big"), matrices)


def _read_config(file: Path, config: VllmConfig) -> tuple[PEFTHelper, PEFTHelper]:
    """The second is for experts whose gate and up projection are one parameter.

    Asked for both with r = 8 and alpha = 16, PEFT adapts that parameter with 16 and 32.
    """
    assert config.lora_config is not None
    try:
        options = json.loads(file.read_bytes())
        _Options.model_validate(options)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{first['loc'][0]}: {first['msg']}" if first["loc"] else "it holds no object"
        raise ValueError(f"its {file.name} is not valid ({cause})") from None
    except ValueError as error:
        raise ValueError(f"its {file.name} is not valid ({error})") from None
    rank, alpha = (_pattern(options, f"{name}_pattern") for name in ("rank", "alpha"))
    own = {}
    if rank == 2 * options["r"] and isinstance(alpha, int | float):
        own = {"r": rank, "lora_alpha": alpha}
        del options["rank_pattern"], options["alpha_pattern"]
    peft, doubled = PEFTHelper.from_dict(options), PEFTHelper.from_dict(options | own)
    peft.validate_legal(config.lora_config)
    refuse_unused(
        (name for name, value in options.items() if value),
        [*_Options.model_fields, *_HARMLESS_OPTIONS],
        "hpu-specdec does not support its option {name}",
    )
    if (method := options.get("init_lora_weights") or False) not in _KEEP_THE_BASE:
        raise ValueError(f"with init_lora_weights {method}, it may be for an altered base model")
    return peft, doubled


def _pattern(options: dict[str, Any], name: str) -> object:
    """PEFT writes this one pattern itself, when it is asked for gate_proj and up_proj."""
    is_single = isinstance(pattern := options.get(name), dict) and len(pattern) == 1
    return options[name].get(r".*\.gate_up_proj") if is_single else None


def _drop_copies_of_tables(tensors: dict[str, Tensor], config: VllmConfig) -> None:
    """PEFT saves the whole of an embedding or an `lm_head` that it adapts, in case that changed."""
    names = [name for name in tensors if name.endswith(".base_layer.weight")]
    if not names:
        return
    weights = mapped_tensors(nn.Module(), config)
    tables = {table_of(name): each for name, each in weights if name.endswith(".weight")}
    for name in names:
        kind = table_of(name.removeprefix("base_model.").replace(".base_layer", ""))
        copy, table = tensors.pop(name), tables.get(kind, tables.get("embedding"))
        if kind is None or table is None:
            raise ValueError(f"its {name} is no table of the vocabulary that the model has")
        if not (is_copy(table, copy) or is_copy(copy, table)):
            raise ValueError(f"its {name} differs from the model's")


def _read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return load(file.read_bytes())  # Someone may replace a file that was only mapped.
        tensors = torch.load(file, "cpu", weights_only=True)
        return {name: each.detach() for name, each in tensors.items()}
    except Exception as error:
        raise ValueError(f"its {file.name} cannot be read ({error})") from None


def _pairs(
    tensors: dict[str, Tensor], mapper: Any, targets: Sequence[Target]
) -> dict[str, dict[str, Tensor]]:
    """Group the matrices "A" and "B" by the name of their module."""
    # The modules around the layers depend on which class of `transformers` was trained.
    known = {_unwrapped(target.name): target.name for target in targets}
    pairs: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, is_a = parse_fine_tuned_lora_name(name, mapper)
        pair, key = pairs[known.get(_unwrapped(module), module)], "A" if is_a else "B"
        if pair.setdefault(key, tensor) is not tensor:
            raise ValueError(f"its {name} is for the same matrix as another of its tensors")
    if not pairs:
        raise ValueError("it has no tensors")
    return pairs


def _unwrapped(module: str) -> str:
    return re.sub(r"^(model\.|language_model\.|text_model\.)*", "", module)


def _split_gate_up(pairs: dict[str, dict[str, Tensor]], known: set[str]) -> None:
    """GLM-4's checkpoints have these two projections in one, where vLLM names each."""
    for name in [name for name in pairs.keys() - known if name.endswith(".gate_up_proj")]:
        fused, stem = pairs.pop(name), name.removesuffix("gate_up_proj")
        for half, part in enumerate(("gate_proj", "up_proj")):
            pairs[stem + part] = fused | ({"B": fused["B"].chunk(2)[half]} if "B" in fused else {})


def _own_matrices(
    pairs: dict[str, dict[str, Tensor]],
    targets: Sequence[Target],
    peft: PEFTHelper,
    doubled: PEFTHelper,
    joined: Container[str],
    dtype: torch.dtype,
) -> Iterator[tuple[str, Matrices]]:
    refuse_unused(
        sorted(pairs.keys() - {target.name for target in targets}),
        (),
        "it changes {name}, which is no layer that takes adapters, "
        "or is left out by --lora-target-modules",
    )
    for target in (target for target in targets if target.name in pairs):
        pair, inputs, outputs = pairs[target.name], target.inputs, target.outputs
        # Experts that came one by one have been joined, and each half keeps its scaling.
        is_joined = target.name in joined
        options = doubled if target.num_projections == 2 and not is_joined else peft
        rank = options.r * (target.num_projections if is_joined else 1)
        leading = [target.experts.size] if target.experts.size else []
        for key, shape in {"A": [rank, inputs.size], "B": [outputs.size, rank]}.items():
            check_shape(f"{target.name}.lora_{key}", pair.get(key), leading + shape)
        lora_a = pair["A"].to(dtype)
        lora_b = (pair["B"].mT.float() * options.vllm_lora_scaling_factor).to(dtype)
        # Other adapters' tokens multiply these by zero, which would not stop a NaN.
        if not (lora_a.isfinite().all() and lora_b.isfinite().all()):
            raise ValueError(f"its {target.name} holds values that are not finite")
        yield target.key, (_own(lora_a, inputs, target), _own(lora_b, outputs, target))


def _own(matrix: Tensor, part: Part, target: Target) -> Tensor:  # [..., r, X] -> [E or 1, r, own X]
    by_expert = matrix[target.experts.own] if target.experts.size else matrix.unsqueeze(0)
    return nn.functional.pad(by_expert, (0, max(max(part.own) + 1 - part.size, 0)))[..., part.own]
