"""A folder on a local disk in which files are made, before they take their names in a storage."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress

from tensorkeep.errors import CheckpointError
from tensorkeep.formats.limits import MAX_HEADER_BYTES
from tensorkeep.formats.storage import permissions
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
        self._folder = os.path.join(parent, staging_name(base))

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
        return os.path.join(self._folder, str(name))

    def publish(self, name: int | str, path: str, *, replace: bool) -> None:
        """Give a staged file its name, atomically and durably. Raises FileExistsError."""
        # A new directory lasts only if the entry in its parent does.
        self._storage.sync(map(os.path.dirname, self._made))
        self._storage.take(self.file(name), path, replace=replace)

    def journal(self, paths: Iterable[str]) -> None:
        """Note the files beside the checkpoint that a kill from now on could leave unused."""
        with self.local.create(self.file("journal")) as file:
            file.write(b"".join(os.fsencode(os.path.basename(path)) + b"\0" for path in paths))

    def sweep(self) -> None:
        sweep(self._storage, self._path)

    def close(self) -> None:
        """Delete what is still staged, and any directories that were made for nothing."""
        with self._locks, suppress(CheckpointError):
            _delete(self.local, self._folder)
            for directory in self._made:
                self._storage.remove_if_empty(directory)


def leftovers(storage: Storage, path: str) -> list[str]:
    """Return the files that killed saves to `path` noted in their journals, if they are there."""
    directory, base = os.path.split(path)
    names = set[str]()
    for local, folder in () if storage.remote else abandoned_stages(storage, path):
        with suppress(FileNotFoundError):
            journal = local.read(os.path.join(folder, "journal"), MAX_HEADER_BYTES)
            names.update(map(os.fsdecode, journal.split(b"\0")[:-1]))
    # A journal is only a file in the folder, so it is believed about this checkpoint's alone.
    stem = base.removesuffix(".safetensors")
    found = storage.names(directory or os.curdir) if names else []
    return [os.path.join(directory, n) for n in found if n in names and n.startswith(stem)]


def sweep(storage: Storage, path: str) -> None:
    """Delete the stages that killed saves to `path` left behind."""
    for local, folder in abandoned_stages(storage, path):
        _delete(local, folder)


def delete_stages(storage: Storage, path: str) -> None:
    """Delete every stage beside `path`, locked or not. The caller must be its only writer."""
    directory, base = os.path.split(path)
    for name in storage.names(directory):
        if is_staging_name(name, base):
            _delete(storage, os.path.join(directory, name))


def abandoned_stages(storage: Storage, path: str) -> Iterator[tuple[Storage, str]]:
    directory, base = os.path.split(path)
    local, parent = storage.scratch(directory)
    for name in local.names(parent or os.curdir):
        if is_staging_name(name, base):
            folder = os.path.join(parent, name)
            with local.lock(folder, wait=False) as abandoned:
                if abandoned:
                    yield local, folder


def _delete(local: Storage, folder: str) -> None:
    if not local.is_link(folder):
        for name in filter(_STAGED_FILE.fullmatch, local.names(folder)):
            local.remove(os.path.join(folder, name))
        local.remove_if_empty(folder)
