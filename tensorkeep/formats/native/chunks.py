"""Read and write the chunk files of a zarr array, on any storage.

    the chunk, padded with zeros and perhaps compressed | u32 CRC-32C of those bytes

An uncompressed chunk moves straight between an array and its file. Reads and writes return the
CRC-32C of the decoded chunk, which the caller compares with the manifest.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tensorkeep.formats import Storage
from tensorkeep.formats.checksums import Bytes, crc32c
from tensorkeep.formats.native.arrays import ZarrArray
from tensorkeep.formats.native.codec import CODECS
from tensorkeep.formats.storage import paths
from tensorkeep.formats.storage.local_files import InputFile
from tensorkeep.lazy import np
from tensorkeep.regions import Shape

_TRAILER_BYTES = 4
#: The buffer of a pass that keeps no values, which should stay in its core's own cache.
_SCAN_BYTES = 1 << 20


class BadChunkError(Exception):
    """A chunk file is not what its array needs. The reader adds the tensors that depend on it."""


def chunk_path(folder: str, array: ZarrArray, cell: Shape) -> str:
    return paths.join(folder, array.name, array.chunk_file(cell))


def check_file_size(array: ZarrArray, size: int | None) -> None:
    if size is None:
        raise BadChunkError("this chunk is missing")
    if array.compression is None:
        if size != (due := array.chunk_bytes + _TRAILER_BYTES):
            raise BadChunkError(f"it has {size} bytes, not {due}, so it is cut short or misplaced")
    elif not _TRAILER_BYTES < size <= _size_limit(array) or (
        size * CODECS[array.compression].max_ratio < array.chunk_bytes
    ):
        raise BadChunkError(f"its {size} bytes cannot hold the {array.chunk_bytes} of a chunk")


def _size_limit(array: ZarrArray) -> int:
    """Return a bound on a chunk file's size. Data that cannot be compressed grows by less."""
    return array.chunk_bytes + array.chunk_bytes // 64 + 1024


@dataclass(frozen=True, slots=True)
class Chunks:
    """The chunk files of one array."""

    storage: Storage
    folder: str
    array: ZarrArray

    def padding(self, data: memoryview) -> bytes:
        """Return the zeros that make `data` a whole chunk."""
        return bytes(self.array.chunk_bytes - len(data))

    def write(self, cell: Shape, data: memoryview) -> tuple[int, int]:
        """Store a chunk, not yet durably, and return its checksum and the size of its file."""
        parts: list[Bytes] = [data, self.padding(data)]
        checksum, trailer = None, 0
        if self.array.compression:
            padded = b"".join(parts)  # A private copy: another thread may be changing `data`.
            codec = CODECS[self.array.compression]
            checksum, parts = crc32c(padded), [codec.encode(padded, self.array.itemsize)]
        with self.storage.create(chunk_path(self.folder, self.array, cell)) as file:
            for part in parts:
                trailer = file.write(part, trailer)
            file.write(trailer.to_bytes(_TRAILER_BYTES, "little"))
        return trailer if checksum is None else checksum, sum(map(len, parts)) + _TRAILER_BYTES

    def scan(self, cell: Shape) -> int:
        """Check a chunk and return its checksum, keeping no values."""
        size, checksum = self.array.chunk_bytes, 0
        if self.array.compression:
            return self.read(cell, np.empty(size, np.uint8).data)
        buffer = np.empty(min(size, _SCAN_BYTES), np.uint8).data
        with self._open(cell, whole=True) as file:
            for offset in range(0, size, _SCAN_BYTES):
                checksum = file.read_into(offset, buffer[: size - offset], checksum)
            return _check_rest(file, size, checksum)

    def holds(self, cell: Shape, data: memoryview, checksum: int) -> bool:
        """Tell whether a chunk is, byte for byte, `data` with its padding and its `checksum`."""
        if self.array.compression:
            whole = np.empty(self.array.chunk_bytes, np.uint8).data
            return self.read(cell, whole) == checksum and _is_equal(whole[: len(data)], data)
        buffer = np.empty(min(len(data), _SCAN_BYTES // 2), np.uint8).data
        with self._open(cell, whole=True) as file:
            for offset in range(0, len(data), len(buffer)):
                part = data[offset : offset + len(buffer)]
                file.read_into(offset, buffer[: len(part)], None)
                if not _is_equal(buffer[: len(part)], part):
                    return False
            rest = self.padding(data) + checksum.to_bytes(_TRAILER_BYTES, "little")
            return file.read(len(data), len(rest)) == rest

    def read(self, cell: Shape, out: memoryview) -> int:
        """Fill `out` from the start of a chunk, and return the checksum of the whole chunk."""
        if self.array.compression:
            return crc32c(self._decode(cell, 0, out))
        with self._open(cell, whole=True) as file:
            return _read_checked(file, out)

    def read_span(self, cell: Shape, offset: int, out: memoryview) -> None:
        """Fill `out` from within a chunk. The caller must have a checksum for those bytes."""
        if self.array.compression:
            self._decode(cell, offset, out)
            return
        with self._open(cell, whole=False) as file:
            file.read_into(offset, out, None)

    def _decode(self, cell: Shape, offset: int, out: memoryview) -> memoryview:
        """Fill `out` from `offset` in a compressed chunk, and return the whole decoded chunk."""
        with self._open(cell, whole=True) as file:
            stored = np.empty(file.size - _TRAILER_BYTES, np.uint8).data
            _read_checked(file, stored)
        size = self.array.chunk_bytes
        decoded = out if len(out) == size else np.empty(size, np.uint8).data
        try:
            CODECS[str(self.array.compression)].decode(stored, decoded)
        except ValueError as error:
            raise BadChunkError(f"this chunk cannot be decoded ({error})") from error
        if decoded is not out:
            out[:] = decoded[offset : offset + len(out)]
        return decoded

    @contextmanager
    def _open(self, cell: Shape, *, whole: bool) -> Iterator[InputFile]:
        storage, path = self.storage, chunk_path(self.folder, self.array, cell)
        try:
            file = (
                storage.open_chunk(path, _size_limit(self.array)) if whole else storage.open(path)
            )
            with file:
                check_file_size(self.array, file.size)
                yield file
        except FileNotFoundError as error:
            raise BadChunkError("this chunk is missing") from error
        except EOFError as error:
            raise BadChunkError("this chunk was cut short while it was being read") from error


def _is_equal(first: memoryview, second: memoryview) -> bool:
    """Compare bytes. Unlike `==`, this goes eight at a time and releases the GIL."""
    words = len(first) // 8
    ours, theirs = (np.frombuffer(each, np.uint64, words) for each in (first, second))
    return bool((ours == theirs).all()) and first[8 * words :] == second[8 * words :]


def _read_checked(file: InputFile, out: memoryview) -> int:
    """Fill `out` from the start of a file, and check the whole file against its trailer."""
    return _check_rest(file, len(out), file.read_into(0, out))


def _check_rest(file: InputFile, offset: int, checksum: int) -> int:
    """Carry `checksum` on from `offset` to the trailer, and compare the two."""
    rest = file.read(offset, file.size - offset)
    checksum = crc32c(memoryview(rest)[:-_TRAILER_BYTES], checksum)
    if checksum != int.from_bytes(rest[-_TRAILER_BYTES:], "little"):
        raise BadChunkError("this chunk fails its checksum")
    return checksum
