"""List the contents of an HDF5 file, in the worker, refusing any that lie in another file."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import h5py
import numpy as np

from tensorkeep import dtypes
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import limits
from tensorkeep.formats.hdf5.chunk_index import ChunkIndexChecker
from tensorkeep.formats.hdf5.datasets import Dataset
from tensorkeep.formats.singlefile import seal
from tensorkeep.formats.singlefile.sources import ByteSource
from tensorkeep.tensors import shared_info
from tensorkeep.text import bullets
from tensorkeep.tree import MAX_DEPTH

#: About what a link takes in a file, and what a bytes object takes beyond its text.
_LINK_BYTES, _STRING_BYTES = 64, 24


class Scanner:
    """Collects the datasets, attributes and links of one HDF5 file.

    `progress` is called before each step, with the bytes that the step may have to work on.
    """

    def __init__(self, source: ByteSource, progress: Callable[[int], None]) -> None:
        self._source = source
        self._progress = progress
        self._datasets: dict[str, Dataset] = {}
        self._attributes: dict[str, dict[str, Any]] = {}
        self._seal: dict[str, str] = {}
        self._chunk_indexes = ChunkIndexChecker(progress)
        self._problems: dict[str, str] = {}
        self._keys_at: dict[object, list[str]] = defaultdict(list)
        self._group_at: dict[object, str] = {}
        #: From each further link to a group, to the path under which that group was walked.
        self._group_links: dict[str, str] = {}
        self._soft_links: list[str] = []

    def scan(self, file: Any) -> dict[str, Any]:
        """Walk the open h5py `file`, and return what it holds as JSON data. Call this once."""
        names = (seal.TEXT, seal.CHECKSUM)
        self._seal = {name: _text(file.attrs[name]) for name in names if name in file.attrs}
        start, end = _extent(self._source, file.userblock_size)
        self._visit(file["/"], "", 0)
        # Only now is it known that no soft link leads by way of an external one.
        for key in self._soft_links if not self._problems else ():
            self._progress(0)
            if (target := file.get(key)) is None:
                self._problems[key] = "it is a link to nothing"
            else:
                self._add(key, target, 0)
        if self._problems:
            lines = bullets(f"{key!r}: {problem}" for key, problem in self._problems.items())
            raise UnsupportedFormatError(
                f"these cannot be read:{lines}Use h5py to copy the arrays that you need into a "
                "file of their own."
            ).at(self._source.path, self._problems)
        self._chunk_indexes.finish()
        return {**self._to_json(), "start": start, "end": end}

    def _to_json(self) -> dict[str, Any]:
        self._progress(_LINK_BYTES * len(self._datasets))
        names = [field.name for field in fields(Dataset)]
        ties = [keys for keys in self._keys_at.values() if len(keys) > 1]
        datasets = self._datasets | {
            key: replace(self._datasets[first], is_alias=True)
            for first, *others in ties
            for key in others
        }
        return {
            "datasets": {k: {n: getattr(each, n) for n in names} for k, each in datasets.items()},
            "attributes": self._attributes,
            "ties": ties,
            "group_links": self._group_links,
            "seal": self._seal,
        }

    def _visit(self, group: Any, path: str, depth: int) -> None:
        if (first := self._group_at.setdefault(_address(group), path)) != path:
            self._group_links[path] = first
            return
        limits.check_limit(self._source.path, "levels of groups", depth, MAX_DEPTH)
        count = len(self._attributes) + len(self._datasets) + len(group)
        limits.check_limit(self._source.path, "groups and datasets", count, limits.MAX_TENSORS)
        self._attributes[path] = self._attributes_of(group, () if path else tuple(self._seal))
        for name in group:
            # Finding the next name can take a pass over all of them.
            self._progress(min(count * _LINK_BYTES, self._source.size))
            key = f"{path}/{name}" if path else name
            if not isinstance(name, str):
                self._problems[str(key)] = "its name is not UTF-8"
                continue
            kind = group.id.links.get_info(name.encode("utf-8", "surrogateescape")).type
            if kind == h5py.h5l.TYPE_SOFT:
                self._soft_links.append(key)
            elif kind != h5py.h5l.TYPE_HARD:
                self._problems[key] = "it is an external link to another file, which was not opened"
            else:
                self._add(key, group[name], depth + 1)

    def _add(self, key: str, node: Any, depth: int) -> None:
        if isinstance(node, h5py.Group):
            self._visit(node, key, depth)
        elif isinstance(node, h5py.Dataset):
            keys = self._keys_at[_address(node)]
            if keys and keys[0] in self._datasets:
                self._datasets[key] = self._datasets[keys[0]]
                if keys[0] in self._attributes:
                    self._attributes[key] = self._attributes[keys[0]]
            else:
                self._add_dataset(key, node)
            keys.append(key)

    def _add_dataset(self, key: str, node: Any) -> None:
        properties = node.id.get_create_plist()
        layout = properties.get_layout()
        if layout == h5py.h5d.VIRTUAL or properties.get_external_count():
            self._problems[key] = "it lies in another file, which was not opened"
            return
        dtype, shape = node.dtype, node.shape
        opaque = dtype.kind == "V" and not dtype.names and not dtype.subdtype
        # The seal has a checksum, and the heap in which the attribute may lie has none.
        in_seal = opaque and bool(self._seal)
        name = None if in_seal else _dtype_name(node, opaque)
        if (name is None and not in_seal) or shape is None:
            self._problems[key] = f"it is not an array of numbers or text (its type is {dtype})"
            return
        filters = [properties.get_filter(n)[0] for n in range(properties.get_nfilters())]
        if absent := [each for each in filters if not h5py.h5z.filter_avail(each)]:
            self._problems[key] = f"it needs HDF5 filter {absent[0]}; importing hdf5plugin may help"
            return
        if attributes := self._attributes_of(node, ("dtype",) if opaque else ()):
            self._attributes[key] = attributes
        size = shared_info("uint8", shape).size
        stored, offset = node.id.get_storage_size(), None
        is_text = name == dtypes.STRING
        if layout == h5py.h5d.CONTIGUOUS and not is_text and 0 < stored == size * dtype.itemsize:
            # HDF5 can describe numbers that are not laid out as NumPy's are.
            usual = node.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
            offset = node.id.get_offset() if usual or opaque else None
        self._datasets[key] = dataset = Dataset(
            dtype=name,
            shape=shape,
            chunks=properties.get_chunk() if layout == h5py.h5d.CHUNKED else (),
            element_bytes=dtype.itemsize + _STRING_BYTES * is_text,
            offset=offset,
            big_endian=dtype.byteorder == ">",
            stored_bytes=stored,
            # A checksum of variable-length strings covers only the references to them.
            checksummed=h5py.h5z.FILTER_FLETCHER32 in filters and not dtype.hasobject,
        )
        if not dataset.chunk_bytes:
            raise ValueError(f"{key!r} has elements or chunks of no size")
        if dataset.chunks:
            self._chunk_indexes.add(dataset, node, filters)
        elif not stored:
            dataset.absent_bytes = size * dataset.element_bytes

    def _attributes_of(self, node: Any, skip: tuple[str, ...]) -> dict[str, Any]:
        """Return the attributes that are text or numbers, in the form of `keras_layout`."""
        found: dict[str, Any] = {}
        for name in node.attrs:
            if name in skip or not isinstance(name, str):
                continue
            described = node.attrs.get_id(name)
            dtype, shape = described.dtype, described.shape
            string = h5py.check_string_dtype(dtype)
            if shape is None or not (string or dtype.kind in "biufc"):
                continue
            self._progress(min(math.prod(shape) * dtype.itemsize, self._source.size))
            values = np.asarray(node.attrs[name], dtype).ravel()
            if not string:
                found[name] = [dtype.str, shape, values.tobytes().hex()]
            elif dtype.kind == "S" and string.encoding == "utf-8":
                texts = [each.decode("utf-8", "surrogateescape") for each in values.tolist()]
                found[name] = ["text", shape, texts]
            else:
                kind = "bytes" if dtype.kind == "S" else "text"
                found[name] = [kind, shape, [_text(each) for each in values.tolist()]]
        return found


def _extent(source: ByteSource, superblock: int) -> tuple[int, int]:
    """Return where the HDF5 file begins and ends, given the offset of its superblock.

    A user block that the file declares is part of it. Bytes put in front later are not, and they
    leave the addresses as they were.
    """
    head = bytearray(min(128, source.size - superblock))
    source.read_into(superblock, memoryview(head))
    version = head[8]
    width, at = (head[13], 24 + 4 * version) if version < 2 else (head[9], 12)
    base, _, end = (int.from_bytes(head[at + n * width :][:width], "little") for n in range(3))
    return superblock - base, superblock - base + end


def _address(node: Any) -> object:
    return h5py.h5g.get_objinfo(node.id).objno


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _dtype_name(node: Any, opaque: bool) -> str | None:
    dtype = node.dtype
    if h5py.check_string_dtype(dtype):
        return dtypes.STRING
    if opaque:
        name = _text(node.attrs.get("dtype"))
        return name if dtypes.ITEM_SIZES.get(name) == dtype.itemsize else None
    return None if dtype.hasobject else dtypes.dtype_name(dtype)
