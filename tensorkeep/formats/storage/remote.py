"""Storage that is reached by a URL. docs/storage.md says what each kind can do."""

from __future__ import annotations

import errno
import posixpath
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tensorkeep.errors import CheckpointError, InvalidTypeError, StorageError
from tensorkeep.formats.storage import commits
from tensorkeep.formats.storage.azure import AzureStore
from tensorkeep.formats.storage.base import Stat, Storage
from tensorkeep.formats.storage.cached import CACHES, CachedStore
from tensorkeep.formats.storage.file_systems import FileSystemStore, MemoryStore, SftpStore
from tensorkeep.formats.storage.gcs import GcsStore
from tensorkeep.formats.storage.http import HttpStore
from tensorkeep.formats.storage.hub import HubStore
from tensorkeep.formats.storage.local import LocalStorage
from tensorkeep.formats.storage.local_files import InputFile, OutputFile
from tensorkeep.formats.storage.object_store import DIRECTORY, Content, HiddenError, ObjectStore
from tensorkeep.formats.storage.remote_files import RemoteInput, RemoteOutput, Seen
from tensorkeep.formats.storage.s3 import S3Store
from tensorkeep.formats.storage.unlisted import Unlisted
from tensorkeep.formats.storage.url import Url

_T = TypeVar("_T")

_KINDS: dict[str, type[ObjectStore]] = {
    **dict.fromkeys(["s3", "s3a"], S3Store),
    **dict.fromkeys(["gs", "gcs"], GcsStore),
    **dict.fromkeys(["az", "abfs", "abfss"], AzureStore),
    **dict.fromkeys(["http", "https"], HttpStore),
    **dict.fromkeys(["sftp", "ssh"], SftpStore),
    "hf": HubStore,
    "memory": MemoryStore,
}
_HEAD_BYTES = 4096
#: A save that has written nothing for so long is taken to be dead.
STALE_SECONDS = 24 * 3600


def remote_storage(text: str, options: Mapping[str, Any] | None) -> RemoteStorage:
    """Return the storage for a URL. It keeps the URL's secrets, and connects on first use."""
    if options is not None and not isinstance(options, Mapping):
        raise InvalidTypeError(f"storage_options must be a dict, not {type(options).__name__}.")
    return RemoteStorage(_store(Url(text), dict(options or {})), dict(options or {}))


def _store(url: Url, options: dict[str, Any]) -> ObjectStore:
    if url.links and set(url.links) <= CACHES and not url.tail.startswith("::"):
        behind = Url(url.written.split("::", len(url.links))[-1])
        return CachedStore(url, options, _store(behind, {url.scheme: {}} | options))
    is_other = url.chained or (url.scheme, url.host) == ("hf", "buckets")
    return (FileSystemStore if is_other else _KINDS.get(url.scheme, FileSystemStore))(url, options)


class RemoteStorage(Storage):
    """The objects of one bucket, repository or server. A path outside it counts as absent."""

    remote = True
    threads = 16

    def __init__(self, objects: ObjectStore, options: Mapping[str, Any] | None = None) -> None:
        self._options = options or {}
        self._objects = objects
        self.url = objects.url
        self._entry = self.url.inner(self.url.path) or ""
        self._unlisted = Unlisted(objects, self._entry, self.threads)
        self._thread = threading.local()
        #: The file that was last committed, whose time tells that of the service.
        self._committed: str | None = None

    @contextmanager
    def _doing(self, action: str, path: str, *passing: type[OSError]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library has errors of its own.
            if isinstance(error, (CheckpointError, MemoryError, Warning, *passing)):
                raise
            raise self._objects.failure(action, path, error) from None

    def _inner(self, path: str) -> str | None:
        inner = self.url.inner(path)
        return inner if inner is not None and self._objects.contains(inner) else None

    def _key(self, path: str) -> str:
        if (inner := self._inner(path)) is None:
            raise FileNotFoundError(f"it is outside the place of {self.url.path}")
        return self._objects.key(inner)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._objects.settled(dict(self._options))
        return remote_storage, (self.url.written, options)  # A copy connects for itself.

    def address(self, path: str) -> str:
        return path.replace("://", f"://{self.url.userinfo}", 1) + self.url.tail

    def canonical(self, path: str) -> str:
        inner = self.url.inner(path)
        return path if inner is None else self.url.spell(inner)

    def join(self, directory: str, *names: str) -> str:
        # os.path leaves "memory:" as the directory of memory://model.
        top = directory + "//" == self.url.spell("")
        return posixpath.join(directory + "//" if top else directory, *names)

    @contextmanager
    def remembering(self) -> Iterator[None]:
        outer = getattr(self._thread, "answers", None)
        self._thread.answers = {} if outer is None else outer
        try:
            yield
        finally:
            self._thread.answers = outer

    @property
    def _answers(self) -> dict[tuple[str, str], Any]:
        """What this thread remembers. Outside `remembering`, whatever is put here is dropped."""
        answers = getattr(self._thread, "answers", None)
        return {} if answers is None else answers

    def _once(self, question: str, inner: str, ask: Callable[[], _T]) -> _T:
        answers = self._answers
        if (question, inner) not in answers:
            answers[question, inner] = ask()
        answer: _T = answers[question, inner]
        return answer

    def stat(self, path: str) -> Stat | None:
        if (inner := self._inner(path)) is None or self._known_absent(inner):
            return None
        with self._doing("look at it", path):
            stat = self._once("stat", inner, partial(self._ask_stat, inner))
        return None if stat and stat.kind == "file" and path.endswith("/") else stat

    def _known_absent(self, inner: str) -> bool:
        answers, (parent, name) = self._answers, posixpath.split(inner)
        if not answers or not name:
            return False
        above = answers.get(("stat", parent))
        if above and above.size:
            return True
        if self._objects.declared.listing and {("stat", parent), ("list", parent)} & answers.keys():
            listed = self._list(parent)  # This answers for its other children too.
            if listed is not None:
                return name not in listed
        return self._known_absent(parent)

    def _list(self, inner: str) -> list[str] | None:
        with self._doing("list it", self.url.spell(inner)):
            return self._once("list", inner, lambda: self._objects.names(self._objects.key(inner)))

    def _ask_stat(self, inner: str) -> Stat | None:
        is_listed = self._objects.declared.listing
        try:
            stat = self._objects.stat(self._objects.key(inner))
        except HiddenError:
            if not self._once("admitted", "", self._unlisted.is_admitted):
                raise
            stat, is_listed = None, False
        if stat is None and inner == self._entry and not is_listed and self._landmarks():
            return DIRECTORY
        return stat

    def _landmarks(self) -> list[str]:
        return self._once("landmarks", "", self._unlisted.landmarks)

    def names(self, directory: str) -> list[str]:
        if (inner := self._inner(directory)) is None or self._known_absent(inner):
            return []
        if (known := self._answers.get(("stat", inner))) and known.size:
            return []
        names = self._list(inner)
        if names is None and inner == self._entry:
            with self._doing("list it", directory):
                names = [name.split("/")[0] for name in self._landmarks()]
        return sorted(set(names or ()) - {"", ".", ".."})

    def can_list(self, directory: str) -> bool:
        inner = self._inner(directory)
        return self._objects.declared.listing and (inner is None or self._list(inner) is not None)

    def _get(self, path: str, seen: Stat | None, start: int, stop: int) -> tuple[bytes, Stat]:
        with self._doing("read", path, FileNotFoundError):
            return self._objects.get(self._key(path), start, stop, seen)

    def open(self, path: str) -> InputFile:
        stat = self.stat(path)
        if stat is None or stat.kind != "file":
            raise FileNotFoundError(path)
        seen = self._once("seen", self.canonical(path), lambda: Seen(stat))
        return RemoteInput(path, seen, partial(self._get, path, seen.stat))

    def reopen(self, file: InputFile) -> InputFile:
        assert isinstance(file, RemoteInput)
        return RemoteInput(file.path, file.seen, partial(self._get, file.path, file.seen.stat))

    def open_chunk(self, path: str, limit: int) -> InputFile:
        """Fetch the file in one request, so a failure of the network is never taken for damage."""
        with self._doing("read", path, FileNotFoundError):
            data: Any = memoryview(self._objects.fetch(self._key(path), limit))
        stat = Stat("file", len(data))
        return RemoteInput(path, Seen(stat), lambda start, stop: (data[start:stop], stat))

    def read(self, path: str, limit: int) -> bytes:
        """Return the start of a file in one request, so that the bytes are all of one version."""
        if limit <= _HEAD_BYTES:
            if self.kind(path) != "file":
                raise FileNotFoundError(path)
            fetch = partial(self._get, path, None, 0, _HEAD_BYTES)
            return self._once("head", self.canonical(path), fetch)[0][:limit]
        try:
            return self._get(path, None, 0, limit)[0]
        except StorageError as error:
            if error.errno == errno.EACCES and self.stat(path) is None:
                raise FileNotFoundError(path) from None
            raise

    def expect_writes(self) -> None:
        self._unlisted.may_write = not self._objects.read_only

    def check_writable(self, path: str) -> None:
        if reason := self._objects.read_only:
            raise StorageError(
                f"{path}: {reason}. Nothing was changed. Save to a disk or an object store.",
                path=path,
                errno=errno.EROFS,
            )
        self.expect_writes()
        self._objects.warn_of_lacks()

    @contextmanager
    def _changing(self, action: str, path: str, *passing: type[OSError]) -> Iterator[str]:
        self.check_writable(path)
        self._answers.clear()
        with self._doing(action, path, *passing):
            yield self._key(path)

    def _put(self, path: str, data: bytes) -> None:
        with self._changing("write", path) as key:
            self._objects.put_unlisted(key, data)

    def share(self, source: str, target: str) -> bool:
        with suppress(StorageError), self._changing("write", target) as key:
            return self._objects.copy(self._key(source), key)
        return False

    def create(self, path: str) -> OutputFile:
        return RemoteOutput(path, b"", partial(self._put, path))

    def edit(self, path: str) -> OutputFile:
        with self._doing("write", path):
            return RemoteOutput(path, self.read(path, 1 << 40), partial(self._put, path))

    def _commit(self, path: str, content: Content, *, replace: bool) -> object:
        replaced = None
        if replace:
            with self._changing("write", path) as key:
                replaced = commits.replace(self._objects, key, content)
        # Asking first spares an upload, and not every service honours the condition.
        elif self.kind(path):
            raise FileExistsError(path)
        else:
            with self._changing("write", path, FileExistsError) as key:
                commits.write(self._objects, key, content, None)
        self._committed = path
        return replaced

    def replace_file(self, path: str, data: bytes) -> None:
        self._commit(path, data, replace=True)

    def swap_file(self, path: str, data: bytes, version: object) -> None:
        assert version is None or isinstance(version, Stat)
        with self._changing("write", path, FileExistsError) as key:
            try:
                commits.write(self._objects, key, data, version)
            except FileExistsError:
                self._objects.stat(key)  # If it only seemed absent, this raises the refusal.
                raise
        self._committed = path

    def publish(self, staged: str, path: str, *, replace: bool, data: bytes | None = None) -> None:
        if data is None:
            with self._doing("read", staged):
                data = self.read(staged, 1 << 40)
        self._commit(path, data, replace=replace)
        with suppress(StorageError):  # The commit stands.
            self.remove(staged)

    def scratch(self, directory: str) -> tuple[Storage, str]:
        return LocalStorage(), tempfile.gettempdir()

    def take(self, staged: str, path: str, *, replace: bool) -> object:
        return self._commit(path, Path(staged), replace=replace)

    def rename(self, source: str, target: str) -> None:
        self.publish(source, target, replace=True)

    def remove(self, path: str) -> None:
        with self._changing("delete it", path) as key, suppress(FileNotFoundError):
            self._objects.delete(key)

    def remove_if_empty(self, directory: str) -> None:
        if self._objects.declared.directories:
            with suppress(StorageError), self._changing("delete it", directory) as key:
                self._objects.remove_directory(key)

    def is_stale(self, path: str) -> bool:
        return self._is_long_ago(self.modified(path))

    def _is_long_ago(self, then: float) -> bool:
        """Judge a time by this machine's clock and, since that may be wrong, by the service's."""
        if not 0 < then < time.time() - STALE_SECONDS:
            return False
        now = self._committed and self.modified(self._committed)
        return not now or then < now - STALE_SECONDS

    def abort_uploads(self, path: str) -> None:
        with suppress(StorageError), self._changing("delete it", path) as key:
            for began, abort in self._objects.unfinished_uploads(key):
                if self._is_long_ago(began):
                    abort()
