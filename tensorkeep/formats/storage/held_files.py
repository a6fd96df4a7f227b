"""Keep local files open between two passes, so that the second finds them even if they are deleted.

A restore checks every value before it changes any, and a trainer may meanwhile delete the step or
save over it.
"""

from __future__ import annotations

import io
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from tensorkeep.formats.storage.local_files import InputFile

#: `select` takes only the descriptors below this, so they are left to the rest of the program.
_SELECTABLE = 1024


class _SharedInput(InputFile):
    """A held file, which any number of threads may read at once."""

    def _read_at(self, offset: int, out: memoryview) -> int:
        return os.preadv(self._raw.fileno(), [out], offset)

    def close(self) -> None:
        pass


class HeldFiles:
    """The files that have been opened, for as long as the process has descriptors to spare."""

    is_possible = hasattr(os, "preadv") and sys.platform != "win32"

    def __init__(self) -> None:
        import resource

        #: Whether some file could not be held.
        self.is_short = False
        self._files: dict[str, io.FileIO] = {}
        self._lock = threading.Lock()
        self._is_open = True
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limit = sys.maxsize if limit == resource.RLIM_INFINITY else limit
        self._numbers = range(_SELECTABLE * (limit >= 4 * _SELECTABLE), limit * 3 // 4)

    def add(self, path: str, raw: io.FileIO) -> None:
        import fcntl

        with self._lock:
            if path in self._files or not self._is_open:
                return
            with suppress(OSError):
                copy = io.FileIO(fcntl.fcntl(raw, fcntl.F_DUPFD_CLOEXEC, self._numbers.start))
                if copy.fileno() in self._numbers:
                    self._files[path] = copy
                    return
                copy.close()
            self.is_short = True

    def open(self, path: str) -> InputFile | None:
        raw = self._files.get(path)
        return None if raw is None else _SharedInput(path, raw)

    def status(self, path: str) -> os.stat_result | None:
        raw = self._files.get(path)
        return None if raw is None else os.fstat(raw.fileno())

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            while self._files:
                self._files.popitem()[1].close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Another process gets a storage that holds nothing.
