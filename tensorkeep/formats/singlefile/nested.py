"""Open files that lie inside another file, such as a zip's members, as if they stood alone."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import Storage
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.singlefile.sources import ByteSource, PinnedFile
from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.local_files import InputFile


@dataclass(frozen=True, eq=False, slots=True)
class Window:
    """A `ByteSource` for `size` bytes of another, from `start`."""

    source: ByteSource
    start: int
    size: int
    in_one_pass = False

    @property
    def path(self) -> str:
        return self.source.path

    def read_into(self, offset: int, out: memoryview) -> None:
        self.source.read_into(self.start + offset, out)


class _NestedFile(InputFile):
    def __init__(self, path: str, source: ByteSource) -> None:
        self.path, self.size, self._source = path, source.size, source

    def version(self) -> object:
        return None  # The source checks the file around it at every read.

    def read_into(self, offset: int, out: memoryview, checksum: int | None = 0) -> int:
        if offset + len(out) > self.size:
            raise EOFError(self.path)
        self._source.read_into(offset, out)
        return 0 if checksum is None else crc32c(out, checksum)

    def close(self) -> None:
        pass


class NestedStorage(Storage):
    """A storage that can only be read, whose files are `sources`, by path."""

    def __init__(self, sources: Mapping[str, ByteSource]) -> None:
        self._sources = sources
        self._folders: dict[str, set[str]] = {}
        for path in sources:
            while (parts := os.path.split(path))[1]:
                path = parts[0]
                self._folders.setdefault(path, set()).add(parts[1])

    def canonical(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Stat | None:
        if path in self._sources:
            return Stat("file", self._sources[path].size)
        return Stat("directory") if path in self._folders else None

    def names(self, directory: str) -> list[str]:
        return sorted(self._folders.get(directory, ()))

    def open(self, path: str) -> InputFile:
        if path not in self._sources:
            raise FileNotFoundError(path)
        return _NestedFile(path, self._sources[path])

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedFormatError("A file inside another can only be read.")

    create = edit = rename = publish = scratch = take = _refuse
    replace_file = remove = remove_if_empty = _refuse


def as_pinned(source: ByteSource) -> PinnedFile:
    """Return `source` as a file of its own, for a format's `open_file`."""
    return PinnedFile.open(NestedStorage({source.path: source}), source.path)
