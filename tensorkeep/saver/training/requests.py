"""Pin a run's steps or add metrics from another process, without taking the trainer's lock.

    run/.tensorkeep-pins/SERIAL-RANDOM-pin-STEP        an empty file for each request, or -unpin-
    run/.tensorkeep-pins/SERIAL-RANDOM-metrics-STEP    {"time": the step's, "metrics": {...}}

The run's writer copies the requests into the ledger and then deletes them. A process that asks
writes its request and then reads the ledger. The writer removes a step from the ledger and then
reads the requests, before it deletes any file. So one of the two always sees what the other did.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from tensorkeep.errors import StorageError
from tensorkeep.formats import Storage
from tensorkeep.formats.discovery.ledger import Entry, metrics_json
from tensorkeep.formats.limits import MAX_HEADER_BYTES

_FOLDER = ".tensorkeep-pins"
_REQUEST = re.compile(r"(\d{12})-[0-9a-f]{8}-(pin|unpin|metrics)-(\d{1,19})")


class Requests:
    """The requests that are waiting in a run's directory."""

    def __init__(self, storage: Storage, folder: str, found: list[re.Match[str]]) -> None:
        self._storage = storage
        self._folder = folder
        self._found = found
        # They are read before the ledger is, which has them once they are gone.
        self._texts = {each[0]: self._text(each[0]) for each in found if each[2] == "metrics"}

    def __bool__(self) -> bool:
        return bool(self._found)

    def _text(self, name: str) -> bytes:
        with suppress(FileNotFoundError):
            return self._storage.read(self._storage.join(self._folder, name), MAX_HEADER_BYTES)
        return b""

    @classmethod
    def read(cls, storage: Storage, directory: str) -> Requests:
        """List the requests of the run in `directory`."""
        folder = storage.join(directory, _FOLDER)
        matches = map(_REQUEST.fullmatch, storage.names(folder))
        return cls(storage, folder, list(filter(None, matches)))

    def applied(self, entries: Iterable[Entry]) -> list[Entry]:
        """Return the entries, changed by each of their requests in turn."""
        found = {each.step: each for each in entries}
        for match in self._found:
            if (entry := found.get(int(match[3]))) is None:
                continue
            if match[2] == "metrics":
                found[entry.step] = with_metrics(entry, self._metrics(match[0], entry))
            else:
                found[entry.step] = replace(entry, pinned=match[2] == "pin")
        return list(found.values())

    def _metrics(self, name: str, entry: Entry) -> dict[str, float]:
        """Return a request's metrics, unless the step has been saved anew since they were asked."""
        with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError):
            if (request := json.loads(self._texts[name]))["time"] == entry.time:
                return {name: float(value) for name, value in request["metrics"].items()}
        return {}

    def add_pin(self, step: int, *, pinned: bool) -> str:
        return self._add(f"{'pin' if pinned else 'unpin'}-{step}", b"")

    def add_metrics(self, entry: Entry, metrics: Mapping[str, float]) -> str:
        request = {"time": entry.time, "metrics": metrics_json(metrics)}
        return self._add(f"metrics-{entry.step}", json.dumps(request).encode())

    def _add(self, ending: str, data: bytes) -> str:
        """Write a request durably, and return its path."""
        storage, serial = self._storage, int(self._found[-1][1]) + 1 if self._found else 0
        name = f"{serial:012d}-{os.urandom(4).hex()}-{ending}"
        storage.sync(map(os.path.dirname, storage.make_directories(self._folder)))
        if not storage.can_list(self._folder):
            raise StorageError(
                "this cannot be listed, so the run's writer would not find the request. Nothing "
                "was changed. Grant the right to list, or ask through the manager that saves."
            ).at(self._folder)
        # The trainer may be another user, who must be able to list and empty it.
        storage.copy_permissions(os.path.dirname(self._folder), self._folder)
        storage.replace_file(file := storage.join(self._folder, name), data)
        return file

    def remove(self) -> None:
        """Delete the requests, oldest first, once the ledger has them."""
        for match in self._found:
            self._storage.remove(self._storage.join(self._folder, match[0]))


def with_metrics(entry: Entry, metrics: Mapping[str, float]) -> Entry:
    return replace(entry, metrics={**entry.metrics, **metrics})
