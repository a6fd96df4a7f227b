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

#: The arrays that make up a tensor, each with the region that it holds.
Parts = Sequence[tuple[Region, Array]]


class MemoryReader(Reader):
    """Lends the arrays to the writer without a copy, unless a region spans several parts.

    A tensor that is on a device is given as a function, which fetches all of it for each use.
    """

    def __init__(self, index: Index, parts: Mapping[str, Parts | Callable[[], Array]]) -> None:
        super().__init__("memory", "<memory>", index)
        self._parts = parts

    def nbytes(self, key: str) -> int:
        if (nbytes := self.tensors[key].nbytes) is not None:
            return nbytes
        return sum(a.nbytes + sum(map(len, a.flat)) for _, a in self._fetch(key))

    def is_sequential(self, key: str) -> bool:
        return callable(self._parts[key])

    def held_bytes(self, key: str) -> int:
        return self.nbytes(key) if callable(self._parts[key]) else 0

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        for item in items:
            parts = self._parts[item.key]
            if callable(parts):
                yield Task.of(partial(self._fill, item), 0, self.held_bytes(item.key))
            else:
                yield from (Task.of(partial(scatter, a, region, [item])) for region, a in parts)

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        return [_lend(self._fetch(key), Region.whole(self.tensors[key].shape)) for key in keys]

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        parts = self._fetch(key)
        yield from (_lend(parts, region) for region in regions)

    def _fetch(self, key: str) -> Parts:
        parts = self._parts[key]
        return [(Region.whole(self.tensors[key].shape), parts())] if callable(parts) else parts

    def _fill(self, item: ReadItem) -> None:
        for region, array in self._fetch(item.key):
            scatter(array, region, [item])


def _lend(parts: Parts, wanted: Region) -> Array:
    for region, array in parts:
        if region == wanted:
            return array
        if region.intersect(wanted) == wanted:
            return wanted.view(array, region)
    item = ReadItem("", wanted, np.empty(wanted.shape, parts[0][1].dtype.newbyteorder("=")))
    for region, array in parts:
        scatter(array, region, [item])
    return item.out
