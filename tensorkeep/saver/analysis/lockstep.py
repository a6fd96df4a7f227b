"""Read the matching tensors of several checkpoints together, a block of each at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from tensorkeep import regions
from tensorkeep.dtypes import Array
from tensorkeep.executor import Task
from tensorkeep.formats import Index, Reader, ReadItem
from tensorkeep.formats.reader import scatter
from tensorkeep.regions import Region

#: For each key, the tensors of one shape that it is made from.
Inputs = Mapping[str, Sequence[tuple[Reader, str]]]


class LockstepReader(Reader):
    """Each block is `combine(key, blocks)` of that region of its inputs: by default, the first."""

    def __init__(
        self,
        format: str,
        path: str,
        index: Index,
        inputs: Inputs,
        combine: Callable[[str, list[Array]], Array] = lambda key, blocks: blocks[0],
    ) -> None:
        super().__init__(format, path, index)
        self._inputs = inputs
        self._combine = combine

    def is_sequential(self, key: str) -> bool:
        return any(reader.is_sequential(own) for reader, own in self._inputs[key])

    def nbytes(self, key: str) -> int:
        return max(reader.nbytes(own) for reader, own in self._inputs[key])

    def held_bytes(self, key: str) -> int:
        block = min(self.nbytes(key), regions.BLOCK_BYTES)
        return sum(block + reader.held_bytes(own) for reader, own in self._inputs[key])

    def check_size(self, key: str, region: Region) -> None:
        for reader, own in self._inputs[key]:
            reader.check_size(own, region)

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        wanted: dict[Reader, dict[str, None]] = {}
        for key in keys:
            for reader, own in self._inputs[key]:
                wanted.setdefault(reader, {})[own] = None
        arrays = {
            reader: dict(zip(found, reader.borrow(list(found)), strict=True))
            for reader, found in wanted.items()
        }
        return [self._combine(k, [arrays[r][own] for r, own in self._inputs[k]]) for k in keys]

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        streams = [reader.stream(own, regions) for reader, own in self._inputs[key]]
        # A sequential reader may find damage only as its stream ends, so each is run to its end.
        for blocks in zip(*streams, strict=True):
            yield self._combine(key, list(blocks))

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        return (Task.of(partial(self._fill, item), item.out.nbytes) for item in items)

    def _fill(self, item: ReadItem) -> None:
        for values in self.stream(item.key, [item.region]):
            scatter(values, item.region, [item])
