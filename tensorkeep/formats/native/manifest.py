"""Write and read the JSON manifest of a native checkpoint.

It begins with a fixed envelope, which every version keeps:

    {"format":"tensorkeep","crc32c":"XXXXXXXX",

The eight hexadecimal digits are the checksum of every byte after the envelope. A manifest that
passes it may still be hostile, so everything that could steer a read is checked here.
"""

from __future__ import annotations

import json
import math
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from tensorkeep.collector import without_collections
from tensorkeep.dtypes import ITEM_SIZES, VARIABLE_LENGTH
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.formats import Index, Storage
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.native import arrays
from tensorkeep.formats.native.arrays import ZarrArray
from tensorkeep.formats.native.codec import CODECS
from tensorkeep.formats.packing import LENGTH_BYTES
from tensorkeep.formats.reader import damage, needs_upgrade, unintelligible
from tensorkeep.regions import Region, covers, find_overlap
from tensorkeep.skeletons import check_skeleton
from tensorkeep.tensors import TensorInfo, shared_info

#: A checkpoint gets the lowest version that has its codec, so that earlier releases read it.
VERSIONS = (1, 2)
MAGIC = b'{"format":"tensorkeep","crc32c":"'
MAX_BYTES = 1 << 30
FOLDER_NAME = re.compile(r"data-[0-9a-f]{32}")
ARRAY_NAME = re.compile(r"[0-9]{1,20}(-[0-9]{1,20})?")

_ENVELOPE_BYTES = len(MAGIC) + len('XXXXXXXX",')
_AS_WRITTEN = re.compile(f'"version":([0-9]{{1,9}}),"folder":"({FOLDER_NAME.pattern})",'.encode())

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


@dataclass(frozen=True, slots=True)
class StoredArray:
    """A zarr array, with the checksums of its zarr.json and of its chunks in C order."""

    array: ZarrArray
    metadata_checksum: int
    chunk_checksums: tuple[int, ...]
    #: If it was saved to a URL: each chunk's SHA-256, and the size of those that were not copied.
    chunk_digests: tuple[str, ...] = ()
    uploaded_bytes: int | None = None


class Packed(msgspec.Struct, array_like=True, forbid_unknown_fields=True, frozen=True, gc=False):
    """A tensor stored as a span of a byte array."""

    array: str
    offset: _Count
    nbytes: _Count
    checksum: int


@dataclass(frozen=True, slots=True)
class NativePiece:
    """A region of a tensor stored as an array of its own."""

    array: str
    region: Region


Place = Packed | tuple[NativePiece, ...]


@dataclass(frozen=True, slots=True)
class Manifest:
    """A checkpoint's index, the name of its data folder, and where each tensor is stored."""

    folder: str
    index: Index
    arrays: Mapping[str, StoredArray]
    locations: Mapping[str, Place]


class _PieceJson(msgspec.Struct):
    array: str
    start: tuple[_Count, ...]


class _TensorJson(msgspec.Struct, omit_defaults=True, gc=False):
    key: str
    dtype: str
    shape: tuple[int, ...]
    tf_dtype: str | None = None
    packed: Packed | None = None
    pieces: tuple[_PieceJson, ...] = ()


class _ArrayJson(msgspec.Struct, omit_defaults=True):
    dtype: str
    shape: tuple[_Count, ...]
    chunk_shape: tuple[_Count, ...]
    compression: str | None
    metadata_crc32c: int
    chunk_crc32c: tuple[_Count, ...]
    chunk_sha256: tuple[str, ...] = ()
    uploaded_bytes: _Count | None = None


class _ManifestJson(msgspec.Struct, kw_only=True):
    version: int
    folder: str
    tensors: list[_TensorJson]
    arrays: dict[str, _ArrayJson]
    tree: Any = msgspec.UNSET
    metadata: Any
    origin: Any


def encode(manifest: Manifest, path: str) -> bytes:
    """Return the bytes of the manifest file. `path` is for errors."""
    index, places = manifest.index, manifest.locations
    codecs = filter(None, (each.array.compression for each in manifest.arrays.values()))
    document = _ManifestJson(
        version=max((CODECS[name].version for name in codecs), default=1),
        folder=manifest.folder,
        tensors=[_tensor_entry(key, info, places[key]) for key, info in index.tensors.items()],
        arrays={name: _array_entry(stored) for name, stored in sorted(manifest.arrays.items())},
        tree=index.tree[0] if index.tree else msgspec.UNSET,
        **index.notes(),
    )
    body = _to_json(document, path)[1:] + b"\n"
    if _ENVELOPE_BYTES + len(body) > MAX_BYTES:
        raise InvalidArgumentError(
            "the manifest would be over 1 GiB. Nothing was changed. Store long lists, text and "
            "bytes as arrays."
        ).at(path)
    return _envelope(body) + body


def _to_json(document: _ManifestJson, path: str) -> bytes:
    """Encode a document. msgspec has no lone surrogates, which Python's file names may hold."""
    with suppress(UnicodeEncodeError):
        return msgspec.json.encode(document, enc_hook=_as_builtin)
    plain = msgspec.to_builtins(document, enc_hook=_as_builtin)
    text = json.dumps(plain, separators=(",", ":"), ensure_ascii=False)
    if pair := re.search("[\ud800-\udbff][\udc00-\udfff]", text):
        raise InvalidArgumentError(
            f"some text holds the surrogate pair {pair[0]!r}, which JSON would turn into another "
            "character. Nothing was changed. Store that text as bytes."
        ).at(path)
    # What backslashreplace writes for a lone surrogate is also its JSON escape.
    return text.encode("utf-8", "backslashreplace")


def _as_builtin(value: Any) -> Any:
    """Return the text or the number in an instance of a subclass, such as `numpy.str_`."""
    if isinstance(value, str):
        return str.__str__(value)
    return float(value) if isinstance(value, float) else operator.index(value)


def _from_json(data: bytes, kind: Any) -> Any:
    """Decode a document. One that escapes a surrogate goes through `json`, as in `_to_json`."""
    if b"\\" in data and re.search(rb"\\u[dD]", data):
        return msgspec.convert(json.loads(data), kind)
    return msgspec.json.decode(data, type=kind)


def _envelope(body: bytes | memoryview) -> bytes:
    return b'%s%08x",' % (MAGIC, crc32c(body))


def _tensor_entry(key: str, info: TensorInfo, place: Place) -> _TensorJson:
    if isinstance(place, Packed):
        return _TensorJson(key, info.dtype, info.shape, info.tf_dtype, place)
    pieces = tuple(_PieceJson(each.array, each.region.start) for each in place)
    return _TensorJson(key, info.dtype, info.shape, info.tf_dtype, None, pieces)


def _array_entry(stored: StoredArray) -> _ArrayJson:
    array = stored.array
    return _ArrayJson(
        *(array.dtype, array.shape, array.chunk_shape, array.compression),
        *(stored.metadata_checksum, stored.chunk_checksums),
        *(stored.chunk_digests, stored.uploaded_bytes),
    )


def _checked_bytes(storage: Storage, path: str) -> bytes:
    try:
        if (storage.size(path) or 0) > MAX_BYTES:
            raise damage(path, "the manifest is over the limit of 1 GiB")
        data = storage.read(path, MAX_BYTES)
    except (FileNotFoundError, EOFError) as error:
        raise damage(path, "the manifest is missing or cut short") from error
    if data[:_ENVELOPE_BYTES] != _envelope(memoryview(data)[_ENVELOPE_BYTES:]):
        raise damage(path, "the manifest fails its checksum, so it is damaged or was edited")
    return data


def _folder_in(data: bytes, path: str) -> str:
    """Check the version, and return the name of the data folder."""
    version: Any
    if start := _AS_WRITTEN.match(data, _ENVELOPE_BYTES):  # Then the rest need not be parsed.
        version, folder = int(start[1]), start[2].decode()
    else:
        try:
            document = _from_json(data, Any)
        except (ValueError, RecursionError) as error:
            raise damage(path, "the manifest is not valid JSON") from error
        version, folder = document.get("version"), document.get("folder")
    if version not in VERSIONS:
        found = f"it has format version {version!r}"
        raise needs_upgrade(path, f"{found}, and this release reads up to {VERSIONS[-1]}")
    if not isinstance(folder, str) or not FOLDER_NAME.fullmatch(folder):
        raise damage(path, f"the manifest is invalid: {folder!r} is not a data folder")
    return folder


def folder_of(storage: Storage, path: str) -> str:
    """Return the name of the data folder in the manifest at `path`."""
    return _folder_in(_checked_bytes(storage, path), path)


@without_collections()
def read(storage: Storage, path: str) -> Manifest:
    """Read and check the manifest at `path`."""
    data, key = _checked_bytes(storage, path), None
    folder = _folder_in(data, path)
    try:
        document: _ManifestJson = _from_json(data, _ManifestJson)
        stored = {name: _array(name, entry) for name, entry in document.arrays.items()}
        tensors, locations = dict[str, TensorInfo](), dict[str, Place]()
        zarrs = (each.array for each in stored.values())
        packs = {a.name: a.shape[0] for a in zarrs if a.dtype == "uint8" and len(a.shape) == 1}
        for entry in document.tensors:
            key, packed = entry.key, entry.packed
            if key in tensors:
                raise ValueError("a key is repeated")
            info = tensors[key] = shared_info(entry.dtype, entry.shape, entry.tf_dtype)
            if packed is None:
                locations[key] = _pieces(entry.pieces, info, stored)
                continue
            locations[key], nbytes = packed, packed.nbytes
            if packed.offset + nbytes > packs.get(packed.array, -1):
                raise ValueError("a tensor lies outside its pack, or that is not an array of bytes")
            if nbytes != info.nbytes and (info.itemsize or nbytes < LENGTH_BYTES * info.size):
                raise ValueError("a tensor's size does not fit its shape")
        key = None
        tree = () if document.tree is msgspec.UNSET else (document.tree,)
        for skeleton in tree:
            check_skeleton(skeleton, tensors)
        notes = {"metadata": document.metadata, "origin": document.origin}
        index = Index(tensors, tree).with_notes(notes)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        problem = error if isinstance(error, ValueError) else repr(error)
        if feature := _unknown_feature(data):
            raise needs_upgrade(path, f"it uses {feature}, which this release lacks") from None
        keys = [] if key is None else [key]
        raise unintelligible(path, f"the manifest is invalid: {problem}", keys) from error
    return Manifest(folder, index, stored, locations)


def _unknown_feature(data: bytes) -> str | None:
    with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
        document = _from_json(data, Any)
        for entry in document["arrays"].values():
            if entry["compression"] not in arrays.COMPRESSIONS:
                return f"the compression {entry['compression']!r:.60}"
        for entry in document["tensors"]:
            if entry["dtype"] not in ITEM_SIZES and entry["dtype"] not in VARIABLE_LENGTH:
                return f"the dtype {entry['dtype']!r:.60}"
    return None


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _array(name: str, entry: _ArrayJson) -> StoredArray:
    _require(ARRAY_NAME.fullmatch(name), f"{name!r} is not the name of an array")
    shape, chunk_shape = entry.shape, entry.chunk_shape
    array = ZarrArray(name, entry.dtype, shape, chunk_shape, entry.compression)
    _require(array.compression in arrays.COMPRESSIONS, f"array {name} has unknown compression")
    _require(1 <= len(shape) == len(chunk_shape) <= arrays.MAX_RANK, f"array {name}: wrong rank")
    _require(array.chunk_bytes, f"array {name} has empty chunks")
    _require(array.chunk_bytes <= arrays.MAX_CHUNK_BYTES, f"array {name} has chunks over 256 MiB")
    checksums, digests = entry.chunk_crc32c, entry.chunk_sha256
    _require(len(checksums) == math.prod(array.grid), f"array {name} needs a checksum a chunk")
    _require(len(digests) in (0, len(checksums)), f"array {name} lacks some digests")
    return StoredArray(array, entry.metadata_crc32c, checksums, digests, entry.uploaded_bytes)


def _pieces(
    entries: tuple[_PieceJson, ...], info: TensorInfo, stored: Mapping[str, StoredArray]
) -> tuple[NativePiece, ...]:
    pieces = []
    for entry in entries:
        array = stored[entry.array].array
        region = Region(entry.start, array.shape)
        _require(array.dtype == arrays.zarr_dtype(info.dtype), "a piece has another dtype")
        _require(region.fits(info.shape), "a piece lies outside its tensor")
        pieces.append(NativePiece(array.name, region))
    regions = [piece.region for piece in pieces]
    tiled = not find_overlap(regions) and covers(regions, Region.whole(info.shape))
    _require(tiled, "a tensor's pieces do not make up its shape")
    return tuple(pieces)
