"""Parse DCP's .metadata, a pickle of these dataclasses, and check it against itself.

    Metadata.state_dict_metadata   {name: TensorStorageMetadata or BytesStorageMetadata}
            .planner_data          {name: its path in the nested state dict}, or None
            .storage_data          {MetadataIndex(name, chunk's offsets): _StorageInfo}

A name, which torch calls an FQN, is a path joined with dots. The classes are known by their fields,
since they have moved between modules.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorkeep.dtypes import ITEM_SIZES
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import limits
from tensorkeep.formats.pytorch.pickles import (
    MALFORMED,
    Budget,
    InertUnpickler,
    Name,
    Record,
    is_dict,
    resolved,
)
from tensorkeep.formats.pytorch.views import BITS, size, sizes
from tensorkeep.formats.reader import damage
from tensorkeep.formats.singlefile.sources import PinnedFile, as_file, parsing
from tensorkeep.regions import Region, Shape, find_overlap
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import MAX_DEPTH, Path, key_of

_RESAVE = "Load it with torch, and save it with the default options."
#: An opcode is one step and at least one byte. The rest is for what the pickle refers to twice.
_STEPS_A_BYTE = 4


class StoredItem(NamedTuple):
    """The place of one torch.save file within a data file."""

    file: str
    offset: int
    length: int


class DcpChunk(NamedTuple):
    start: Shape
    shape: Shape
    item: StoredItem


@dataclass(frozen=True, slots=True)
class DcpTensor:
    """A tensor whose `chunks` hold each element once. None of them is empty."""

    info: TensorInfo
    chunks: Sequence[DcpChunk]
    #: torch's name for the dtype, if `info` has only the integers that hold its bits.
    bits_of: str | None


@dataclass(frozen=True, slots=True)
class DcpMetadata:
    #: Each tensor, and the item of each other value, by its path.
    entries: Mapping[Path, DcpTensor | StoredItem]
    #: Every item, with the key of the tensor or value that it belongs to.
    items: Sequence[tuple[StoredItem, str]]
    #: The paths in the order of the state dict, if that is known.
    order: Sequence[Path]
    save_id: str | None


class _MetadataBudget(Budget):
    """Allows work in proportion to the pickle's size, with no ceiling but that on the size.

    Every rank adds a chunk to every tensor, so a large job goes far past a torch file's ceiling.
    """

    def spend(self, steps: int) -> None:
        self._spent += steps
        if self._spent > _STEPS_A_BYTE * self.pickle_bytes:
            raise self.exceeded(f"unfolds to more than {_STEPS_A_BYTE} parts for each byte")


def read_metadata(file: PinnedFile) -> DcpMetadata:
    """Read a .metadata file, running nothing in it."""
    limits.check_limit(file.path, "bytes of metadata", file.size, limits.MAX_HEADER_BYTES)
    parser = _MetadataParser(_MetadataBudget(file.path, file.size))
    with parsing(file.path, lambda e: f"it is cut short or damaged ({e!r:.200})", MALFORMED):
        unpickler = InertUnpickler(as_file(file), file.size, parser.budget)
        return parser.parse(_fields(unpickler.load(parser.call, parser.built)))


class _MetadataParser:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._path = budget.path
        self._shapes: dict[Shape, Shape] = {}

    def call(self, name: str, args: tuple[Any, ...]) -> Any:
        if name == "torch.Size":
            self.budget.spend(len(shape := sizes(*args)))
            return self._shapes.setdefault(shape, shape)
        return Record("dict") if name == "collections.OrderedDict" else Record(name, args)

    def built(self, record: Record) -> None:
        """Reduce the three kinds of record that every chunk has, so that their parts are freed."""
        kind = record.name.rpartition(".")[2]
        if kind not in ("ChunkStorageMetadata", "MetadataIndex", "_StorageInfo"):
            return
        fields = _fields(record)
        record.state.pairs.clear()
        if kind == "ChunkStorageMetadata":
            record.value = sizes(fields["offsets"]), sizes(fields["sizes"])
        elif kind == "MetadataIndex":
            start = fields.get("offset")
            record.value = _text(fields["fqn"]), None if start is None else sizes(start)
        elif transforms := fields.get("transform_descriptors"):
            raise UnsupportedFormatError(
                f"its data passed through the extension {_text(transforms[0])!r:.100}, which is "
                f"not supported. {_RESAVE}"
            ).at(self._path)
        else:
            place = size(fields["offset"]), size(fields["length"])
            record.value = StoredItem(_text(fields["relative_path"]), *place)

    def parse(self, fields: Mapping[str, Any]) -> DcpMetadata:
        described = _by_name(fields["state_dict_metadata"])
        limits.check_limit(self._path, "tensors and values", len(described), limits.MAX_TENSORS)
        planned = _by_name(fields["planner_data"]) if is_dict(fields["planner_data"]) else {}
        if described.keys() - planned.keys() and (others := planned.keys() - described.keys()):
            raise ValueError(f"it has a path for {min(others)!r}, and none for a value")
        paths = {name: self._steps(planned.get(name, (name,))) for name in described}
        keys = {name: key_of(path) for name, path in paths.items()}
        places: dict[tuple[str, Shape | None], StoredItem] = {}
        for index, item in _pairs(fields["storage_data"]):
            if not (_is(index, "MetadataIndex") and _is(item, "_StorageInfo")):
                raise UnsupportedFormatError(
                    "it was not written by FileSystemWriter, so where its values lie is not "
                    f"known. {_RESAVE}"
                ).at(self._path)
            places[index.value] = item.value
        entries: dict[Path, DcpTensor | StoredItem] = {}
        for name, entry in described.items():
            if _is(entry, "BytesStorageMetadata"):
                entries[paths[name]] = places[name, None]
            else:
                entries[paths[name]] = self._tensor(name, keys[name], _fields(entry), places)
        if len(entries) < len(described):
            raise ValueError("two of its values have one path")
        items = [(item, keys[name]) for (name, _), item in places.items()]
        order = [paths[name] for name in _order(described, planned, places) if name in paths]
        about = fields.get("storage_meta")
        save_id = _fields(about).get("save_id") if about else None
        return DcpMetadata(entries, items, order, save_id if type(save_id) is str else None)

    def _steps(self, path: Any) -> Path:
        if type(path) is not tuple or not 0 < len(path) < MAX_DEPTH:
            raise ValueError("a value has no path")
        steps = tuple(step if type(step) is str else size(step) for step in path)
        self.budget.spend(len(steps) + sum(len(str(step)) for step in steps) // 16)
        return steps

    def _tensor(
        self, name: str, key: str, fields: Mapping[str, Any], places: Mapping[Any, StoredItem]
    ) -> DcpTensor:
        properties = fields["properties"]
        # Its state is a tuple: the dtype, the layout and three flags.
        kind = properties.state[0] if isinstance(properties, Record) else None
        dtype = kind.text.removeprefix("torch.") if isinstance(kind, Name) else ""
        if dtype not in ITEM_SIZES and dtype not in BITS:
            raise UnsupportedFormatError(
                f"{key!r} has the dtype {dtype!r}, which is not supported. Load it with torch, "
                "and save it as a plain tensor."
            ).at(self._path, [key])
        info, chunks = TensorInfo(BITS.get(dtype, dtype), sizes(fields["size"])), []
        for start, shape in map(resolved, fields["chunks"]):
            self.budget.spend(1)
            if 0 in sizes(shape):  # A rank that got none of the rows. Its offsets vary by release.
                continue
            if (item := places.get((name, sizes(start)))) is None:
                raise damage(self._path, f"it has no place for the chunk at {start}", [key])
            nbytes = math.prod(shape) * (info.itemsize or 0)
            if item.length == nbytes:  # A torch.save file is always longer than its tensor.
                raise UnsupportedFormatError(
                    "it was saved with serialization_format=SAFETENSORS, whose metadata does not "
                    "say where the tensors lie. Save it with the default format."
                ).at(self._path)
            if item.length < nbytes:
                why = f"{item.length:,} bytes cannot hold a {dtype} chunk of shape {shape}"
                raise damage(self._path, why, [key])
            chunks.append(DcpChunk(start, shape, item))
        if problem := _tiling_problem(info.shape, chunks):
            raise damage(self._path, problem, [key])
        return DcpTensor(info, chunks, dtype if dtype in BITS else None)


def _tiling_problem(shape: Shape, chunks: Sequence[DcpChunk]) -> str | None:
    """Say why `chunks` do not hold each element of a tensor exactly once, if they do not."""
    for start, sides, _ in chunks:
        stop = map(operator.add, start, sides)
        if not len(start) == len(sides) == len(shape) or any(map(operator.gt, stop, shape)):
            return f"a chunk of shape {sides} at {start} lies outside the shape {shape}"
    if not _is_grid(chunks, len(shape)) and (
        pair := find_overlap([Region(*c[:2]) for c in chunks])
    ):
        return f"the chunks {pair[0]} and {pair[1]} overlap"
    if lacking := math.prod(shape) - sum(math.prod(chunk.shape) for chunk in chunks):
        return f"its chunks leave out {lacking:,} elements of the shape {shape}"
    return None


def _is_grid(chunks: Sequence[DcpChunk], rank: int) -> bool:
    """Tell whether chunks are different cells of one grid, so that no pairs need comparing."""
    for axis in range(rank):
        cuts = sorted({(chunk.start[axis], chunk.shape[axis]) for chunk in chunks})
        if any(low + side > following for (low, side), (following, _) in itertools.pairwise(cuts)):
            return False
    return len({chunk.start for chunk in chunks}) == len(chunks)


def _order(
    described: Mapping[str, Any], planned: Mapping[str, Any], places: Mapping[Any, StoredItem]
) -> list[str]:
    """Return the names in the order of the state dict, or none if no rank is known to hold all.

    `described` is in the order of the ranks that wrote. `planned` has the last rank's state dict,
    and then whatever only earlier ranks had, such as the first stages of a pipeline.
    """
    prefixes = {item.file: re.match(r"__(\d{1,9})_", item.file) for item in places.values()}
    ranks = {file: int(found[1]) for file, found in prefixes.items() if found}
    if len(ranks) < len(prefixes):
        return []
    if not (last := max(ranks.values(), default=0)):
        return list(planned or described)
    its_own = {name for (name, _), item in places.items() if ranks[item.file] == last}
    rest = itertools.takewhile(lambda name: name not in its_own, reversed(list(planned)))
    is_whole = all(_is(described.get(name), "BytesStorageMetadata") for name in rest)
    return list(planned) if is_whole else []


def _is(node: Any, kind: str) -> bool:
    return isinstance(node, Record) and node.name.endswith(f".{kind}")


def _text(node: Any) -> str:
    if type(node) is not str:
        raise ValueError("a name is not text")
    return node


def _pairs(node: Any) -> list[tuple[Any, Any]]:
    if not is_dict(node):
        raise ValueError("a dict is missing")
    pairs: list[tuple[Any, Any]] = node.pairs
    return pairs


def _by_name(node: Any) -> dict[str, Any]:
    found = {_text(name): value for name, value in _pairs(node)}
    if len(found) < len(node.pairs):
        raise ValueError("a name occurs twice")
    return found


def _fields(node: Any) -> dict[str, Any]:
    """Return the attributes of a pickled dataclass."""
    state = node.state if isinstance(node, Record) else None
    if len(_pairs(state)) > 64:
        raise ValueError("an object has too many attributes")
    return _by_name(state)
