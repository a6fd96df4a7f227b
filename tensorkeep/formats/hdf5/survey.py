"""Walk an HDF5 file once, and refuse whatever would lead outside it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from tensorkeep import dtypes
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import limits, seal
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import bullets
from tensorkeep.tree import MAX_DEPTH

_OUTSIDE = "it lies in another file, which was not opened"


@dataclass(frozen=True, slots=True)
class Dataset:
    info: TensorInfo
    #: Where the elements lie, if they are stored as they are and in one run.
    offset: int | None
    big_endian: bool
    stored_bytes: int
    #: What HDF5 decodes at once: a chunk, or nothing if there are no chunks.
    chunk_bytes: int
    element_bytes: int
    checksummed: bool


class Survey:
    def __init__(self, file: Any, path: str) -> None:
        self.datasets: dict[str, Dataset] = {}
        self.attributes: dict[str, dict[str, Any]] = {}
        self.seal = {
            name: _text(file.attrs[name])
            for name in (seal.TEXT, seal.CHECKSUM)
            if name in file.attrs
        }
        self._path = path
        self._problems: dict[str, str] = {}
        self._keys_at: dict[Any, list[str]] = defaultdict(list)
        self._soft_links: list[str] = []
        self._visit(file["/"], "", 0)
        # Only now is it known that no soft link leads by way of an external one.
        for key in self._soft_links if not self._problems else ():
            if (target := file.get(key)) is None:
                self._problems[key] = "it is a link to nothing"
            elif isinstance(target, h5py.Dataset):
                self._add(key, target)
        if self._problems:
            lines = bullets(f"{key!r}: {problem}" for key, problem in self._problems.items())
            raise UnsupportedFormatError(
                f"{path}: these cannot be read:{lines}Use h5py to copy the arrays that you need "
                "into a file of their own.",
                path=path,
                keys=self._problems,
            )

    def ties(self) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(keys) for keys in self._keys_at.values() if len(keys) > 1)

    def _visit(self, group: Any, path: str, depth: int) -> None:
        if (place := _address(group)) in self._keys_at:
            return  # A second link to a group, perhaps from within it.
        self._keys_at[place] = []
        limits.check_limit(self._path, "levels of groups", depth, MAX_DEPTH)
        count = len(self.attributes) + len(self.datasets) + len(group)
        limits.check_limit(self._path, "groups and datasets", count, limits.MAX_TENSORS)
        self.attributes[path] = _attributes(group, skip=() if path else (seal.TEXT, seal.CHECKSUM))
        for name in group:
            key = f"{path}/{name}" if path else name
            if not isinstance(name, str):
                self._problems[str(key)] = "its name is not UTF-8"
                continue
            kind = group.id.links.get_info(name.encode("utf-8", "surrogateescape")).type
            if kind == h5py.h5l.TYPE_SOFT:
                self._soft_links.append(key)
            elif kind != h5py.h5l.TYPE_HARD:
                self._problems[key] = "it is an external link to another file, which was not opened"
            elif isinstance(child := group[name], h5py.Group):
                self._visit(child, key, depth + 1)
            elif isinstance(child, h5py.Dataset):
                self._add(key, child)

    def _add(self, key: str, dataset: Any) -> None:
        properties = dataset.id.get_create_plist()
        layout = properties.get_layout()
        if layout == h5py.h5d.VIRTUAL or properties.get_external_count():
            self._problems[key] = _OUTSIDE
            return
        attributes, dtype = _attributes(dataset), dataset.dtype
        name = _dtype_name(dataset)
        if name is None or dataset.shape is None:
            self._problems[key] = f"it is not an array of numbers or text (its type is {dtype})"
            return
        if dtype.kind == "V":
            del attributes["dtype"]
        if attributes:
            self.attributes[key] = attributes
        info = TensorInfo(name, dataset.shape)
        stored, offset = dataset.id.get_storage_size(), None
        if layout == h5py.h5d.CONTIGUOUS and stored and stored == info.nbytes:
            # HDF5 can describe numbers that are not laid out as NumPy's are.
            usual = dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
            offset = dataset.id.get_offset() if usual or dtype.kind == "V" else None
        chunks = properties.get_chunk() if layout == h5py.h5d.CHUNKED else (0,)
        filters = {properties.get_filter(n)[0] for n in range(properties.get_nfilters())}
        if absent := [each for each in filters if not h5py.h5z.filter_avail(each)]:
            self._problems[key] = f"it needs HDF5 filter {absent[0]}; importing hdf5plugin may help"
        self._keys_at[_address(dataset)].append(key)
        self.datasets[key] = Dataset(
            info,
            offset,
            dtype.byteorder == ">",
            stored,
            TensorInfo("uint8", chunks).size * dtype.itemsize,
            dtype.itemsize,
            h5py.h5z.FILTER_FLETCHER32 in filters,
        )


def _address(node: Any) -> object:
    return h5py.h5g.get_objinfo(node.id).objno


def _text(value: Any) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _dtype_name(dataset: Any) -> str | None:
    dtype = dataset.dtype
    if h5py.check_string_dtype(dtype):
        return dtypes.STRING
    if dtype.kind == "V" and not dtype.names and not dtype.subdtype:
        name = str(_text(dataset.attrs.get("dtype")))
        return name if dtypes.ITEM_SIZES.get(name) == dtype.itemsize else None
    return None if dtype.hasobject else dtypes.dtype_name(dtype)


def _attributes(node: Any, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the attributes that are text or numbers, in the form that `layouts` describes."""
    found: dict[str, Any] = {}
    for name in node.attrs:
        if name in skip or not isinstance(name, str):
            continue
        described = node.attrs.get_id(name)
        dtype, shape = described.dtype, described.shape
        if shape is None or not (h5py.check_string_dtype(dtype) or dtype.kind in "biufc"):
            continue
        values = np.asarray(node.attrs[name], dtype).ravel()
        if dtype.kind == "O":
            found[name] = ["text", list(shape), [_text(each) for each in values.tolist()]]
        elif dtype.kind == "S":
            found[name] = ["bytes", list(shape), [_text(each) for each in values.tolist()]]
        else:
            found[name] = [dtype.str, list(shape), values.tobytes().hex()]
    return found
