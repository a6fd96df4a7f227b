"""Every file-system operation of every format.

Failures of the file system leave here as `StorageError`. The exceptions are FileNotFoundError and
EOFError on reading and FileExistsError on publishing, whose meaning only the format knows.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, TypeVar

from tensorkeep.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    UnsupportedFormatError,
)
from tensorkeep.executor import Executor, Task
from tensorkeep.formats.storage import permissions
from tensorkeep.formats.storage.descriptors import unshared_directory
from tensorkeep.formats.storage.local_files import InputFile, OutputFile, doing

_T = TypeVar("_T")
_R = TypeVar("_R")

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]
#: The arguments of an fsspec file system. A local path has no use for them.
StorageOptions = Mapping[str, Any] | None

#: Syncs only wait, and those that wait together can share a flush of the disk.
_SYNC_THREADS = 16


def storage_for(path: PathLike, options: StorageOptions = None) -> tuple[Storage, str]:
    """Return the storage that holds `path`, and the path as text, less any secrets of a URL."""
    if sys.byteorder != "little":
        raise UnsupportedFormatError("tensorkeep runs on little-endian machines only.")
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidTypeError(f"A path must be text, bytes or path-like, not {path!r:.60}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise InvalidArgumentError("A path can neither be empty nor hold a null character.")
    if local := re.match(r"(?i)(?:file|local)://(?:localhost(?=/))?(.+)", text, re.DOTALL):
        text = _of_file_url(local[1])
    elif re.match(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://", text):
        from tensorkeep.formats.storage.services import remote_storage

        return remote_storage(text, options)
    elif (lost := re.match(r"(s3|gs|https?|memory):/", text)) and not os.path.isdir(lost[0]):
        raise InvalidArgumentError(
            f"A URL that begins {lost[0]} has lost a slash, as it does in a pathlib.Path. "
            f"Pass it as text that begins {lost[0]}/."
        )
    return Storage(), os.path.expanduser(text)


def _of_file_url(path: str) -> str:
    """pathlib escapes the characters of a file URL and fsspec does not, so take either."""
    from urllib.request import url2pathname

    folder = os.path.dirname(path)
    literal = os.path.lexists(path) or ("%" in folder and os.path.isdir(folder))
    return path if literal or re.search("[?#]|%00", path) else url2pathname(path)


def staging_name(name: str) -> str:
    """Return a new hidden name under which to prepare the file `name`."""
    return _staging_prefix(name) + os.urandom(8).hex()


def is_staging_name(found: str, name: str) -> bool:
    return found[:-16] == _staging_prefix(name) and bool(re.fullmatch("[0-9a-f]{16}", found[-16:]))


def _staging_prefix(name: str) -> str:
    """Some encrypted file systems take no name of over 143 bytes."""
    return f".{name[: 117 if name.isascii() else 50]}.staging-"


class Storage:
    """The local file system. Relative paths keep their meaning if the process changes directory."""

    #: Remote storage has no locks, links or cheap renames, and a directory need not be made first.
    remote = False
    #: How many threads suit work that waits on this storage. With 0 the executor chooses.
    threads = 0

    def __init__(self) -> None:
        try:
            self._base = os.getcwd()
        except OSError:
            self._base = ""

    def absolute(self, path: str) -> str:
        return os.path.join(self._base, path)

    def canonical(self, path: str) -> str:
        """Return the one spelling that all paths to the same place share, for comparing them."""
        return os.path.realpath(self.absolute(path))

    def join(self, directory: str, *names: str) -> str:
        """As os.path.join, for a path that a user may be given and may open again."""
        return os.path.join(directory, *names)

    def each(self, action: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        """Map `action` over `items`, side by side where each would wait for an answer."""
        results: dict[int, _R] = {}

        def work(number: int, item: _T) -> None:
            results[number] = action(item)

        tasks = (Task.of(partial(work, *pair)) for pair in enumerate(items))
        Executor(threads=self.threads or 1).run(tasks)
        return [results[number] for number in range(len(results))]

    def check_writable(self, path: str) -> None:
        """Raise if this kind of storage can only be read."""

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """While every format looks at one path, let a slow storage answer each question once."""
        yield

    def kvstore(self, directory: str) -> dict[str, Any] | None:
        """Return the spec by which tensorstore reaches `directory`, or None if it cannot."""
        path = os.path.join(self.canonical(directory), "")
        # tensorstore takes only UTF-8, and would take a backslash for a slash.
        if re.search("[\ud800-\udfff]", path) or (os.sep != "\\" and "\\" in path):
            return None
        return {"driver": "file", "path": path}

    def scratch(self, directory: str) -> tuple[Storage, str]:
        """Return a local place in which to make files that are bound for `directory`."""
        return self, directory

    def take(self, staged: str, path: str, *, replace: bool) -> None:
        """As `publish`, for a file that was made in a place which `scratch` gave."""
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

    def kind(self, path: str) -> Literal["file", "directory", "other"] | None:
        status = self._stat(path)
        if status is None:
            return None
        if stat.S_ISDIR(status.st_mode):
            return "directory"
        return "file" if stat.S_ISREG(status.st_mode) else "other"

    def is_link(self, path: str) -> bool:
        return os.path.islink(self.absolute(path))

    def size(self, path: str) -> int | None:
        status = self._stat(path)
        return None if status is None else status.st_size

    def modified(self, path: str) -> float:
        """Return when `path` was last written, in seconds since 1970, or 0 if it is absent."""
        status = self._stat(path)
        return 0 if status is None else status.st_mtime

    def names(self, directory: str) -> list[str]:
        """Return the sorted names in `directory`, or none if there is no such directory."""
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

    def reopen(self, file: InputFile) -> InputFile:
        """Open a file again. Whether it is still the same shows in `version`, after a read."""
        return self.open(file.path)

    def read(self, path: str, limit: int) -> bytes:
        """Return the first `limit` bytes of a file, or all of a shorter one."""
        with self.open(path) as file:
            return file.read(0, min(limit, file.size))

    def create(self, path: str) -> OutputFile:
        with doing("create it", path):
            return OutputFile(path, io.FileIO(self.absolute(path), "x"))

    def edit(self, path: str) -> OutputFile:
        """Open a file that `create` made, to write more of it."""
        with doing("write", path):
            return OutputFile(path, io.FileIO(self.absolute(path), "r+"))

    def rename(self, source: str, target: str) -> None:
        with doing("create it", target):
            os.replace(self.absolute(source), self.absolute(target))

    def copy_permissions(self, source: str, target: str) -> None:
        """Give `target` the permissions of `source`, which it is to replace, if that exists."""
        if (status := self._stat(source)) is not None:
            permissions.copy(self.absolute(source), status, self.absolute(target))

    def link(self, source: str, target: str) -> bool:
        """Give a file a second name, and return whether that could be done."""
        try:
            os.link(self.absolute(source), self.absolute(target))
        except OSError:
            return False
        return True

    def claim_directory(self, path: str, locks: contextlib.ExitStack) -> None:
        """Make a directory that stays locked, as a sign that it is in use, until `locks` closes."""
        while self.kind(path) is None:  # Another save may sweep it before the lock is taken.
            self.make_directory(path)
            locks.enter_context(self.lock(path, wait=True))

    def make_directory(self, path: str) -> None:
        with doing("create it", path):
            os.mkdir(self.absolute(path))

    def make_directories(self, path: str) -> list[str]:
        """Make `path` and its parents. Return those that were missing, innermost first."""
        missing = []
        folder = path.rstrip(os.sep)
        while folder and self.kind(folder) is None:
            missing.append(folder)
            folder = os.path.dirname(folder)
        with doing("create it", path):
            os.makedirs(self.absolute(path), exist_ok=True)
        return missing

    def sync(self, paths: Iterable[str]) -> None:
        """Make files durable, and the names in directories."""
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
        """Give the file `staged` the name `path`, atomically and durably."""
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

    def replace_file(self, path: str, data: bytes) -> None:
        """Write a small file atomically and durably."""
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
        """Hold a lock that ends with the process. Gives False if it is taken or unsupported."""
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
