"""Reach any fsspec file system by the calls that all of them share."""

from __future__ import annotations

import os
import posixpath
import shutil
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats.storage.base import Stat, is_staging_name, staging_name
from tensorkeep.formats.storage.object_store import (
    ANY,
    CONDITIONAL,
    DIRECTORY,
    Content,
    Guarantees,
    ObjectStore,
    part_of,
    size_of,
)
from tensorkeep.formats.storage.url import Url

_T = TypeVar("_T")

_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "created")
_TAG_FIELDS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "ino", "CRC", *_TIME_FIELDS)
#: Other writers can replace a small file, or remove an empty folder, during one try after another.
_TRIES = 10

#: By process, since a forked child may inherit a lock that is held.
_process_locks: dict[int, threading.RLock] = {}


class FileSystemStore(ObjectStore):
    """A file system of which nothing is known. It may write in place, so files are staged."""

    declared = Guarantees(directories=True)
    rooted = False

    def __init__(self, url: Url, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        if url.chained:
            self.read_only = "a chained URL can only be read"

    def connect(self) -> Any:
        import fsspec
        from fsspec.registry import known_implementations, registry

        if self.url.scheme not in registry and self.url.scheme not in known_implementations:
            raise UnsupportedFormatError(
                f"no file system is known for {self.url.scheme}://. Check its spelling, or install "
                "the fsspec package that provides it."
            ).at(self.url.path)
        return fsspec.core.url_to_fs(self.url.written, **self.options)[0]

    def key(self, inner: str) -> str:
        from fsspec.core import strip_protocol

        self.client  # noqa: B018 (a missing package is named on connecting)
        tail = "" if self.url.tail.startswith("::") else self.url.tail
        return str(strip_protocol(f"{self.url.scheme}://{inner}{tail}"))

    def stat(self, key: str) -> Stat | None:
        self.client.invalidate_cache()
        try:
            info = self.ask(partial(self.client.info, key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        if info["type"] == "directory":
            return DIRECTORY
        times = (_seconds(info.get(field)) for field in _TIME_FIELDS)
        return Stat("file", int(info["size"]), next(filter(None, times), 0), self._tag(info))

    def _tag(self, info: dict[str, Any]) -> object:
        return tuple(str(info.get(field)) for field in _TAG_FIELDS)

    def names(self, key: str) -> list[str] | None:
        self.client.invalidate_cache()
        try:
            found = self.ask(partial(self.client.ls, key, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []
        others = (each for each in found if each.strip("/") != key.strip("/"))
        return [posixpath.basename(each.rstrip("/")) for each in others]

    def get(self, key: str, start: int, stop: int, seen: Stat | None = None) -> tuple[bytes, Stat]:
        before = seen or self.stat(key)
        for _ in range(_TRIES):
            if before is None or before.kind != "file":
                raise FileNotFoundError(key)
            end = min(stop, before.size)
            data = self._range(key, start, end) if start < end else b""
            if len(data) > max(end - start, 0):
                raise OSError("the server does not serve parts of files")
            if (after := self.stat(key)) == before:
                return data, before
            before = after
        raise OSError("the file keeps changing")

    def _range(self, key: str, start: int, stop: int) -> bytes:
        return bytes(self.ask(partial(self.client.cat_file, key, start=start, end=stop)))

    def put(self, key: str, content: Content, expected: Stat | None, mark: str = "") -> None:
        folder, name = posixpath.split(key)
        staged = posixpath.join(folder, staging_name(name))
        try:
            self.put_unlisted(staged, content)
            with nullcontext() if expected == ANY else _process_lock():
                self.require(key, expected)
                self.ask(partial(self.client.mv, staged, key))
        except BaseException:
            with suppress(Exception):
                self.delete(staged)
            raise

    def put_unlisted(self, key: str, data: Content) -> None:
        for _ in range(_TRIES):
            try:
                self._make_folder(posixpath.dirname(key))
                self.ask(partial(self._write, key, data))
                return
            except (FileNotFoundError, FileExistsError, NotADirectoryError) as error:
                cause = str(error)
        raise OSError(f"its folder cannot be made ({cause})")

    def _make_folder(self, key: str) -> None:
        self.ask(partial(self.client.makedirs, key, exist_ok=True))

    def _write(self, key: str, content: Content, **how: Any) -> None:
        if isinstance(content, bytes):
            self.client.pipe_file(key, content, **how)
        else:
            self.client.put_file(str(content), key, **how)

    def delete(self, key: str) -> None:
        self.ask(partial(self.client.rm_file, key))

    def unfinished_uploads(self, key: str) -> list[tuple[float, Callable[[], object]]]:
        folder, name = posixpath.split(key)
        names = self.names(folder) if self.declared.directories else None
        staged = (posixpath.join(folder, n) for n in names or () if is_staging_name(n, name))
        found = ((each, self.stat(each)) for each in staged)
        return [(stat.modified, partial(self.delete, each)) for each, stat in found if stat]

    def remove_directory(self, key: str) -> None:
        if "/" in key.strip("/") and self.names(key) == []:  # What lies at the top may be a bucket.
            self.ask(partial(self.client.rmdir, key))


class SftpStore(FileSystemStore):
    """An SFTP server, through sshfs or fsspec's own client. Both use its atomic rename."""

    declared = Guarantees(atomic_replace=True, directories=True)
    requirement = "sshfs"

    def ask(self, request: Callable[[], _T]) -> _T:
        # fsspec's client serves one thread at a time, and other stores may share it.
        with nullcontext() if self.client.async_impl else _process_lock():
            return super().ask(request)

    def meaning(self, error: Exception) -> Exception:
        # asyncssh has no code for this, and also says it of a folder that has just been removed.
        is_no_folder = str(error).endswith(" is not a directory")
        return NotADirectoryError(str(error)) if is_no_folder else error

    def _make_folder(self, key: str) -> None:
        # Another writer may make each level just before us, and SFTP has no code for that failure.
        for _ in key.split("/"):
            try:
                return super()._make_folder(key)
            except OSError as error:
                if type(error) is not OSError:  # A subclass means that it had a code.
                    raise
        return super()._make_folder(key)

    def _range(self, key: str, start: int, stop: int) -> bytes:
        def read() -> bytes:  # sshfs's cat_file takes no notice of a range.
            with self.client.open(key, "rb") as file:
                file.seek(start)
                return bytes(file.read(stop - start))

        return self.ask(read)

    def _write(self, key: str, content: Content, **how: Any) -> None:
        if self.client.async_impl or isinstance(content, bytes):
            super()._write(key, content, **how)
        else:  # paramiko's own upload drops the server's errors, and can leave a hole.
            with content.open("rb") as source, self.client.open(key, "wb") as target:
                shutil.copyfileobj(source, target)


class MemoryStore(FileSystemStore):
    """fsspec's memory:// file system, with a lock around each request.

    Without it, fsspec shows a file that is still being filled, and a listing fails if a file is
    deleted meanwhile.
    """

    declared = CONDITIONAL

    def stat(self, key: str) -> Stat | None:
        with _process_lock():
            return super().stat(key)

    def names(self, key: str) -> list[str] | None:
        with _process_lock():
            return super().names(key)

    def get(self, key: str, start: int, stop: int, seen: Stat | None = None) -> tuple[bytes, Stat]:
        with _process_lock():
            return super().get(key, start, stop)

    def delete(self, key: str) -> None:
        with _process_lock():
            super().delete(key)

    def put(self, key: str, content: Content, expected: Stat | None, mark: str = "") -> None:
        with _process_lock():
            self.require(key, expected)
            self._write(key, part_of(content, 0, size_of(content)))

    def put_unlisted(self, key: str, data: Content) -> None:
        self.put(key, data, ANY)

    def copy(self, source: str, key: str) -> bool:
        with _process_lock():
            self.client.cp_file(source, key)
        return True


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
