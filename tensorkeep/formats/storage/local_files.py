"""Open local files, which checksum what passes through them and fail with `StorageError`."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache

from tensorkeep.errors import CheckpointError, StorageError
from tensorkeep.formats.checksums import Bytes, crc32c
from tensorkeep.lazy import np

#: Moved at a time, so that the checksum finds the bytes still in the processor's cache.
_STRIDE_BYTES = 1 << 20
#: A thread's buffer for what it writes, which should stay in its core's own cache.
_COPY_BYTES = 512 << 10
#: A smaller file waits for its sync, since to write it out early holds up the large ones.
_EARLY_BYTES = 64 << 10
_thread = threading.local()

_NEXT_STEPS = {
    errno.ENOSPC: "Free some space or choose another disk.",
    errno.EACCES: "Check its permissions and those of its folders.",
    errno.EROFS: "Choose a place that can be written to.",
}


@contextlib.contextmanager
def doing(action: str, path: str, passing: tuple[type[OSError], ...] = ()) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, (CheckpointError, *passing)):
            raise
        raise failure(action, path, error) from error


def failure(action: str, path: str, error: OSError) -> StorageError:
    """Return the error for an `action` that the file system refused."""
    next_step = _NEXT_STEPS.get(error.errno or 0, "Check the path and the disk.")
    message = f"{path}: could not {action}: {error.strerror or error}. {next_step}"
    return StorageError(message, path=path, errno=error.errno)


class InputFile:
    """An open file, for one thread."""

    def __init__(self, path: str, raw: io.FileIO) -> None:
        self.path = path
        self.size = os.fstat(raw.fileno()).st_size
        self._raw = raw

    def version(self) -> object:
        """Return a value that changes when the file is replaced or written to."""
        status = os.fstat(self._raw.fileno())
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read_into(self, offset: int, out: memoryview, checksum: int | None = 0) -> int:
        """Fill `out` from `offset`. Return the CRC-32C carried on from `checksum`, if not None."""
        with doing("read", self.path):
            while len(out):
                count = self._read_at(offset, out[:_STRIDE_BYTES])
                if not count:
                    raise EOFError(self.path)
                if checksum is not None:
                    checksum = crc32c(out[:count], checksum)
                offset, out = offset + count, out[count:]
        return checksum or 0

    def _read_at(self, offset: int, out: memoryview) -> int:
        self._raw.seek(offset)
        return self._raw.readinto(out) or 0

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > self.size:
            raise EOFError(self.path)
        data = bytearray(size)
        self.read_into(offset, memoryview(data), None)
        return bytes(data)

    def close(self) -> None:
        self._raw.close()

    def __enter__(self) -> InputFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class OutputFile:
    """A file being written, for one thread. It is durable only after `Storage.sync`."""

    def __init__(self, path: str, raw: io.FileIO) -> None:
        self.path = path
        self._raw = raw

    def seek(self, offset: int) -> None:
        self._raw.seek(offset)

    def write(self, data: Bytes, checksum: int = 0) -> int:
        """Append `data`, and return the CRC-32C carried on from `checksum`.

        Another thread or process may be changing `data`. So it goes by way of a private copy,
        and the checksum is always that of the bytes in the file.
        """
        with doing("write", self.path):
            for part in _private_parts(data):
                checksum = crc32c(part, checksum)
                while len(part):
                    part = part[self._raw.write(part) :]
        return checksum

    def __enter__(self) -> OutputFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._raw.tell() > _EARLY_BYTES:
            _write_back()(self._raw.fileno())
        with doing("write", self.path):
            self._raw.close()


def _private_parts(data: Bytes) -> Iterator[memoryview]:
    """Give `data` in parts that nobody else can change. Each is valid until the next."""
    view = memoryview(data)
    if isinstance(view.obj, bytes):
        yield view
        return
    if len(view) <= _COPY_BYTES // 8:
        yield memoryview(bytes(view))
        return
    if not hasattr(_thread, "buffer"):
        _thread.buffer = np.empty(_COPY_BYTES, np.uint8)
    source = np.frombuffer(data, np.uint8)
    for start in range(0, len(source), _COPY_BYTES):
        part = _thread.buffer[: len(source) - start]
        np.copyto(part, source[start : start + _COPY_BYTES])  # This releases the GIL.
        yield part.data


@cache
def _write_back() -> Callable[[int], object]:
    """Return a function that sets the disk writing a file, so that a later sync waits less."""
    if sys.platform == "linux":
        import ctypes

        call = getattr(ctypes.CDLL(None), "sync_file_range", None)
        if call is not None:
            whole, start_only = ctypes.c_int64(0), 2
            return lambda descriptor: call(descriptor, whole, whole, start_only)
    return lambda descriptor: None
