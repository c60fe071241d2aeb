"""Finding a checkpoint's scales, under the name that any format gives them."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from hpu_specdec import logger
from hpu_specdec.config.limits import cdiv
from hpu_specdec.models.loading.unused import refuse_unused
from hpu_specdec.models.quantization.scheme import checked

# Despite its name, a `weight_scale_inv` multiplies the codes too. The last of each is Mistral's.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight")
INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_ATTENTION_SCALE = re.compile(
    r"\.(k|v|kv|q|prob)"
    r"(_scale|(_proj\.|_)output_scale|(_cache)?\.scale|_fake_quantizer\.qscale_act)$"
)


def is_fp8(tensor: Tensor) -> bool:  # any shape
    return tensor.is_floating_point() and tensor.itemsize == 1


def scale_names(weight_name: str, kinds: tuple[str, ...]) -> list[str]:
    return [f"{weight_name.removesuffix('.weight')}.{kind}" for kind in kinds]


def take_input_scale(name: str, tensors: dict[str, Tensor]) -> Tensor | None:  # [1]
    """Remove from `tensors` any static scale for the input of the weight `name`."""
    for key in scale_names(name, INPUT_SCALES):
        if key in tensors:
            return torch.tensor([_single(tensors.pop(key), key)], dtype=torch.float32)
    return None


def take_weight_scales(
    name: str,
    codes: Tensor,  # [N, K]
    tensors: dict[str, Tensor],
) -> Tensor:  # [N, 1] or [N, K] in float32
    """Remove from `tensors` the scales of the weight `name`, and spread them over its codes."""
    key = next((key for key in scale_names(name, WEIGHT_SCALES) if key in tensors), None)
    if key is None:
        raise ValueError(f"The tensor {name} is in FP8, but the checkpoint has no scale for it.")
    stored = tensors.pop(key)
    misfit = ValueError(
        f"The scale {key} is {list(stored.shape)} in {stored.dtype}, "
        f"which does not fit a weight of {list(codes.shape)}."
    )
    if codes.dim() != 2 or stored.dim() > 2 or not stored.is_floating_point():
        raise misfit
    scales = checked(stored.float(), key)
    scales = scales if scales.dim() == 2 else scales.view(-1, 1)
    for dim, (size, count) in enumerate(zip(codes.shape, scales.shape, strict=True)):
        # The side of a block is a power of two, and only one such gives this many blocks.
        side = 1 << (cdiv(size, max(count, 1)) - 1).bit_length()
        if cdiv(size, side) != count:
            raise misfit
        if dim == 0 or count > 1:
            scales = scales.index_select(dim, torch.arange(size) // side)
    return scales


class CacheScales:
    """A checkpoint's scales for an FP8 cache. The numbers in a name tell which layer one is for.

    vLLM would load them into its `Attention`, which latent attention and heads do not have, and
    which some models do not tell about the quantisation.
    """

    def __init__(self) -> None:
        self._layers: dict[tuple[str, ...], dict[str, tuple[str, float]]] = defaultdict(dict)
        self._has_logged = False

    def take(self, name: str, tensor: Tensor) -> bool:  # any shape
        """Keep the tensor, if it is one of attention's scales."""
        if not (found := _ATTENTION_SCALE.search(name)):
            return False
        if found[1] not in ("q", "prob"):
            entry = name, _single(tensor, name)
            self._layers[_numbers(name)].update(dict.fromkeys(found[1], entry))  # `kv` is for both.
        elif not self._has_logged:
            logger.info("hpu-specdec does not round queries to FP8, so it needs no %s.", name)
            self._has_logged = True
        return True

    def pop(self, layer_name: str, is_latent: bool = False) -> tuple[float, float] | None:
        """Return a layer's scales for its keys and its values, if the checkpoint has them."""
        if not (found := self._layers.pop(_numbers(layer_name), None)):
            return None
        kinds = "kk" if is_latent else "kv"  # As in vLLM, a latent counts as a key.
        for kind in kinds:
            if kind not in found:
                raise ValueError(f"The checkpoint lacks the scale {layer_name}.{kind}_scale.")
        return found[kinds[0]][1], found[kinds[1]][1]

    def finish(self) -> None:
        names = (name for layer in self._layers.values() for name, _ in layer.values())
        refuse_unused(names, (), "The checkpoint has a scale {name}, but no such attention layer.")


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part.isdigit())


def _single(scale: Tensor, name: str) -> float:  # [] or [1]
    if scale.numel() != 1:
        raise ValueError(f"The scale {name} has the wrong shape {list(scale.shape)}.")
    return abs(float(checked(scale.float(), name)))
