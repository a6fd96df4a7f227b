"""Read bytes from a file that must not change, and report what is wrong with them as damage."""

from __future__ import annotations

import io
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from tensorkeep.errors import (
    CheckpointError,
    CorruptCheckpointError,
    InvalidArgumentError,
    StorageError,
)
from tensorkeep.formats import Storage, limits
from tensorkeep.formats.reader import damage
from tensorkeep.formats.storage.local_files import InputFile


class ByteSource(Protocol):
    """Bytes that can be read at any offset, from any thread: a file, or a member of a zip.

    Damage raises `CorruptCheckpointError`, to which `blaming` adds the keys.
    """

    @property
    def path(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def in_one_pass(self) -> bool:
        """Whether one large read is much cheaper than several smaller ones."""

    def read_into(self, offset: int, out: memoryview) -> None: ...


def read_all(source: ByteSource, start: int, stop: int) -> bytes:
    """Return the bytes of `source` from `start` up to `stop`."""
    source.read_into(start, memoryview(data := bytearray(stop - start)))
    return bytes(data)


@dataclass(eq=False, slots=True)
class MemorySource:
    """A `ByteSource` over bytes in memory."""

    path: str
    data: bytes
    in_one_pass = False

    @property
    def size(self) -> int:
        return len(self.data)

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = memoryview(self.data)[offset : offset + len(out)]


class TemporaryCopy:
    """A `ByteSource` over what was unpacked from the file at `path` into a temporary one."""

    in_one_pass = False

    def __init__(self, path: str) -> None:
        self.path, self.size = path, 0
        self._lock = threading.Lock()
        with self._writing():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> None:
        with self._writing():
            self.size += self._file.write(data)
            self._file.flush()

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            if self._file.readinto(out) < len(out):
                raise damage(self.path, "its data ends too early")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"{self.path}: could not unpack it to a temporary file: {error}. Set TMPDIR to a "
                "folder with room for it.",
                path=self.path,
                errno=error.errno,
            ) from error


class PinnedFile:
    """A `ByteSource` for a file, which fails if the file changes after it was first opened.

    Offsets from one file's header would read wrong values from its replacement, and many formats
    have no checksum to notice that. So every read checks that the file is still the same one.
    No descriptor is kept between reads.
    """

    in_one_pass = False

    def __init__(self, storage: Storage, first: InputFile) -> None:
        self.storage, self.path, self.size = storage, first.path, first.size
        self._first, self._version = first, first.version()

    @staticmethod
    def open(storage: Storage, path: str) -> PinnedFile:
        try:
            with storage.open(path) as file:
                return PinnedFile(storage, file)
        except FileNotFoundError as error:
            raise damage(path, "this file is missing") from error

    @contextmanager
    def opened(self) -> Iterator[InputFile]:
        """Open the file for several reads, and check at the end that it has not changed."""
        try:
            with self.storage.reopen(self._first) as file:
                try:
                    yield file
                finally:
                    if file.version() != self._version:
                        raise self._changed()
        except FileNotFoundError as error:
            raise self._changed() from error
        except EOFError as error:
            raise damage(self.path, f"it has {self.size:,} bytes, so it is cut short") from error

    def read(self, offset: int, size: int) -> bytes:
        with self.opened() as file:
            return file.read(offset, size)

    def read_small(self, what: str = "metadata") -> bytes:
        """Return the whole file, unless it is over the limit for a header. `what` is for errors."""
        limits.check_limit(self.path, f"bytes of {what}", self.size, limits.MAX_HEADER_BYTES)
        return self.read(0, self.size)

    def read_into(self, offset: int, out: memoryview) -> None:
        with self.opened() as file:
            file.read_into(offset, out, None)

    def _changed(self) -> CorruptCheckpointError:
        problem = "the file was changed, replaced or deleted after it was opened"
        message = f"{self.path}: {problem}. Open it again."
        return CorruptCheckpointError(message, path=self.path, problem=problem)


@contextmanager
def blaming(*keys: str) -> Iterator[None]:
    """Add `keys` to a `CorruptCheckpointError` from the block that names no tensors yet."""
    try:
        yield
    except CorruptCheckpointError as error:
        if error.keys or error.path is None:
            raise
        raise damage(error.path, error.problem, keys) from error


@contextmanager
def parsing(
    path: str,
    describe: Callable[[Exception], str],
    errors: tuple[type[Exception], ...] = (ValueError,),
    keys: Iterable[str] = (),
) -> Iterator[None]:
    """Turn a parser's `errors` into damage to `path`, with the problem that `describe` gives.

    Our own errors pass through, except `InvalidArgumentError`: here the argument, such as an
    impossible shape, came from the file.
    """
    try:
        yield
    except errors as error:
        if isinstance(error, CheckpointError) and not isinstance(error, InvalidArgumentError):
            raise
        raise damage(path, describe(error), keys) from error


def first_zip_member(head: bytes) -> bytes | None:
    """Return the name of the first member if `head` is the start of a zip archive, or else None."""
    if not head.startswith(b"PK\x03\x04"):
        return None
    return head[30 : 30 + int.from_bytes(head[26:28], "little")]


class _SourceStream(io.RawIOBase):
    def __init__(self, source: ByteSource, start: int, size: int) -> None:
        self._source = source
        self._start = start
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a position lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        if len(out):
            self._source.read_into(self._start + self._position, out)
        self._position += len(out)
        return len(out)


def as_file(source: ByteSource, start: int = 0, size: int | None = None) -> io.BufferedReader:
    """Return part of `source` as a file object, for a library's parser. It needs no closing."""
    stream = _SourceStream(source, start, source.size - start if size is None else size)
    return io.BufferedReader(stream, 64 << 10)
