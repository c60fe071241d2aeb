"""The samples that a trainer has taken from a spool, and which of them it learns from next."""

import errno
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from hpu_specdec.config.textfiles import replacing
from hpu_specdec.online.spool import Captured, read_captured, waiting
from hpu_specdec.online.tensorfiles import DamagedFileError
from hpu_specdec.training.head import TrainableHead
from hpu_specdec.training.samples import Sample

HELD_BACK = 32  # the most at a time; an older one is then released for training
_PERIOD, _FIRST_PERIOD = 16, 4  # One sample in this many is held back, and more at first.


@dataclass
class _Entry:
    tokens: Tensor  # the distinct ones
    answer_length: int
    size: int  # in bytes


@dataclass
class PoolState:
    """What a checkpoint stores about the pool."""

    uses: dict[str, int]  # how often each file has been trained on
    held_back: list[str]
    samples: int = 0  # ever taken
    tokens: int = 0  # of answers ever given to training
    skipped: int = 0  # files that could not be used


class Pool:
    def __init__(
        self, folder: Path, max_bytes: int, model: TrainableHead, state: PoolState
    ) -> None:
        self._folder, self._max_bytes, self._model = folder, max_bytes, model
        self.state = state
        self._entries: dict[str, _Entry] = {}
        self.verifies = self.accepted = 0  # in serving, of the samples taken since they were reset
        folder.mkdir(0o700, exist_ok=True)
        for path in waiting(folder):
            self._enter(path.name, read_captured(path))
        state.uses = {name: n for name, n in state.uses.items() if name in self._entries}
        state.held_back = [name for name in state.held_back if name in self._entries]

    def collect(self, spool: Path, most_tokens: int) -> bool:
        """Take samples with this many more answer tokens. Say whether any had to be left."""
        enough = self.state.tokens + most_tokens
        unseen_bytes = sum(entry.size for entry in self._unseen())
        for path in waiting(spool):
            if self.state.tokens >= enough or unseen_bytes > self._max_bytes // 2:
                return True
            try:
                if (captured := self._usable(path)) is None:
                    continue
                _move(path, self._folder / path.name)
            except FileNotFoundError:
                if path.exists():
                    raise
                continue  # The spool has been deleted or emptied since it was listed.
            self.verifies += captured.verifies
            self.accepted += captured.accepted
            self._enter(path.name, captured)
            unseen_bytes += self._entries[path.name].size * (path.name in self.state.uses)
        return False

    def _usable(self, path: Path) -> Captured | None:
        try:
            captured = read_captured(path)
            states = captured.aux_hidden_states, captured.final
            if not (captured.loss_mask[1:].any() and all(s.isfinite().all() for s in states)):
                raise DamagedFileError("it has no finite states of an answer")
        except DamagedFileError as error:
            tqdm.write(f"Skipping {path}, which is now named .bad: {error}")
            path.rename(path.with_suffix(".bad"))
            self.state.skipped += 1
            return None
        shape = self._model.head.config
        found = captured.aux_layer_ids, captured.aux_hidden_states.shape[1]
        if found != (list(shape.aux_layer_ids), shape.aux_hidden_size):
            raise ValueError(
                f"{path} holds {found[1]} features of the layers {found[0]}, but the head reads "
                f"{shape.aux_hidden_size} of {list(shape.aux_layer_ids)}. Serve the head that "
                "is being trained, and delete the samples that another has left."
            )
        return captured

    def _enter(self, name: str, captured: Captured) -> None:
        state, size = self.state, (self._folder / name).stat().st_size
        answer_length = Sample.from_spool(captured).answer_length
        self._entries[name] = _Entry(captured.tokens.unique(), answer_length, size)
        if name in state.uses or name in state.held_back:
            return
        state.samples += 1
        if state.samples % (_PERIOD if len(state.held_back) > 8 else _FIRST_PERIOD) == 2:
            state.held_back.append(name)
            if len(state.held_back) <= HELD_BACK:
                return
            name = state.held_back.pop(0)
        state.uses[name] = 0
        state.tokens += self._entries[name].answer_length

    def shrink(self) -> None:
        """Delete the oldest samples until the rest fit, but none that has not been used."""
        size = sum(entry.size for entry in self._entries.values())
        for name in [name for name, uses in self.state.uses.items() if uses][:-1]:
            if size <= self._max_bytes:
                break
            size -= self._entries.pop(name).size
            del self.state.uses[name]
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
        return sum(entry.answer_length for entry in self._unseen())

    def _unseen(self) -> list[_Entry]:
        return [self._entries[name] for name, uses in self.state.uses.items() if not uses]

    def held_back(self) -> list[Sample]:
        return [self._read(name) for name in self.state.held_back]

    def counts(self) -> Tensor:  # [V]
        """In how many of the training samples each token occurs."""
        tokens = torch.cat([self._entries[name].tokens for name in self.state.uses])
        return tokens.bincount(minlength=self._model.target_vocab)

    def _read(self, name: str) -> Sample:
        return Sample.from_spool(read_captured(self._folder / name))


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
