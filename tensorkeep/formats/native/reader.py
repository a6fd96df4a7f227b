"""Read a native checkpoint: only the chunks concerned, each checked against the manifest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from tensorkeep import regions
from tensorkeep.allocation import new_array
from tensorkeep.dtypes import Array, byte_view, numpy_dtype
from tensorkeep.errors import CorruptCheckpointError
from tensorkeep.executor import Executor, Task
from tensorkeep.formats import Storage, packing
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.native import folders, manifest
from tensorkeep.formats.native.arrays import METADATA_FILE, ZarrArray
from tensorkeep.formats.native.chunks import BadChunkError, Chunks, check_file_size, chunk_path
from tensorkeep.formats.native.manifest import NativePiece, Packed
from tensorkeep.formats.reader import Reader, ReadItem, damage, describe_damage, filling, scatter
from tensorkeep.formats.storage import paths
from tensorkeep.lazy import np
from tensorkeep.regions import Region, Shape, is_prefix

_MAX_METADATA_BYTES = 64 << 20
_CROWD = 200


class NativeReader(Reader):
    def __init__(self, storage: Storage, path: str, stored: manifest.Manifest) -> None:
        self._manifest = stored
        super().__init__("native", path, self._manifest.index)
        self._storage = storage
        self._folder = storage.join(path, self._manifest.folder)

    @cached_property
    def _users(self) -> dict[str, list[str]]:
        """From each array's name to the keys that are stored in it."""
        users = defaultdict(list)
        for key, location in self._manifest.locations.items():
            if isinstance(location, Packed):
                users[location.array].append(key)
            else:
                for piece in location:
                    users[piece.array].append(key)
        return users

    @cached_property
    def stored_paths(self) -> Sequence[str]:  # type: ignore[override]
        found = [folders.manifest_path(self.path)]
        for name in self._manifest.arrays:
            chunks = self._chunks([self._whole(name)], None)
            found += (chunk_path(self._folder, array, cell) for array, cell, _ in chunks)
            found.append(paths.join(self._folder, name, METADATA_FILE))
        return found

    def save_id(self) -> object:
        return self._manifest.folder

    def _array(self, name: str) -> ZarrArray:
        return self._manifest.arrays[name].array

    def nbytes(self, key: str) -> int:
        location = self._manifest.locations[key]
        return location.nbytes if isinstance(location, Packed) else super().nbytes(key)

    def check_size(self, key: str, region: Region) -> None:
        if self.nbytes(key) <= 8 * regions.BLOCK_BYTES:
            return
        location = self._manifest.locations[key]
        if isinstance(location, Packed):
            chunks = self._chunks([self._whole(location.array)], None)
        else:
            chunks = self._chunks(location, region)
        self._storage.each(partial(self._check_chunk_size, key), chunks)

    def _check_chunk_size(self, key: str, chunk: tuple[ZarrArray, Shape, Region]) -> None:
        array, cell, _ = chunk
        with self._blaming(array, cell, [key]):
            check_file_size(array, self._storage.size(chunk_path(self._folder, array, cell)))

    def _whole(self, name: str) -> NativePiece:
        return NativePiece(name, Region.whole(self._array(name).shape))

    def _chunks(
        self, pieces: Iterable[NativePiece], within: Region | None
    ) -> Iterator[tuple[ZarrArray, Shape, Region]]:
        """Give the array, the cell and the tensor's region for each chunk that meets `within`."""
        for piece in pieces:
            array = self._array(piece.array)
            for chunk in piece.region.tiles(array.chunk_shape, within):
                yield array, array.cell(chunk, piece.region), chunk

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        by_pack: dict[str, list[tuple[Packed, ReadItem]]] = defaultdict(list)
        by_chunk: dict[tuple[ZarrArray, Shape, Region], list[ReadItem]] = defaultdict(list)
        for item in items:
            location = self._manifest.locations[item.key]
            if isinstance(location, Packed):
                by_pack[location.array].append((location, item))
            else:
                for chunk in self._chunks(location, item.region):
                    by_chunk[chunk].append(item)
        for (array, cell, region), wanted in by_chunk.items():
            fill = partial(self._fill, array, cell, region, wanted)
            yield Task.of(fill, region.size * array.itemsize, array.chunk_bytes)
        for name, members in by_pack.items():
            nbytes = sum(packed.nbytes for packed, _ in members)
            yield Task.of(partial(self._unpack, name, members), nbytes, self._array(name).shape[0])

    def scan_tasks(self, wanted: Sequence[tuple[str, Region]]) -> Iterable[Task]:
        by_pack: dict[str, list[tuple[str, Region]]] = defaultdict(list)
        by_chunk: dict[tuple[ZarrArray, Shape], list[str]] = defaultdict(list)
        for each in wanted:
            location = self._manifest.locations[each[0]]
            if isinstance(location, Packed):
                by_pack[location.array].append(each)
            else:
                for array, cell, _ in self._chunks(location, each[1]):
                    by_chunk[array, cell].append(each[0])
        for (array, cell), keys in by_chunk.items():
            held = 2 * array.chunk_bytes if array.compression or self._storage.remote else 0
            yield Task.of(partial(self._read_chunk, array, cell, None, keys), 0, held)
        for name, members in by_pack.items():
            yield Task.of(
                partial(self._scan_pack, name, members), 0, 2 * self._array(name).shape[0]
            )

    def _scan_pack(self, name: str, members: Sequence[tuple[str, Region]]) -> None:
        array, keys = self._array(name), {key for key, _ in members}
        if array.grid == (1,) and len(keys) == len(self._users[name]):
            with suppress(CorruptCheckpointError):
                self._read_chunk(array, (0,), None, ())
                return
        self.fill([self.item(*each) for each in members])  # This names the very tensors.

    def is_stored_once(self, key: str, other: str) -> bool:
        first, second = ((self.tensors[k], self._manifest.locations[k]) for k in (key, other))
        return first == second

    def load(self, executor: Executor) -> dict[str, Array]:
        """Return every tensor. Those of a crowded pack are views of it, as copying is slow."""
        found: dict[str, Array] = {}
        crowded = [name for name, keys in self._users.items() if len(keys) >= _CROWD]
        tasks = (Task.of(partial(self._view_pack, name, found)) for name in crowded)
        executor.run(tasks, waiting=self.threads)
        items = [self.item(key, lasting=True) for key in self.tensors if key not in found]
        found.update(zip((item.key for item in items), self.fill(items, executor), strict=True))
        is_in_order = list(found) == list(self.tensors)
        return found if is_in_order else {key: found[key] for key in self.tensors}

    def _view_pack(self, name: str, found: dict[str, Array]) -> None:
        """Leave strings, tied tensors and damage to the usual path."""
        array, tensors, locations = self._array(name), self.tensors, self._manifest.locations
        if array.grid != (1,):
            return
        with suppress(CorruptCheckpointError):
            data, end, view = np.asarray(self._read_pack(name)), 0, np.ndarray
            for key in self._users[name]:
                info, packed = tensors[key], locations[key]
                if info.nbytes and isinstance(packed, Packed) and packed.offset >= end:
                    found[key] = view(info.shape, numpy_dtype(info.dtype), data, packed.offset)
                    end = packed.offset + packed.nbytes

    def _fill(self, array: ZarrArray, cell: Shape, region: Region, items: list[ReadItem]) -> None:
        keys = list({item.key: None for item in items})
        if is_prefix(region.shape, array.chunk_shape):
            with filling(region, items) as block:
                self._read_chunk(array, cell, block, keys)
        else:
            padded = np.empty(array.chunk_shape, items[0].out.dtype)
            self._read_chunk(array, cell, padded, keys)
            scatter(Region.whole(region.shape).view(padded), region, items)

    def _read_chunk(
        self, array: ZarrArray, cell: Shape, out: Array | None, keys: Sequence[str]
    ) -> None:
        """Fill `out` from the start of a chunk or, with None, only check the chunk."""
        with self._blaming(array, cell, keys):
            chunks = Chunks(self._storage, self._folder, array)
            checksum = chunks.scan(cell) if out is None else chunks.read(cell, byte_view(out))
            if checksum != self._manifest.arrays[array.name].chunk_checksums[array.number(cell)]:
                raise BadChunkError("this chunk is not the one that was saved here")

    def _read_pack(self, name: str) -> memoryview:
        data = new_array(self._array(name).shape, np.dtype(np.uint8))
        for array, cell, region in self._chunks([self._whole(name)], None):
            self._read_chunk(array, cell, region.view(data), self._users[name])
        return data.data

    def _unpack(self, name: str, members: Sequence[tuple[Packed, ReadItem]]) -> None:
        """Read some of a pack's tensors. Damage to the others does not stand in their way."""
        array, tensors = self._array(name), self.tensors
        keys = list({item.key: None for _, item in members})
        if array.grid != (1,):
            start, data = 0, self._read_pack(name)
        elif len(keys) == len(self._users[name]):
            try:
                start, data = 0, self._read_pack(name)
            except CorruptCheckpointError:
                self._read_members(array, members, keys)  # This names the very tensors, if it can.
                raise
        else:
            start, data = self._read_members(array, members, keys)
        whole = np.asarray(data)  # A view of an array is made more quickly than one of a buffer.
        for packed, item in members:
            info, out = tensors[item.key], item.out
            if info.itemsize and out.shape == info.shape:  # What follows would take thrice as long.
                out[...] = np.ndarray(out.shape, out.dtype, whole, packed.offset - start)
                continue
            span = data[packed.offset - start : packed.offset - start + packed.nbytes]
            try:
                values = packing.from_span(span, info)
            except ValueError as error:
                raise damage(
                    chunk_path(self._folder, array, (0,)), str(error), [item.key]
                ) from error
            scatter(values, Region.whole(info.shape), [item])

    def _read_members(
        self, array: ZarrArray, members: Sequence[tuple[Packed, ReadItem]], keys: list[str]
    ) -> tuple[int, memoryview]:
        """Return the offset and the bytes of the span that holds `members`, each one checked."""
        start = min(packed.offset for packed, _ in members)
        stop = max(packed.offset + packed.nbytes for packed, _ in members)
        data = np.empty(stop - start, np.uint8).data
        with self._blaming(array, (0,), keys):
            Chunks(self._storage, self._folder, array).read_span((0,), start, data)
        wrong = [
            item.key
            for packed, item in members
            if crc32c(data[packed.offset - start :][: packed.nbytes]) != packed.checksum
        ]
        if wrong:
            problem = "the data fails its checksum, so it is damaged or from another save"
            raise self._damage(chunk_path(self._folder, array, (0,)), problem, wrong)
        return start, data

    def check_tasks(self) -> Iterable[Task]:
        locations = self._manifest.locations.values()
        for name in sorted({each.array for each in locations if isinstance(each, Packed)}):
            # A read of only some of a pack's tensors passes over its padding and trailer.
            yield Task.of(partial(self.borrow, self._users[name]), 0, self._array(name).shape[0])
        for name in self._manifest.arrays:
            yield Task.of(partial(self._check_metadata, name))

    def _check_metadata(self, name: str) -> None:
        path = paths.join(self._folder, name, METADATA_FILE)
        try:
            checksum = crc32c(self._storage.read(path, _MAX_METADATA_BYTES))
        except (FileNotFoundError, EOFError):
            checksum = None
        if checksum != self._manifest.arrays[name].metadata_checksum:
            state = "missing" if checksum is None else "damaged"
            problem = f"this file is {state}; tensorkeep can load without it, but zarr tools cannot"
            raise self._damage(path, problem, self._users.get(name, ()))

    @contextmanager
    def _blaming(self, array: ZarrArray, cell: Shape, keys: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except BadChunkError as error:
            raise self._damage(chunk_path(self._folder, array, cell), str(error), keys) from error

    def _damage(self, path: str, problem: str, keys: Sequence[str]) -> CorruptCheckpointError:
        if folders.folder_to_replace(self._storage, self.path) in (self._manifest.folder, None):
            return damage(path, problem, keys)
        problem = "the checkpoint was replaced after it was opened, and this file is gone"
        message = f"{describe_damage(path, problem, keys)} Open it again."
        return CorruptCheckpointError(message, path=path, keys=keys, problem=problem)
