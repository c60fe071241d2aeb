"""The interface between the runner and a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from hpu_specdec.attention import PagedAttention
from hpu_specdec.ops.layout import Layout


class DraftStart(NamedTuple):
    """Where each row of a decode pass stands."""

    window: Tensor  # [B, W] the last token, W times. The target has sampled it but not read it.
    features: Tensor  # [B, F] from `previous_hidden_states`: the states that gave that token
    positions: Tensor  # [B] the position of that token
    counts: Tensor  # [B] drafts wanted; the cache has room for no more
    first_blocks: Tensor  # [B] index in the pass's blocks of each row's first


class Noise(NamedTuple):
    """What the target will sample with. A draft drawn with the same noise is likelier to match."""

    temperatures: Tensor  # [B]
    seeds: Tensor  # [B, 2]


class Drafter(ABC):
    taps: tuple[int, ...]  # target layers whose inputs are the features; none for its final state
    feature_size: int  # F
    attention: dict[str, PagedAttention]  # these caches use the same block ids as the target's

    def allocate(self, blocks: int) -> None:  # noqa: B027
        """Size whatever else is paged, beside the attention caches."""

    def state(self) -> Iterator[Tensor]:
        """Whatever else a pass may write."""
        return iter(())

    def stage(self, folder: Path, tensors: dict[str, Tensor]) -> Callable[[], None]:
        """Check a checkpoint, in any thread. Calling the result makes it the drafter's."""
        raise ValueError("This drafter cannot take new weights.")

    @abstractmethod
    def propose(
        self,
        start: DraftStart,
        blocks: Tensor,  # [3, N] as in `Batch`
        count: int,
        noise: Noise | None,
    ) -> Tensor:  # [B, W]
        """The window, with `count` guesses after its first token. All must be valid token ids."""

    @abstractmethod
    def ingest(
        self,
        tokens: Tensor,  # [B, W]
        features: Tensor,  # [T, F] the states that gave each token; meaningless at position 0
        layout: Layout,
    ) -> None:
        """Catch up with a pass of the target. Rows of rejected drafts come too, harmlessly."""
