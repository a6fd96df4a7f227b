"""Storage that is reached by a URL, through fsspec. docs/storage.md says what each kind can do."""

from __future__ import annotations

import errno
import posixpath
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

from tensorkeep.errors import CheckpointError, InvalidTypeError, StorageError
from tensorkeep.formats.storage.base import Stat, Storage
from tensorkeep.formats.storage.gcs import GcsStore
from tensorkeep.formats.storage.http import HttpStore
from tensorkeep.formats.storage.local import LocalStorage
from tensorkeep.formats.storage.local_files import InputFile, OutputFile
from tensorkeep.formats.storage.object_store import DIRECTORY, HiddenError, MemoryStore, ObjectStore
from tensorkeep.formats.storage.remote_files import RemoteInput, RemoteOutput, Seen
from tensorkeep.formats.storage.s3 import S3Store
from tensorkeep.formats.storage.tensorstore import tensorstore_for, tensorstore_usable
from tensorkeep.formats.storage.url import Url

_T = TypeVar("_T")

#: Where nothing can be listed, these files show that the user's URL is a directory.
_LANDMARKS = (
    "tensorkeep-run.json",
    *("tensorkeep.json", "checkpoint", "saved_model.pb", "variables/variables.index"),
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "_METADATA", "default/_METADATA"),
    *(".metadata", "flax_model.msgpack", "flax_model.msgpack.index.json"),
)
_KINDS: dict[str, type[ObjectStore]] = {
    **dict.fromkeys(["s3", "s3a"], S3Store),
    **dict.fromkeys(["gs", "gcs"], GcsStore),
    **dict.fromkeys(["http", "https"], HttpStore),
    "memory": MemoryStore,
}
_HEAD_BYTES = 4096
#: tensorstore has no limit of its own for a connection that goes silent.
_DRIVER_SECONDS = 120


def remote_storage(text: str, options: Mapping[str, Any] | None) -> RemoteStorage:
    """Return the storage for a URL. It keeps the URL's secrets, and connects on first use."""
    if options is not None and not isinstance(options, Mapping):
        raise InvalidTypeError(f"storage_options must be a dict, not {type(options).__name__}.")
    url = Url(text)
    kind = ObjectStore if url.chained else _KINDS.get(url.scheme, ObjectStore)
    return RemoteStorage(kind(url, dict(options or {})), dict(options or {}))


class RemoteStorage(Storage):
    """The objects of one bucket or server. A path outside it counts as absent."""

    remote = True
    threads = 16

    def __init__(self, objects: ObjectStore, options: Mapping[str, Any] | None = None) -> None:
        self._options = options
        self._objects = objects
        self.url = objects.url
        self._entry = self.url.inner(self.url.path)
        self._thread = threading.local()
        self._drivers: list[Any] = []
        self._lock = threading.Lock()

    @contextmanager
    def _doing(self, action: str, path: str, *passing: type[OSError]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library has errors of its own.
            if isinstance(error, (CheckpointError, MemoryError, *passing)):
                raise
            raise self._objects.failure(action, path, error) from None

    def _inner(self, path: str) -> str | None:
        inner = self.url.inner(path)
        if inner is None or (self._objects.rooted and inner.split("/")[0] != self.url.host):
            return None
        return inner

    def _key(self, path: str) -> str:
        if (inner := self._inner(path)) is None:
            raise FileNotFoundError(f"it is outside {self.url.spell(self.url.host)}")
        return self._objects.key(inner)

    def __reduce__(self) -> tuple[Any, ...]:
        return remote_storage, (self.url.written, self._options)  # A copy connects for itself.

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
        if self._objects.lists_all and {("stat", parent), ("list", parent)} & answers.keys():
            listed = self._list(parent)  # This answers for its other children too.
            if listed is not None:
                return name not in listed
        return self._known_absent(parent)

    def _list(self, inner: str) -> list[str] | None:
        with self._doing("list it", self.url.spell(inner)):
            return self._once("list", inner, lambda: self._objects.names(self._objects.key(inner)))

    def _ask_stat(self, inner: str) -> Stat | None:
        try:
            stat = self._objects.stat(self._objects.key(inner))
        except HiddenError:
            if not self._admitted:
                raise
            return DIRECTORY if inner == self._entry and self._landmarks else None
        if stat is None and inner == self._entry and not self._objects.lists_all:
            return DIRECTORY if self._landmarks else None
        return stat

    def _is_readable(self, inner: str) -> bool:
        with suppress(HiddenError):
            stat = self._objects.stat(self._objects.key(inner))
            return stat is not None and stat.kind == "file"
        return False

    @cached_property
    def _landmarks(self) -> list[str]:
        there = self.each(lambda name: self._is_readable(f"{self._entry}/{name}"), _LANDMARKS)
        return [name.split("/")[0] for name, found in zip(_LANDMARKS, there, strict=True) if found]

    @cached_property
    def _admitted(self) -> bool:
        """Whether the user's URL can be read. If so, a refusal elsewhere means a missing file."""
        files = (f"{self._entry}", f"{self._entry}.index")
        return any(map(self._is_readable, files)) or bool(self._landmarks)

    def names(self, directory: str) -> list[str]:
        if (inner := self._inner(directory)) is None or self._known_absent(inner):
            return []
        if (known := self._answers.get(("stat", inner))) and known.size:
            return []
        names = self._list(inner)
        if names is None and inner == self._entry:
            with self._doing("list it", directory):
                names = self._landmarks
        return sorted(set(names or ()) - {"", ".", ".."})

    def _get(self, path: str, start: int, stop: int) -> tuple[bytes, Stat]:
        with self._doing("read", path, FileNotFoundError):
            return self._objects.get(self._key(path), start, stop)

    def open(self, path: str) -> InputFile:
        stat = self.stat(path)
        if stat is None or stat.kind != "file":
            raise FileNotFoundError(path)
        seen = self._once("seen", self.canonical(path), lambda: Seen(stat))
        return RemoteInput(path, seen, partial(self._get, path))

    def reopen(self, file: InputFile) -> InputFile:
        assert isinstance(file, RemoteInput)
        return RemoteInput(file.path, file.seen, partial(self._get, file.path))

    def read(self, path: str, limit: int) -> bytes:
        """Return the start of a file in one request, so that the bytes are all of one version."""
        if limit > _HEAD_BYTES:
            return self._get(path, 0, limit)[0]
        if self.kind(path) != "file":
            raise FileNotFoundError(path)
        head = self._once("head", self.canonical(path), lambda: self._get(path, 0, _HEAD_BYTES))
        return head[0][:limit]

    def check_writable(self, path: str) -> None:
        if reason := self._objects.read_only:
            raise StorageError(
                f"{path}: {reason}. Nothing was changed. Save to a disk or an object store.",
                path=path,
                errno=errno.EROFS,
            )

    @contextmanager
    def _changing(self, action: str, path: str, *passing: type[OSError]) -> Iterator[str]:
        self.check_writable(path)
        self._answers.clear()
        with self._doing(action, path, *passing):
            yield self._key(path)

    def replace_file(self, path: str, data: bytes) -> None:
        with self._changing("write", path) as key:
            self._objects.put(key, data, replace=True)

    def create(self, path: str) -> OutputFile:
        return RemoteOutput(path, b"", partial(self.replace_file, path))

    def edit(self, path: str) -> OutputFile:
        with self._doing("write", path):
            return RemoteOutput(path, self.read(path, 1 << 40), partial(self.replace_file, path))

    def _put_whole(self, path: str, send: Callable[..., None], *, replace: bool) -> None:
        # Asking first spares an upload, and not every service honours the condition.
        if not replace and self.kind(path):
            raise FileExistsError(path)
        with self._changing("write", path, *(() if replace else (FileExistsError,))) as key:
            send(key, replace=replace)

    def publish(self, staged: str, path: str, *, replace: bool) -> None:
        with self._doing("read", staged):
            data = self.read(staged, 1 << 40)
        self._put_whole(path, partial(self._objects.put, data=data), replace=replace)
        with suppress(StorageError):  # The commit stands.
            self.remove(staged)

    def scratch(self, directory: str) -> tuple[Storage, str]:
        return LocalStorage(), tempfile.gettempdir()

    def take(self, staged: str, path: str, *, replace: bool) -> None:
        self._put_whole(path, partial(self._objects.upload, local=staged), replace=replace)

    def rename(self, source: str, target: str) -> None:
        with self._changing("create it", target) as key:
            self._objects.fs.mv(self._key(source), key)

    def remove(self, path: str) -> None:
        with self._changing("delete it", path) as key, suppress(FileNotFoundError):
            self._objects.delete(key)

    def remove_if_empty(self, directory: str) -> None:
        with suppress(StorageError), self._changing("delete it", directory) as key:
            self._objects.prune(key)

    def kvstore(self, directory: str) -> dict[str, Any] | None:
        with self._doing("reach it", directory):
            return self._objects.kvstore(self._key(directory))

    def _drive(self, path: str, request: Callable[[Any, str], Any]) -> Any:
        """Return the result of a request to tensorstore's driver, or None if fsspec must do it.

        After one failure fsspec does the rest. It either succeeds, or says more clearly why not.
        """
        if not tensorstore_usable():
            return None
        future = None
        try:
            with self._lock:
                if not self._drivers:
                    spec = self.kvstore(self.url.spell(self.url.host))
                    self._drivers.append(spec and tensorstore_for(path).KvStore.open(spec).result())
            if (driver := self._drivers[0]) is None:
                return None
            future = request(driver, self._key(path).partition("/")[2])
            return future.result(_DRIVER_SECONDS)
        except (ValueError, TimeoutError):
            self._drivers[:] = [None]
            return None
        finally:
            if future is not None:
                future.cancel()

    def open_chunk(self, path: str, limit: int) -> InputFile:
        """Fetch the file in one request, so a failure of the network is never taken for damage."""
        found = self._drive(path, lambda driver, key: driver.read(key))
        if found is not None and found.state != "value":
            raise FileNotFoundError(path)
        data: Any = memoryview(self._get(path, 0, limit)[0] if found is None else found.value)
        stat = Stat("file", len(data))
        return RemoteInput(path, Seen(stat), lambda start, stop: (data[start:stop], stat))

    def create_chunk(self, path: str) -> OutputFile:
        def put(data: bytes) -> None:
            if self._drive(path, lambda driver, key: driver.write(key, data)) is None:
                self.replace_file(path, data)

        return RemoteOutput(path, b"", put)
