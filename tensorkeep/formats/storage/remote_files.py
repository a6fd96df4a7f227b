"""Read remote files by ranges, and write them whole."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from tensorkeep.formats.checksums import Bytes, crc32c
from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.local_files import InputFile, OutputFile

_REQUEST_BYTES = 16 << 20
#: A read below this size that follows on from another fetches more than it needs.
_SMALL_BYTES = 256 << 10
_FIRST_AHEAD_BYTES = 16 << 10
_MOST_AHEAD_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Seen:
    """One version of a file, and the last few small ranges of it that were fetched."""

    stat: Stat
    windows: deque[tuple[int, bytes]] = field(default_factory=lambda: deque(maxlen=4))


class RemoteInput(InputFile):
    """A remote file open for reading, which fetches ahead when small reads follow one another.

    Every response says which version it is from, so `version` costs no request of its own.
    """

    def __init__(
        self, path: str, seen: Seen, get: Callable[[int, int], tuple[bytes, Stat]]
    ) -> None:
        self.path = path
        self.size = seen.stat.size
        self.seen = seen
        self._get = get
        self._version = seen.stat

    def version(self) -> object:
        return self._version

    def read_into(self, offset: int, out: memoryview, checksum: int | None = 0) -> int:
        if len(out) and not 0 <= offset <= self.size - len(out):
            raise EOFError(self.path)
        for start in range(0, len(out), _REQUEST_BYTES):
            part = out[start : start + _REQUEST_BYTES]
            data = self._bytes(offset + start, len(part))
            if len(data) != len(part):
                raise EOFError(self.path)
            part[:] = data
            if checksum is not None:
                checksum = crc32c(part, checksum)
        return checksum or 0

    def _bytes(self, offset: int, size: int) -> memoryview:
        ahead = 0
        for start, data in self.seen.windows.copy():
            if start <= offset <= start + len(data) - size:
                return memoryview(data)[offset - start :][:size]
            # Looking far ahead pays only after a run of reads, which an index alone does not give.
            if start <= offset <= start + len(data) + _FIRST_AHEAD_BYTES and size < _SMALL_BYTES:
                ahead = min(max(ahead, 2 * len(data), _FIRST_AHEAD_BYTES), _MOST_AHEAD_BYTES)
        start, stop = offset, min(offset + max(size, ahead), self.size)
        if self.size <= _FIRST_AHEAD_BYTES:
            start, stop = 0, self.size
        data, stat = self._get(start, stop)
        if stat != self.seen.stat:
            self._version = stat
        elif size < _SMALL_BYTES:
            self.seen.windows.append((start, data))
        return memoryview(data)[offset - start :][:size]

    def close(self) -> None:
        pass


class RemoteOutput(OutputFile):
    """A remote file being written, which is held in memory and uploaded when it is closed.

    A large file goes by way of a `Stage` instead.
    """

    def __init__(self, path: str, data: bytes, put: Callable[[bytes], None]) -> None:
        self.path = path
        self._buffer = io.BytesIO(data)
        self._put = put

    def seek(self, offset: int) -> None:
        self._buffer.seek(offset)

    def write(self, data: Bytes, checksum: int = 0) -> int:
        private = bytes(data)  # Another thread may be changing `data`.
        self._buffer.write(private)
        return crc32c(private, checksum)

    def __exit__(self, *failure: object) -> None:
        if failure[0] is None:
            self.close()

    def close(self) -> None:
        if not self._buffer.closed:
            with self._buffer:
                self._put(self._buffer.getvalue())
