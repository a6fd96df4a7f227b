"""A folder on a local disk in which files are made, before they take their names in a storage."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack, suppress

from tensorkeep.errors import CheckpointError
from tensorkeep.formats.storage import Storage

_STAGED_FILE = re.compile(r"\d+|link|index|spool")


class Stage:
    """Lies beside `path`, or in the temporary folder if that is remote. `local` reaches its files.

    It is locked while in use, so a later save can tell what a killed one left behind.
    """

    def __init__(self, storage: Storage, path: str) -> None:
        directory, base = os.path.split(path)
        self._storage = storage
        self._prefix = f".{base[:50]}.staging-"
        self._locks = ExitStack()
        self._made = storage.make_directories(directory)
        self.local, self._parent = storage.scratch(directory)
        self._folder = os.path.join(self._parent, self._prefix + os.urandom(8).hex())
        try:
            self.local.claim_directory(self._folder, self._locks)
            if storage.remote:  # Everyone shares the temporary folder.
                os.chmod(self._folder, 0o700)
        except BaseException:
            self.close()
            raise

    def file(self, name: int | str) -> str:
        assert _STAGED_FILE.fullmatch(str(name)), "only files of these names are cleared away"
        return os.path.join(self._folder, str(name))

    def publish(self, name: int | str, path: str, *, replace: bool) -> None:
        """Give a staged file its name, atomically and durably. Raises FileExistsError."""
        # A new directory lasts only if the entry in its parent does.
        self._storage.sync(map(os.path.dirname, self._made))
        self._storage.take(self.file(name), path, replace=replace)

    def sweep(self) -> None:
        """Delete the stages that killed saves to the same path left behind."""
        for name in self.local.names(self._parent or os.curdir):
            if re.fullmatch(re.escape(self._prefix) + "[0-9a-f]{16}", name):
                folder = os.path.join(self._parent, name)
                with self.local.lock(folder, wait=False) as abandoned:
                    if abandoned:
                        self._delete(folder)

    def close(self) -> None:
        """Delete what is still staged, and any directories that were made for nothing."""
        with self._locks, suppress(CheckpointError):
            self._delete(self._folder)
            for directory in self._made:
                self._storage.remove_if_empty(directory)

    def _delete(self, folder: str) -> None:
        if not self.local.is_link(folder):
            for name in filter(_STAGED_FILE.fullmatch, self.local.names(folder)):
                self.local.remove(os.path.join(folder, name))
            self.local.remove_if_empty(folder)
