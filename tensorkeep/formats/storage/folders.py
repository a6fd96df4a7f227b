"""Commit a whole folder: by a rename on a local disk, and at a URL by the order of the uploads."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from tensorkeep.errors import CheckpointError
from tensorkeep.formats.storage import paths
from tensorkeep.formats.storage.base import Storage
from tensorkeep.formats.storage.local import LocalStorage
from tensorkeep.formats.storage.staging import Stage, clear_stages

#: The folder lies one level down, so that no format takes the stage for a checkpoint.
_INNER = "folder"


class FolderStage(Stage):
    """A stage that holds `folder`, which is to become `path`.

    New files get the permissions of the file `like` in the folder that they replace.
    """

    def __init__(self, storage: Storage, path: str, *, like: str) -> None:
        # A link is followed, and goes on leading to the checkpoint.
        super().__init__(storage, paths.trimmed(storage.canonical(path)) or path)
        self.folder = paths.join(self._folder, _INNER)
        self._like = paths.join(self._path, like)

    def begin(self) -> None:
        self.sweep()
        self.open(like=(self._path, self._like))
        self.local.make_directory(self.folder)

    def write(self, name: str, data: bytes) -> None:
        path = paths.join(self.folder, name)
        self.local.make_directories(os.path.dirname(path))
        with self.local.create(path) as file:
            file.write(data)

    def commit(self, first: str, last: Sequence[str], *, replace: bool) -> None:
        """Give the folder its name, durably, or raise FileExistsError.

        A URL gets the file `first` as a claim, then the others, and those in `last` in that order.
        Nothing is replaced there.
        """
        names = [name for name in walk(self.local, self.folder) if not name.endswith("/")]
        if self._storage.remote:
            self._upload(first, [name for name in names if name not in (first, *last)], last)
        else:
            self._rename(names, replace=replace)
        self.close()
        self.sweep()

    def _rename(self, names: Sequence[str], *, replace: bool) -> None:
        local = self.local
        assert isinstance(local, LocalStorage)
        files = [paths.join(self.folder, name) for name in names]
        inner = {self.folder, *map(os.path.dirname, files)}
        for like, made in ((self._like, files), (self._path, inner)):
            for path in made:
                local.copy_permissions(like, path)
        local.sync([*files, *inner, *map(os.path.dirname, self._made)])
        local.publish_folder(self.folder, self._path, _aside(self._folder), replace=replace)

    def _upload(self, first: str, others: Sequence[str], last: Sequence[str]) -> None:
        storage = self._storage

        def send(name: str) -> None:
            staged = paths.join(self.folder, name)
            storage.take(staged, storage.join(self._path, name), replace=name != first)

        send(first)
        try:
            storage.each(send, others)
        except BaseException:
            with suppress(CheckpointError):
                remove(storage, self._path, others)
                remove(storage, self._path, [first])
            raise
        for name in last:  # One that fails may still arrive, and it names the others.
            send(name)

    def sweep(self) -> None:
        with suppress(CheckpointError):
            clear_stages(self._storage, self._path, self._clear)

    def close(self) -> None:
        with suppress(CheckpointError):
            self._clear(self.local, self._folder)
        super().close()

    def _clear(self, local: Storage, stage: str) -> bool:
        """Empty a stage. What it set aside stays for as long as nothing has taken its place."""
        inner, aside = paths.join(stage, _INNER), _aside(stage)
        if local.is_link(stage) or local.is_link(inner):
            return False
        remove(local, inner, list(walk(local, inner)))
        if local.kind(aside) and not self._storage.remote:
            if not local.names(self._path):
                return False
            local.rename(aside, inner)  # Half deleted, it must not pass for a checkpoint.
            remove(local, inner, list(walk(local, inner)))
        return True


def _aside(stage: str) -> str:
    """Return where the old folder waits, in plain sight, on a system that cannot swap two."""
    directory, name = os.path.split(stage)
    return paths.join(directory, "replaced-".join(name[1:].rsplit("staging-", 1)))


def obstacle(storage: Storage, path: str) -> str | None:
    """Say why no folder can take the place of `path`, if none can."""
    if storage.kind(path) in ("file", "other"):
        return "this is a file, and the checkpoint is a directory"
    real = storage.canonical(path)
    if not storage.remote and (os.path.ismount(real) or real == storage.canonical(os.curdir)):
        return "this is the current directory or a mount point, whose place no other can take"
    return None


def walk(storage: Storage, folder: str, prefix: str = "") -> Iterator[str]:
    """Give the relative name of each file and link, and of each empty folder with a slash."""
    names = storage.names(folder)
    if prefix and not names:
        yield prefix
    for name in names:
        path = storage.join(folder, name)
        if storage.kind(path) == "directory" and not storage.is_link(path):
            yield from walk(storage, path, f"{prefix}{name}/")
        else:
            yield prefix + name


def remove(storage: Storage, folder: str, names: Iterable[str], *, in_order: bool = False) -> None:
    """Delete what `walk` named, and the folders that are then empty."""
    files, inner = [], {""}
    for name in names:
        files += [] if name.endswith("/") else [storage.join(folder, name)]
        while name := posixpath.dirname(name):
            inner.add(name)
    for group in ([file] for file in files) if in_order else [files]:
        storage.each(storage.remove, group)
    for name in sorted(inner, reverse=True):
        storage.remove_if_empty(storage.join(folder, name))
