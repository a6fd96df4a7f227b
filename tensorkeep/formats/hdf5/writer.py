"""Write HDF5: plain, or in the Keras layout that the source had.

h5py can swallow a failed write and crash the process later. So it writes only the structure, to
memory, with room left for each tensor; we copy that to the staged file and fill in the values.

Strings have a fixed length. Those of variable length lie in the global heap, which has no checksum,
and one flipped bit there can hang the HDF5 library.
"""

from __future__ import annotations

import io
from collections import defaultdict
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from tensorkeep import dtypes, keras_layout
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.formats import Index, Storage, WriteOptions
from tensorkeep.formats.hdf5.datasets import parent_groups
from tensorkeep.formats.singlefile.seal import Seal
from tensorkeep.formats.singlefile.writer import FileWriter, check_file
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import is_utf8
from tensorkeep.tree import MAX_DEPTH

_PAGE_BYTES = 4096
_MAX_RANK = 32
_FREE_PADDING_BYTES, _MAX_PADDING_RATIO = 16 << 20, 32
#: NumPy's limit.
_MAX_STRING_BYTES = (1 << 31) - 1


def check(storage: Storage, path: str, format: str, index: Index, options: WriteOptions) -> None:
    """Raise if `index` cannot be written to `path` in the HDF5 layout `format`."""
    found = keras_layout.layout_of(index.tensors, index.origin.attributes)
    if format not in (keras_layout.PLAIN, keras_layout.KERAS_ZIP, found):
        wanted = "model.weights.h5" if format == keras_layout.KERAS_3 else "model.h5"
        raise InvalidArgumentError(
            "Keras loads only a file that is laid out as its model is, and these keys are not in "
            f"the layout {format}. Nothing was written. Call save_weights({wanted!r}) on the "
            "untrained model and give that file as --like; or, for plain HDF5 or a template of "
            "Keras 2, end the path with just .h5."
        ).at(path)
    problems = {}
    groups = parent_groups(index.tensors)
    for key, info in index.tensors.items():
        parts = key.split("/")
        if {"", "."} & set(parts) or "\0" in key or not is_utf8(key) or len(parts) > MAX_DEPTH:
            problems[key] = "it cannot be an HDF5 path. Rename it."
        elif key in groups:
            problems[key] = (
                "it would be both a dataset and the group of other keys. Rename it, or strip the "
                "optimizer if those are its slots."
            )
        elif len(info.shape) > _MAX_RANK:
            problems[key] = f"HDF5 has no more than {_MAX_RANK} axes. Reshape it."
    check_file(storage, path, format, options, problems)


class _FileStructure(io.RawIOBase):
    """A sparse file in memory, which remembers the writes that have not been copied yet."""

    def __init__(self) -> None:
        self.pending: list[tuple[int, bytes]] = []
        self.size = 0
        self._pages: dict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE_BYTES))
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def _move(self, buffer: memoryview, *, writing: bool) -> int:
        done = 0
        while done < len(buffer):
            number, start = divmod(self._position + done, _PAGE_BYTES)
            page = memoryview(self._pages[number])[start : start + len(buffer) - done]
            if writing:
                page[:] = buffer[done : done + len(page)]
            else:
                buffer[done : done + len(page)] = page
            done += len(page)
        self._position += done
        return done

    def readinto(self, buffer: Any) -> int:
        return self._move(memoryview(buffer).cast("B"), writing=False)

    def write(self, data: Any) -> int:
        data = bytes(data)
        self.pending.append((self._position, data))
        self.size = max(self.size, self._position + len(data))
        return self._move(memoryview(data), writing=True)


class Hdf5Writer(FileWriter):
    """Writes each tensor as one contiguous dataset, and the seal as attributes of the root."""

    def __init__(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        self._structure = _FileStructure()
        self._file: Any = None
        self._start = 0
        super().__init__(storage, path, index, options)

    def _create_files(self) -> None:
        super()._create_files()
        self._place(0, ())
        self._start = self._begin_file()
        # The file format of HDF5 1.8 checksums its structure, and takes large attributes.
        self._file = h5py.File(self._structure, "w", libver=("v108", "v108"))
        for key, info in self.index.tensors.items():
            if info.itemsize is not None:
                self._places[key] = 0, self._start + self._reserve(key, info)
        self._file.flush()
        self._copy_structure()

    def _begin_file(self) -> int:
        """Write whatever precedes the HDF5 data in the staged file, and return where it ends."""
        return 0

    def _end_file(self, size: int) -> None:
        """Write whatever follows the `size` bytes of HDF5 data."""

    def _reserve(self, key: str, info: TensorInfo) -> int:
        """Create a dataset without values, and return the offset at which they belong."""
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        properties.set_obj_track_times(False)
        opaque = info.dtype not in dtypes.NUMPY
        stored = h5py.h5t.py_create(np.dtype(f"V{info.itemsize}" if opaque else info.dtype), True)
        space = h5py.h5s.create_simple(info.shape)
        dataset = h5py.Dataset(h5py.h5d.create(self._file.id, None, stored, space, properties))
        self._file[key] = dataset
        if info.dtype == "bfloat16" and keras_layout.is_in_vars(key):
            # Keras 3 knows it only as a string of variable length. We read the seal's instead.
            dataset.attrs["dtype"] = info.dtype
        elif opaque:
            dataset.attrs["dtype"] = _fixed_length([info.dtype.encode()]).reshape(())
        return int(dataset.id.get_offset() or 0)

    def _copy_structure(self) -> None:
        with self._stage.local.edit(self._stage.file(0)) as file:
            for offset, data in self._structure.pending:
                file.seek(self._start + offset)
                file.write(data)
        self._structure.pending.clear()

    def _commit(self) -> None:
        carried = {}
        for key, values in self._strings.items():
            elements = values.ravel().tolist()
            if self.index.tensors[key].dtype == dtypes.STRING and _can_pad(elements):
                self._file.create_dataset(key, data=_fixed_length(elements).reshape(values.shape))
            else:
                carried[key] = values
        self._add_attributes()
        index = replace(self.index, origin=replace(self.index.origin, attributes={}))
        for name, text in Seal(index, self._tiles, carried).entries().items():
            self._file.attrs[name] = np.bytes_(text.encode())
        self._file.close()
        self._copy_structure()
        local, staged = self._stage.local, self._stage.file(0)
        if (local.size(staged) or 0) < (end := self._start + self._structure.size):
            with local.edit(staged) as file:
                file.seek(end - 1)
                file.write(b"\0")
        self._end_file(self._structure.size)
        self._publish(0, self.path)
        self._finish()

    def _add_attributes(self) -> None:
        for path, found in self.index.origin.attributes.items():
            try:
                exists = not path or path in self._file
                node = self._file[path or "/"] if exists else self._file.create_group(path)
                for name, (kind, shape, values) in found.items():
                    node.attrs[name] = _attribute(kind, values).reshape(shape)
            except (ValueError, TypeError, LookupError, AttributeError, OSError) as error:
                raise InvalidArgumentError(
                    f"the source's attributes of {path!r} cannot be written ({error}). Nothing "
                    "was written. Convert from the original file."
                ).at(self.path) from error

    def _abort(self) -> None:
        try:
            if self._file is not None:
                self._file.close()
        finally:
            super()._abort()


def _can_pad(elements: list[bytes]) -> bool:
    """Tell whether padding with NULs to the longest would lose nothing, and waste little."""
    longest, total = max(map(len, elements), default=0), sum(map(len, elements))
    affordable = max(_FREE_PADDING_BYTES, _MAX_PADDING_RATIO * (total + len(elements)))
    fits = longest <= _MAX_STRING_BYTES and longest * len(elements) <= affordable
    return fits and not any(b"\0" in element for element in elements)


def _fixed_length(elements: list[bytes]) -> Any:
    return np.array(elements, h5py.string_dtype("utf-8", max([1, *map(len, elements)])))


def _attribute(kind: str, values: Any) -> Any:
    if kind == "text":
        return _fixed_length([value.encode("utf-8", "surrogateescape") for value in values])
    if kind == "bytes":
        return np.array([value.encode("latin-1") for value in values], "S")
    return np.frombuffer(bytes.fromhex(values), kind)
