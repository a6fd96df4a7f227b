"""A reader of the tensors that a conversion's plan describes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from tensorkeep.dtypes import Array
from tensorkeep.executor import Task
from tensorkeep.formats import Index, Reader, ReadItem
from tensorkeep.formats.reader import scatter
from tensorkeep.graph_mapping.values import Side, Value, evaluate, is_local, stored_in
from tensorkeep.regions import Region


class DerivedReader(Reader):
    """Copies and casts stream. Any other change holds its whole inputs while it is being read."""

    def __init__(
        self, index: Index, values: Mapping[str, Value], readers: Mapping[Side, Reader]
    ) -> None:
        super().__init__(readers["source"].format, readers["source"].path, index)
        self._values = values
        self._readers = readers

    def is_sequential(self, key: str) -> bool:
        value = self._values[key]
        inputs = stored_in(value)
        return not is_local(value) or self._readers[inputs[0].side].is_sequential(inputs[0].key)

    def held_bytes(self, key: str) -> int:
        value = self._values[key]
        return 0 if is_local(value) else self.nbytes(key) + self._input_bytes(value)

    def nbytes(self, key: str) -> int:
        nbytes = self.tensors[key].nbytes
        return self._input_bytes(self._values[key]) if nbytes is None else nbytes

    def _input_bytes(self, value: Value) -> int:
        return sum(self._readers[each.side].nbytes(each.key) for each in stored_in(value))

    def check_size(self, key: str, region: Region) -> None:
        for each in stored_in(self._values[key]):
            self._readers[each.side].check_size(each.key, Region.whole(each.info.shape))

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        wanted: dict[Side, dict[str, None]] = defaultdict(dict)
        for key in keys:
            for each in stored_in(self._values[key]):
                wanted[each.side][each.key] = None
        arrays = {
            side: dict(zip(found, self._readers[side].borrow(list(found)), strict=True))
            for side, found in wanted.items()
        }
        return [evaluate(self._values[key], lambda s: arrays[s.side][s.key]) for key in keys]

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        value = self._values[key]
        if not is_local(value):
            (whole,) = self.borrow([key])
            yield from (region.view(whole) for region in regions)
            return
        (stored,) = stored_in(value)
        source = self._readers[stored.side]
        for block in source.stream(stored.key, regions):
            yield evaluate(value, lambda _: block)  # noqa: B023

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        return (Task.of(partial(self._fill, item), item.out.nbytes) for item in items)

    def _fill(self, item: ReadItem) -> None:
        for values in self.stream(item.key, [item.region]):
            scatter(values, item.region, [item])
