"""Pin and unpin a run's steps from another process, without taking the trainer's lock.

    run/.tensorkeep-pins/SERIAL-RANDOM-pin-STEP      an empty file for each request, or -unpin-

The run's writer copies the requests into the ledger and then deletes them. A process that pins
writes its request and then reads the ledger. The writer removes a step from the ledger and then
reads the requests, before it deletes any file. So one of the two always sees what the other did.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from tensorkeep.formats import Storage
from tensorkeep.formats.discovery.ledger import Entry

_FOLDER = ".tensorkeep-pins"
_REQUEST = re.compile(r"(\d{12})-[0-9a-f]{8}-(pin|unpin)-(\d{1,19})")


class PinRequests:
    """The requests that are waiting in a run's directory."""

    def __init__(self, storage: Storage, folder: str, found: list[re.Match[str]]) -> None:
        self._storage = storage
        self._folder = folder
        self._found = found

    @classmethod
    def read(cls, storage: Storage, directory: str) -> PinRequests:
        """List the requests of the run in `directory`."""
        folder = storage.join(directory, _FOLDER)
        matches = map(_REQUEST.fullmatch, storage.names(folder))
        return cls(storage, folder, list(filter(None, matches)))

    def applied(self, entries: Iterable[Entry]) -> list[Entry]:
        """Return the entries, each pinned or not as its last request says."""
        wanted = {int(match[3]): match[2] == "pin" for match in self._found}
        return [replace(e, pinned=wanted[e.step]) if e.step in wanted else e for e in entries]

    def add(self, step: int, *, pinned: bool) -> str:
        """Write a request durably, and return its path."""
        storage, serial = self._storage, int(self._found[-1][1]) + 1 if self._found else 0
        name = f"{serial:012d}-{os.urandom(4).hex()}-{'pin' if pinned else 'unpin'}-{step}"
        storage.sync(map(os.path.dirname, storage.make_directories(self._folder)))
        # The trainer may be another user, who must be able to list and empty it.
        storage.copy_permissions(os.path.dirname(self._folder), self._folder)
        storage.replace_file(file := storage.join(self._folder, name), b"")
        return file

    def remove(self) -> None:
        """Delete the requests, oldest first, once the ledger has them."""
        for match in self._found:
            self._storage.remove(self._storage.join(self._folder, match[0]))
