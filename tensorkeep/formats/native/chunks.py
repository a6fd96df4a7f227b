"""Two engines that move bytes in and out of the same chunk files.

Uncompressed chunks go straight between arrays and files; tensorstore handles compressed ones.
Both report the CRC-32C of a chunk's decoded bytes, which the caller compares with the manifest.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from tensorkeep.errors import FailedPreconditionError, StorageError
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.native.arrays import ZarrArray
from tensorkeep.formats.storage import InputFile, Storage
from tensorkeep.regions import Shape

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
            file.read_into(offset, out)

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

    #: The process that first used tensorstore, whose forked children it would abort.
    _owner: int | None = None

    def write(self, cell: Shape, data: memoryview) -> int:
        padded = np.zeros(self._array.chunk_bytes, np.uint8)
        padded[: len(data)] = np.frombuffer(data, np.uint8)
        chunk = self._open(cell)
        try:
            chunk.write(padded.reshape(chunk.shape)).commit.result()
        except ValueError as error:
            path = self._path(cell)
            raise StorageError(
                f"{path}: could not write: {_reason(error)}. Check the disk.", path=path
            ) from error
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
            raise BadChunkError(f"this chunk cannot be decoded ({_reason(error)})") from error

    def _open(self, cell: Shape) -> Any:
        """Return a view of one whole chunk, padding included."""
        if TensorStoreChunks._owner not in (None, os.getpid()):
            raise FailedPreconditionError(
                f"{self._folder}: compressed data needs tensorstore, which cannot run in a process "
                "forked after its first use. Start workers with 'spawn', or leave compression off.",
                path=self._folder,
            )
        TensorStoreChunks._owner = os.getpid()
        import tensorstore

        array = self._array
        sides = (*array.chunk_shape[:-1], array.chunk_shape[-1] * array.itemsize)
        shape = tuple(side * count for side, count in zip(sides, array.grid, strict=True))
        directory = os.path.realpath(self._storage.absolute(self._folder))
        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": os.path.join(directory, array.name, "")},
            "metadata": replace(array, dtype="uint8", shape=shape, chunk_shape=sides).metadata(),
            # By default a missing chunk reads as zeros, and a chunk of zeros is not stored.
            "fill_missing_data_reads": False,
            "store_data_equal_to_fill_value": True,
            "context": {"file_io_sync": False},  # The commit syncs everything.
        }
        try:
            if os.sep != "\\" and "\\" in directory:
                raise ValueError("it would take a backslash for a slash")
            store = tensorstore.open(spec, open=True, assume_metadata=True).result()
        except (ValueError, TypeError, RuntimeError) as error:
            raise StorageError(
                f"{self._folder}: tensorstore cannot use this path ({_reason(error)}). "
                "Compressed data needs a path in UTF-8 with no backslash.",
                path=self._folder,
            ) from error
        return store[tuple(slice(i * n, i * n + n) for i, n in zip(cell, sides, strict=True))]


def _reason(error: Exception) -> str:
    """Drop the source locations and specs that tensorstore appends in brackets."""
    return str(error).split(" [")[0]
