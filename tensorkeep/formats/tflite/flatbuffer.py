"""Let the `tflite` package's accessors read a flatbuffer that is not in memory.

Every accessor reads through its `_tab`, a `flatbuffers.Table` over one buffer of the whole model.
A memory map would not serve URLs, and kills the process if the file shrinks. So each accessor is
given a table that fetches only the pages it touches, and checks every position against the file.
"""

# ruff: noqa: SLF001
from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from tensorkeep.dtypes import Array
from tensorkeep.formats import limits
from tensorkeep.formats.singlefile.nested import Window
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.lazy import np

_PAGE_BYTES = 16 << 10
_CACHED_PAGES = 256
#: A sound model is read a few times over at most, since tables share their vtables.
_MAX_PASSES = 32


class Pages:
    """Serves small reads from a cache. Raises ValueError for one that no sound model asks for."""

    def __init__(self, file: PinnedFile) -> None:
        self.file = file
        # Any number of tables may point to one long vector, so a small file could take hours.
        self._allowance = min(_MAX_PASSES * file.size, limits.MAX_HEADER_BYTES)
        self._page = lru_cache(_CACHED_PAGES)(
            lambda start: file.read(start, min(_PAGE_BYTES, file.size - start))
        )

    def check(self, offset: int, size: int) -> None:
        if not 0 <= offset <= self.file.size - size:
            raise ValueError(
                f"it has {self.file.size:,} bytes but refers to byte {offset + size:,}"
            )

    def window(self, offset: int, size: int) -> Window:
        self.check(offset, size)
        return Window(self.file, offset, size)

    def read(self, offset: int, size: int) -> bytes:
        self.check(offset, size)
        self._allowance -= size
        if self._allowance < 0:
            raise ValueError("its tables are too large for it")
        within = offset % _PAGE_BYTES
        if within + size > _PAGE_BYTES:
            return self.file.read(offset, size)
        return self._page(offset - within)[within : within + size]


class _PagedTable(Table):  # type: ignore[misc]
    """Replaces the methods that touch `Bytes`, which here is a `Pages`."""

    def Get(self, flags: Any, off: int) -> Any:
        return flags.packer_type.unpack(self.Bytes.read(off, flags.bytewidth))[0]

    def Indirect(self, off: int) -> int:
        distance: int = self.Get(number_types.UOffsetTFlags, off)
        if not distance:  # A run of zeros would pass for any number of empty tables.
            raise ValueError(f"the offset at byte {off:,} is zero")
        return off + distance

    def String(self, off: int) -> Any:
        return self._elements(off - self.Pos, 1)

    def VectorLen(self, off: int) -> Any:
        length = self.Get(number_types.UOffsetTFlags, start := self.Indirect(self.Pos + off))
        self.Bytes.check(start + 4, length)
        return length

    def GetVectorAsNumpy(self, flags: Any, off: int) -> Array:
        data = self._elements(off, flags.bytewidth)
        return np.frombuffer(data, number_types.to_numpy_type(flags))

    def _elements(self, field: int, itemsize: int) -> Any:
        return self.Bytes.read(self.Vector(field), _checked(self.VectorLen(field)) * itemsize)


def _checked(length: int) -> int:
    if length > limits.MAX_TENSORS:
        raise ValueError(f"it declares a list of {length:,} elements")
    return length


def root(kind: Any, pages: Pages) -> Any:
    """Return an accessor of the class `kind` for the file's first table."""
    return union(kind, Table(pages, int.from_bytes(pages.read(0, 4), "little")))


def union(kind: Any, table: Any) -> Any:
    """Return an accessor of the class `kind` for the bare table that a union's field gives."""
    if table is None:
        raise ValueError(f"a {kind.__name__} is missing")
    accessor = kind()
    accessor._tab = _PagedTable(table.Bytes, table.Pos)
    return accessor


def child(accessor: Any) -> Any:
    """Make usable an accessor that another has returned, if it has returned one."""
    return accessor and union(type(accessor), accessor._tab)


def children(get: Callable[[int], Any], count: int) -> Iterator[Any]:
    """Give the accessors of a vector of tables."""
    return (child(get(position)) for position in range(_checked(count)))


def numbers(vector: Array | int) -> tuple[Any, ...]:
    """Return the result of an `AsNumpy` method, which is 0 where the vector is left out."""
    return () if isinstance(vector, int) else tuple(vector.tolist())


def int_field(accessor: Any, field: int) -> int:
    """Return a 32-bit field by its position in the schema's table, or 0 if it is left out."""
    return int(accessor._tab.GetSlot(4 + 2 * field, 0, number_types.Int32Flags))


def first_vector(accessor: Any, itemsize: int = 1) -> Window:
    """Return where the vector in a table's first field lies, without reading it."""
    table = accessor._tab
    field = table.Offset(4)
    start, count = (table.Vector(field), table.VectorLen(field)) if field else (0, 0)
    pages: Pages = table.Bytes
    return pages.window(start, count * itemsize)
