"""Giving a checkpoint's tensors to one of vLLM's models, and checking what became of each.

A model's `load_weights` skips some tensors without a word, and casts FP8 codes to the dtype of any
layer that it does not quantise. What it returns shows neither, and each model renames tensors in
its own way. So we watch the operators that it runs.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from hpu_specdec.models.loading.unused import ROTARY_TABLES, is_among, refuse_unused, rename
from hpu_specdec.models.quantization.scales import (
    INPUT_SCALES,
    WEIGHT_SCALES,
    CacheScales,
    is_fp8,
    scale_names,
    take_input_scale,
    take_weight_scales,
)

Tensors = Iterable[tuple[str, Tensor]]
LoadWeights = Callable[[Tensors], Iterable[str] | None]

_UNUSED = (
    "hpu-specdec does not support the checkpoint's tensor {name}, "
    "since the model that its config.json describes has no place for it."
)
_CUT = "The checkpoint's tensor {name} is too large, and does not fit the model of its config.json."


class CheckedLoader:
    """It is called like `load_weights`. A weight must come in the same call as its scales."""

    def __init__(
        self,
        load_weights: LoadWeights,
        config: VllmConfig,
        cache_scales: CacheScales,  # It gets those that come.
        harmless: Sequence[str] = (),  # patterns for the tensors that the model may skip
    ) -> None:
        self._load_weights, self._cache_scales = load_weights, cache_scales
        self._quant_config, self._watcher = config.quant_config, _Watcher()
        self._harmless = [ROTARY_TABLES, *_other_ranks_experts(config), *harmless]
        self._is_whole = config.parallel_config.tensor_parallel_size == 1
        extras = config.load_config.model_loader_extra_config
        self.is_strict = not isinstance(extras, dict) or extras.get("enable_weights_track", True)

    def __call__(self, tensors: Tensors) -> set[str] | None:
        """Scales wait until it is known which weights have gone to layers in FP8."""
        scales: dict[str, Tensor] = {}
        results = [self._load(self._without_scales(tensors, scales))]
        widened = dict(self._widened(scales))
        # The format `fp8` has two names for a weight's scale, and vLLM takes one for each kind.
        in_blocks = getattr(self._quant_config, "weight_block_size", None)
        renames = {
            r"\.weight_scale(_inv)?$": ".weight_scale_inv" if in_blocks else ".weight_scale",
            r"\.activation_scale$": ".input_scale",
        }
        if rest := widened | rename(scales, renames):
            stored_names = dict(zip(rest, [*widened, *scales], strict=True))
            results.append(self._load(rest.items(), stored_names))
        self._watcher.widened.clear()
        # A few models do not tell what they have loaded.
        return None if None in results else set().union(*filter(None, results))

    def incomplete(self, module: nn.Module) -> set[str]:
        """Name the matrices that are not all written. vLLM counts a fused one by any part."""
        return {
            name
            for name, each in module.named_parameters()
            if name.endswith("weight") and each.dim() > 1 and each.itemsize > 1
            if self._watcher.written[_address(each)] < each.numel()
        }

    def _without_scales(self, tensors: Tensors, scales: dict[str, Tensor]) -> Tensors:
        for name, tensor in tensors:
            if is_among(name, self._harmless):
                yield name, tensor
            elif self._cache_scales.take(name, tensor):
                continue
            elif name.rpartition(".")[2] in WEIGHT_SCALES + INPUT_SCALES:
                scales[name] = tensor
            elif not (name.endswith("_zero_point") and _is_zero(tensor)):
                yield name, tensor

    def _widened(self, scales: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield the true weights of the layers that have been given bare codes."""
        for name, codes in self._watcher.widened.items():
            # Without a quantisation config or a scale, FP8 is only the checkpoint's dtype.
            if self._quant_config or not scales.keys().isdisjoint(scale_names(name, WEIGHT_SCALES)):
                take_input_scale(name, scales)  # Such a layer does not round its input.
                yield name, codes.float().mul_(take_weight_scales(name, codes, scales))

    def _load(
        self, tensors: Tensors, stored_names: dict[str, str] | None = None
    ) -> set[str] | None:
        def watched() -> Tensors:
            for name, tensor in tensors:
                may_be_skipped = name.endswith(".bias") and _is_zero(tensor)
                if tensor.numel() and not (may_be_skipped or is_among(name, self._harmless)):
                    self._watcher.watch((stored_names or {}).get(name, name), tensor)
                yield name, tensor

        try:
            with self._watcher:
                loaded = self._load_weights(watched())
        except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
            if not (unread := self._watcher.take_unread()):
                raise
            name, tensor = next(iter(unread.items()))
            if isinstance(error, AttributeError | KeyError) or "no module or param" in str(error):
                raise ValueError(_UNUSED.format(name=name)) from error
            raise ValueError(
                f"The checkpoint's tensor {name}, of shape {list(tensor.shape)}, does not fit the "
                f"model of its config.json. {error}".strip()
            ) from error
        unread, cut = self._watcher.take_unread(), self._watcher.take_cut()
        if self.is_strict:
            refuse_unused(unread, (), _UNUSED)
            # vLLM takes a rank's slice of a tensor without a look at its size.
            refuse_unused(cut if self._is_whole else (), (), _CUT)
        return None if loaded is None else set(loaded)


class _Watcher(TorchDispatchMode):
    """Tensors are known by their storage, which their slices and transposes share."""

    def __init__(self) -> None:
        super().__init__()
        self._unread: dict[int, dict[str, Tensor]] = {}
        self._names: dict[int, str] = {}
        self._left: Counter[int] = Counter()  # how many elements of each storage are yet to be read
        self.widened: dict[str, Tensor] = {}  # the FP8 tensors that were cast to a wider dtype
        self.written: Counter[int] = Counter()  # how many elements of each storage

    def watch(self, name: str, tensor: Tensor) -> None:  # any shape
        self._unread.setdefault(address := _address(tensor), {})[name] = tensor
        self._names[address] = name
        self._left[address] = max(self._left[address], 0) + tensor.numel()

    def take_cut(self) -> list[str]:
        """Name the tensors that were not read in full."""
        left, self._left = self._left, Counter()
        return [self._names[address] for address in +left]

    def take_unread(self) -> dict[str, Tensor]:
        groups, self._unread = self._unread.values(), {}
        return {name: tensor for group in groups for name, tensor in group.items()}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if func.overloadpacket.__name__ in ("copy_", "fill_", "zero_"):
            self.written[_address(result)] += result.numel()
        for source in (each for each in tree_leaves(args) if isinstance(each, Tensor)):
            if (address := _address(source)) in map(_address, outputs):
                continue  # A view has read nothing yet.
            self._left[address] -= source.numel()
            for name, tensor in self._unread.pop(address, {}).items():
                if is_fp8(tensor) and any(each.itemsize > 1 for each in outputs):
                    self.widened[name] = tensor
        return result


def _address(tensor: Tensor) -> int:  # any shape
    return tensor.untyped_storage().data_ptr()


def _is_zero(tensor: Tensor) -> bool:  # any shape
    return not tensor.float().any()


def _other_ranks_experts(config: VllmConfig) -> Iterator[str]:
    """Under expert parallelism, the rank that has an expert is the one to check its tensors."""
    if config.parallel_config.enable_expert_parallel and config.model_config.is_moe:
        count, group = config.model_config.get_num_experts(), get_tp_group()
        others = (n for n in range(count) if n * group.world_size // count != group.rank_in_group)
        yield rf".*\.experts\.({'|'.join(map(str, others))})\..*"
