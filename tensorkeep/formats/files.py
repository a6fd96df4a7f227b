"""Formats whose checkpoint is one file, or several such files under a JSON index."""

from __future__ import annotations

from abc import abstractmethod

from tensorkeep.formats.reader import Reader
from tensorkeep.formats.registry import Format
from tensorkeep.formats.sources import PinnedFile
from tensorkeep.formats.storage import Storage

#: How much of a file's start `recognises` is given.
HEAD_BYTES = 4096


class FileFormat(Format):
    @abstractmethod
    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        """Tell whether a file is of this format, whole or damaged. Load nothing heavy."""

    @abstractmethod
    def open_file(self, file: PinnedFile) -> Reader:
        """Read the index of one file."""

    def locate(self, storage: Storage, path: str) -> list[str]:
        if storage.kind(path) != "file":
            return []
        return [path] if self.recognises(storage, path, storage.read(path, HEAD_BYTES)) else []

    def open(self, storage: Storage, path: str) -> Reader:
        return self.open_file(PinnedFile(storage, path))
