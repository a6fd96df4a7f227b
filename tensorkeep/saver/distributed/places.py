"""Tell another process where a checkpoint is, and make sure that it finds the very same one."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tensorkeep.errors import CheckpointNotFoundError, FailedPreconditionError
from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.discovery.resolve import exactly_at
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for


@dataclass(frozen=True, slots=True)
class Place:
    """A path as the user gave it, secrets and all. Unlike a remote storage, it can be pickled."""

    path: PathLike = field(repr=False)
    options: StorageOptions = field(repr=False)
    #: It knows the directory in which relative paths begin.
    local: Storage = field(default_factory=Storage)

    def storage(self) -> Storage:
        storage, _ = storage_for(self.path, self.options)
        return storage if storage.remote else self.local

    def portable(self) -> Place:
        return Place(os.fsdecode(self.path), self.options and dict(self.options), self.local)


def address_of(storage: Storage, path: str, given: PathLike) -> str:
    """Spell a path under `given` so that it opens from anywhere, with any secrets of that URL."""
    if not storage.remote:
        return storage.absolute(path)
    from tensorkeep.formats.storage.url import Url

    url = Url(os.fsdecode(given))
    return path.replace("://", f"://{url.userinfo}", 1) + url.tail


def version_of(reader: Reader, storage: Storage) -> object:
    """Return what tells an open checkpoint from one that has replaced it, on any machine."""
    if (found := reader.save_id()) is not None:
        return found
    return int(storage.modified(reader.path) * 1e6), len(reader.tensors)


@dataclass(frozen=True, slots=True)
class Reopener:
    place: Place
    path: str
    version: object

    @staticmethod
    def of(reader: Reader, place: Place) -> Reopener:
        return Reopener(place.portable(), reader.path, version_of(reader, place.storage()))

    def open(self) -> Reader:
        storage, path = self.place.storage(), self.path
        with storage.remembering():
            for format, where in exactly_at(storage, path):
                reader = format.open(storage, where)
                reader.storage = storage
                if version_of(reader, storage) == self.version:
                    return reader
                reader.close()
                raise FailedPreconditionError(
                    f"{path} is not the checkpoint that was opened: it has been replaced since, or "
                    "this machine has another of that name. Nothing was changed. Try again.",
                    path=path,
                )
        raise CheckpointNotFoundError(
            f"{path} cannot be seen from every process. Nothing was changed. Put it on storage "
            "that they share.",
            path=path,
        )


_PLACE: ContextVar[Place] = ContextVar("place")
_REOPENERS: weakref.WeakKeyDictionary[Reader, Reopener] = weakref.WeakKeyDictionary()


@contextmanager
def reading(path: PathLike, options: StorageOptions) -> Iterator[None]:
    """Note where the reader that the block opens comes from, which a reader does not keep."""
    token = _PLACE.set(Place(path, options))
    try:
        yield
    finally:
        _PLACE.reset(token)


def reopener_of(reader: Reader) -> Reopener:
    """The first call for a reader must be inside `reading`."""
    if reader not in _REOPENERS:
        _REOPENERS[reader] = Reopener.of(reader, _PLACE.get())
    return _REOPENERS[reader]
