"""A reader of the tensors that a conversion's plan describes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensorkeep import dtypes, tree
from tensorkeep.dtypes import Array
from tensorkeep.executor import Task
from tensorkeep.formats import Index, Reader, ReadItem
from tensorkeep.formats.reader import scatter
from tensorkeep.graph_mapping.table import Table
from tensorkeep.graph_mapping.values import (
    Computed,
    InputName,
    Stored,
    Value,
    evaluate,
    is_local,
    stored_in,
)
from tensorkeep.regions import Region
from tensorkeep.saver.open import read_graph
from tensorkeep.tensors import GRAPH_KEY, TensorInfo


class DerivedReader(Reader):
    """Copies and casts stream. Any other change holds its whole inputs while it is being read."""

    def __init__(
        self, index: Index, values: Mapping[str, Value], readers: Mapping[InputName, Reader]
    ) -> None:
        super().__init__(readers["source"].format, readers["source"].path, index)
        self.values = values
        self._readers = readers
        self.threads, self.storage = readers["source"].threads, readers["source"].storage

    def is_sequential(self, key: str) -> bool:
        value = self.values[key]
        inputs = stored_in(value)
        return not is_local(value) or self._readers[inputs[0].side].is_sequential(inputs[0].key)

    def held_bytes(self, key: str) -> int:
        value = self.values[key]
        return 0 if is_local(value) else self.nbytes(key) + self._input_bytes(value)

    def nbytes(self, key: str) -> int:
        nbytes = self.tensors[key].nbytes
        return self._input_bytes(self.values[key]) if nbytes is None else nbytes

    def _input_bytes(self, value: Value) -> int:
        return sum(
            each.region.size * (each.info.itemsize or 0)
            if each.region and each.info.itemsize
            else self._readers[each.side].nbytes(each.key)
            for each in stored_in(value)
        )

    def check_size(self, key: str, region: Region) -> None:
        for each in stored_in(self.values[key]):
            self._readers[each.side].check_size(each.key, Region.whole(each.info.shape))

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        wanted: dict[InputName, dict[str, None]] = defaultdict(dict)
        for key in keys:
            for each in stored_in(self.values[key]):
                if each.region is None:
                    wanted[each.side][each.key] = None
        arrays = {
            side: dict(zip(found, self._readers[side].borrow(list(found)), strict=True))
            for side, found in wanted.items()
        }

        def read(stored: Stored) -> Array:
            if stored.region is None:
                return arrays[stored.side][stored.key]
            return self._readers[stored.side].read(stored.key, stored.region)

        return [evaluate(self.values[key], read) for key in keys]

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        value = self.values[key]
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


def table_of(reader: Reader) -> Table:
    index = reader.index
    return Table(index.tensors, read_graph(reader), index.other_leaves(), index.origin.transient)


def reader_of(table: Table, readers: Mapping[InputName, Reader]) -> DerivedReader:
    """Return a reader of what `table` has become."""
    side: InputName = "template" if "template" in readers else "source"
    layout = readers[side].index
    values: dict[str, Value] = {}
    if table.root is not None:
        info = TensorInfo(dtypes.STRING, ())
        values[GRAPH_KEY] = Stored(info, GRAPH_KEY, side)
        if table.rewired:
            graph = np.array(table.rewire().to_bytes(), object)
            values[GRAPH_KEY] = Computed(info, (), lambda: graph, "a new object graph")
    values |= {item.key: item.value for item in table.items if item.value is not None}
    others = {item.key: item.leaf for item in table.items if item.value is None}

    # A tree keeps its form while its keys stay. Otherwise its leaves go into one flat dict.
    same_keys = (
        values.keys() <= layout.tensors.keys() and others.keys() <= layout.other_leaves().keys()
    )
    same_keys &= all(v.info.itemsize or v.info == layout.tensors.get(k) for k, v in values.items())
    skeleton = tree.edited(layout.tree[0], values, others) if layout.tree and same_keys else ()
    if others and not skeleton:
        skeleton = (tree.flat_dict(values, others),)
    origin = layout.origin
    if side == "source":
        moves = {stored_in(v)[0].key: key for key, v in values.items() if is_local(v)}
        origin = origin.rekeyed(moves)
        if any(moves.get(key) != key for key in layout.tensors) or len(moves) < len(values):
            origin = replace(origin, attributes={})  # They would describe keys that are gone.
    # A tie must hold of the values that are written, since a format may store them once.
    ties = (tie for tie in origin.ties if len({str(values.get(key)) for key in tie}) == 1)
    origin = replace(origin, ties=tuple(ties))
    tensors = {key: value.info for key, value in values.items()}
    source = readers["source"].index
    metadata = source.metadata
    if source.origin.format == "safetensors" and origin.framework not in (
        None,
        source.origin.framework,
    ):
        # There the entry "format" names the framework whose layout the weights no longer have.
        entries = {k: v for k, v in (tree.unflatten(metadata, {}) or {}).items() if k != "format"}
        metadata = tree.flatten_values(entries, where="") if entries else None
    return DerivedReader(Index(tensors, skeleton, metadata, origin), values, readers)
