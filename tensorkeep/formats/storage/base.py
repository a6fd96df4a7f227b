"""The file operations that every format works through, whatever holds the files.

Failures of the file system are raised as `StorageError`. The exceptions are FileNotFoundError and
EOFError on reading and FileExistsError on publishing, whose meaning only the format knows.
"""

from __future__ import annotations

import contextlib
import os
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self, TypeVar

from tensorkeep.executor import side_by_side
from tensorkeep.formats.storage import paths
from tensorkeep.formats.storage.held_files import HeldFiles
from tensorkeep.formats.storage.local_files import InputFile, OutputFile

_T = TypeVar("_T")
_R = TypeVar("_R")
Kind = Literal["file", "directory", "other"]


class Stat(NamedTuple):
    kind: Kind
    size: int = 0
    modified: float = 0
    #: On remote storage, a value that changes with the contents.
    tag: object = None
    #: On a disk, a value that is equal for the hard links to one file.
    inode: object = None


class Storage(ABC):
    """A place that holds files. Calling `Storage()` itself gives the local file system.

    Locks, links, permissions, syncs and real directories are optional, and do nothing by default.
    """

    #: Remote storage has none of those, and no cheap rename.
    remote = False
    #: How many threads suit work that waits on this storage. With 0 the executor chooses.
    threads = 0

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        kind: Any = cls
        if cls.__abstractmethods__:  # Another package's subclass, too, builds on the local disk.
            local = pkgutil.resolve_name("tensorkeep.formats.storage.local:LocalStorage")
            kind = local if cls is Storage else type(cls.__name__, (cls, local), {})
        made: Self = object.__new__(kind)
        return made

    @abstractmethod
    def canonical(self, path: str) -> str:
        """Return the one spelling that all paths to the same place share, for comparing them."""

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """Describe what is at `path`, or return None if nothing is."""

    @abstractmethod
    def names(self, directory: str) -> list[str]:
        """Return the sorted names in `directory`, or none if there is no such directory."""

    @abstractmethod
    def open(self, path: str) -> InputFile: ...

    @abstractmethod
    def create(self, path: str) -> OutputFile: ...

    @abstractmethod
    def edit(self, path: str) -> OutputFile:
        """Open a file that `create` made, to write more of it."""

    @abstractmethod
    def rename(self, source: str, target: str) -> None: ...

    @abstractmethod
    def publish(self, staged: str, path: str, *, replace: bool, data: bytes | None = None) -> None:
        """Give the file `staged` the name `path`, atomically and durably.

        With `data`, the file is still empty, and is to hold that.
        """

    @abstractmethod
    def scratch(self, directory: str) -> tuple[Storage, str]:
        """Return a local folder in which to prepare files for `directory`."""

    @abstractmethod
    def take(self, staged: str, path: str, *, replace: bool) -> object:
        """Publish a file that was made in a place which `scratch` gave.

        Returns the `version` of the file that it replaced where the service tells, or else None.
        """

    @abstractmethod
    def replace_file(self, path: str, data: bytes) -> None:
        """Write a small file atomically and durably."""

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def remove_if_empty(self, directory: str) -> None: ...

    def kvstore(self, directory: str) -> dict[str, Any] | None:
        """Return the spec by which tensorstore reaches `directory`, or None if it cannot."""
        return None

    def swap_file(self, path: str, data: bytes, version: object) -> None:
        """Replace a small file if it still has this `version`, or else raise FileExistsError.

        Where there are locks, the caller holds one instead.
        """
        self.replace_file(path, data)

    def absolute(self, path: str) -> str:
        return path

    def address(self, path: str) -> str:
        """Spell `path` so that `storage_for` reaches it from anywhere, with any URL's secrets."""
        return self.absolute(path)

    def kind(self, path: str) -> Kind | None:
        return found.kind if (found := self.stat(path)) else None

    def size(self, path: str) -> int | None:
        return found.size if (found := self.stat(path)) else None

    def version(self, path: str) -> object:
        """Return a value that changes when the file is replaced, or None if there is no file."""
        with contextlib.suppress(FileNotFoundError), self.open(path) as file:
            return file.version()
        return None

    def modified(self, path: str) -> float:
        """Return when `path` was last written, in seconds since 1970, or 0 if it is absent."""
        return found.modified if (found := self.stat(path)) else 0

    def join(self, directory: str, *names: str) -> str:
        """Join paths, in a form that a user may be given and may open again."""
        return paths.join(directory, *names)

    def each(self, action: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        """Map `action` over `items`, side by side where each would wait for an answer."""
        return side_by_side(action, items, self.threads or 1)

    def check_writable(self, path: str) -> None:
        """Raise if this storage can only be read, and warn of any guarantee that it lacks."""

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """Cache the answers of a slow storage during the block, while formats look at one path."""
        yield

    @contextlib.contextmanager
    def holding(self) -> Iterator[HeldFiles | None]:
        """Keep the files that the block opens readable, even if deleted, or else give None."""
        yield None

    @property
    def is_holding(self) -> bool:
        """Whether a `holding` block is open, so that files are being read a second time."""
        return False

    def reopen(self, file: InputFile) -> InputFile:
        """Open a file again. Whether it is still the same shows in `version`, after a read."""
        return self.open(file.path)

    def read(self, path: str, limit: int) -> bytes:
        """Return the first `limit` bytes of a file, or all of a shorter one."""
        with self.open(path) as file:
            return file.read(0, min(limit, file.size))

    def open_chunk(self, path: str, limit: int) -> InputFile:
        """Open a file of at most `limit` bytes that will be read whole, as a chunk is."""
        return self.open(path)

    def can_list(self, directory: str) -> bool:
        """Tell whether `names` gives all that is in `directory`."""
        return True

    def is_stale(self, path: str) -> bool:
        """Tell whether a file is so old that no save can still be at work on it.

        Remote storage has this in the place of locks.
        """
        return False

    def abort_uploads(self, path: str) -> None:
        """Delete the parts that stale uploads of a file have left."""

    def expect_writes(self) -> None:
        """Note that the caller is a writer, so finding out what is there may take a write."""

    def is_link(self, path: str) -> bool:
        return False

    def link(self, source: str, target: str) -> bool:
        """Give a file a second name, and return whether that could be done."""
        return False

    def share(self, source: str, target: str) -> bool:
        """Make a file with the contents of one that never changes, without writing them.

        Returns whether that could be done. Deleting either leaves the other whole.
        """
        # A hard link to a symbolic link would depend on whatever that points to.
        return not self.is_link(source) and self.link(source, target)

    def copy_permissions(self, source: str, target: str) -> None:
        """Give `target` the permissions of `source`, which it is to replace, if that exists."""

    def make_directories(self, path: str) -> list[str]:
        """Make `path` and its parents. Return those that were missing, innermost first."""
        self.check_writable(path)
        return []

    def make_directory(self, path: str) -> None:
        """Make a directory in one that exists."""

    def claim_directory(self, path: str, locks: contextlib.ExitStack) -> None:
        """Make a directory that stays locked, as a sign that it is in use, until `locks` closes."""

    def sync(self, paths: Iterable[str]) -> None:
        """Make files durable, and the names in directories."""

    def lock(self, directory: str, *, wait: bool) -> contextlib.AbstractContextManager[bool]:
        """Hold a lock that ends with the process. Gives False if it is taken or unsupported.

        The directory cannot be removed meanwhile.
        """
        return contextlib.nullcontext(False)


def staging_name(name: str) -> str:
    """Return a new hidden name under which to prepare the file `name`."""
    return _staging_prefix(name) + os.urandom(8).hex()


def is_staging_name(found: str, name: str) -> bool:
    return found[:-16] == _staging_prefix(name) and bool(re.fullmatch("[0-9a-f]{16}", found[-16:]))


def _staging_prefix(name: str) -> str:
    """Return the start of a staging name, cut short for file systems that allow only 143 bytes."""
    return f".{name[: 117 if name.isascii() else 50]}.staging-"
