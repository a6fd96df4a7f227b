"""Arrays in memory as a reader, so that a save is the same copy as a conversion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from tensorkeep.dtypes import Array
from tensorkeep.executor import Task
from tensorkeep.formats.index import Index
from tensorkeep.formats.reader import Reader, ReadItem, scatter
from tensorkeep.regions import Region

#: A region of a tensor, with its values or a function that fetches them for each use.
Part = tuple[Region, Array | Callable[[], Array]]
#: What makes up a tensor, or as much of it as will be read.
Parts = Sequence[Part]


class MemoryReader(Reader):
    """Lends the arrays to the writer without a copy, unless a region spans several parts.

    A tensor that is on a device is given as a function, or as a function for each part. Those
    in `arrays` are whole and at hand, and need no `parts`.
    """

    def __init__(
        self,
        index: Index,
        parts: Mapping[str, Parts | Callable[[], Array]],
        arrays: Mapping[str, Array] | None = None,
    ) -> None:
        super().__init__("memory", "<memory>", index)
        self._arrays = arrays or {}
        self._parts: dict[str, Parts] = {
            key: [(Region.whole(index.tensors[key].shape), found)] if callable(found) else found
            for key, found in parts.items()
            if key in index.tensors
        }

    def _parts_of(self, key: str) -> Parts:
        array = self._arrays.get(key)
        return self._parts[key] if array is None else [(Region.whole(array.shape), array)]

    def nbytes(self, key: str) -> int:
        if (nbytes := self.tensors[key].nbytes) is not None:
            return nbytes
        return sum(a.nbytes + sum(map(len, a.flat)) for _, a in map(_fetched, self._parts_of(key)))

    def is_sequential(self, key: str) -> bool:
        return any(callable(values) for _, values in self._parts_of(key))

    def held_bytes(self, key: str) -> int:
        if key in self._arrays:
            return 0
        lazy = sum(region.size for region, values in self._parts_of(key) if callable(values))
        return lazy and self.nbytes(key) * lazy // self.tensors[key].size

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        for item in items:
            held = self.held_bytes(item.key)
            yield from (Task.of(partial(_fill, p, item), 0, held) for p in self._parts_of(item.key))

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        return [
            self._arrays[key]
            if key in self._arrays
            else _lend([*map(_fetched, self._parts_of(key))], Region.whole(self.tensors[key].shape))
            for key in keys
        ]

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        """A part is fetched when a region meets it, and kept for as long as the next ones do."""
        parts, held = self._parts_of(key), dict[int, tuple[Region, Array]]()
        for wanted in regions:
            meeting = [n for n, (region, _) in enumerate(parts) if region.intersect(wanted)] or [0]
            held = {n: held[n] for n in meeting if n in held}
            held |= {n: _fetched(parts[n]) for n in meeting if n not in held}
            yield _lend(list(held.values()), wanted)


def _fetched(part: Part) -> tuple[Region, Array]:
    region, values = part
    return region, values() if callable(values) else values


def _fill(part: Part, item: ReadItem) -> None:
    region, values = _fetched(part)
    scatter(values, region, [item])


def _lend(parts: Sequence[tuple[Region, Array]], wanted: Region) -> Array:
    for region, array in parts:
        if region == wanted:
            return array
        if region.intersect(wanted) == wanted:
            return wanted.view(array, region)
    item = ReadItem("", wanted, np.empty(wanted.shape, parts[0][1].dtype.newbyteorder("=")))
    for region, array in parts:
        scatter(array, region, [item])
    return item.out
