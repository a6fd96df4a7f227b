"""Formats whose checkpoint is one file, or several such files under a JSON index."""

from __future__ import annotations

import importlib
from abc import abstractmethod

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import Format, Reader, Storage, diagnosis
from tensorkeep.formats.singlefile import shards
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.text import install_hint

#: How much of a file's start `recognises` is given.
HEAD_BYTES = 4096


class FileFormat(Format):
    compressions = ()

    @abstractmethod
    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        """Tell whether a file is of this format, whole or damaged. Load nothing heavy."""

    @abstractmethod
    def open_file(self, file: PinnedFile) -> Reader:
        """Read the index of one file."""

    def locate(self, storage: Storage, path: str) -> list[str]:
        if (head := _head(storage, path)) is None:
            return []
        file = path
        if shards.is_index(path, head):
            listed = shards.read_index(storage, path)
            file = listed.paths()[0]
            if (head := _head(storage, file)) is None:
                raise diagnosis.missing(storage, file, "this shard is missing")
            if problem := diagnosis.stand_in(storage, file):
                raise problem
        return [path] if self.recognises(storage, file, head) else []

    def open(self, storage: Storage, path: str) -> Reader:
        if not shards.is_index(path, _head(storage, path) or b""):
            return self.open_file(PinnedFile.open(storage, path))

        def open_shard(shard: str) -> Reader:
            if storage.kind(shard) != "file":
                raise diagnosis.missing(storage, shard, "this shard is missing")
            return self.open_file(PinnedFile.open(storage, shard))

        return shards.open_sharded(shards.read_index(storage, path), open_shard)

    def delete(self, storage: Storage, path: str) -> None:
        if not self.writable:
            raise self._read_only(path)
        for found in self.locate(storage, path):
            for file in files_of(storage, found):
                storage.remove(file)

    def discard(self, storage: Storage, path: str) -> None:
        storage.remove(path)
        super().discard(storage, path)


def require_extra(name: str, path: str) -> None:
    """Raise unless the package that reads the format `name` is installed. Its extra is so named."""
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedFormatError(
            f"reading {name} needs a package that is not installed ({error}). {install_hint(name)}"
        ).at(path) from error


def files_of(storage: Storage, path: str) -> list[str]:
    """Return `path` and, if it is an index, the shards that it names."""
    if shards.is_index(path, _head(storage, path) or b""):
        return [path, *shards.read_index(storage, path).paths()]
    return [path]


def _head(storage: Storage, path: str) -> bytes | None:
    try:
        return storage.read(path, HEAD_BYTES)
    except FileNotFoundError:
        return None
