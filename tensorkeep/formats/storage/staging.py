"""A folder on a local disk in which files are made, before they take their names in a storage.

A save notes in a journal the files that a kill could leave unused. On a disk the journal lies in
the stage, and counts once that is unlocked. At a URL it lies beside the checkpoint, and counts once
it and its files are stale.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress

from tensorkeep.errors import CheckpointError, StorageError
from tensorkeep.formats.limits import MAX_HEADER_BYTES
from tensorkeep.formats.storage import paths, permissions
from tensorkeep.formats.storage.base import Storage, is_staging_name, staging_name

_STAGED_FILE = re.compile(r"\d+|link|index|spool|journal")


class Stage:
    """A hidden folder beside `path`, or in the temporary folder if that is remote.

    `local` reaches its files. It is locked while in use, so a later save can tell what a killed one
    left behind.
    """

    def __init__(self, storage: Storage, path: str) -> None:
        directory, base = os.path.split(path)
        self._storage = storage
        self._path = path
        self._locks = ExitStack()
        self._made: list[str] = []
        self.local, parent = storage.scratch(directory)
        self._folder = paths.join(parent, staging_name(base))
        self._remote_journal: str | None = None
        self._in_doubt = False
        #: Whether the file that commits has gone to a remote service, and was not refused. Even if
        #: no answer came it may arrive, so nothing that it names can be deleted.
        self.is_sent = False

    def open(self, like: Iterable[str]) -> None:
        """Make the folder, closed to whoever may not read the files `like` that it will replace."""
        storage = self._storage
        self._made = storage.make_directories(os.path.dirname(self._path))
        self.local.claim_directory(self._folder, self._locks)
        if storage.remote:  # Everyone shares the temporary folder.
            os.chmod(self._folder, 0o700)
        for file in () if storage.remote else like:
            permissions.hide(storage.absolute(self._folder), storage.absolute(file))

    def file(self, name: int | str) -> str:
        assert _STAGED_FILE.fullmatch(str(name)), "only files of these names are cleared away"
        return paths.join(self._folder, str(name))

    def publish(
        self, name: int | str, path: str, *, replace: bool, commits: bool = False
    ) -> object:
        """Give a staged file its name, as `Storage.take` does. Raises FileExistsError."""
        # A new directory lasts only if the entry in its parent does.
        self._storage.sync(map(os.path.dirname, self._made))
        self._in_doubt, self.is_sent = True, commits and self._storage.remote
        try:
            replaced = self._storage.take(self.file(name), path, replace=replace)
        except FileExistsError:
            self._in_doubt = self.is_sent = False
            raise
        self._in_doubt = False
        return replaced

    def journal(self, files: Iterable[str]) -> None:
        """Note the files beside the checkpoint that a kill from now on could leave unused."""
        storage, journal = self._storage, self.file("journal")
        if storage.remote:
            journal = storage.join(_journals(storage, self._path), self._folder[-16:])
            self._remote_journal = journal
        with storage.create(journal) as file:
            file.write(b"".join(os.fsencode(os.path.basename(path)) + b"\0" for path in files))

    def settle(self) -> None:
        """Drop a remote journal, since the files that are not needed have been deleted."""
        if self._remote_journal and not self._in_doubt:
            self._storage.remove(self._remote_journal)
            self._storage.remove_if_empty(os.path.dirname(self._remote_journal))

    def sweep(self) -> None:
        sweep(self._storage, self._path)

    def close(self) -> None:
        """Delete what is still staged, and any directories that were made for nothing."""
        with self._locks, suppress(CheckpointError):
            _empty(self.local, self._folder)
        self.local.remove_if_empty(self._folder)
        for directory in self._made:
            self._storage.remove_if_empty(directory)


def require_kept(storage: Storage, file: str, path: str) -> None:
    """Raise if the first file that a save to `path` has uploaded is no longer there."""
    if storage.remote and not storage.kind(file):
        raise StorageError(
            "its data was cleared away before it was committed, by a trainer that took the run "
            "over or by a save that took it for dead. Nothing was changed. Save it again."
        ).at(path)


def leftovers(storage: Storage, path: str) -> list[str]:
    """Return the files that killed saves to `path` noted in their journals, if they are there."""
    if storage.remote:
        return list(filter(storage.is_stale, _noted(storage, path, _stale_journals(storage, path))))
    journals = (storage.join(folder, "journal") for _, folder in _abandoned_stages(storage, path))
    return list(filter(storage.kind, _noted(storage, path, journals)))


def _noted(storage: Storage, path: str, journals: Iterable[str]) -> list[str]:
    """Return the files that these journals of saves to `path` name."""
    directory, base = os.path.split(path)
    names = set[str]()
    for journal in journals:
        with suppress(FileNotFoundError):
            text = storage.read(journal, MAX_HEADER_BYTES)
            names.update(map(os.fsdecode, text.split(b"\0")[:-1]))
    # A journal is only a file in the folder, so it is believed about this checkpoint's alone.
    stem = base.removesuffix(".safetensors")
    own = (name for name in names if name.startswith(stem) and name == os.path.basename(name))
    return [storage.join(directory, name) for name in sorted(own) if name.strip(".")]


def _journals(storage: Storage, path: str) -> str:
    """Return the one folder for the journals of a remote path, which is cheap to list."""
    directory, base = os.path.split(path)
    return storage.join(directory, staging_name(base)[:-16] + "0" * 16)


def _stale_journals(storage: Storage, path: str) -> list[str]:
    folder = _journals(storage, path)
    return list(filter(storage.is_stale, (storage.join(folder, n) for n in storage.names(folder))))


def sweep(storage: Storage, path: str) -> None:
    """Delete the stages, journals and parts of uploads that killed saves to `path` left behind."""
    clear_stages(storage, path, _empty)
    if storage.remote:
        _delete_journals(storage, path, _stale_journals(storage, path))


def _delete_journals(storage: Storage, path: str, journals: list[str]) -> None:
    for file in (path, *_noted(storage, path, journals)):
        storage.abort_uploads(file)
    for journal in journals:
        storage.remove(journal)
    if journals:
        storage.remove_if_empty(_journals(storage, path))


def delete_stages(storage: Storage, path: str) -> None:
    """Delete every stage beside `path`, locked or not. The caller must be its only writer."""
    directory, base = os.path.split(path)
    if storage.remote:
        folder = _journals(storage, path)
        _delete_journals(storage, path, [storage.join(folder, n) for n in storage.names(folder)])
    for name in storage.names(directory):
        if is_staging_name(name, base):
            stage = storage.join(directory, name)
            if storage.kind(stage) == "file":
                storage.remove(stage)
            elif _empty(storage, stage):
                storage.remove_if_empty(stage)


def clear_stages(storage: Storage, path: str, empty: Callable[[Storage, str], bool]) -> None:
    """Have `empty` clear each abandoned stage. If it returns True, remove that once unlocked."""
    for local, folder in [each for each in _abandoned_stages(storage, path) if empty(*each)]:
        local.remove_if_empty(folder)


def _abandoned_stages(storage: Storage, path: str) -> Iterator[tuple[Storage, str]]:
    directory, base = os.path.split(path)
    local, parent = storage.scratch(directory)
    for name in local.names(parent or os.curdir):
        if is_staging_name(name, base):
            folder = paths.join(parent, name)
            with local.lock(folder, wait=False) as abandoned:
                if abandoned:
                    yield local, folder


def _empty(local: Storage, folder: str) -> bool:
    if local.is_link(folder):
        return False
    for name in filter(_STAGED_FILE.fullmatch, local.names(folder)):
        local.remove(local.join(folder, name))
    return True
