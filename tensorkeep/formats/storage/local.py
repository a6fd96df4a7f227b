"""Storage on the local file system, with locks, links and durable renames.

A lock lasts until every copy of its descriptor is closed. A data loader that outlived a killed
trainer would otherwise hold the trainer's locks, and one that exited could release them.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tensorkeep.errors import StorageError
from tensorkeep.executor import Executor, Task
from tensorkeep.formats.storage import permissions
from tensorkeep.formats.storage.base import Kind, Stat, Storage, is_staging_name, staging_name
from tensorkeep.formats.storage.local_files import InputFile, OutputFile, doing

_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}
#: Syncs only wait, and those that wait together can share a flush of the disk.
_SYNC_THREADS = 16
_open: set[int] = set()
#: Keeps a fork from falling between the opening or closing of a descriptor and the note of it.
_changing = threading.RLock()


class LocalStorage(Storage):
    """The local file system. Relative paths keep their meaning if the process changes directory."""

    def __init__(self) -> None:
        try:
            self._base = os.getcwd()
        except OSError:
            self._base = ""

    def absolute(self, path: str) -> str:
        return os.path.join(self._base, path)

    def canonical(self, path: str) -> str:
        return os.path.realpath(self.absolute(path))

    def kvstore(self, directory: str) -> dict[str, Any] | None:
        path = os.path.join(self.canonical(directory), "")
        # tensorstore takes only UTF-8, and would take a backslash for a slash.
        if re.search("[\ud800-\udfff]", path) or (os.sep != "\\" and "\\" in path):
            return None
        return {"driver": "file", "path": path}

    def scratch(self, directory: str) -> tuple[Storage, str]:
        return self, directory

    def take(self, staged: str, path: str, *, replace: bool) -> None:
        self.publish(staged, path, replace=replace)

    def _stat(self, path: str) -> os.stat_result | None:
        with doing("look at it", path):
            try:
                return os.stat(self.absolute(path))
            except ValueError:  # Text from a checkpoint that no file could be called.
                return None
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL):
                    return None
                raise

    def stat(self, path: str) -> Stat | None:
        if (status := self._stat(path)) is None:
            return None
        kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
        return Stat(kind, status.st_size, status.st_mtime)

    def is_link(self, path: str) -> bool:
        return os.path.islink(self.absolute(path))

    def names(self, directory: str) -> list[str]:
        if self.kind(directory) != "directory":
            return []
        with doing("list it", directory):
            try:
                return sorted(os.listdir(self.absolute(directory)))
            except FileNotFoundError:
                return []

    def open(self, path: str) -> InputFile:
        if self.kind(path) != "file":  # Opening a pipe would wait for ever.
            raise FileNotFoundError(path)
        with doing("read", path, (FileNotFoundError,)):
            return InputFile(path, io.FileIO(self.absolute(path)))

    def create(self, path: str) -> OutputFile:
        with doing("create it", path):
            return OutputFile(path, io.FileIO(self.absolute(path), "x"))

    def edit(self, path: str) -> OutputFile:
        with doing("write", path):
            return OutputFile(path, io.FileIO(self.absolute(path), "r+"))

    def rename(self, source: str, target: str) -> None:
        with doing("create it", target):
            os.replace(self.absolute(source), self.absolute(target))

    def copy_permissions(self, source: str, target: str) -> None:
        if (status := self._stat(source)) is not None:
            permissions.copy(self.absolute(source), status, self.absolute(target))

    def link(self, source: str, target: str) -> bool:
        try:
            os.link(self.absolute(source), self.absolute(target))
        except OSError:
            return False
        return True

    def claim_directory(self, path: str, locks: contextlib.ExitStack) -> None:
        while self.kind(path) is None:  # Another save may sweep it before the lock is taken.
            self.make_directory(path)
            locks.enter_context(self.lock(path, wait=True))

    def make_directory(self, path: str) -> None:
        with doing("create it", path):
            os.mkdir(self.absolute(path))

    def make_directories(self, path: str) -> list[str]:
        missing = []
        folder = path.rstrip(os.sep)
        while folder and self.kind(folder) is None:
            missing.append(folder)
            folder = os.path.dirname(folder)
        with doing("create it", path):
            os.makedirs(self.absolute(path), exist_ok=True)
        return missing

    def sync(self, paths: Iterable[str]) -> None:
        Executor(threads=_SYNC_THREADS).run(Task.of(partial(self._sync, path)) for path in paths)

    def _sync(self, path: str, *, barrier: bool = False) -> None:
        directory = self.kind(path) == "directory"
        if directory and sys.platform == "win32":
            return
        with doing("sync it", path):
            mode = os.O_RDWR if sys.platform == "win32" else os.O_RDONLY
            descriptor = os.open(self.absolute(path), mode)
            try:
                os.fsync(descriptor)
                if sys.platform == "darwin" and barrier:  # There fsync stops at the drive's cache.
                    import fcntl

                    with contextlib.suppress(OSError):
                        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                # Some network file systems have no sync for directories.
                if not directory or error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise
            finally:
                os.close(descriptor)

    def publish(self, staged: str, path: str, *, replace: bool) -> None:
        self._sync(staged, barrier=True)
        self.copy_permissions(path, staged)
        # Unlike a rename, a link fails if another writer came first. Some file systems have none.
        if not replace and self.link(staged, path):
            self.remove(staged)
        elif not replace and self.kind(path):
            raise FileExistsError(path)
        else:
            self.rename(staged, path)
        self._sync(os.path.dirname(path), barrier=True)

    def publish_folder(self, staged: str, path: str, aside: str, *, replace: bool) -> None:
        """Give the folder `staged` the name `path`, durably. Raises FileExistsError.

        A folder that it replaces ends up at `staged` if the system can swap the two in one step.
        Otherwise that one goes to `aside`, where a kill between the two renames leaves it whole.
        """
        self._sync(staged, barrier=True)
        if sys.platform == "win32":  # Elsewhere a rename replaces an empty folder.
            self.remove_if_empty(path)
        try:
            self.rename(staged, path)
        except StorageError as error:
            if not self.names(path):
                raise
            if not replace:
                raise FileExistsError(path) from error
            if not _exchange(self.absolute(staged), self.absolute(path)):
                try:
                    self.rename(path, aside)
                    self.rename(staged, path)
                finally:
                    if self.kind(aside) and not self.kind(path):
                        self.rename(aside, path)
        self._sync(os.path.dirname(path), barrier=True)

    def replace_file(self, path: str, data: bytes) -> None:
        directory, name = os.path.split(path)
        staged = os.path.join(directory, staging_name(name))
        with self.lock(directory, wait=True) as alone:
            for other in self.names(directory) if alone else ():
                if is_staging_name(other, name):  # A killed writer's.
                    self.remove(os.path.join(directory, other))
            try:
                with self.create(staged) as file:
                    file.write(data)
                self.publish(staged, path, replace=True)
            finally:
                self.remove(staged)

    def remove(self, path: str) -> None:
        with doing("delete it", path), contextlib.suppress(FileNotFoundError):
            os.unlink(self.absolute(path))

    def remove_if_empty(self, directory: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.absolute(directory))

    @contextlib.contextmanager
    def lock(self, directory: str, *, wait: bool) -> Iterator[bool]:
        with contextlib.ExitStack() as stack:
            held = False
            if sys.platform != "win32":
                import fcntl

                with contextlib.suppress(OSError):
                    descriptor = stack.enter_context(unshared_directory(self.absolute(directory)))
                    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                    # Closing would not release it while a child that was just forked has it too.
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                    # The directory may have been deleted since it was opened, and made anew.
                    held = os.path.samestat(os.fstat(descriptor), os.stat(self.absolute(directory)))
            yield held


def _exchange(one: str, other: str) -> bool:
    """Swap two absolute paths in one step, and return whether that could be done."""
    if sys.platform not in ("linux", "darwin"):
        return False
    import ctypes

    library, first, second = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    here, swap = -100, 2  # AT_FDCWD, and both RENAME_EXCHANGE and RENAME_SWAP.
    if hasattr(library, "renameat2"):
        return not library.renameat2(here, first, here, second, swap)
    return hasattr(library, "renamex_np") and not library.renamex_np(first, second, swap)


@contextmanager
def unshared_directory(path: str) -> Iterator[int]:
    with _changing:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        _open.add(descriptor)
    try:
        yield descriptor
    finally:
        with _changing:
            _open.discard(descriptor)
            os.close(descriptor)


def _drop_inherited_locks() -> None:
    """Drop a forked child's inherited locks. Their descriptors stay open, for it to close."""
    global _changing
    _changing = threading.RLock()
    if _open:
        nothing = os.open(os.devnull, os.O_RDONLY)
        for descriptor in _open:
            os.dup2(nothing, descriptor, inheritable=False)
        os.close(nothing)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _changing.acquire(),
        after_in_parent=lambda: _changing.release(),
        after_in_child=_drop_inherited_locks,
    )
