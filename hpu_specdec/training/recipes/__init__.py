"""How the head of each of vLLM's speculative methods is made, and what it learns from."""

from hpu_specdec.training.recipes.base import TrainableHead
from hpu_specdec.training.recipes.dspark import TrainableDSpark
from hpu_specdec.training.recipes.eagle import TrainableEagle

_HEADS: dict[str, type[TrainableHead]] = {
    "eagle": TrainableEagle,
    "eagle3": TrainableEagle,
    "dspark": TrainableDSpark,
}


def head_class(method: str | None) -> type[TrainableHead]:
    if method not in _HEADS:
        raise ValueError(f"hpu-specdec trains heads for {', '.join(_HEADS)}, but not for {method}.")
    return _HEADS[method]
