"""Arrays in memory as a reader, so that a save is the same copy as a conversion."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from tensorkeep.dtypes import Array
from tensorkeep.executor import Task
from tensorkeep.formats.index import Index
from tensorkeep.formats.reader import Reader, ReadItem, scatter
from tensorkeep.regions import Region

#: The arrays that make up a tensor, each with the region that it holds.
Parts = Sequence[tuple[Region, Array]]


class MemoryReader(Reader):
    """Lends the arrays to the writer without a copy, unless a region spans several parts."""

    def __init__(self, index: Index, parts: Mapping[str, Parts]) -> None:
        super().__init__("memory", "<memory>", index)
        self._parts = parts

    def nbytes(self, key: str) -> int:
        arrays = (array for _, array in self._parts[key])
        return sum(a.nbytes + (sum(map(len, a.flat)) if a.dtype == object else 0) for a in arrays)

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        for item in items:
            for region, array in self._parts[item.key]:
                yield Task.of(partial(scatter, array, region, [item]))

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        return [self._lend(key, Region.whole(self.tensors[key].shape)) for key in keys]

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        return (self._lend(key, region) for region in regions)

    def _lend(self, key: str, wanted: Region) -> Array:
        for region, array in self._parts[key]:
            if region == wanted:
                return array
            if region.intersect(wanted) == wanted:
                return wanted.view(array, region)
        return self.read(key, wanted)
