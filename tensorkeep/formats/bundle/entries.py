"""Parse and build the entries of a bundle's index: dtypes, shapes and where values lie.

The empty key holds the header, where a field that TensorFlow ignores carries our metadata. A sliced
tensor has an entry that lists its slices, and each slice has an entry of its own under `slice_key`.
An invalid entry raises ValueError.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkeep import dtypes, protos
from tensorkeep.errors import LaterReleaseError, UnsupportedFormatError
from tensorkeep.formats import Index, Origin
from tensorkeep.formats.reader import damage, needs_upgrade
from tensorkeep.regions import Region, covers, find_overlap
from tensorkeep.tensors import TensorInfo

VERSION = 1

#: TensorFlow's DataType numbers. 20, a resource handle, is never saved.
DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    7: "string",
    8: "complex64",
    9: "int64",
    10: "bool",
    11: "qint8",
    12: "quint8",
    13: "qint32",
    14: "bfloat16",
    15: "qint16",
    16: "quint16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    21: "variant",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz",
    29: "int4",
    30: "uint4",
    31: "int2",
    32: "uint2",
    33: "float4_e2m1fn",
}
DTYPE_NUMBERS = {name: number for number, name in DTYPES.items()}


@dataclass(frozen=True, slots=True)
class BundlePiece:
    """A tensor, or a slice of one, stored in C order under one (masked) checksum."""

    region: Region
    shard: int
    offset: int
    nbytes: int
    checksum: int


@dataclass(frozen=True, slots=True)
class Entries:
    """A bundle's parsed index: the number of data files, the tensors, and each one's pieces."""

    shards: int
    index: Index
    pieces: dict[str, list[BundlePiece]]


def parse_entries(table: Iterable[tuple[bytes, bytes]], path: str, origin: Origin) -> Entries:
    """Parse and check the keys and values of a bundle's index table."""
    records = dict(table)
    if b"" not in records:
        raise ValueError("it has no header")
    header = _header(records.pop(b""), path)
    tensors, stored_pieces = dict[str, TensorInfo](), dict[str, list[BundlePiece]]()
    slice_keys = set()
    # Slices sort first, and are told from tensors by being listed: a name can begin with 0 too.
    for raw_key in reversed(records):
        if raw_key in slice_keys:
            continue
        key = protos.to_text(raw_key)
        try:
            entry = protos.parse("BundleEntry", records[raw_key])
            info = tensor_info(entry, key, path)
            stored = [(entry, Region.whole(info.shape))] if not entry.slices else []
            for extents in map(slice_extents, entry.slices):
                stored_key = slice_key(raw_key, extents)
                if stored_key not in records:
                    raise ValueError("a slice that it lists has no entry")
                slice_keys.add(stored_key)
                part = protos.parse("BundleEntry", records[stored_key])
                region = slice_region(extents, info)
                if part.dtype != entry.dtype or _shape(part) != region.shape:
                    raise ValueError(f"its slice {region} has another dtype or shape")
                stored.append((part, region))
            pieces = [_piece(part, region, info, header.num_shards) for part, region in stored]
            if len(pieces) > 1 and (both := find_overlap([piece.region for piece in pieces])):
                raise ValueError(f"its slices {both[0]} and {both[1]} overlap")
        except UnsupportedFormatError:
            raise
        except ValueError as error:
            raise ValueError(f"the entry of {key!r} is wrong: {error}") from error
        tensors[key], stored_pieces[key] = info, pieces
    index = Index(dict(reversed(tensors.items())), origin=origin)
    if header.tensorkeep_notes:
        try:
            index = index.with_notes(json.loads(header.tensorkeep_notes))
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError("the metadata in its header is malformed") from error
    return Entries(header.num_shards, index, stored_pieces)


def _header(data: bytes, path: str) -> Any:
    header = protos.parse("BundleHeader", data)
    if header.endianness:
        raise UnsupportedFormatError(
            "it was written on a big-endian machine, which this release does not read. Restore "
            "and save it with TensorFlow on a little-endian one."
        ).at(path)
    check_version(header.version, "bundle", path)
    if header.num_shards < 1:
        raise ValueError("its header counts no data files")
    return header


def check_version(version: Any, of: str, path: str) -> None:
    """Raise if TensorFlow's version record, of a bundle or a checkpoint, excludes this reader."""
    if version.min_consumer > VERSION or VERSION in version.bad_consumers:
        found = f"it has {of} version {version.producer}"
        raise needs_upgrade(path, f"{found}, and this release reads version {VERSION}")


def check_covered(path: str, key: str, saved: Sequence[Region], region: Region) -> None:
    """Raise unless the `saved` slices of a tensor hold all of `region`."""
    if not covers(saved, region):
        listed = ", ".join(map(str, saved[:8]))
        problem = f"only the slices {listed} were saved, which do not cover {region}"
        raise damage(path, problem, [key])


def _shape(entry: Any) -> tuple[int, ...]:
    if entry.shape.unknown_rank:
        raise ValueError("its rank is unknown")
    return tuple(dim.size for dim in entry.shape.dim)


def tensor_info(entry: Any, key: str, path: str) -> TensorInfo:
    """Return the dtype and shape in the entry of a bundle or a V1 file."""
    name = DTYPES.get(entry.dtype)
    if name is None:
        raise LaterReleaseError(
            f"{key!r} has TensorFlow dtype number {entry.dtype}, which this release does not "
            "know. Upgrade tensorkeep."
        ).at(path, [key])
    if name in dtypes.QUANTIZED:
        return TensorInfo(dtypes.QUANTIZED[name], _shape(entry), name)
    return TensorInfo(name, _shape(entry))


def _piece(entry: Any, region: Region, info: TensorInfo, shards: int) -> BundlePiece:
    if not 0 <= entry.shard_id < shards or entry.offset < 0:
        raise ValueError("it lies outside the data files")
    itemsize = info.itemsize
    # Each string takes at least the one byte of its length.
    if entry.size < region.size if itemsize is None else entry.size != region.size * itemsize:
        raise ValueError(f"{entry.size} bytes cannot be {info.dtype} of shape {region.shape}")
    return BundlePiece(region, entry.shard_id, entry.offset, entry.size, entry.crc32c)


def slice_extents(stored: Any) -> list[tuple[int, int]]:
    """Return (start, length) for each axis, with length -1 for the whole of it."""
    return [(e.start, e.length if e.HasField("length") else -1) for e in stored.extent]


def slice_region(extents: list[tuple[int, int]], info: TensorInfo) -> Region:
    """Return the region for `slice_extents`. Raises ValueError if it is outside the tensor."""
    if len(extents) == len(info.shape):
        sides = (full if n == -1 else n for (_, n), full in zip(extents, info.shape, strict=True))
        region = Region(tuple(start for start, _ in extents), tuple(sides))
        if region.fits(info.shape):
            return region
    raise ValueError(f"a slice lies outside its shape {info.shape}")


def slice_key(key: bytes, extents: list[tuple[int, int]]) -> bytes:
    """Return the table key of a slice: 0, the name, the rank and the extents in OrderedCode."""
    escapes = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}
    name = b"".join(escapes.get(byte, bytes([byte])) for byte in key)
    rank = bytes([1, len(extents)]) if extents else b"\x00"
    numbers = b"".join(_ordered_signed(number) for extent in extents for number in extent)
    return b"\x00" + name + b"\x00\x01" + rank + numbers


def _ordered_signed(number: int) -> bytes:
    """Encode in n bytes, big-endian two's complement, with the top n bits inverted."""
    length = (~number if number < 0 else number).bit_length() // 7 + 1
    marker = ((1 << length) - 1) << (7 * length)
    return ((number % (1 << 8 * length)) ^ marker).to_bytes(length, "big")


def records(entries: Entries) -> dict[bytes, bytes]:
    """Return the table's keys and values: the inverse of `parse_entries`."""
    header = protos.message_class("BundleHeader")(num_shards=entries.shards)
    header.version.producer = VERSION
    notes = entries.index.notes()
    header.tensorkeep_notes = json.dumps(notes, separators=(",", ":")).encode()
    table = {b"": header.SerializeToString()}
    for key, info in entries.index.tensors.items():
        raw_key, pieces = protos.from_text(key), entries.pieces[key]
        if len(pieces) == 1:
            table[raw_key] = _entry(info, info.shape, pieces[0]).SerializeToString()
            continue
        whole = _entry(info, info.shape, None)
        for piece in pieces:
            extents = list(zip(piece.region.start, piece.region.shape, strict=True))
            whole.slices.add(extent=[{"start": a, "length": n} for a, n in extents])
            part = _entry(info, piece.region.shape, piece)
            table[slice_key(raw_key, extents)] = part.SerializeToString()
        table[raw_key] = whole.SerializeToString()
    return table


def _entry(info: TensorInfo, shape: tuple[int, ...], piece: BundlePiece | None) -> Any:
    entry = protos.message_class("BundleEntry")(
        dtype=DTYPE_NUMBERS[info.tf_dtype or info.dtype],
        shape={"dim": [{"size": side} for side in shape]},
    )
    if piece is not None:
        entry.shard_id, entry.offset = piece.shard, piece.offset
        entry.size, entry.crc32c = piece.nbytes, piece.checksum
    return entry
