"""Read the tensors and the tree of one Orbax folder.

Python numbers are stored as arrays of rank 0. They belong to the tree, so opening reads them.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from tensorkeep import regions
from tensorkeep.dtypes import Array
from tensorkeep.executor import Task
from tensorkeep.formats import Index, Origin, Storage
from tensorkeep.formats.flax.reader import flatten_packed
from tensorkeep.formats.orbax import locate, structure
from tensorkeep.formats.orbax.arrays import AbsentChunkLimit, OrbaxArray, ZarrMetadata, new_context
from tensorkeep.formats.orbax.files import STRINGS_FILE
from tensorkeep.formats.orbax.stores import FileStore, OcdbtStore
from tensorkeep.formats.orbax.structure import KeyPath, StoredLeaf
from tensorkeep.formats.reader import Reader, ReadItem, damage, filling, stream_parts
from tensorkeep.formats.singlefile.sources import PinnedFile, blaming, parsing
from tensorkeep.formats.singlefile.spans import Span, SpanReader
from tensorkeep.formats.storage import paths
from tensorkeep.regions import Region
from tensorkeep.tree import flatten_values


def _parsing(path: str) -> AbstractContextManager[None]:
    return parsing(
        path, lambda e: f"it is malformed ({type(e).__name__}: {e!s:.200})", structure.MALFORMED
    )


def open_folder(format: str, storage: Storage, path: str) -> Reader:
    """Read the tree in the folder `path`, with its numbers, its text and its arrays' metadata."""
    file, fields, tree = _read_tree(storage, path)
    loader = _LeafLoader(storage, path, file, fields)
    skeleton, keys, inline = flatten_packed(path, loader.load(tree, ()))
    tensors = {key: (inline.get(key) or loader.arrays[key]).info for key in keys}
    custom = fields.get("custom_metadata")
    custom = custom or locate.step_metadata(storage, path).get("custom_metadata")
    metadata = None
    if custom:
        custom = custom if isinstance(custom, dict) else {"custom_metadata": custom}
        metadata = flatten_values(custom, where=f"{path}: its custom_metadata")
    index = Index(tensors, (skeleton,), metadata, Origin(format=format, framework="jax"))
    spans = {key: array.span for key, array in inline.items()}
    reader = _OrbaxReader(format, path, index, file, loader.arrays, spans)
    if step := locate.uncommitted_step(storage, path):
        reader.notices = [
            f"{step!r}: Orbax never committed this step, so it may be incomplete. Wait for the "
            "save to finish, or take an earlier step."
        ]
    return reader


def _read_tree(storage: Storage, folder: str) -> tuple[PinnedFile, dict[str, Any], Any]:
    """Return the file that describes the tree, the fields of _METADATA if any, and the tree."""

    @cache
    def aggregate() -> tuple[PinnedFile | None, Any]:
        if not locate.has_aggregate(storage, folder):
            return None, None
        file = PinnedFile.open(storage, storage.join(folder, locate.AGGREGATE_FILE))
        return file, structure.from_aggregate(file)

    path = storage.join(folder, locate.METADATA_FILE)
    if locate.has_file(storage, folder, locate.METADATA_FILE):
        file = PinnedFile.open(storage, path)
        with _parsing(path):
            fields = json.loads(file.read_small())
            tree = structure.from_metadata(fields["tree_metadata"], lambda: aggregate()[1], path)
        return file, fields, tree
    older, tree = aggregate()
    if older is None:
        problem = "this file is missing, and only it tells which tree the arrays belong to"
        raise damage(path, problem)
    return older, {}, tree


class _LeafLoader:
    """Reads what the leaves of a tree refer to, and collects its arrays by key."""

    def __init__(
        self, storage: Storage, path: str, tree_file: PinnedFile, fields: dict[str, Any]
    ) -> None:
        self.arrays: dict[str, OrbaxArray] = {}
        self._storage = storage
        self._path = path
        self._tree_file = tree_file
        self._fields = fields
        self._absent = AbsentChunkLimit()

    @cached_property
    def _store(self) -> FileStore:
        used = self._fields.get("use_ocdbt")
        if used is None:
            used = locate.has_file(self._storage, self._path, locate.MANIFEST_FILE)
        return (OcdbtStore.open if used else FileStore)(self._storage, self._path)

    @cached_property
    def _context(self) -> Any:
        return new_context(self._path)

    @cached_property
    def _strings(self) -> Any:
        file = PinnedFile.open(self._storage, paths.join(self._path, STRINGS_FILE))
        with _parsing(file.path):
            return json.loads(file.read_small())

    def load(self, node: Any, steps: KeyPath) -> Any:
        """Replace each stored leaf by its text or number or, for an array, by a placeholder."""
        if not isinstance(node, StoredLeaf):
            return structure.map_children(node, steps, self.load)
        with blaming(key := "/".join(steps)):
            if node.kind == "string":
                return self._string(node.name)
            store, context = self._store, self._context
            zarr = ZarrMetadata.read(store, node.name)
            every_chunk = bool(self._fields.get("store_array_data_equal_to_fill_value"))
            array = OrbaxArray(store, zarr, context, self._absent, every_chunk=every_chunk)
            if node.kind == "array":
                self.arrays[key] = array
                return np.empty(0)
            if shape := array.info.shape:
                raise damage(self._tree_file.path, f"a number is stored with shape {shape}")
            array.check(Region.whole(()))
            return array.read(Region.whole(())).item()

    def _string(self, name: str) -> str:
        node = self._strings
        with _parsing(paths.join(self._path, STRINGS_FILE)):
            for part in name.split("/"):  # The name is used as a JSON pointer.
                node = node[part.replace("~1", "/").replace("~0", "~")]
            if not isinstance(node, str):
                raise ValueError(f"{name!r} is not text")
        return node


class _OrbaxReader(SpanReader):
    """Reads zarr arrays, and as spans the arrays that the msgpack file holds itself."""

    checksummed = False

    def __init__(
        self,
        format: str,
        path: str,
        index: Index,
        tree_file: PinnedFile,
        arrays: Mapping[str, OrbaxArray],
        spans: Mapping[str, Span],
    ) -> None:
        super().__init__(format, path, index, spans)
        self._tree_file = tree_file
        self._arrays = arrays

    def is_sequential(self, key: str) -> bool:
        return self.held_bytes(key) > 0

    def held_bytes(self, key: str) -> int:
        nbytes = self._arrays[key].chunk_row_bytes if key in self._arrays else 0
        return nbytes if nbytes > regions.BLOCK_BYTES else 0

    def check_size(self, key: str, region: Region) -> None:
        if key in self._arrays:
            with blaming(key):
                self._arrays[key].check(region)

    def other_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        wanted: dict[tuple[str, Region], list[ReadItem]] = defaultdict(list)
        for item in items:
            for group in self._arrays[item.key].groups(item.region):
                wanted[item.key, group].append(item)
        for (key, group), meeting in wanted.items():
            boxes = [box for item in meeting if (box := group.intersect(item.region))]
            if not boxes:
                continue
            # Items that share the group between them decode its chunks once.
            whole = sum(box.size for box in boxes) >= group.size
            for box in [group] if whole else dict.fromkeys(boxes):
                nbytes = box.size * meeting[0].out.itemsize
                memory = self._arrays[key].memory_bytes(box)
                yield Task.of(partial(self._fill, key, box, meeting), nbytes, memory)

    def _fill(self, key: str, region: Region, items: Sequence[ReadItem]) -> None:
        with filling(region, items) as out:
            self._decode(key, region, out)

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        if not self.is_sequential(key) or len(regions) == 1:
            return super().stream(key, regions)
        items = (self.item(key, region) for region in regions)
        return stream_parts(items, self._arrays[key].groups, partial(self._decode, key))

    def _decode(self, key: str, region: Region, out: Array | None = None) -> Array:
        # Another save may take the folder's place, and no checksum would tell its chunks from ours.
        with self._tree_file.opened(), blaming(key):
            self._arrays[key].check(region)
            return self._arrays[key].read(region, out)
