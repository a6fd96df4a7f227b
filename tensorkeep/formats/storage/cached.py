"""Read through fsspec's caches, as in filecache::https://host/model.

The store behind them still says what exists, and moves the bytes. A cached copy is named after the
version that it holds, so a file that has been replaced is fetched anew.
"""

from __future__ import annotations

import hashlib
import posixpath
from typing import Any

from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.object_store import ObjectStore
from tensorkeep.formats.storage.retries import Setback
from tensorkeep.formats.storage.url import Url

CACHES = {"filecache", "simplecache", "blockcache", "cached"}


class CachedStore(ObjectStore):
    rooted = False
    # A cache is no place for a commit.
    read_only = "a chained URL can only be read"

    def __init__(self, url: Url, options: dict[str, Any], behind: ObjectStore) -> None:
        super().__init__(url, options)
        self._behind, self.declared = behind, behind.declared
        #: The key and the version for which each name in the cache stands.
        self._files: dict[str, tuple[str, Stat]] = {}

    def connect(self) -> Any:
        import fsspec

        fs = _file_system(self._behind, self._files)
        loose = {k: v for k, v in self.options.items() if k not in (*CACHES, self.url.scheme)}
        for number, link in reversed(list(enumerate(self.url.links))):
            options = ({} if number else loose) | self.options.get(link, {})
            fs = fsspec.filesystem(link, fs=fs, skip_instance_cache=True, **options)
        return fs

    def contains(self, inner: str) -> bool:
        return self._behind.contains(inner)

    def key(self, inner: str) -> str:
        return self._behind.key(inner)

    def settled(self, options: dict[str, Any]) -> dict[str, Any]:
        return self._behind.settled(options)

    def setback(self, error: Exception) -> Setback | None:
        return self._behind.setback(error)

    def advice(self, error: Exception) -> str:
        return self._behind.advice(error)

    def stat(self, key: str) -> Stat | None:
        return self._behind.stat(key)

    def names(self, key: str) -> list[str] | None:
        return self._behind.names(key)

    def get(self, key: str, start: int, stop: int, seen: Stat | None = None) -> tuple[bytes, Stat]:
        if (stat := seen or self.stat(key)) is None or stat.kind != "file":
            raise FileNotFoundError(key)
        if start >= (stop := min(stop, stat.size)):
            return b"", stat
        version = hashlib.sha256(repr((key, stat)).encode()).hexdigest()
        name = f"{version}/{posixpath.basename(key)}"
        self._files[name] = key, stat
        with self._lock, self.client.open(name, "rb") as file:  # The caches serve one thread.
            if file.seek(0, 2) != stat.size:
                raise OSError("the cache holds another file of this name, or part of it: clear it")
            file.seek(start)
            return file.read(stop - start), stat


def _file_system(behind: ObjectStore, files: dict[str, tuple[str, Stat]]) -> Any:
    """Return an fsspec file system that reads `files` from a store."""
    from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

    class File(AbstractBufferedFile):  # type: ignore[misc]
        def _fetch_range(self, start: int, end: int) -> bytes:
            key, stat = files[self.path]
            if start >= (end := min(end, stat.size)):
                return b""
            data, version = behind.get(key, start, end, stat)
            if version != stat:
                raise OSError("the file changed while it was being read")
            return data

    class Versions(AbstractFileSystem):  # type: ignore[misc]
        cachable = False

        def info(self, path: str, **_: Any) -> dict[str, Any]:
            return {"name": path, "type": "file", "size": files[path][1].size}

        def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
            return File(self, path, mode, **options)

    return Versions()
