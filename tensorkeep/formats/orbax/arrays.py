"""Read one zarr array of an Orbax checkpoint, version 2 or 3, through tensorstore.

Orbax stores every chunk, except that before it recorded `store_array_data_equal_to_fill_value` it
left out those of a zarr 3 array that held only the fill value. Its zarr 2 arrays have no fill
value.
"""

from __future__ import annotations

import json
import math
import operator
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkeep import dtypes, regions
from tensorkeep.dtypes import Array
from tensorkeep.errors import CheckpointWarning, UnsupportedFormatError
from tensorkeep.formats.limits import MAX_HEADER_BYTES, can_expand, check_limit, check_unstored
from tensorkeep.formats.orbax.stores import FileStore
from tensorkeep.formats.orbax.tensorstore import reason, tensorstore_for
from tensorkeep.formats.reader import damage
from tensorkeep.formats.singlefile.sources import parsing
from tensorkeep.regions import Region, Shape, cells_meeting, grid_shape, slab_shape
from tensorkeep.tensors import TensorInfo

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
#: Each absent chunk costs a request to the storage, and no stored byte bounds their number.
_MAX_ABSENT_CHUNKS = 1 << 14
#: The most chunks that are read together.
_GROUP_CHUNKS = 1 << 10


def new_context(folder: str) -> Any:
    """Return a tensorstore context, by which a checkpoint's arrays share a cache of nodes."""
    return tensorstore_for(folder).Context({"cache_pool#nodes": {"total_bytes_limit": 256 << 20}})


class AbsentChunkLimit:
    """Limits the total of absent chunks in a checkpoint, since no file's size bounds them."""

    def __init__(self) -> None:
        self._by_array: dict[str, tuple[int, int]] = {}
        self._chunks = self._bytes = 0
        self._lock = threading.Lock()

    def add(self, path: str, chunks: int, nbytes: int, stored_bytes: int) -> None:
        """Count a read of the array at `path`, and raise if the totals pass their limits."""
        with self._lock:
            before = self._by_array.get(path, (0, 0))
            now = self._by_array[path] = max(before, (chunks, nbytes))
            self._chunks += now[0] - before[0]
            self._bytes += now[1] - before[1]
        check_unstored(path, self._chunks, self._bytes, stored_bytes)


@dataclass(frozen=True, slots=True)
class ZarrMetadata:
    """An array's `.zarray` or `zarr.json`, checked by tensorstore."""

    #: What the keys of the array's files begin with.
    prefix: str
    path: str
    driver: str
    fields: Any
    info: TensorInfo
    chunk_shape: Shape

    @classmethod
    def read(cls, store: FileStore, name: str) -> ZarrMetadata:
        prefix = name if name.endswith("/") else f"{name}/"
        for file in _DRIVERS:
            if (size := store.size(key := prefix + file)) is not None:
                break
        else:
            raise damage(store.path(prefix), f"the array {name!r} is missing")
        driver, path = _DRIVERS[file], store.path(key)
        check_limit(path, "bytes of metadata", size, MAX_HEADER_BYTES)
        text = store.read(key)
        problem = f"the array {name!r} has metadata that cannot be read"
        with parsing(path, lambda e: f"{problem} ({reason(e)})", (ValueError, RecursionError)):
            fields = json.loads(text)
            # Read as a file, every field must be there. Given in a spec, each has a default.
            tensorstore = tensorstore_for(store.folder)
            memory = tensorstore.KvStore.open("memory://").result()
            memory[file] = text
            opened = tensorstore.open({"driver": driver}, kvstore=memory, read=True).result()
            dtype, shape = opened.dtype.name, tuple(opened.shape)
            chunk_shape = tuple(opened.chunk_layout.write_chunk.shape or ())
        if dtype not in dtypes.ITEM_SIZES:
            raise UnsupportedFormatError(
                f"the array {name!r} has the dtype {dtype}, which this release does not read. "
                "Restore it with Orbax, and save it again as numbers."
            ).at(path)
        return cls(prefix, path, driver, fields, TensorInfo(dtype, shape), chunk_shape)


class OrbaxArray:
    """Checks and decodes regions of one array. With `every_chunk`, an absent chunk is damage."""

    def __init__(
        self,
        store: FileStore,
        zarr: ZarrMetadata,
        context: Any,
        absent: AbsentChunkLimit,
        *,
        every_chunk: bool,
    ) -> None:
        self.info = zarr.info
        self._zarr = zarr
        self._name = zarr.prefix[:-1]
        self._absent = absent
        self._store = store
        self._context = context
        self._sizes: dict[str, int] = {}
        self._warned = False
        self._itemsize = dtypes.ITEM_SIZES[zarr.info.dtype]
        self._chunk_bytes = math.prod(zarr.chunk_shape) * self._itemsize
        self._may_omit = not every_chunk and zarr.fields.get("fill_value") is not None
        block = regions.BLOCK_BYTES
        weight = min(max(self._chunk_bytes, block // _GROUP_CHUNKS, 1), block)
        grid = tuple(max(count, 1) for count in grid_shape(zarr.info.shape, zarr.chunk_shape))
        self._group_shape = tuple(map(operator.mul, slab_shape(grid, weight), zarr.chunk_shape))

    @property
    def chunk_row_bytes(self) -> int:
        """The size of one row of chunks, which is held while the slabs in it are read."""
        rows = min(self._zarr.chunk_shape[:1], self.info.shape[:1])
        return math.prod((*rows, *self.info.shape[1:])) * self._itemsize

    def memory_bytes(self, region: Region) -> int:
        """Return the memory that reading `region` takes: its chunks, both stored and decoded."""
        return 2 * max(region.size * self._itemsize, self._chunk_bytes)

    def groups(self, region: Region) -> Iterator[Region]:
        """Give the boxes of whole chunks, of about a block each, that `region` meets."""
        return Region.whole(self.info.shape).tiles(self._group_shape, region)

    def check(self, region: Region) -> None:
        """Raise unless the chunks that `region` meets are there, and could be large enough."""
        stored = absent = 0
        for key in self._chunk_keys(region):
            if (size := self._size(key)) is not None:
                stored += size
            elif self._may_omit:
                absent += 1
                check_limit(self._zarr.path, "absent chunks", absent, _MAX_ABSENT_CHUNKS)
            else:
                raise damage(self._store.path(key), f"the chunk {key!r} is missing")
        nbytes = max(region.size * self._itemsize, self._chunk_bytes if region.size else 0)
        if not can_expand(max(stored, self._store.total_bytes if absent else 0), nbytes):
            raise damage(
                self._zarr.path, f"{stored:,} stored bytes cannot hold the {nbytes:,} declared"
            )
        if absent:
            filled = min(absent * self._chunk_bytes, nbytes)
            self._absent.add(self._zarr.path, absent, filled, self._store.total_bytes)
        if absent and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self._store.folder!r}: absent chunks of {self._name!r} are read as "
                f"{self._zarr.fields['fill_value']!r}. The Orbax that wrote it left such chunks "
                "out, so one that was lost would look the same.",
                CheckpointWarning,
                stacklevel=2,
            )

    def read(self, region: Region, out: Array | None = None) -> Array:
        """Decode a region that has passed `check`, into `out` or a new array."""
        if out is None:
            out = np.empty(region.shape, self.info.numpy_dtype)
        tensorstore = tensorstore_for(self._store.folder)
        keys = [key for key in self._chunk_keys(region) if self._size(key) is not None]
        spec = {
            "driver": self._zarr.driver,
            "metadata": self._zarr.fields,
            "fill_missing_data_reads": self._may_omit,
        }
        options = {"open": True, "read": True, "assume_metadata": True}
        if (kvstore := self._store.spec(self._zarr.prefix)) is not None:
            spec["kvstore"], options["context"] = kvstore, self._context
        else:
            memory = options["kvstore"] = tensorstore.KvStore.open("memory://").result()
            for key in keys:
                memory[key.removeprefix(self._zarr.prefix)] = self._store.read(key)
        try:
            opened = tensorstore.open(spec, **options).result()
            box = tuple(map(slice, region.start, region.stop))
            tensorstore.array(out, copy=False, write=True).write(opened[box]).result()
        except ValueError as error:
            # If the storage is at fault rather than the bytes, this says so.
            for key in keys:
                self._store.read(key)
            path = self._store.path(keys[0]) if len(keys) == 1 else self._store.folder
            problem = f"a chunk of {self._name!r} cannot be decoded ({reason(error)})"
            raise damage(path, problem) from error
        return out

    def _size(self, key: str) -> int | None:
        if key not in self._sizes and (size := self._store.size(key)) is not None:
            self._sizes[key] = size
        return self._sizes.get(key)

    def _chunk_keys(self, region: Region) -> Iterator[str]:
        """Give the key in the store of each chunk that `region` meets, in C order."""
        if self._zarr.driver == "zarr":
            lead, separator = list[str](), self._zarr.fields.get("dimension_separator", ".")
        else:
            encoding = self._zarr.fields["chunk_key_encoding"]
            encoding = {"name": encoding} if isinstance(encoding, str) else encoding
            lead, separator = (["c"], "/") if encoding["name"] == "default" else ([], ".")
            separator = encoding.get("configuration", {}).get("separator", separator)
        if not region.size:
            return
        # Not `Region.tiles`, which holds every index of each axis in memory.
        axes = cells_meeting(region, self._zarr.chunk_shape)
        for number in range(math.prod(map(len, axes))):
            cell = []
            for axis in reversed(axes):
                number, index = divmod(number, len(axis))
                cell.append(str(axis[index]))
            yield self._zarr.prefix + (separator.join([*lead, *cell[::-1]]) or "0")
