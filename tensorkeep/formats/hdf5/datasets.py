"""Describe an HDF5 dataset without h5py, and limit how much reading a file may allocate."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorkeep import regions
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import limits
from tensorkeep.formats.reader import damage
from tensorkeep.regions import Region, Shape, cells_meeting

#: The HDF5 library takes kilobytes of memory for each chunk that a read selects.
_BOX_CHUNKS = 1024
#: A read this small is in proportion to the bytes that describe its dataset, and is not counted.
_FREE_CHUNKS, _FREE_BYTES = 16, 16 << 10


@dataclass(slots=True, kw_only=True)
class Dataset:
    """The type, shape and storage of one dataset. The worker sends it as a JSON object."""

    #: None for an opaque type in a sealed file, which the seal names.
    dtype: str | None
    shape: Sequence[int]
    #: The shape of a chunk, or nothing if there are no chunks.
    chunks: Sequence[int]
    #: In memory, and for a string with its Python object.
    element_bytes: int
    #: Where the elements lie, if they are stored as they are and in one run.
    offset: int | None
    big_endian: bool
    stored_bytes: int
    checksummed: bool
    #: What is not stored, and reads as the fill value.
    absent_chunks: int = 0
    absent_bytes: int = 0
    #: Whether the index describes a chunk in a way that no valid file does.
    bad_index: bool = False
    #: Whether an earlier key is a link to the same dataset.
    is_alias: bool = False

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.element_bytes

    def decoded_bytes(self, region: Region) -> int:
        """Return the size of all the chunks that `region` meets, or its own size if unchunked."""
        return math.prod(self._counts(region)) * self.chunk_bytes

    def count_chunks(self, region: Region) -> int:
        return math.prod(self._counts(region)) if self.chunks else 0

    def box_shape(self, region: Region) -> Shape:
        """Return the tile in which to decode `region`: few whole chunks, of about a block."""
        room = max(regions.BLOCK_BYTES // self.chunk_bytes, 1)
        room = min(room, _BOX_CHUNKS) if self.chunks else room
        tile: Shape = ()
        for count, side in zip(self._counts(region)[::-1], self._sides()[::-1], strict=True):
            tile = (min(count, room) * side, *tile)
            room //= min(count, room)
        return tile

    def _sides(self) -> Sequence[int]:
        return self.chunks or (1,) * len(self.shape)

    def _counts(self, region: Region) -> list[int]:
        """Return how many chunks `region` meets along each axis."""
        return list(map(len, cells_meeting(region, self._sides())))


def parent_groups(keys: Iterable[str]) -> set[str]:
    """Return the path of every group that one of `keys` lies under."""
    return {key[:at] for key in keys for at, char in enumerate(key) if char == "/"}


class SizeLimit:
    """Limits the total size that the datasets of one file may expand to when read.

    Each key counts with its largest read.

    So a load of everything is refused before anything is decoded, and a small read is not.
    """

    def __init__(self, path: str, file_bytes: int) -> None:
        self._path = path
        self._file_bytes = file_bytes
        self._by_key: dict[str, tuple[int, ...]] = {}
        self._totals: tuple[int, ...] = (0, 0, 0)
        self._lock = threading.Lock()

    def size_problem(self, dataset: Dataset, region: Region) -> str | None:
        """Say why the dataset stores too few bytes to hold `region`, or return None."""
        needed = max(region.size * dataset.element_bytes, dataset.chunk_bytes)
        if limits.can_expand(min(dataset.stored_bytes, self._file_bytes), needed):
            return None
        return f"{dataset.stored_bytes:,} stored bytes cannot be the {needed:,} declared"

    def check(self, key: str, dataset: Dataset, region: Region) -> None:
        """Count a read of `region`, and raise if it or the total is impossibly large."""
        if problem := self.size_problem(dataset, region):
            raise damage(self._path, problem, [key])
        nbytes = region.size * dataset.element_bytes
        absent = dataset.absent_chunks and min(dataset.absent_chunks, dataset.count_chunks(region))
        unstored = nbytes if dataset.is_alias else min(dataset.absent_bytes, nbytes)
        self.add(key, absent, unstored, nbytes)

    def add(self, key: str, absent_chunks: int, unstored_bytes: int, nbytes: int) -> None:
        """Count a read of these amounts, and raise if the file's totals pass their limits."""
        if absent_chunks <= _FREE_CHUNKS and nbytes <= _FREE_BYTES:
            return
        with self._lock:
            before = self._by_key.get(key, (0, 0, 0))
            now = tuple(map(max, before, (absent_chunks, unstored_bytes, nbytes)))
            totals = tuple(map(operator.add, self._totals, map(operator.sub, now, before)))
            self._check_totals(key, *totals)
            self._by_key[key], self._totals = now, totals

    def _check_totals(self, key: str, absent_chunks: int, unstored_bytes: int, nbytes: int) -> None:
        if not limits.can_expand(self._file_bytes, nbytes):
            problem = f"its {self._file_bytes:,} bytes cannot be the {nbytes:,} or more declared"
            raise damage(self._path, problem, [key])
        try:
            limits.check_unstored(self._path, absent_chunks, unstored_bytes, self._file_bytes)
        except UnsupportedFormatError as error:
            raise UnsupportedFormatError(
                f"{error} The limit was reached at {key!r}. Smaller regions can still be read.",
                path=self._path,
                keys=[key],
            ) from error
