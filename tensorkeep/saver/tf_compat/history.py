"""A saver's checkpoints on disk: the state file that lists them, and the deletion of old ones."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from tensorkeep.errors import CheckpointError, CheckpointWarning, InvalidArgumentError
from tensorkeep.formats import Storage
from tensorkeep.formats.discovery import ledger, resolve
from tensorkeep.formats.discovery.state_file import STATE_FILE, CheckpointState, write_state
from tensorkeep.formats.registry import Location, all_formats
from tensorkeep.formats.storage import PathLike, StorageOptions, paths, staging, storage_for
from tensorkeep.saver.engine.write import Target
from tensorkeep.saver.retention import evict


def _state_file(
    checkpoint_dir: PathLike, latest_filename: str | None, options: StorageOptions
) -> tuple[Storage, str | None]:
    storage, path = storage_for(checkpoint_dir, options)
    if storage.kind(path) != "file":
        path = storage.join(path, latest_filename or STATE_FILE)
    return storage, path if storage.kind(path) == "file" else None


def get_checkpoint_state(
    checkpoint_dir: PathLike,
    latest_filename: str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> CheckpointState | None:
    """Return the fields of a directory's `checkpoint` state file, or None if it has none.

    A path whose checkpoint is in the directory leads to it, wherever the file was written; any
    other is given as written. Unlike TensorFlow, a file that cannot be parsed is an error.
    """
    storage, file = _state_file(checkpoint_dir, latest_filename, storage_options)
    return None if file is None else resolve.resolved_state(storage, file)


def latest_checkpoint(
    checkpoint_dir: PathLike,
    latest_filename: str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> str | None:
    """Return the checkpoint that a directory's state file names, or None if there is no such file.

    A state file that cannot be parsed, or whose checkpoint is gone, is an error. TensorFlow returns
    None then, which a training script takes for a fresh start. For that reason too, the directory
    of a `CheckpointManager` gives its newest checkpoint, or a warning if its list of steps is lost.
    """
    storage, file = _state_file(checkpoint_dir, latest_filename, storage_options)
    if file is not None:
        return resolve.latest(storage, file)[0].path
    directory = storage_for(checkpoint_dir, storage_options)[1]
    if latest_filename:
        return None
    run = ledger.read(storage, directory) or ledger.Ledger()
    if run.entries:
        return ledger.newest(storage, directory).path
    ledger.warn_of_newer(storage, directory, run)
    return None


def state_file_for(target: Target, latest_filename: str | None = None) -> str:
    """Return the state file that will list `target`, having checked that it can be written."""
    directory, name = os.path.split(target.path)
    file_name = latest_filename or STATE_FILE
    file = paths.join(directory, file_name)
    if os.path.basename(file_name) != file_name:
        problem = f"latest_filename {file_name!r} has a directory part. Give a plain name"
    elif name == file_name or target.storage.kind(file) not in (None, "file"):
        problem = f"a checkpoint or folder would stand where the state file {file_name!r} goes. "
        problem += "Choose another name"
    else:
        return file
    raise InvalidArgumentError(f"{problem}.").at(target.path)


#: The remote checkpoints that were seen to be whole, lest each save ask again about all of them.
_whole: set[str] = set()


def clear_killed_saves(target: Target) -> None:
    """Delete what killed saves left under other numbers of the path `prefix-N`."""
    storage, (directory, name) = target.storage, os.path.split(target.path)
    stem = re.escape(name.rpartition("-")[0])
    formats = [each for each in all_formats() if each.writable]
    numbered = re.compile(rf"({stem}-\d+)|\.({stem}-\d+)\.staging-[0-9a-f]{{16}}")

    def is_committed(path: str) -> bool:
        return any(storage.kind(each.commit_file(path)) == "file" for each in formats)

    with suppress(CheckpointError), storage.lock(directory, wait=True) as alone:
        names = storage.names(directory or os.curdir) if alone or storage.remote else []
        for match in filter(None, map(numbered.fullmatch, names)):
            path = storage.join(directory, match[1] or match[2])
            if match[1]:
                if path in _whole or (storage.remote and is_committed(path)):
                    _whole.add(path)
                for each in () if path in _whole else formats:
                    each.clear_unfinished(storage, path)
                continue
            for file in [] if is_committed(path) else staging.leftovers(storage, path):
                storage.remove(file)
            staging.sweep(storage, path)


@dataclass(frozen=True, slots=True)
class _Saved(Location):
    time: float

    @property
    def place(self) -> tuple[str, str]:
        """The directory and the name, the same however the path was spelled."""
        directory, name = os.path.split(paths.trimmed(self.storage.absolute(self.path)))
        return self.storage.canonical(directory), name


class History:
    """A saver's list of checkpoints. Only those that it recorded or recovered are ever deleted."""

    def __init__(self, *, keep: int, every_seconds: float, now: float) -> None:
        self._keep = keep
        self._every_seconds = every_seconds
        self._mark = now - 1
        self._saved: list[_Saved] = []

    def paths(self) -> list[str]:
        return [each.path for each in self._saved]

    def emptied(self) -> History:
        return History(keep=self._keep, every_seconds=self._every_seconds, now=self._mark + 1)

    def recover(self, paths: Iterable[PathLike], options: StorageOptions) -> None:
        found = {}
        for storage, path in (storage_for(each, options) for each in paths):
            for format in (each.format for each in resolve.exactly_at(storage, path)):
                saved = _Saved(storage, path, format, format.saved_at(storage, path))
                found[saved.place] = saved
        self._saved = list(found.values())

    def record(self, target: Target, state_file: str, now: float) -> None:
        """List a checkpoint that has just been committed, and only then delete any surplus."""
        new = _Saved(target.storage, target.path, target.format, now)
        saved = [*(each for each in self._saved if self._keep and each.place != new.place), new]
        times = [each.time for each in saved]
        eviction = evict(
            times, keep=self._keep or 1, every_seconds=self._every_seconds, mark=self._mark
        )
        kept = saved[eviction.count :]
        names = [each.place[1] for each in kept if each.place[0] == new.place[0]]
        write_state(target.storage, state_file, names)
        self._saved, self._mark = kept if self._keep else [], eviction.mark
        for old in (saved[position] for position in eviction.delete):
            try:
                old.format.delete(old.storage, old.path)
            except CheckpointError as error:
                message = f"{target.path} was saved, but {old.path} could not be deleted: {error}"
                warnings.warn(message, CheckpointWarning, stacklevel=3)
