"""Sync a save's large files while it is still writing the others.

Write-back alone only fills the drive's cache. On a virtual disk most of the wait is for the flush
of that cache, which nothing but a sync begins.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from tensorkeep.formats.storage.base import Storage

_LARGE_BYTES = 1 << 20


class EarlySync:
    """Syncs files one at a time, on a thread that lasts only while there are some."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._waiting, self._begun = deque[str](), set[str]()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._lock = threading.Lock()

    def add(self, path: str, size: int) -> None:
        """Take a file that is complete, if it is large enough to be worth a flush."""
        if size < _LARGE_BYTES or self._storage.remote:
            return
        with self._lock, suppress(RuntimeError):  # With no thread to be had, `finish` syncs it.
            self._waiting.append(path)
            if self._thread is None:
                (thread := threading.Thread(target=self._work, name="tensorkeep-sync")).start()
                self._thread = thread

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    return
                self._begun.add(path := self._waiting.popleft())
            try:
                self._storage.sync([path])
            except BaseException as error:  # The system reports a failed write only once.
                self._failure = self._failure or error

    def finish(self, paths: Iterable[str]) -> None:
        """Sync those of `paths` that are left, and raise if any sync has failed."""
        with self._lock:
            self._waiting.clear()
        try:
            self._storage.sync([path for path in paths if path not in self._begun])
        finally:
            self.stop()
        if self._failure is not None:
            raise self._failure

    def stop(self) -> None:
        """Begin no more syncs, and wait for the one that is running."""
        with self._lock:
            self._waiting.clear()
            thread = self._thread
        if thread is not None:
            thread.join()
