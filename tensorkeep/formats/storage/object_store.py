"""The few requests that remote storage is built on, for any fsspec file system.

A *key* is a path as that file system spells it. Failures leave here as the library raised them.
"""

from __future__ import annotations

import asyncio
import errno
import inspect
import os
import posixpath
import re
import threading
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from tensorkeep.errors import (
    CheckpointError,
    InvalidArgumentError,
    StorageError,
    UnsupportedFormatError,
)
from tensorkeep.formats.storage.base import Stat, staging_name
from tensorkeep.formats.storage.url import Url

_T = TypeVar("_T")

#: For the first answer of a service. Later requests use its library's timeouts.
CONTACT_SECONDS = 10.0
#: By default tensorstore tries 32 times, for up to 32 s each, which looks like a hang.
DRIVER_RETRIES = {"max_retries": 2, "initial_delay": "0.1s", "max_delay": "0.5s"}

_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "created")
_TAG_FIELDS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "ino", "CRC", *_TIME_FIELDS)
#: A small file that several writers keep replacing can change during one read after another.
_READ_TRIES = 10

#: By process, since a forked child may inherit a lock that is held.
_process_locks: dict[int, threading.RLock] = {}


DIRECTORY = Stat("directory")


class HiddenError(PermissionError):
    """Access was denied by a service that gives the same answer for a missing file."""


class ObjectStore:
    """Looks at, lists, reads, writes and deletes the objects of one fsspec file system."""

    #: Whether the first part of a path is a bucket or a server, which no path may leave.
    rooted = False
    #: Whether `names` gives everything that is in a directory, when it gives anything.
    lists_all = True
    #: What to install, if the library is missing.
    requirement = ""

    def __init__(self, url: Url, options: dict[str, Any]) -> None:
        self.url = url
        # As in fsspec, each scheme can have options of its own.
        own = options.get(url.scheme)
        self.options: dict[str, Any] = own if isinstance(own, dict) and not url.chained else options
        self._connections: dict[int, Any] = {}
        self._lock = threading.Lock()
        if self.rooted and not url.host:
            raise InvalidArgumentError(f"{url.path}: this URL names no bucket or server.")
        if self.rooted and url.userinfo and not url.scheme.startswith("http"):
            raise InvalidArgumentError(f"{url.path}: give credentials as storage_options instead.")

    @property
    def fs(self) -> Any:
        """The file system, connected on first use. A forked process cannot use its parent's."""
        if os.getpid() not in self._connections:
            with self._lock:
                if os.getpid() not in self._connections:
                    self._connections[os.getpid()] = self._load()
        return self._connections[os.getpid()]

    def _load(self) -> Any:
        from fsspec.registry import known_implementations, registry

        path, scheme = self.url.path, self.url.scheme
        if scheme not in registry and scheme not in known_implementations:
            raise UnsupportedFormatError(
                f"no file system is known for {scheme}://. Check its spelling, or install the "
                "fsspec package that provides it."
            ).at(path)
        try:
            return self.connect()
        except ImportError as error:
            advice = f"Run: pip install {self.requirement}" if self.requirement else error
            raise UnsupportedFormatError(
                f"{scheme}:// needs a package that is not installed. {advice}"
            ).at(path) from error
        except FileNotFoundError:  # An archive's, say. It must not pass for a missing checkpoint.
            raise StorageError(
                "what this URL or its options lead through does not exist. Check both."
            ).at(path) from None
        except CheckpointError:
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
        text = self.url.redact(f"{cause.rstrip('.')}. {self.advice(error)}", self.options)
        denied = isinstance(error, PermissionError)
        number = errno.EACCES if denied else getattr(error, "errno", None)
        return StorageError(f"{path}: could not {action}: {text}", path=path, errno=number)

    def connect(self) -> Any:
        """Return a new fsspec file system. Use `fs`, which keeps it."""
        import fsspec

        return fsspec.core.url_to_fs(self.url.written, **self.options)[0]

    def run(self, work: Coroutine[Any, Any, _T], timeout: float | None = None) -> _T:
        """Run a coroutine on fsspec's loop. Unlike fsspec, stop it if the caller is interrupted."""
        from fsspec.asyn import get_loop

        future = asyncio.run_coroutine_threadsafe(work, get_loop())
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    @property
    def read_only(self) -> str | None:
        """The reason why nothing can be written here, or None if it can."""
        # A cache could hide the present manifest from a save, which would then delete its data.
        return "a chained URL can only be read" if self.url.chained else None

    def advice(self, error: Exception) -> str:
        """Return the next step to suggest after `error`."""
        return "Check the URL, storage_options and the network."

    def key(self, inner: str) -> str:
        """Return the file system's own spelling of a path that `Url.inner` gave."""
        if self.rooted:
            return inner
        tail = "" if self.url.tail.startswith("::") else self.url.tail
        return str(self.fs._strip_protocol(f"{self.url.scheme}://{inner}{tail}"))

    def stat(self, key: str) -> Stat | None:
        self.fs.invalidate_cache()
        try:
            info = self.fs.info(key)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if info["type"] == "directory":
            return DIRECTORY
        times = (_seconds(info.get(field)) for field in _TIME_FIELDS)
        tag = tuple(str(info.get(field)) for field in _TAG_FIELDS)
        return Stat("file", int(info["size"]), next(filter(None, times), 0), tag)

    def names(self, key: str) -> list[str] | None:
        """Return what is in a directory, or None if the service will not say."""
        self.fs.invalidate_cache()
        try:
            found = [each.rstrip("/") for each in self.fs.ls(key, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [posixpath.basename(each) for each in found if each.strip("/") != key.strip("/")]

    def get(self, key: str, start: int, stop: int) -> tuple[bytes, Stat]:
        """Return the bytes in a range, fewer at the end of the file, and the version read."""
        for _ in range(_READ_TRIES):
            before = self.stat(key)
            if before is None or before.kind != "file":
                raise FileNotFoundError(key)
            end = min(stop, before.size)
            data = self.fs.cat_file(key, start=start, end=end) if start < end else b""
            if len(data) > max(end - start, 0):
                raise OSError("the server does not serve parts of files")
            if self.stat(key) == before:
                return data, before
        raise OSError("the file keeps changing")

    def put(self, key: str, data: bytes, *, replace: bool) -> None:
        """Store a file so that it appears whole or not at all. Raises FileExistsError."""
        self._store(key, "pipe_file", lambda at, **how: self.fs.pipe_file(at, data, **how), replace)

    def upload(self, key: str, local: str, *, replace: bool) -> None:
        """Store a local file of any size, so that it appears whole or not at all."""
        self._store(key, "put_file", lambda at, **how: self.fs.put_file(local, at, **how), replace)

    def _store(self, key: str, method: str, write: Callable[..., object], replace: bool) -> None:
        fs = self.fs
        if fs.async_impl:  # These are object stores, where an upload is atomic.
            exclusive = "mode" in inspect.signature(getattr(fs, f"_{method}")).parameters
            write(key, **({"mode": "create"} if exclusive and not replace else {}))
            return
        folder, name = posixpath.split(key)
        staged = posixpath.join(folder, staging_name(name))
        fs.makedirs(folder, exist_ok=True)
        try:
            write(staged)
            with nullcontext() if replace else _process_lock():
                if not replace and self.stat(key):
                    raise FileExistsError(key)
                fs.mv(staged, key)
        except BaseException:
            with suppress(Exception):
                fs.rm_file(staged)
            raise

    def delete(self, key: str) -> None:
        self.fs.rm_file(key)

    def prune(self, key: str) -> None:
        """Remove a directory if it is empty. An object store has none, and its buckets stay."""
        if not self.fs.async_impl and self.names(key) == []:
            self.fs.rmdir(key)

    def kvstore(self, key: str) -> dict[str, Any] | None:
        """Return a tensorstore spec for a directory, if one has the same rights and endpoint."""
        return None


class MemoryStore(ObjectStore):
    """fsspec's memory:// file system, with a lock around each request.

    Without it, fsspec shows a file that is still being filled, and a listing fails if a file is
    deleted meanwhile.
    """

    def stat(self, key: str) -> Stat | None:
        with _process_lock():
            return super().stat(key)

    def names(self, key: str) -> list[str] | None:
        with _process_lock():
            return super().names(key)

    def get(self, key: str, start: int, stop: int) -> tuple[bytes, Stat]:
        with _process_lock():
            return super().get(key, start, stop)

    def delete(self, key: str) -> None:
        with _process_lock():
            super().delete(key)

    def put(self, key: str, data: bytes, *, replace: bool) -> None:
        with _process_lock():
            if not replace and self.stat(key):
                raise FileExistsError(key)
            self.fs.pipe_file(key, data)

    def upload(self, key: str, local: str, *, replace: bool) -> None:
        self.put(key, Path(local).read_bytes(), replace=replace)

    def prune(self, key: str) -> None:
        pass


def _process_lock() -> threading.RLock:
    """Return the lock that makes requests atomic among threads, where a file system does not."""
    return _process_locks.setdefault(os.getpid(), threading.RLock())


def _seconds(value: object) -> float:
    with suppress(ValueError):
        if isinstance(value, str):
            value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return value.timestamp()
    return value if isinstance(value, int | float) else 0
