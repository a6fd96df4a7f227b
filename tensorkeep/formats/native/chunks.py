"""The engines that move bytes in and out of the same chunk files.

On a disk, uncompressed chunks go straight between arrays and files, and tensorstore handles
compressed ones. A remote chunk travels whole, in one request, and is encoded here.
All report the CRC-32C of a chunk's decoded bytes, which the caller compares with the manifest.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, cast

from tensorkeep.errors import StorageError
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.native.arrays import ZSTD_LEVEL, ZarrArray
from tensorkeep.formats.storage import Storage
from tensorkeep.formats.storage.local_files import InputFile, failure
from tensorkeep.formats.storage.tensorstore import os_error, reason, tensorstore_for
from tensorkeep.lazy import np
from tensorkeep.regions import Shape

if TYPE_CHECKING:
    from tensorkeep.formats.storage.remote import RemoteStorage

_TRAILER_BYTES = 4
#: A zstd block of 4 bytes gives at most 128 KiB.
_MAX_ZSTD_RATIO = 1 << 15


class BadChunkError(Exception):
    """A chunk file is not what its array needs. The reader adds the tensors that depend on it."""


class Chunks(Protocol):
    """The chunks of one array. Data that is shorter than a chunk is followed by zero padding."""

    def write(self, cell: Shape, data: memoryview) -> int:
        """Store a chunk, not yet durably, and return its checksum."""

    def read(self, cell: Shape, out: memoryview) -> int:
        """Fill `out` from the start of a chunk, and return the checksum of the whole chunk."""

    def read_span(self, cell: Shape, offset: int, out: memoryview) -> None:
        """Fill `out` from within a chunk. The caller must have a checksum for those bytes."""


def chunks_of(storage: Storage, folder: str, array: ZarrArray) -> Chunks:
    if storage.remote:
        return RemoteChunks(storage, folder, array)
    engine = TensorStoreChunks if array.compression else DirectChunks
    return engine(storage, folder, array)


def chunk_path(folder: str, array: ZarrArray, cell: Shape) -> str:
    return os.path.join(folder, array.name, array.chunk_file(cell))


def check_file_size(array: ZarrArray, size: int | None) -> None:
    if size is None:
        raise BadChunkError("this chunk is missing")
    if array.compression is None and size != array.chunk_bytes + _TRAILER_BYTES:
        expected = array.chunk_bytes + _TRAILER_BYTES
        raise BadChunkError(f"it has {size} bytes, not {expected}, so it is cut short or misplaced")
    if size * _MAX_ZSTD_RATIO < array.chunk_bytes:
        raise BadChunkError(f"its {size} bytes cannot hold the {array.chunk_bytes} of a chunk")


class _Engine:
    def __init__(self, storage: Storage, folder: str, array: ZarrArray) -> None:
        self._storage = storage
        self._folder = folder
        self._array = array

    def _path(self, cell: Shape) -> str:
        return chunk_path(self._folder, self._array, cell)


class DirectChunks(_Engine):
    """A chunk file is its decoded bytes, then their CRC-32C as a little-endian u32."""

    def write(self, cell: Shape, data: memoryview) -> int:
        with self._storage.create(self._path(cell)) as file:
            checksum = file.write(bytes(self._array.chunk_bytes - len(data)), file.write(data))
            file.write(checksum.to_bytes(_TRAILER_BYTES, "little"))
        return checksum

    def read(self, cell: Shape, out: memoryview) -> int:
        with self._open(cell) as file:
            checksum = file.read_into(0, out)
            rest = file.read(len(out), file.size - len(out))
        checksum = crc32c(memoryview(rest)[:-_TRAILER_BYTES], checksum)
        if checksum != int.from_bytes(rest[-_TRAILER_BYTES:], "little"):
            raise BadChunkError("this chunk fails its checksum")
        return checksum

    def read_span(self, cell: Shape, offset: int, out: memoryview) -> None:
        with self._open(cell) as file:
            file.read_into(offset, out, None)

    @contextmanager
    def _open(self, cell: Shape) -> Iterator[InputFile]:
        try:
            with self._storage.open(self._path(cell)) as file:
                check_file_size(self._array, file.size)
                yield file
        except FileNotFoundError as error:
            raise BadChunkError("this chunk is missing") from error
        except EOFError as error:
            raise BadChunkError("this chunk was cut short while it was being read") from error


class TensorStoreChunks(_Engine):
    """tensorstore is shown the array as bytes, so no dtype of its own can alter a bit."""

    def write(self, cell: Shape, data: memoryview) -> int:
        padded = np.zeros(self._array.chunk_bytes, np.uint8)
        padded[: len(data)] = np.frombuffer(data, np.uint8)
        chunk = self._open(cell)
        try:
            chunk.write(padded.reshape(chunk.shape)).commit.result()
        except ValueError as error:
            cause = os_error(error) or OSError(reason(error))
            raise failure("write", self._path(cell), cause) from error
        return crc32c(padded.data)

    def read(self, cell: Shape, out: memoryview) -> int:
        decoded = self._decode(cell)
        out[:] = decoded[: len(out)]
        return crc32c(decoded)

    def read_span(self, cell: Shape, offset: int, out: memoryview) -> None:
        out[:] = self._decode(cell)[offset : offset + len(out)]

    def _decode(self, cell: Shape) -> memoryview:
        path = self._path(cell)
        try:
            # This also tells a file that may not be read from one that is damaged.
            with self._storage.open(path) as file:
                check_file_size(self._array, file.size)
        except FileNotFoundError as error:
            raise BadChunkError("this chunk is missing") from error
        chunk = self._open(cell)
        try:
            return memoryview(chunk.read().result().reshape(-1))
        except ValueError as error:
            if cause := os_error(error):
                raise failure("read", path, cause) from error
            raise BadChunkError(f"this chunk cannot be decoded ({reason(error)})") from error

    def _open(self, cell: Shape) -> Any:
        """Return a view of one whole chunk, padding included."""
        tensorstore = tensorstore_for(self._folder)
        array = self._array
        sides = (*array.chunk_shape[:-1], array.chunk_shape[-1] * array.itemsize)
        shape = tuple(side * count for side, count in zip(sides, array.grid, strict=True))
        kvstore = self._storage.kvstore(os.path.join(self._folder, array.name))
        spec = {
            "driver": "zarr3",
            "kvstore": kvstore,
            "metadata": replace(array, dtype="uint8", shape=shape, chunk_shape=sides).metadata(),
            # By default a missing chunk reads as zeros, and a chunk of zeros is not stored.
            "fill_missing_data_reads": False,
            "store_data_equal_to_fill_value": True,
            "context": {"file_io_sync": False},  # The commit syncs everything.
        }
        try:
            if kvstore is None:
                raise ValueError("it would misread it")
            store = tensorstore.open(spec, open=True, assume_metadata=True).result()
        except (ValueError, TypeError, RuntimeError) as error:
            raise StorageError(
                f"{self._folder}: tensorstore cannot use this path ({reason(error)}). "
                "Compressed data needs a path in UTF-8 with no backslash.",
                path=self._folder,
            ) from error
        return store[tuple(slice(i * n, i * n + n) for i, n in zip(cell, sides, strict=True))]


class RemoteChunks(DirectChunks):
    """Fetching and decoding are apart, so a failure of the network is never taken for damage."""

    @property
    def _remote(self) -> RemoteStorage:
        return cast("RemoteStorage", self._storage)

    def write(self, cell: Shape, data: memoryview) -> int:
        stored = b"".join([data, bytes(self._array.chunk_bytes - len(data))])
        checksum = trailer = crc32c(stored)
        if self._array.compression:
            import cramjam

            stored = bytes(cramjam.zstd.compress(stored, level=ZSTD_LEVEL))
            trailer = crc32c(stored)
        stored += trailer.to_bytes(_TRAILER_BYTES, "little")
        self._remote.write_chunk(self._path(cell), stored)
        return checksum

    def read(self, cell: Shape, out: memoryview) -> int:
        decoded, checksum = self._decode(cell)
        out[:] = decoded[: len(out)]
        return checksum

    def read_span(self, cell: Shape, offset: int, out: memoryview) -> None:
        if self._array.compression:
            out[:] = self._decode(cell)[0][offset : offset + len(out)]
        else:
            super().read_span(cell, offset, out)

    def _decode(self, cell: Shape) -> tuple[memoryview, int]:
        size = self._array.chunk_bytes
        try:  # zstd adds less than this to data that it cannot compress.
            stored = memoryview(self._remote.read_chunk(self._path(cell), size + size // 64 + 1024))
        except FileNotFoundError as error:
            raise BadChunkError("this chunk is missing") from error
        check_file_size(self._array, len(stored))
        body = stored[:-_TRAILER_BYTES]
        checksum = crc32c(body)
        if checksum != int.from_bytes(stored[-_TRAILER_BYTES:], "little"):
            raise BadChunkError("this chunk fails its checksum")
        if not self._array.compression:
            return body, checksum
        import cramjam

        decoded = np.empty(size, np.uint8)
        try:
            count = cramjam.zstd.decompress_into(body, decoded)
        except cramjam.DecompressionError as error:
            raise BadChunkError(f"this chunk cannot be decoded ({error})") from error
        if count != size:
            raise BadChunkError(f"this chunk decodes to {count} bytes, not {size}")
        return decoded.data, crc32c(decoded.data)
