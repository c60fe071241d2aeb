"""The store of a run's samples: which of them are held back, and which it learns from next."""

import errno
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tqdm import tqdm

from hpu_specdec.config.textfiles import replacing
from hpu_specdec.online.spool import RecordedRequest, read_recorded, waiting
from hpu_specdec.online.tensorfiles import DamagedFileError
from hpu_specdec.training.data.samples import Sample, read_sample
from hpu_specdec.training.recipes.base import TrainableHead

_HELD_BACK = 32  # the most at a time; an older one is then released for training
_PERIOD, _FIRST_PERIOD = 16, 4  # One sample in this many is held back, and more at first.


@dataclass
class PoolState:
    """What a checkpoint stores about the pool."""

    uses: dict[str, int] = field(default_factory=dict)  # how often each file has been trained on
    held_back: list[str] = field(default_factory=list)
    samples: int = 0  # ever taken
    tokens: int = 0  # of answers ever given to training


class Pool:
    """A folder with one file for each sample, in the spool's format."""

    def __init__(
        self, folder: Path, max_bytes: int, model: TrainableHead, state: PoolState
    ) -> None:
        self._folder, self._max_bytes, self._model, self.state = folder, max_bytes, model, state
        self._lengths: dict[str, int] = {}  # of the answers
        self._sizes: dict[str, int] = {}  # in bytes
        self.counts = torch.zeros(model.target_vocab).long()  # training samples with each token
        self.verifies = self.accepted = 0  # in serving, of the samples taken since they were reset
        folder.mkdir(0o700, exist_ok=True)
        for path in waiting(folder):
            self._enter(path.name)
        state.uses = {name: n for name, n in state.uses.items() if name in self._sizes}
        state.held_back = [name for name in state.held_back if name in self._sizes]

    def collect(self, spool: Path, most_tokens: int) -> bool:
        """Take samples with this many more answer tokens. Say whether any had to be left."""
        enough = self.state.tokens + most_tokens
        unseen_bytes = sum(self._sizes[name] for name in self._unseen())
        for path in waiting(spool):
            if self.state.tokens >= enough or unseen_bytes > self._max_bytes // 2:
                return True
            try:
                if (request := self._usable(path)) is None:
                    continue
                _move(path, self._folder / path.name)
            except FileNotFoundError:
                if path.exists():
                    raise
                continue  # The spool has been deleted or emptied since it was listed.
            self.verifies += request.verifies
            self.accepted += request.accepted
            self._enter(path.name)
            unseen_bytes += self._sizes.get(path.name, 0) * (path.name in self.state.uses)
        return False

    def _usable(self, path: Path) -> RecordedRequest | None:
        try:
            request = read_recorded(path)
            states = request.aux_hidden_states, request.final
            if not (request.loss_mask[1:].any() and all(s.isfinite().all() for s in states)):
                raise DamagedFileError("it has no finite states of an answer")
        except DamagedFileError as error:
            tqdm.write(f"Skipping {path}, which is now named .bad: {error}")
            path.rename(path.with_suffix(".bad"))
            return None
        shape = self._model.head.config
        found = request.aux_layer_ids, request.aux_hidden_states.shape[1]
        if found != (list(shape.aux_layer_ids), shape.aux_hidden_size):
            raise ValueError(
                f"{path} holds {found[1]} features of the layers {found[0]}, but the head reads "
                f"{shape.aux_hidden_size} of {list(shape.aux_layer_ids)}. Serve the head that "
                "is being trained, and delete the samples that another has left."
            )
        return request

    def _enter(self, name: str) -> None:
        state, length = self.state, self._read(name).answer_length
        # A kill may have left it in the spool too. And an answer's first token is never a draft.
        if name in self._sizes or length < 2:
            return
        self._lengths[name], self._sizes[name] = length, (self._folder / name).stat().st_size
        if name not in state.uses and name not in state.held_back:
            state.samples += 1
            if state.samples % (_PERIOD if len(state.held_back) > 8 else _FIRST_PERIOD) == 2:
                state.held_back.append(name)
                if len(state.held_back) <= _HELD_BACK:
                    return
                name = state.held_back.pop(0)
            state.uses[name] = 0
            state.tokens += self._lengths[name]
        if name in state.uses:
            self.counts[self._read(name).tokens.unique()] += 1

    def shrink(self) -> None:
        """Delete the oldest samples until the rest fit, but none that has not been used."""
        size = sum(self._sizes.values())
        for name in [name for name, uses in self.state.uses.items() if uses][:-1]:
            if size <= self._max_bytes:
                break
            size -= self._sizes.pop(name)
            self.counts[self._read(name).tokens.unique()] -= 1
            del self.state.uses[name], self._lengths[name]
            (self._folder / name).unlink()

    def draw(self, tokens: int, chance: random.Random) -> list[Sample]:
        """About this many answer tokens, mostly from the samples that have been used least."""
        uses, batch = self.state.uses, []
        for name in sorted(uses, key=lambda name: chance.expovariate(1) * (1 + uses[name]) ** 4):
            batch.append(self._read(name))
            uses[name] += 1
            if (tokens := tokens - batch[-1].answer_length) <= 0:
                break
        return batch

    def unseen_tokens(self) -> int:
        return sum(self._lengths[name] for name in self._unseen())

    def _unseen(self) -> list[str]:
        return [name for name, uses in self.state.uses.items() if not uses]

    def held_back(self) -> list[Sample]:
        return [self._read(name) for name in self.state.held_back]

    def _read(self, name: str) -> Sample:
        return read_sample(self._folder / name)


def _move(source: Path, destination: Path) -> None:
    """Move a file so that, wherever a kill comes, one of the two names has the whole of it."""
    try:
        source.rename(destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with replacing(destination) as partial:  # It is on another file system.
            shutil.copy(source, partial)
        source.unlink(missing_ok=True)
