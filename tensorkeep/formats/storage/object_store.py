"""The few requests that remote storage is built on, and what a store declares that it can do.

A *key* is a path as the store's fsspec file system spells it. Failures leave here as
FileNotFoundError, FileExistsError or PermissionError where they mean that, and otherwise as the
library raised them.
"""

from __future__ import annotations

import asyncio
import errno
import os
import re
import threading
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from tensorkeep.errors import (
    CheckpointError,
    CheckpointWarning,
    InvalidArgumentError,
    StorageError,
    UnsupportedFormatError,
)
from tensorkeep.executor import side_by_side
from tensorkeep.formats.storage import retries
from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.retries import Retries, Setback
from tensorkeep.formats.storage.url import Url
from tensorkeep.text import bullets, install_hint

_T = TypeVar("_T")

#: What is to be stored: bytes, or a local file of any size.
Content = bytes | Path

DIRECTORY = Stat("directory")
#: As the version that a write expects to replace: any. None is no file.
ANY = Stat("other")

#: The name of the metadata that tells which write made a file.
MARK = "tensorkeepwrite"
PART_BYTES = 8 << 20
_MAX_PARTS = 10_000
_PART_THREADS = 6

_LACKS = {
    "atomic_replace": "With no atomic replace, a failed overwrite may damage the old checkpoint.",
    "exclusive_create": "With no exclusive create, two saves to one new path may both succeed.",
    "compare_and_swap": "With no compare-and-swap, an old trainer may drop a new one's step.",
}
#: By service: the guarantees that it has turned down, and what the user has been told.
_refused: dict[Hashable, set[str]] = defaultdict(set)
_told: dict[Hashable, set[str]] = defaultdict(set)


@dataclass(frozen=True, slots=True, kw_only=True)
class Guarantees:
    """What a kind of store is known to do. Nothing is assumed of one that is not known."""

    #: A reader sees the old file or the new one, whatever becomes of the write.
    atomic_replace: bool = False
    #: The service can refuse a write if the file exists.
    exclusive_create: bool = False
    #: The service can refuse a write unless the file has a given version.
    compare_and_swap: bool = False
    #: An empty directory may stay until it is removed.
    directories: bool = False
    #: `names` gives everything that is in a directory, when it gives anything.
    listing: bool = True


CONDITIONAL = Guarantees(atomic_replace=True, exclusive_create=True, compare_and_swap=True)


class HiddenError(PermissionError):
    """Access was denied by a service that gives the same answer for a missing file."""


class ResentError(FileExistsError):
    """A write was refused after an earlier copy of it had failed, or had got no answer."""


class ObjectStore(ABC):
    """Looks at, lists, reads, writes and deletes the objects behind a URL."""

    declared: Guarantees
    #: Whether the first part of a path is a bucket or a server, which no path may leave.
    rooted = True
    #: What to install, if the library is missing.
    requirement = ""
    #: Whether a write may be sent twice unseen, as aiohttp does when an old connection breaks.
    resends = False
    #: The reason why nothing can be written here, if there is one.
    read_only: str | None = None

    def __init__(self, url: Url, options: dict[str, Any]) -> None:
        self.url = url
        # As in fsspec, each scheme can have options of its own.
        own = options.get(url.scheme)
        own = own if isinstance(own, dict) and not url.chained else options
        self.options: dict[str, Any] = {k: v for k, v in own.items() if k != retries.OPTION}
        self.retries = Retries(self.setback, seconds=retries.seconds_in(options | own))
        self.retries.service = url.scheme, url.host
        self._connections: dict[int, Any] = {}
        self._lock = threading.RLock()
        if self.rooted and not url.host:
            raise InvalidArgumentError(f"{url.path}: this URL names no bucket or server.")
        if self.rooted and url.userinfo and not url.scheme.startswith("http"):
            raise InvalidArgumentError(f"{url.path}: give credentials as storage_options instead.")

    @abstractmethod
    def connect(self) -> Any:
        """Return a new client. Use `client`, which keeps it."""

    @abstractmethod
    def stat(self, key: str) -> Stat | None: ...

    @abstractmethod
    def names(self, key: str) -> list[str] | None:
        """Return what is in a directory, or None if the service will not say."""

    @abstractmethod
    def get(self, key: str, start: int, stop: int, seen: Stat | None = None) -> tuple[bytes, Stat]:
        """Return the bytes in a range, fewer at the end of the file, and the version read.

        `seen` is the version that the caller has met before.
        """

    def fetch(self, key: str, limit: int) -> bytes:
        """Return the start of a file that never changes."""
        return self.get(key, 0, limit)[0]

    def put(self, key: str, content: Content, expected: Stat | None, mark: str = "") -> None:
        """Store a file whole, or raise FileExistsError if it has not the `expected` version.

        Where files have metadata, the `mark` is kept there.
        """
        raise OSError(self.read_only)

    def mark_of(self, key: str) -> str | None:
        return None

    def put_unlisted(self, key: str, data: bytes) -> None:
        """Store a file that no checkpoint names yet, so that it may arrive in part."""
        self.put(key, data, ANY)

    def copy(self, source: str, key: str) -> bool:
        """Have the service copy a file of at most a chunk's size, or return False if it cannot."""
        return False

    def delete(self, key: str) -> None:
        raise OSError(self.read_only)

    def remove_directory(self, key: str) -> None:
        """Remove an empty directory, where `directories` is declared."""

    def unfinished_uploads(self, key: str) -> list[tuple[float, Callable[[], object]]]:
        """Return the time of each upload to `key` that has left parts, and how to delete them."""
        return []

    def contains(self, inner: str) -> bool:
        """Tell whether a path that `Url.inner` gave is within reach."""
        return not self.rooted or inner.split("/")[0] == self.url.host

    def key(self, inner: str) -> str:
        """Return the store's own spelling of a path that `Url.inner` gave."""
        return inner

    def settled(self, options: dict[str, Any]) -> dict[str, Any]:
        """Add to the user's options what another process needs in order to see the same files."""
        return options

    def meaning(self, error: Exception) -> Exception:
        """Return a library's error as a built-in one, if it means that."""
        return error

    def setback(self, error: Exception) -> Setback | None:
        """Tell whether a failure may pass."""
        is_lost = isinstance(error, ConnectionError | TimeoutError)
        return Setback(answered=False) if is_lost else None

    def advice(self, error: Exception) -> str:
        """Return the next step to suggest after `error`."""
        if isinstance(error, PermissionError):
            return "Check the credentials and what they may do there."
        return "Check the URL, storage_options and the network."

    @property
    def client(self) -> Any:
        """The client, connected on first use. A forked process cannot use its parent's."""
        if os.getpid() not in self._connections:
            with self._lock:
                if os.getpid() not in self._connections:
                    self._connections[os.getpid()] = self._load()
        return self._connections[os.getpid()]

    def _load(self) -> Any:
        path = self.url.path
        try:
            return self.connect()
        except ImportError as error:
            advice = install_hint(self.requirement) if self.requirement else error
            raise UnsupportedFormatError(
                f"{self.url.scheme}:// needs a package that is not installed. {advice}"
            ).at(path) from error
        except FileNotFoundError:  # An archive's, say. It must not pass for a missing checkpoint.
            raise StorageError(
                "what this URL or its options lead through does not exist. Check both."
            ).at(path) from None
        except (CheckpointError, Warning):
            raise
        except Exception as error:
            raise self.failure("connect", path, error) from None

    def failure(self, action: str, path: str, error: Exception) -> StorageError:
        """Turn a library's error into a `StorageError` without secrets.

        Do not chain the original, which may quote one.
        """
        cause = str(error) or type(error).__name__
        cause = "no answer came in time" if isinstance(error, TimeoutError) else cause
        if isinstance(error, TypeError) and (name := re.search(r"keyword argument ('\w+')", cause)):
            cause = f"this file system has no storage option {name[1]}"
        advice = self.advice(error)
        if (setback := self.setback(error)) and setback.answered:
            wait = f" in {setback.after_seconds:.0f} s" if setback.after_seconds > 0 else " later"
            advice = f"Try again{wait}, or raise the storage option {retries.OPTION}."
        text = self.url.redact(f"{cause.rstrip('.')}. {advice}", self.options)
        denied = isinstance(error, PermissionError)
        number = errno.EACCES if denied else getattr(error, "errno", None)
        return StorageError(f"{path}: could not {action}: {text}", path=path, errno=number)

    def ask(self, request: Callable[[], _T]) -> _T:
        """Make one request, and repeat it after failures that may pass."""

        def attempt() -> _T:
            try:
                return request()
            except Exception as error:
                if (meant := self.meaning(error)) is error:
                    raise
                raise meant from error

        return self.retries.call(attempt)

    def send(self, request: Callable[[], object]) -> None:
        """Make a conditional write as `ask` does. Its refusal says whether it was sent again."""
        copies = 0

        def attempt() -> None:
            nonlocal copies
            copies += 1
            request()

        try:
            self.ask(attempt)
        except FileExistsError as error:
            raise ResentError(*error.args) if copies > 1 else error from None

    def run(self, work: Coroutine[Any, Any, _T], timeout: float | None = None) -> _T:
        """Run a coroutine on fsspec's loop. Unlike fsspec, stop it if the caller is interrupted."""
        from fsspec.asyn import get_loop

        future = asyncio.run_coroutine_threadsafe(work, get_loop())
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    def require(self, key: str, expected: Stat | None) -> None:
        """Check a write's condition just beforehand, where the service cannot."""
        if expected != ANY:
            try:
                present = self.stat(key)
            except HiddenError:
                present = None
            if (None if present == DIRECTORY else present) != expected:
                raise FileExistsError(key)

    @property
    def guarantees(self) -> Guarantees:
        """What was declared, less what the service has since turned down."""
        refused = _refused.get(self.retries.service)
        return replace(self.declared, **dict.fromkeys(refused, False)) if refused else self.declared

    def give_up(self, guarantee: str) -> None:
        """Do without a guarantee that the service has turned down."""
        _refused[self.retries.service].add(guarantee)
        self.warn_of_lacks()

    def warn_of_lacks(self) -> None:
        """Say what a writer cannot count on here, once for each service."""
        told, known = _told[self.retries.service], self.guarantees
        if new := [name for name in _LACKS if not getattr(known, name) and name not in told]:
            told.update(new)
            warnings.warn(
                f"{self.url.path}: this storage is not known to have all that a commit needs:"
                f"{bullets(_LACKS[name] for name in new)}Keep to one writer for each path.",
                CheckpointWarning,
                stacklevel=2,
            )


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def part_of(content: Content, start: int, size: int) -> bytes:
    if isinstance(content, bytes):
        return content[start : start + size]
    with content.open("rb") as file:
        file.seek(start)
        return file.read(size)


def in_parts(content: Content, send: Callable[[int, bytes], _T]) -> list[_T]:
    """Give `send` each part of a large upload with its number, from 1, and return its results."""
    size = max(PART_BYTES, -(-size_of(content) // _MAX_PARTS))
    starts = enumerate(range(0, size_of(content), size), 1)
    return side_by_side(
        lambda at: send(at[0], part_of(content, at[1], size)), starts, _PART_THREADS
    )
