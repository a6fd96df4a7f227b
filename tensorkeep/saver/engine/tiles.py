"""Turn the tiles of a tensor, which arrive in any order, into the regions that a writer wants.

Every row of a transpose needs every row of its input. To read the input again for each would take
quadratic time, so the tiles that do not fit in memory wait in a temporary file. That is written
once and read once.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, Any

from tensorkeep import regions
from tensorkeep.dtypes import Array, byte_view
from tensorkeep.errors import CheckpointError, StorageError
from tensorkeep.lazy import np
from tensorkeep.regions import Region, Shape, bounds_of, flat_index, is_prefix

#: Regions of a tensor with their values, in any strides.
Tiles = Iterator[tuple[Region, Array]]

#: In blocks: the size of a band, and of all the bands that are filled in memory at one time.
_BAND_BLOCKS, _HELD_BLOCKS = 4, 16


def gathering_bytes() -> int:
    """Return the most memory that `gather` takes."""
    return (_HELD_BLOCKS + 2 * _BAND_BLOCKS) * regions.BLOCK_BYTES


@dataclass(slots=True)
class _Band:
    """Neighbouring regions, which are gathered as one box so that tiles are cut into few parts."""

    box: Region
    regions: list[Region] = field(default_factory=list)
    #: The number of elements that have arrived.
    filled: int = 0
    #: Its values, or else where its parts lie in the file, one after another.
    values: Array | None = None
    offset: int | None = None


def _bands(wanted: Sequence[Region], itemsize: int) -> list[_Band]:
    bands: list[_Band] = []
    limit = _BAND_BLOCKS * regions.BLOCK_BYTES // itemsize
    for region in wanted:
        box = bounds_of([bands[-1].box, region]) if bands else None
        if box and box.size <= min(limit, bands[-1].box.size + region.size):
            bands[-1].box = box
        else:
            bands.append(_Band(region))
        bands[-1].regions.append(region)
    return bands


class _Gatherer:
    def __init__(self, dtype: np.dtype[Any], cleanup: ExitStack) -> None:
        self._dtype, self._cleanup = dtype, cleanup
        self._arrived: list[Region] = []
        self._room = _HELD_BLOCKS * regions.BLOCK_BYTES
        self._file: IO[bytes] | None = None
        self._file_bytes = 0

    def add(self, tile: Region, values: Array, bands: Iterable[_Band]) -> None:
        self._arrived.append(tile)
        for band in bands:
            if (part := tile.intersect(band.box)) is None:
                continue
            if not band.filled:
                self._make_room(band)
            if band.values is not None:
                part.view(band.values, band.box)[...] = part.view(values, tile)
            else:
                data = np.ascontiguousarray(part.view(values, tile), self._dtype)
                self._file_at(band, band.filled).write(byte_view(data))
            band.filled += part.size

    def _make_room(self, band: _Band) -> None:
        if (nbytes := band.box.size * self._dtype.itemsize) <= self._room:
            band.values = np.empty(band.box.shape, self._dtype)
            self._room -= nbytes
        else:
            band.offset = self._file_bytes
            self._file_bytes += nbytes

    def _file_at(self, band: _Band, elements: int) -> Any:
        assert band.offset is not None
        self._file = self._file or self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._file.seek(band.offset + elements * self._dtype.itemsize)
        return self._file

    def take(self, band: _Band) -> Array:
        """Return the values of a band that is complete."""
        if (values := band.values) is not None:
            band.values = None
            self._room += values.nbytes
            return values
        values = np.empty(band.box.shape, self._dtype)
        if not band.filled:
            return values
        file = self._file_at(band, 0)
        for part in filter(None, map(band.box.intersect, self._arrived)):
            data = np.empty(part.shape, self._dtype)
            if file.readinto(byte_view(data)) < data.nbytes:
                raise OSError("the file was cut short")
            part.view(values, band.box)[...] = data
        return values


def gather(
    tiles: Tiles, wanted: Sequence[Region], dtype: np.dtype[Any], path: str
) -> Iterator[Array]:
    """Give the values of each region in turn, from tiles that hold each element once.

    The last is given only when the tiles have ended, since that may be when damage shows. `path`
    is for errors.
    """
    waiting = _bands(wanted, dtype.itemsize)[::-1]
    try:
        with ExitStack() as cleanup:
            gatherer = _Gatherer(dtype, cleanup)

            def next_band() -> Iterator[Array]:
                values = gatherer.take(band := waiting.pop())
                return (region.view(values, band.box) for region in band.regions)

            for tile, values in tiles:
                gatherer.add(tile, values, reversed(waiting))
                while len(waiting) > 1 and waiting[-1].filled == waiting[-1].box.size:
                    yield from next_band()
            assert all(band.filled == band.box.size for band in waiting)
            while waiting:
                yield from next_band()
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        raise StorageError(
            f"{path}: could not rearrange a large tensor in a temporary file: {error}. Set TMPDIR "
            "to a folder with room for it.",
            path=path,
            errno=error.errno,
        ) from error


def reshape(slabs: Tiles, old: Shape, new: Shape, within: Region) -> Tiles:
    """Give what slabs of a tensor of the shape `old` hold of a region of it in the shape `new`."""
    for slab, values in slabs:
        assert is_prefix(slab.shape, old)
        position, flat = flat_index(slab.start, old), values.reshape(-1)
        while len(flat):
            box = regions.slab_at(position, len(flat), new)
            if (shared := box.intersect(within)) is not None:
                yield shared, shared.view(flat[: box.size].reshape(box.shape), box)
            position, flat = position + box.size, flat[box.size :]
