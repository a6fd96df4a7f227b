"""Find a run's newest checkpoint that passes its checks, and remember those that do not."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tensorkeep.errors import CheckpointNotFoundError, CheckpointWarning, CorruptCheckpointError
from tensorkeep.formats import ledger
from tensorkeep.formats.ledger import Entry, Ledger
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.saver.analysis.verification import verify
from tensorkeep.saver.training.runs import entry_at
from tensorkeep.text import bullets, printable

_T = TypeVar("_T")

#: By step and time of saving, what is wrong with each checkpoint that was read, or None.
Verdicts = dict[tuple[int, float], str | None]

#: How often a reader begins again because a trainer has deleted what it was reading.
_ATTEMPTS = 20


def judged(entry: Entry, verdicts: Verdicts) -> Entry:
    key = entry.step, entry.time
    return replace(entry, damaged=verdicts[key] is not None) if key in verdicts else entry


class Resumer:
    """Only damage passes a checkpoint over. A failing disk or network, or a mismatch, is raised."""

    def __init__(
        self, directory: PathLike, options: StorageOptions, read_ledger: Callable[[], Ledger]
    ) -> None:
        self.verdicts: Verdicts = {}
        self._storage, self._directory = storage_for(directory, options)
        self._written = os.fsdecode(directory)
        self._options = options
        self._read_ledger = read_ledger

    def _address(self, entry: Entry) -> str:
        """Return a path that opens from any working directory, with any secrets of its URL."""
        path = self._storage.absolute(ledger.path_of(self._storage, self._directory, entry))
        if not self._storage.remote:
            return path
        from tensorkeep.formats.remote.urls import Url

        url = Url(self._written)
        return path.replace("://", f"://{url.userinfo}", 1) + url.tail

    def verify(self, path: str) -> None:
        verify(path, storage_options=self._options)

    def latest(self) -> int | None:
        """Return the step that `take` would, or if none is good the highest. Each is read once."""
        entries, found = self._search(self.verify, trusting=True)
        return found[0].step if found else entries[-1].step if entries else None

    def take(self, read: Callable[[str], _T], step: int | None = None) -> _T:
        """Return what `read` makes of the path of `step`, or else of the newest that is whole."""
        directory = self._directory
        if step is not None:
            entry = entry_at(directory, self._read_ledger().entries, step)
            result = read(self._address(entry))
            self.verdicts[entry.step, entry.time] = None
            return result
        entries, found = self._search(read, trusting=False)
        if not entries:
            raise CheckpointNotFoundError(
                f"{directory} has no checkpoint of a CheckpointManager. If the run may be new, "
                "ask first whether latest_step() is None.",
                path=directory,
            )
        passed = [each for each in reversed(entries) if not found or each.step > found[0].step]
        lines = bullets(f"step {e.step}: {self.verdicts[e.step, e.time]}" for e in passed)
        if not found:
            raise CorruptCheckpointError(
                f"{directory}: none of this run's checkpoints can be read:{lines}Copy one again "
                "from a backup. To begin afresh instead, choose another directory.",
                path=directory,
            )
        if passed:
            message = f"{printable(directory)}: took step {found[0].step}, passing over:{lines}"
            warnings.warn(message.rstrip(), CheckpointWarning, stacklevel=3)
        assert found[1]
        return found[1][0]

    def _search(
        self, read: Callable[[str], _T], *, trusting: bool
    ) -> tuple[tuple[Entry, ...], tuple[Entry, tuple[_T, ...]] | None]:
        entries, attempts = self._read_ledger().entries, _ATTEMPTS
        waiting = list(entries)
        while waiting:
            entry = waiting.pop()
            key = entry.step, entry.time
            if self.verdicts.get(key) is not None:
                continue
            if trusting and key in self.verdicts:
                return entries, (entry, ())
            try:
                result = read(self._address(entry))
            except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                now = self._read_ledger().entries
                if any((each.step, each.time) == key for each in now):
                    self.verdicts[key] = _cause(error)
                elif attempts:
                    entries, waiting, attempts = now, list(now), attempts - 1
                else:
                    error.add_note("The trainer deletes checkpoints faster than they can be read.")
                    raise
            else:
                self.verdicts[key] = None
                return entries, (entry, (result,))
        return entries, None


def _cause(error: CorruptCheckpointError | CheckpointNotFoundError) -> str:
    problem = error.problem if isinstance(error, CorruptCheckpointError) else "it is missing"
    return f"{error.path}: {problem}"
