"""Read tensors from TensorFlow's V1 checkpoint files.

Each shard is a table. Under the empty key it lists its tensors and its slices of them, and each
slice is a record under `slice_key`. A block of records has one checksum and is read whole. Opening
reads each shard's first block, where up to one large slice can follow the list.

    record  2: slice        slice  1: name, 2: extents, 3: tensor

The tensor is a TensorProto with its values in the field for their type: floats packed as they are
in memory, integers and the bits of a float16 as packed varints. Damage raises ValueError.
"""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorkeep import dtypes, protos
from tensorkeep.dtypes import Array
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.executor import Task
from tensorkeep.formats import Index, Origin, Storage
from tensorkeep.formats.bundle import entries
from tensorkeep.formats.bundle.table import MAX_SNAPPY_RATIO, BlockHandle, list_blocks, read_block
from tensorkeep.formats.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_limit
from tensorkeep.formats.reader import Reader, ReadItem, damage, scatter, stream_parts
from tensorkeep.formats.singlefile.sources import PinnedFile, blaming, parsing
from tensorkeep.formats.wire.fields import payloads, varints
from tensorkeep.regions import Region, find_overlap
from tensorkeep.tensors import TensorInfo

FIXED = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_VARINTS = {
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), 7),
    "int64": 10,
    "bool": 11,
    "float16": 13,
    "bfloat16": 13,
    "uint32": 16,
    "uint64": 17,
}
#: The field of a TensorProto that holds each dtype.
FIELDS = {**FIXED, **_VARINTS, dtypes.STRING: 8}


@dataclass(frozen=True, slots=True)
class _Slice:
    key: str
    region: Region
    file: PinnedFile
    block: BlockHandle
    record_key: bytes


_parsing = partial(parsing, describe=lambda error: f"it is damaged: {error}")


def _read_header(file: PinnedFile) -> Iterator[tuple[str, TensorInfo, list[_Slice]]]:
    """Give the key, the dtype and shape, and the slices of each tensor that a shard lists."""
    with file.opened() as opened:
        blocks = list_blocks(opened)
        first = next(read_block(opened, blocks[0][1]), None) if blocks else None
    if first is None or first[0]:
        raise ValueError("it has no list of tensors")
    check_limit(file.path, "bytes of header", len(first[1]), MAX_HEADER_BYTES)
    header = protos.parse("V1Header", bytes(first[1]))
    if not header.HasField("meta"):
        raise ValueError("it has no list of tensors")
    entries.check_version(header.meta.version, "checkpoint", file.path)
    check_limit(file.path, "tensors", len(header.meta.tensors), MAX_TENSORS)
    last_keys = [key for key, _ in blocks]
    elements = Counter[BlockHandle]()
    for entry in header.meta.tensors:
        key = protos.to_text(entry.name)
        info, slices = entries.tensor_info(entry, key, file.path), []
        if info.dtype not in FIELDS:
            raise UnsupportedFormatError(
                f"{key!r} is {info.dtype}, which TensorFlow never wrote to a V1 file. Save it "
                "again as a bundle with the program that wrote it."
            ).at(file.path, [key])
        for extents in map(entries.slice_extents, entry.slices):
            region = entries.slice_region(extents, info)
            record_key = entries.slice_key(entry.name, extents)
            if (number := bisect.bisect_left(last_keys, record_key)) == len(blocks):
                raise ValueError(f"the slice {region} of {key!r} has no record")
            block = blocks[number][1]
            elements[block] += region.size  # Each takes at least a byte before compression.
            if elements[block] > block.size * MAX_SNAPPY_RATIO:
                raise ValueError(f"{block.size:,} bytes cannot hold the slice {region} of {key!r}")
            slices.append(_Slice(key, region, file, block, record_key))
        yield key, info, slices


def open_shards(format: str, storage: Storage, path: str, files: Sequence[str]) -> Reader:
    """Read and join the lists of tensors in `files`, the shards of the checkpoint at `path`."""
    tensors: dict[str, TensorInfo] = {}
    slices: dict[str, list[_Slice]] = defaultdict(list)
    for file in [PinnedFile.open(storage, each) for each in files]:
        with _parsing(file.path):
            for key, info, found in _read_header(file):
                if tensors.setdefault(key, info) != info:
                    problem = "it is from another save: the shards differ in a dtype or shape"
                    raise damage(file.path, problem, [key])
                slices[key] += found
    for key, found in slices.items():
        if both := find_overlap([each.region for each in found]):
            raise damage(path, f"the slices {both[0]} and {both[1]} overlap", [key])
    origin = Origin(format=format, framework="tensorflow")
    reader = _V1Reader(format, path, Index(dict(sorted(tensors.items())), origin=origin), slices)
    reader.stored_paths = files
    return reader


class _V1Reader(Reader):
    def __init__(
        self, format: str, path: str, index: Index, slices: Mapping[str, list[_Slice]]
    ) -> None:
        super().__init__(format, path, index)
        self._slices = slices

    def is_sequential(self, key: str) -> bool:
        return True

    def nbytes(self, key: str) -> int:
        nbytes = self.tensors[key].nbytes
        # The block of a slice of strings is the only measure of it that the index has.
        return sum(each.block.size for each in self._slices[key]) if nbytes is None else nbytes

    def held_bytes(self, key: str) -> int:
        return self.nbytes(key)

    def check_size(self, key: str, region: Region) -> None:
        entries.check_covered(self.path, key, [each.region for each in self._slices[key]], region)

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        by_block: dict[tuple[PinnedFile, BlockHandle], dict[_Slice, list[ReadItem]]] = defaultdict(
            dict
        )
        for item in items:
            for each in self._slices[item.key]:
                if each.region.intersect(item.region):
                    by_block[each.file, each.block].setdefault(each, []).append(item)
        for (_, block), wanted in by_block.items():
            yield Task.of(partial(self._fill, wanted), block.size, 2 * block.size)

    def _fill(self, wanted: dict[_Slice, list[ReadItem]]) -> None:
        for each, found in zip(wanted, self._decode(list(wanted)), strict=True):
            scatter(found, each.region, wanted[each])

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        slices = {each.region: each for each in self._slices.get(key, ())}
        return stream_parts(
            (self.item(key, region) for region in regions),
            lambda region: filter(region.intersect, slices),
            lambda part: self._decode([slices[part]])[0],
        )

    def _decode(self, slices: Sequence[_Slice]) -> list[Array]:
        """Return the values of slices that share a block."""
        file, found = slices[0].file, []
        with blaming(*dict.fromkeys(each.key for each in slices)), _parsing(file.path):
            with file.opened() as opened:
                records = dict(read_block(opened, slices[0].block))
            for each in slices:
                if each.record_key not in records:
                    raise ValueError(f"the slice {each.region} of {each.key!r} has no record")
                dtype = self.tensors[each.key].dtype
                flat = decode(records[each.record_key], dtype, each.region.size)
                found.append(flat.reshape(each.region.shape))
        return found


def decode(record: memoryview, dtype: str, count: int) -> Array:
    """Return the `count` elements as a flat array, which may be a view of `record`."""
    runs = [
        run
        for saved in payloads(record, 2)
        for tensor in payloads(saved, 3)
        for run in payloads(tensor, FIELDS[dtype])
    ]
    if dtype == dtypes.STRING:
        values = np.array(list(map(bytes, runs)), object)
    else:
        data = np.frombuffer(runs[0] if len(runs) == 1 else b"".join(runs), np.uint8)
        values = data.view(dtype) if dtype in FIXED else varints(data, dtype)
    if len(values) != count:
        raise ValueError(f"a slice of {count:,} elements holds {len(values):,}")
    return values
