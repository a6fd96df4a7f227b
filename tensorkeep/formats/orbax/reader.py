"""Read the tensors and the tree of one Orbax folder.

Python numbers are stored as arrays of rank 0. They belong to the tree, so opening reads them.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from tensorkeep import dtypes, regions
from tensorkeep.dtypes import Array
from tensorkeep.errors import CheckpointError, InvalidArgumentError, UnsupportedFormatError
from tensorkeep.executor import Task
from tensorkeep.formats.index import Index
from tensorkeep.formats.limits import MAX_TENSORS, check_limit
from tensorkeep.formats.orbax import locate, structure
from tensorkeep.formats.orbax.arrays import Absent, OrbaxArray, new_context
from tensorkeep.formats.orbax.stores import Database, Files, read_small
from tensorkeep.formats.orbax.structure import StoredLeaf
from tensorkeep.formats.parts import stream_parts
from tensorkeep.formats.reader import Reader, ReadItem, damage, filling, scatter
from tensorkeep.formats.singlefile.sources import PinnedFile, blaming
from tensorkeep.formats.storage import Storage
from tensorkeep.origin import Origin
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import quoted
from tensorkeep.tree import flatten, flatten_values

_STRINGS_FILE = "_strings.json"


@contextmanager
def _parsing(path: str) -> Iterator[None]:
    try:
        yield
    except structure.MALFORMED as error:
        if isinstance(error, CheckpointError):
            raise
        raise damage(path, f"it is malformed ({type(error).__name__}: {error!s:.200})") from error


class _Folder:
    """The files that describe a tree, and the values that its leaves refer to."""

    def __init__(self, storage: Storage, path: str) -> None:
        self._storage = storage
        self._path = path
        self.fields: dict[str, Any] = {}
        self._absent = Absent()
        if self._has(locate.METADATA_FILE):
            self.file = self._pin(locate.METADATA_FILE)
            with _parsing(self.file.path):
                self.fields = json.loads(read_small(self.file))
                entries = self.fields["tree_metadata"]
                self.tree = structure.from_metadata(entries, cache(self._legacy), self.file.path)
        elif locate.has_aggregate(storage, path):
            self.file = self._pin(locate.AGGREGATE_FILE)
            self.tree = self._aggregate(self.file)
        else:
            problem = "this file is missing, and only it tells which tree the arrays belong to"
            raise damage(os.path.join(path, locate.METADATA_FILE), problem)

    def _has(self, name: str) -> bool:
        return self._storage.kind(os.path.join(self._path, name)) == "file"

    def _pin(self, name: str) -> PinnedFile:
        return PinnedFile(self._storage, os.path.join(self._path, name))

    def _legacy(self) -> Any:
        has = locate.has_aggregate(self._storage, self._path)
        return self._aggregate(self._pin(locate.AGGREGATE_FILE)) if has else None

    def _aggregate(self, file: PinnedFile) -> Any:
        with _parsing(file.path):
            return structure.from_aggregate(file.read(0, file.size), file.path)

    @cached_property
    def _store(self) -> Files:
        used = self.fields.get("use_ocdbt")
        if used is None:
            used = self._has(locate.MANIFEST_FILE)
        return (Database if used else Files)(self._storage, self._path)

    @cached_property
    def _context(self) -> Any:
        return new_context(self._path)

    @cached_property
    def _strings(self) -> Any:
        file = self._pin(_STRINGS_FILE)
        with _parsing(file.path):
            return json.loads(read_small(file))

    def value(self, leaf: StoredLeaf, key: str) -> object:
        """Return a leaf's text or number, or the array that is still to be read."""
        with blaming(key):
            if leaf.kind == "string":
                return self._string(leaf.name)
            every_chunk = bool(self.fields.get("store_array_data_equal_to_fill_value"))
            array = OrbaxArray(
                self._store, leaf.name, self._context, self._absent, every_chunk=every_chunk
            )
            if leaf.kind == "array":
                return array
            if array.info.shape:
                raise damage(self.file.path, f"a number is stored with shape {array.info.shape}")
            array.check(Region.whole(()))
            return array.read(Region.whole(())).item()

    def _string(self, name: str) -> str:
        node = self._strings
        with _parsing(os.path.join(self._path, _STRINGS_FILE)):
            for part in name.split("/"):  # The name is used as a JSON pointer.
                node = node[part.replace("~1", "/").replace("~0", "~")]
            if not isinstance(node, str):
                raise ValueError(f"{name!r} is not text")
        return node


class OrbaxReader(Reader):
    checksummed = False

    def __init__(self, format: str, storage: Storage, path: str) -> None:
        folder = _Folder(storage, path)
        self._pinned = folder.file
        self._arrays: dict[str, OrbaxArray] = {}
        tree = self._with_values(folder, folder.tree, ())
        try:
            skeleton, leaves = flatten(tree, where=path)
        except InvalidArgumentError as error:
            raise UnsupportedFormatError(
                f"{path}: {quoted(error.keys)} cannot be given a key or a type of its own. "
                "Restore it with Orbax, and save it again with other names or types.",
                path=path,
                keys=error.keys,
            ) from error
        check_limit(path, "tensors", len(leaves), MAX_TENSORS)
        #: The arrays that the msgpack file holds itself.
        self._held = {key: array for key, array in leaves.items() if key not in self._arrays}
        tensors = {
            key: self._arrays[key].info
            if key in self._arrays
            else TensorInfo(str(dtypes.dtype_name(array.dtype)), array.shape)
            for key, array in leaves.items()
        }
        custom = folder.fields.get("custom_metadata")
        custom = custom or locate.step_metadata(storage, path).get("custom_metadata")
        metadata = None
        if custom:
            custom = custom if isinstance(custom, dict) else {"custom_metadata": custom}
            metadata = flatten_values(custom, where=f"{path}: its custom_metadata")
        origin = Origin(format=format, framework="jax")
        super().__init__(format, path, Index(tensors, (skeleton,), metadata, origin))
        if step := locate.uncommitted_step(storage, path):
            self.notices = [
                f"{step!r}: Orbax never committed this step, so it may be incomplete. Wait for the "
                "save to finish, or take an earlier step."
            ]

    def _with_values(self, folder: _Folder, node: Any, steps: tuple[str, ...]) -> Any:
        """Replace each leaf by its value or, for an array, by one that only marks its place."""
        if type(node) is dict:
            return {k: self._with_values(folder, x, (*steps, str(k))) for k, x in node.items()}
        if type(node) in (list, tuple):
            items = (self._with_values(folder, x, (*steps, str(i))) for i, x in enumerate(node))
            return type(node)(items)
        if not isinstance(node, StoredLeaf):
            return node
        value = folder.value(node, key := "/".join(steps))
        if not isinstance(value, OrbaxArray):
            return value
        self._arrays[key] = value
        return np.empty(0)

    def is_sequential(self, key: str) -> bool:
        return self.held_bytes(key) > 0

    def held_bytes(self, key: str) -> int:
        nbytes = self._arrays[key].band_bytes if key in self._arrays else 0
        return nbytes if nbytes > regions.BLOCK_BYTES else 0

    def check_size(self, key: str, region: Region) -> None:
        if key in self._arrays:
            with blaming(key):
                self._arrays[key].check(region)

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        wanted: dict[tuple[str, Region], list[ReadItem]] = defaultdict(list)
        for item in items:
            array = self._arrays.get(item.key)
            for group in array.groups(item.region) if array else [item.region]:
                wanted[item.key, group].append(item)
        for (key, group), meeting in wanted.items():
            boxes = [box for item in meeting if (box := group.intersect(item.region))]
            if not boxes:
                continue
            # Items that share the group between them decode its chunks once.
            whole = sum(box.size for box in boxes) >= group.size
            for box in [group] if whole else dict.fromkeys(boxes):
                nbytes = box.size * meeting[0].out.itemsize
                memory = self._arrays[key].memory_bytes(box) if key in self._arrays else 0
                yield Task.of(partial(self._deliver, key, box, meeting), nbytes, memory)

    def _deliver(self, key: str, region: Region, items: Sequence[ReadItem]) -> None:
        if key in self._held:
            scatter(region.view(self._held[key]), region, items)
            return
        with filling(region, items) as out:
            self._decode(key, region, out)

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        if not self.is_sequential(key) or len(regions) == 1:
            return super().stream(key, regions)
        items = (self.item(key, region) for region in regions)
        return stream_parts(items, self._arrays[key].groups, partial(self._decode, key))

    def _decode(self, key: str, region: Region, out: Array | None = None) -> Array:
        # Another save may take the folder's place, and no checksum would tell its chunks from ours.
        with self._pinned.opened(), blaming(key):
            self._arrays[key].check(region)
            return self._arrays[key].read(region, out)
