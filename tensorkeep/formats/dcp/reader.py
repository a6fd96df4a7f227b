"""Read a DCP folder as the nested state dict that was saved.

Values that are not tensors belong to the tree, so opening reads them. A chunk is opened when read.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tensorkeep import regions
from tensorkeep.dtypes import Array
from tensorkeep.errors import CheckpointError, InvalidArgumentError, UnsupportedFormatError
from tensorkeep.executor import Task
from tensorkeep.formats import Index, Origin, Reader, ReadItem, Storage
from tensorkeep.formats.dcp.chunks import ChunkCache
from tensorkeep.formats.dcp.files import DataFiles, blaming_instead
from tensorkeep.formats.dcp.metadata import DcpChunk, DcpTensor, read_metadata
from tensorkeep.formats.reader import stream_parts
from tensorkeep.formats.singlefile.sources import PinnedFile, parsing
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import quoted
from tensorkeep.tree import Path, Ref, Skeleton, flatten, key_of, unflatten

#: An empty dict in a list is not saved, and None takes its place.
_MAX_GAPS = 1 << 16


def open_folder(format: str, storage: Storage, path: str, metadata_path: str) -> Reader:
    """Read the metadata and the plain values of the checkpoint in the folder `path`."""
    file = PinnedFile.open(storage, metadata_path)
    metadata = read_metadata(file)
    files = DataFiles.open(file, metadata.items)
    chunked: dict[str, DcpTensor] = {}
    inside: dict[str, tuple[Reader, str]] = {}
    leaves: dict[Path, Any] = {}
    keys: dict[Path, list[str]] = {}
    tensors: dict[str, TensorInfo] = {}
    notices, checksummed = list(files.notices), True
    for steps, entry in metadata.entries.items():
        key = key_of(steps)
        if isinstance(entry, DcpTensor):
            leaves[steps] = Ref(key)
            if entry.bits_of:  # As in a torch file, these bits must not pass for the values.
                key, kind = f"{key}/bits", f"<{entry.bits_of} tensor, not loaded>"
                leaves[steps] = {"__class__": kind, "bits": Ref(key)}
            chunked[key], tensors[key], keys[steps] = entry, entry.info, [key]
            continue
        with blaming_instead(key):
            value = files.open_item(entry)
        (skeleton,) = value.index.tree
        refs: dict[str, Any] = {
            own: Ref(key if skeleton == {"tensor": own} else f"{key}/{own}")
            for own in value.tensors
        }
        for own, ref in refs.items():
            inside[ref.key], tensors[ref.key] = (value, own), value.tensors[own]
        leaves[steps], keys[steps] = unflatten(skeleton, refs), [ref.key for ref in refs.values()]
        notices += (f"In {key!r} of {notice}" for notice in value.notices)
        checksummed &= value.checksummed
    order = tuple(key for steps in metadata.order for key in keys[steps])
    origin = Origin(format=format, framework="torch", order=order)
    index = Index(tensors, (_skeleton(file.path, leaves),), None, origin)
    cache = ChunkCache(files)
    cache.checksummed = checksummed
    save_id = metadata.save_id or int(storage.modified(file.path) * 1e6)
    reader = _DcpReader(format, path, index, chunked, inside, cache, save_id)
    reader.notices, reader.stored_paths = notices, [file.path, *files.paths]
    return reader


def _skeleton(path: str, leaves: Mapping[Path, Any]) -> Skeleton:
    with parsing(path, lambda error: f"its paths make no tree ({error})"):
        root = _nested(list(leaves.items()), 0, [_MAX_GAPS])
    try:
        return flatten(root, where=path)[0]
    except InvalidArgumentError as error:
        raise UnsupportedFormatError(
            f"{quoted(error.keys)} cannot be given a key of its own. Load it with torch, and save "
            "it again with other names."
        ).at(path, error.keys) from error


def _nested(leaves: Sequence[tuple[Path, Any]], depth: int, gaps_left: list[int]) -> Any:
    """Build the node at `depth` on the paths of all `leaves`. An integer is a list's index."""
    groups: dict[Any, list[tuple[Path, Any]]] = {}
    for path, leaf in leaves:
        if len(path) > depth:
            groups.setdefault(path[depth], []).append((path, leaf))
        elif len(leaves) == 1:
            return leaf
        else:
            raise ValueError(f"{key_of(path)!r} is both a value and a container")
    children = {step: _nested(group, depth + 1, gaps_left) for step, group in groups.items()}
    if set(map(type, children)) != {int}:
        return children
    gaps_left[0] -= max(children) + 1 - len(children)
    if gaps_left[0] < 0:
        raise ValueError("a list has an impossible index")
    return [children.get(place) for place in range(max(children) + 1)]


class _DcpReader(Reader):
    def __init__(
        self,
        format: str,
        path: str,
        index: Index,
        chunked: Mapping[str, DcpTensor],
        inside: Mapping[str, tuple[Reader, str]],
        cache: ChunkCache,
        save_id: object,
    ) -> None:
        super().__init__(format, path, index)
        self._chunked = chunked
        #: For a tensor within a plain value, that value's reader and the tensor's key there.
        self._inside = inside
        self._cache = cache
        self._save_id = save_id
        self._bounds: dict[str, tuple[Array, Array]] = {}
        self._strided: dict[str, bool] = {}

    @property
    def checksummed(self) -> bool:  # type: ignore[override]
        return self._cache.checksummed

    def save_id(self) -> object:
        return self._save_id

    def check_size(self, key: str, region: Region) -> None:
        if key in self._inside:
            value, own = self._inside[key]
            with blaming_instead(key):
                value.check_size(own, region)

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        for item in items:
            if item.key in self._inside:
                yield _task(partial(self._fill_inside, item), item.out)
                continue
            tensor = self._chunked[item.key]
            for chunk in self._meeting(item.key, item.region):
                if part := item.region.intersect(Region(chunk.start, chunk.shape)):
                    out = part.view(item.out, item.region)
                    yield _task(partial(self._cache.read, item.key, tensor, chunk, part, out), out)

    def _fill_inside(self, item: ReadItem) -> None:
        value, own = self._inside[item.key]
        with blaming_instead(item.key):
            value.read(own, item.region, item.out)

    def _meeting(self, key: str, region: Region) -> Sequence[DcpChunk]:
        """Return the chunks that hold some of `region`."""
        chunks = self._chunked[key].chunks
        if not chunks or region.shape == self.tensors[key].shape:
            return chunks
        if key not in self._bounds:
            starts = np.array([chunk.start for chunk in chunks])
            self._bounds[key] = starts, starts + [chunk.shape for chunk in chunks]
        starts, stops = self._bounds[key]
        meets = ((starts < region.stop) & (stops > region.start)).all(axis=1)
        return [chunks[at] for at in np.flatnonzero(meets).tolist()]

    def is_sequential(self, key: str) -> bool:
        """Tell whether large chunks are out of C order, so that each slab would pass over one."""
        if key in self._inside:
            value, own = self._inside[key]
            return value.is_sequential(own)
        if key not in self._strided:
            tensor, found = self._chunked[key], False
            if tensor.chunks and tensor.chunks[0].item.length > regions.BLOCK_BYTES:
                with suppress(CheckpointError):  # It is raised if that chunk is read.
                    first = self._cache.open(key, tensor, tensor.chunks[0])
                    found = first.is_sequential(*first.tensors)
            self._strided[key] = found
        return self._strided[key]

    def held_bytes(self, key: str) -> int:
        return self.nbytes(key) if self.is_sequential(key) else 0

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        if len(regions) == 1 or not self.is_sequential(key):
            return super().stream(key, regions)

        def parts_in(region: Region) -> list[Region]:
            if key in self._inside:
                return [Region.whole(self.tensors[key].shape)]
            return [Region(chunk.start, chunk.shape) for chunk in self._meeting(key, region)]

        items = (self.item(key, region) for region in regions)
        return stream_parts(items, parts_in, partial(self.read, key))


def _task(fill: partial[None], out: Array) -> Task:
    return Task.of(fill, out.nbytes, min(out.nbytes, regions.BLOCK_BYTES))
