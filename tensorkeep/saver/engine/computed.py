"""Readers of tensors that are computed from other readers', and tables that describe them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tensorkeep import dtypes, regions, tree
from tensorkeep.dtypes import Array
from tensorkeep.errors import RuleError
from tensorkeep.executor import Steps, Task
from tensorkeep.formats import Index, Reader, ReadItem
from tensorkeep.formats.reader import damage, scatter
from tensorkeep.graph_mapping import ObjectGraph
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.table import Table
from tensorkeep.graph_mapping.values import (
    Computed,
    Stored,
    Value,
    evaluate,
    is_local,
    quantized_in,
    stored_in,
)
from tensorkeep.lazy import np
from tensorkeep.quantization import Quantization
from tensorkeep.regions import Region, Shape, are_slabs, bounds_of, flat_index
from tensorkeep.saver.engine.tiles import Tiles, gather, gathering_bytes, reshape
from tensorkeep.skeletons import edited, flat_dict, regrown
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import quoted


class ComputedReader(Reader):
    """Gives each key the `Value` that it has in `values`, over the tensors of `inputs`.

    A value streams if it is computed element by element or in tiles, or only moves elements. Any
    other holds its whole inputs while it is being read.
    """

    def __init__(
        self, index: Index, values: Mapping[str, Value], inputs: Mapping[str, Reader]
    ) -> None:
        first = next(iter(inputs.values()))
        super().__init__(first.format, first.path, index)
        self.values, self._inputs = values, inputs
        self.threads = max(each.threads for each in inputs.values())
        self.location = first.location

    def _reader_of(self, stored: Stored) -> Reader:
        reader: Reader = stored.reader or self._inputs[stored.side]
        return reader

    def _leaves(self, key: str) -> list[tuple[Reader, Stored]]:
        return [(self._reader_of(each), each) for each in stored_in(self.values[key])]

    def is_sequential(self, key: str) -> bool:
        is_any = any(reader.is_sequential(each.key) for reader, each in self._leaves(key))
        return is_any or not _is_elementwise(self.values[key])

    def held_bytes(self, key: str) -> int:
        return self._held_bytes(self.values[key])

    def _held_bytes(self, value: Value) -> int:
        if isinstance(value, Stored):
            return self._reader_of(value).held_bytes(value.key)
        own, inputs = value.info.nbytes or 0, list(map(self._held_bytes, value.inputs))
        if not _streams(value):
            return own + self._input_bytes(value)
        blocks = min(self._input_bytes(value), regions.BLOCK_BYTES)
        if value.placements or value.is_reshape:  # It takes its inputs one after another.
            return min(own, gathering_bytes()) + blocks + max(inputs)
        return blocks * (len(inputs) - 1) + sum(inputs)

    def nbytes(self, key: str) -> int:
        nbytes = self.tensors[key].nbytes
        return self._input_bytes(self.values[key]) if nbytes is None else nbytes

    def _input_bytes(self, value: Value) -> int:
        return sum(self._reader_of(each).nbytes(each.key) for each in stored_in(value))

    def can_read_twice(self, key: str) -> bool:
        # A template's values are the live ones, which a restore is about to change.
        return all(
            reader.location is self.location and reader.can_read_twice(each.key)
            for reader, each in self._leaves(key)
        )

    def is_stored_once(self, key: str, other: str) -> bool:
        first, second = self.values[key], self.values[other]
        if not (isinstance(first, Stored) and isinstance(second, Stored)):
            return False
        reader = self._reader_of(first)
        return reader is self._reader_of(second) and reader.is_stored_once(first.key, second.key)

    def check_size(self, key: str, region: Region) -> None:
        for reader, each in self._leaves(key):
            reader.check_size(each.key, Region.whole(reader.tensors[each.key].shape))

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        together = [key for key in keys if not self._takes_tiles(self.values[key])]
        found = dict(zip(together, self._evaluate([self.values[k] for k in together]), strict=True))
        return [found[key] if key in found else self.read(key) for key in keys]

    def _takes_tiles(self, value: Value) -> bool:
        """Tell whether to read a value's inputs whole would be much more than to read the value."""
        if not _moves_elements(value) or not _streams(value):
            return False
        return self._input_bytes(value) > min(regions.BLOCK_BYTES, 8 * (value.info.nbytes or 0))

    def _evaluate(self, values: Sequence[Value]) -> list[Array]:
        wanted: dict[Reader, dict[str, None]] = defaultdict(dict)
        for each in (leaf for value in values for leaf in stored_in(value)):
            wanted[self._reader_of(each)][each.key] = None
        arrays = {
            reader: dict(zip(found, reader.borrow(list(found)), strict=True))
            for reader, found in wanted.items()
        }
        return [evaluate(value, lambda x: arrays[self._reader_of(x)][x.key]) for value in values]

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        return self._stream(self.values[key], regions)

    def _stream(self, value: Value, regions: Sequence[Region]) -> Iterator[Array]:
        # A sequential reader may find damage only as its stream ends, so each is run to its end.
        if self._is_gathered(value, regions):
            tiles = self._tiles(value, bounds_of(regions))
            yield from gather(tiles, regions, value.info.numpy_dtype, self.path)
        elif isinstance(value, Stored):
            yield from self._reader_of(value).stream(value.key, regions)
        elif not _streams(value):
            (whole,) = self._evaluate([value])
            yield from (region.view(whole) for region in regions)
        elif tiling := value.tiling:
            others = self._evaluate(value.inputs[1:])
            parts = self._stream(value.inputs[0], list(map(tiling.needs, regions)))
            yield from (tiling.make(*each, *others) for each in zip(regions, parts, strict=True))
        else:
            streams = [self._stream(each, regions) for each in value.inputs]
            yield from (value.function(*blocks) for blocks in zip(*streams, strict=True))

    def _is_gathered(self, value: Value, regions: Sequence[Region]) -> bool:
        """Tell whether a value comes in another order than that of `regions`."""
        if isinstance(value, Computed):
            return bool(value.placements or value.is_reshape) and _streams(value)
        is_one_pass = len(regions) < 2 or are_slabs(regions, value.info.shape)
        is_sequential = self._reader_of(value).is_sequential(value.key)
        return bool(value.info.nbytes) and is_sequential and not is_one_pass

    def _tiles(self, value: Value, within: Region) -> Tiles:
        """Give a region of a value in the order that reads each of its inputs once."""
        if not within.size:
            return
        if isinstance(value, Stored):
            yield from self._reader_of(value).slabs(value.key, within)
        elif value.placements and _streams(value):
            needs = ((x.input, (x, part)) for x in value.placements() if (part := x.needs(within)))
            for number, found in grouped(needs).items():
                box = bounds_of([part for _, part in found])
                for tile, values in self._tiles(value.inputs[number], box):
                    meeting = ((each, tile.intersect(part)) for each, part in found)
                    yield from (x.place(at, at.view(values, tile)) for x, at in meeting if at)
        elif value.is_reshape and _streams(value):
            (inner,), shape = value.inputs, value.info.shape
            slabs = _slabs_of(inner.info, within, shape)
            ordered = zip(slabs, self._stream(inner, slabs), strict=True)
            yield from reshape(ordered, inner.info.shape, shape, within)
        elif value.elementwise and len(value.inputs) == 1:
            yield from ((at, value.function(x)) for at, x in self._tiles(value.inputs[0], within))
        else:
            slabs = within.slabs(value.info.itemsize)
            yield from zip(slabs, self._stream(value, slabs), strict=True)

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        unchanged = defaultdict(list)
        for item in items:
            if isinstance(value := self.values[item.key], Stored):
                unchanged[self._reader_of(value)].append(ReadItem(value.key, item.region, item.out))
            else:
                yield self._task(item.key, item.region, [item])
        for reader, found in unchanged.items():
            yield from reader.read_tasks(found)

    def scan_tasks(self, wanted: Sequence[tuple[str, Region]]) -> Iterable[Task]:
        unchanged = defaultdict(list)
        for key, region in wanted:
            if isinstance(value := self.values[key], Stored):
                unchanged[self._reader_of(value)].append((value.key, region))
            else:
                yield self._task(key, region, [])
        for reader, found in unchanged.items():
            yield from reader.scan_tasks(found)

    def _task(self, key: str, region: Region, items: Sequence[ReadItem]) -> Task:
        def steps() -> Steps:
            for tile, values in self._tiles(self.values[key], region):
                scatter(values, tile, items)
                yield values.nbytes

        nbytes = region.size * (self.tensors[key].itemsize or 0)
        return Task(steps(), nbytes, 2 * min(nbytes, regions.BLOCK_BYTES))


def _slabs_of(info: TensorInfo, within: Region, shape: Shape) -> list[Region]:
    """Return the slabs of a tensor that hold a region of it, once it is reshaped to `shape`."""
    first = flat_index(within.start, shape)
    last = flat_index([stop - 1 for stop in within.stop], shape)
    slabs = Region.whole(info.shape).slabs(info.itemsize)
    return [x for x in slabs if first - x.size < flat_index(x.start, info.shape) <= last]


def _is_elementwise(value: Value) -> bool:
    """Tell whether a region of `value` needs only the same region of each stored tensor."""
    return isinstance(value, Stored) or (
        value.elementwise and all(map(_is_elementwise, value.inputs))
    )


def _moves_elements(value: Value) -> bool:
    return isinstance(value, Computed) and (
        value.placements is not None or any(map(_moves_elements, value.inputs))
    )


def _streams(value: Value) -> bool:
    """Tell whether `value` can be computed a region at a time, if its inputs can be read so."""
    if isinstance(value, Stored) or value.elementwise or value.tiling:
        return True
    return bool((value.placements or value.is_reshape) and value.info.nbytes)


def read_graph(reader: Reader) -> ObjectGraph | None:
    """Return a checkpoint's object graph, or None if it has none."""
    if reader.tensors.get(GRAPH_KEY) != TensorInfo(dtypes.STRING, ()):
        return None
    data = reader.read(GRAPH_KEY).item()
    try:
        return ObjectGraph.from_bytes(data)
    except ValueError as error:
        raise damage(reader.path, f"the object graph is invalid: {error}", [GRAPH_KEY]) from error


def table_of(reader: Reader) -> Table:
    """Return a checkpoint's contents as a table that rules can edit."""
    index = reader.index
    return Table.of(index.tensors, read_graph(reader), index.other_leaves(), index.origin)


def reader_of(
    table: Table, readers: Mapping[str, Reader], *, keep_tree: bool = False
) -> ComputedReader:
    """Return a reader of what `table` has become. With `keep_tree`, new keys join the old tree."""
    side: str = "template" if "template" in readers else "source"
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
    skeleton = edited(layout.tree[0], values, others) if layout.tree and same_keys else ()
    if keep_tree and not skeleton and (layout.tree or layout.origin.framework == "torch"):
        leaves = {key: {"tensor": key} for key in values} | others
        skeleton = (regrown(next(iter(layout.tree), None), leaves),)
    if others and not skeleton:
        skeleton = (flat_dict(values, others),)
    origin = layout.origin
    if side == "source":
        firsts = ((key, stored_in(v)[0]) for key, v in values.items() if is_local(v))
        moves = {first.key if first.reader is None else key: key for key, first in firsts}
        origin = origin.rekeyed(moves)
        if any(moves.get(key) != key for key in layout.tensors) or len(moves) < len(values):
            origin = replace(origin, attributes={})  # They would describe keys that are gone.
    origin = replace(origin, quantized=_still_quantized(values, readers["source"].path))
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
    return ComputedReader(Index(tensors, skeleton, metadata, origin), values, readers)


def _still_quantized(values: Mapping[str, Value], path: str) -> dict[str, Quantization]:
    """Return the schemes of the tensors that stay quantized, which must stay as they are stored."""
    found = {key: value for key, value in values.items() if quantized_in(value)}
    if changed := [key for key, value in found.items() if not isinstance(value, Stored)]:
        raise RuleError(
            f"{quoted(changed)} would be made of quantized numbers that have lost their scales. "
            "Nothing was written. Dequantize first, with a cast rule."
        ).at(path, changed)
    moves: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in values.items() if found else ():
        if is_local(value):
            moves[stored_in(value)[0].side][stored_in(value)[0].key] = key
    return {
        key: value.quantized[0].rekeyed(moves[value.side])
        for key, value in found.items()
        if isinstance(value, Stored) and value.quantized
    }
