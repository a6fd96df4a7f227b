"""Watch, fail or stop every change that tensorkeep makes to a local disk."""

import errno
import io
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest


class Killed(BaseException):
    """Stands for the end of the process: no later operation reaches the disk."""


@contextmanager
def watching(before):
    """Call `before(operation, *paths)` ahead of each change. Syncs are reported, but not done."""
    opened, real_open = {}, os.open

    class File(io.FileIO):
        def __init__(self, path, mode="r"):
            if mode == "x":
                before("create", path)
            super().__init__(path, mode)

        def write(self, data):
            try:
                before("write", self.name)
            except BaseException as error:
                if not getattr(error, "again", False):
                    super().write(data[: len(data) // 2])
                raise
            return super().write(data)

    def noting_open(path, *rest, **options):
        descriptor = real_open(path, *rest, **options)
        opened[descriptor] = path
        return descriptor

    def reporting(name, count):
        real = getattr(os, name)
        return lambda *arguments: (before(name, *arguments[:count]), real(*arguments))[1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorkeep.formats.storage.local.io", SimpleNamespace(FileIO=File))
        patch.setattr(os, "open", noting_open)
        patch.setattr(os, "fsync", lambda descriptor: before("fsync", opened[descriptor]))
        for name, count in {"mkdir": 1, "rmdir": 1, "unlink": 1, "replace": 2, "link": 2}.items():
            patch.setattr(os, name, reporting(name, count))
        yield


class Fault:
    """Strikes operation number `at`. EIO strikes once, a full disk stays full, a kill is final."""

    KINDS = ("EIO", "ENOSPC", "kill")

    def __init__(self, kind, at):
        self.kind, self._left, self._lock = kind, at, threading.Lock()
        self.struck = None

    def __call__(self, operation, *paths):
        with self._lock:
            self._left -= 1
            first = self._left == -1
            if first:
                self.struck = operation
        lasting = {"EIO": False, "ENOSPC": operation in ("create", "write", "mkdir"), "kill": True}
        if first or (self.struck and lasting[self.kind]):
            number = getattr(errno, self.kind, None)
            error = OSError(number, os.strerror(number)) if number else Killed()
            error.again = not first
            raise error
