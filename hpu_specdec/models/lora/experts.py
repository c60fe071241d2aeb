"""Adapters on routed experts, in either form that PEFT saves. E experts each have a rank of r."""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from hpu_specdec.models.lora.targets import Target, experts_name

Pair = dict[str, Tensor]  # the matrices "A" [..., r, in] and "B" [..., out, r]

_EXPERTS = re.compile(r"(.*\.)?layers\.(\d+)\.(\w+\.)?experts(\.base_layer|\.(\d+)\.(\w+))?")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def stack_experts(pairs: dict[str, Pair], targets: dict[str, Target], rank: int) -> set[str]:
    """Replace the pairs of each layer's experts with one for each of its targets.

    Before `transformers` 5, each expert had its own modules. Since then, PEFT wraps the module of
    all the experts once for each of its two parameters, and names neither. Return the
    names of the targets that came in the first form.
    """
    by_target: defaultdict[str, list[tuple[int, str, str]]] = defaultdict(list)
    for name in list(pairs):
        if not (found := _EXPERTS.fullmatch(name)):
            continue
        layer, number, part = int(found[2]), found[5], _PROJECTIONS.get(found[6], found[6])
        gate_up, down = (targets.get(experts_name(layer, is_down)) for is_down in (False, True))
        if gate_up is None or down is None or pairs[name].keys() != {"A", "B"}:
            continue  # It is refused as a module that we do not know.
        if number is None:
            # The wrappers come in either order, so only their shapes tell them apart.
            sizes = *pairs[name]["A"].shape[-1:], *pairs[name]["B"].shape[:1]
            target = down if sizes == (down.inputs.size, down.outputs.size) else gate_up
            is_alike = (gate_up.inputs.size, gate_up.outputs.size) == sizes and target is down
            if is_alike or target.name in pairs:
                raise ValueError(f"its {name} could be for either projection")
            pairs[target.name] = _unflattened(name, pairs.pop(name), target)
        elif int(number) < down.experts.size and part in _PROJECTIONS.values():
            target = down if part == "down_proj" else gate_up
            by_target[target.name].append((int(number), part, name))
    for key, members in by_target.items():
        if key in pairs:
            raise ValueError(f"it has {key} in two forms")
        own = ((number, part, name, pairs.pop(name)) for number, part, name in members)
        pairs[key] = _joined(own, targets[key], rank)
    return set(by_target)


def _unflattened(name: str, pair: Pair, target: Target) -> Pair:
    """A is [E * r, in], expert by expert, and B is [out, r * E], rank by rank."""
    lora_a, lora_b, count = pair["A"], pair["B"], target.experts.size
    if not (
        lora_a.dim() == lora_b.dim() == 2 and len(lora_a) % count == lora_b.shape[1] % count == 0
    ):
        raise ValueError(f"its {name} is not for {count} experts")
    by_expert = lora_b.unflatten(1, (-1, count)).permute(2, 0, 1)
    return {"A": lora_a.unflatten(0, (count, -1)), "B": by_expert}


def _joined(members: Iterator[tuple[int, str, str, Pair]], target: Target, rank: int) -> Pair:
    """A gate and an up projection become one, of twice the rank. A missing one stays zero."""
    halves, size = target.num_projections, target.outputs.size // target.num_projections
    lora_a = torch.zeros(target.experts.size, halves, rank, target.inputs.size)
    lora_b = torch.zeros(target.experts.size, halves, size, halves, rank)
    for number, part, name, pair in members:
        half = (part == "up_proj") * (halves - 1)
        for key, place in {"A": lora_a[number, half], "B": lora_b[number, half, :, half]}.items():
            check_shape(f"{name}.lora_{key}", pair[key], list(place.shape))
            place.copy_(pair[key])
    return {"A": lora_a.flatten(1, 2), "B": lora_b.flatten(3).flatten(1, 2)}


def check_shape(name: str, matrix: Tensor | None, shape: list[int]) -> None:  # any shape
    if (found := "missing" if matrix is None else list(matrix.shape)) != shape:
        raise ValueError(f"its {name} is {found}, and should be {shape}")
