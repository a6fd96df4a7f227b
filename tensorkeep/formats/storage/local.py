"""Storage on the local file system, with locks, links and durable renames."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from tensorkeep.errors import StorageError
from tensorkeep.executor import Executor, Task
from tensorkeep.formats.storage import paths, permissions
from tensorkeep.formats.storage.base import Kind, Stat, Storage, is_staging_name, staging_name
from tensorkeep.formats.storage.held_files import HeldFiles
from tensorkeep.formats.storage.local_files import InputFile, OutputFile, doing
from tensorkeep.formats.storage.locks import LOCK_FILE, locked
from tensorkeep.formats.storage.retries import once_free

_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}
#: Syncs only wait, and those that wait together can share a flush of the disk.
_SYNC_THREADS = 16


class LocalStorage(Storage):
    """The local file system. Relative paths keep their meaning if the process changes directory."""

    #: The last file that `replace_file` cleared up after. A run's folder is long to list each time.
    _tidied = ""
    _held: HeldFiles | None = None

    def __init__(self) -> None:
        try:
            self._base = os.getcwd()
        except OSError:
            self._base = ""

    def absolute(self, path: str) -> str:
        return os.path.join(self._base, path)  # noqa: TID251

    def canonical(self, path: str) -> str:
        return os.path.realpath(self.absolute(path))

    def kvstore(self, directory: str) -> dict[str, Any] | None:
        path = self.join(self.canonical(directory), "")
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
                held = self._held
                return (held and held.status(path)) or os.stat(self.absolute(path))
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
        inode = (status.st_dev, status.st_ino) if status.st_ino else None
        return Stat(kind, status.st_size, status.st_mtime, inode=inode)

    def is_link(self, path: str) -> bool:
        return os.path.islink(self.absolute(path))

    def names(self, directory: str) -> list[str]:
        if self.kind(directory) != "directory":
            return []
        with doing("list it", directory):
            try:
                return sorted(set(os.listdir(self.absolute(directory))) - {LOCK_FILE})
            except FileNotFoundError:
                return []

    def open(self, path: str) -> InputFile:
        held = self._held
        if held and (file := held.open(path)):
            return file
        if self.kind(path) != "file":  # Opening a pipe would wait for ever.
            raise FileNotFoundError(path)
        with doing("read", path, (FileNotFoundError,)):
            opening = partial(io.FileIO, self.absolute(path))
            raw = once_free(opening, may_be_held=sys.platform == "win32")
            if held:
                held.add(path, raw)
            return InputFile(path, raw)

    @contextlib.contextmanager
    def holding(self) -> Iterator[HeldFiles | None]:
        if self._held or not HeldFiles.is_possible:
            yield None
            return
        self._held = held = HeldFiles()
        try:
            yield held
        finally:
            self._held = None
            held.close()

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def create(self, path: str) -> OutputFile:
        with doing("create it", path):
            return OutputFile(path, io.FileIO(self.absolute(path), "x"))

    def edit(self, path: str) -> OutputFile:
        with doing("write", path):
            return OutputFile(path, io.FileIO(self.absolute(path), "r+"))

    def rename(self, source: str, target: str) -> None:
        renaming = partial(os.replace, self.absolute(source), self.absolute(target))
        with doing("create it", target):
            once_free(renaming, may_be_held=os.path.isfile(self.absolute(target)))

    def copy_permissions(self, source: str, target: str) -> None:
        status, own = self._stat(source), self._stat(target)
        is_shared = own and stat.S_ISREG(own.st_mode) and own.st_nlink > 1
        if status is not None and not is_shared:  # That would change another checkpoint too.
            permissions.copy(self.absolute(source), status, self.absolute(target))

    def link(self, source: str, target: str) -> bool:
        try:
            os.link(self.absolute(source), self.absolute(target))
        except OSError:  # NFS refuses a request that it sent twice because of the first copy.
            found = self._stat(source), self._stat(target)
            return bool(
                found[0] and found[1] and found[0].st_ino and os.path.samestat(found[0], found[1])
            )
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
        folder = paths.trimmed(path)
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

    def publish(self, staged: str, path: str, *, replace: bool, data: bytes | None = None) -> None:
        if data is not None:
            with self.edit(staged) as file:
                file.write(data)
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
        self._clear_lock(path)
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
        staged = self.join(directory, staging_name(name))
        with self.lock(directory, wait=True) as alone:
            for other in self.names(directory) if alone and self._tidied != path else ():
                if is_staging_name(other, name):  # A killed writer's.
                    self.remove(self.join(directory, other))
            self._tidied = ""
            try:
                with self.create(staged) as file:
                    file.write(data)
                self.publish(staged, path, replace=True)
            finally:
                self.remove(staged)
            self._tidied = path

    def remove(self, path: str) -> None:
        with doing("delete it", path), contextlib.suppress(FileNotFoundError):
            once_free(partial(os.unlink, self.absolute(path)), may_be_held=sys.platform == "win32")

    def remove_if_empty(self, directory: str) -> None:
        self._clear_lock(directory)
        with contextlib.suppress(OSError):
            os.rmdir(self.absolute(directory))

    def _clear_lock(self, directory: str) -> None:
        """Delete the lock file that a killed process left."""
        if os.path.lexists(self.absolute(self.join(directory, LOCK_FILE))):
            with self.lock(directory, wait=False):
                pass

    def lock(self, directory: str, *, wait: bool) -> AbstractContextManager[bool]:
        return locked(self.absolute(directory), wait=wait)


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
