"""Write a native checkpoint, with one commit point.

Data goes into a fresh folder and is synced. The manifest is then replaced in one rename, and only
after that is durable is the old data deleted. At every instant the path holds the whole old
checkpoint or the whole new one. Several processes can fill the folder, each with arrays of its own.

An origin only claims that keys are tied: a conversion may since have given them different values.
So the bytes decide, by a digest too long to collide.
"""

from __future__ import annotations

import hashlib
import math
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Literal

from tensorkeep.dtypes import ITEM_SIZES, stored_bytes
from tensorkeep.errors import CheckpointError, CheckpointWarning
from tensorkeep.formats import Index, Storage, packing
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.multiwriter import CoordinatorWriter, RankWriter, WritePlan, WriteResult
from tensorkeep.formats.native import arrays, folders, incremental, manifest
from tensorkeep.formats.native.arrays import ZarrArray
from tensorkeep.formats.native.chunks import Chunks, chunk_path
from tensorkeep.formats.native.incremental import BaseCheckpoint
from tensorkeep.formats.native.manifest import Manifest, NativePiece, Packed, Place, StoredArray
from tensorkeep.formats.reader import damage
from tensorkeep.formats.storage import paths
from tensorkeep.formats.storage.early_sync import EarlySync
from tensorkeep.formats.storage.staging import require_kept
from tensorkeep.formats.writer import Block, WriteOptions, Writer, already_exists
from tensorkeep.regions import Region, Shape, slab_shape

#: Tensors below this size are packed: a folder and two synced files would cost more than the data.
PACK_BELOW_BYTES = 256 << 10
_PACK_BYTES = 4 << 20
_ALIGNMENT = 64


class _NativeDataWriter(Writer):
    """Fills a data folder with arrays."""

    def _begin(
        self, storage: Storage, name: str, base: BaseCheckpoint | None, first: int = 0
    ) -> None:
        """Lay out the arrays, numbered from `first`. Each key takes up to two numbers."""
        index = self.index
        self._storage = storage
        self._name, self._base, self._syncs = name, base, EarlySync(storage)
        self._folder = storage.join(self.path, name)
        self._numbers = {key: number for number, key in enumerate(index.tensors, first)}
        self._locations: dict[str, Place] = {}
        self._arrays: dict[str, _GrowingArray] = {}
        self._ties = Ties(index, self.pieces)
        #: For a group of tied keys that are packed, the one that was stored for them.
        self._packed_for: dict[str, str] = {}
        #: Where each chunk goes, by the number of its tensor's arrays.
        self._chunks: dict[tuple[int, Region], tuple[_GrowingArray, Shape]] = {}
        for key in index.tensors:
            if key not in self._packed and self._ties.leaders.get(key, key) == key:
                self._lay_out(key, self._numbers[key])
        self._shared = dict(self._locations)

    @cached_property
    def _packed(self) -> set[str]:
        return {
            key
            for key, info in self.index.tensors.items()
            if not info.nbytes
            or not 1 <= len(info.shape) <= arrays.MAX_RANK
            or (info.nbytes < PACK_BELOW_BYTES and self._is_whole(key))
        }

    def _is_whole(self, key: str) -> bool:
        is_cut = key in self.options.pieces
        return not is_cut or self.pieces(key)[0].shape == self.index.tensors[key].shape

    def runs(self, key: str) -> Sequence[Sequence[Region]]:
        if key in self._packed:
            return [[Region.whole(self.index.tensors[key].shape)]]
        return super().runs(key)

    def regions(self, key: str) -> Sequence[Region]:
        if key in self._packed:
            return [Region.whole(self.index.tensors[key].shape)]
        return super().regions(key)

    def _lay_out(self, key: str, number: int) -> None:
        info = self.index.tensors[key]
        assert info.itemsize is not None
        pieces = []
        for count, region in enumerate(self.pieces(key)):
            name = f"{number}-{count}" if count else str(number)
            array = self._add_array(name, arrays.zarr_dtype(info.dtype), region.shape, key)
            for chunk in region.slabs(info.itemsize):
                self._chunks[number, chunk] = array, array.zarr.cell(chunk, region)
            pieces.append(NativePiece(name, region))
        self._locations[key] = tuple(pieces)

    def _add_array(self, name: str, dtype: str, shape: Shape, key: str | None) -> _GrowingArray:
        chunk_shape = slab_shape(shape, ITEM_SIZES[dtype])
        zarr = ZarrArray(name, dtype, shape, chunk_shape, self.options.compression)
        chunks = Chunks(self._storage, self._folder, zarr)
        self._arrays[name] = _GrowingArray(chunks, key, self._base, self._syncs)
        return self._arrays[name]

    def _write(self, blocks: Sequence[Block]) -> None:
        spans, leaders = [], self._ties.leaders
        for block in blocks:
            if (key := block.key) not in self._shared and key not in leaders:
                spans.append((key, packing.to_span(block.values)))
                continue
            leader = leaders.get(key, key)
            place = self._chunks.get((self._numbers[leader], block.region))
            data = stored_bytes(block.values) if place else packing.to_span(block.values)
            verdict = self._ties.compare(key, block.region, data)
            if verdict == "same":
                continue
            if place is None:
                spans.append((key, data))
                if verdict == "new":
                    self._packed_for[leader] = key
            else:
                array, cell = place if verdict == "new" else self._own_chunk(key, block.region)
                array.write(cell, data)
        while spans:
            spans = spans[self._write_pack(spans) :]

    def _own_chunk(self, key: str, region: Region) -> tuple[_GrowingArray, Shape]:
        """Return a place apart, for a tied key that turns out to have values of its own."""
        number = len(self._numbers) + self._numbers[key]
        with self._lock:
            if (number, region) not in self._chunks:
                self._lay_out(key, number)
            return self._chunks[number, region]

    def _settle_ties(self) -> None:
        """Point tied keys at what their group stored, or complete the arrays that they began."""
        for key, leader in self._ties.leaders.items():
            if key not in self._ties.differences:
                packed = self._packed_for.get(leader)
                shared = self._shared[leader] if packed is None else self._locations[packed]
                self._locations[key] = shared
            elif key not in self._packed:
                for region in set(self.regions(key)) - self._ties.differences[key]:
                    source, cell = self._chunks[self._numbers[leader], region]
                    data = memoryview(bytearray(region.size * source.zarr.itemsize))
                    source.read(cell, data)
                    self._own_chunk(key, region)[0].write(cell, data)

    def _write_pack(self, members: Sequence[tuple[str, memoryview]]) -> int:
        """Write as many of `members` as make a pack, and return their number."""
        name = str(self._numbers[members[0][0]])
        parts, places, end = list[bytes | memoryview](), list[tuple[str, int, int]](), 0
        for key, span in members:
            start, size = end + -end % _ALIGNMENT, len(span)
            if start + size > _PACK_BYTES and places:
                break
            if start > end:
                parts.append(bytes(start - end))
            places.append((key, start, size))
            parts.append(span)
            end = start + size
        view = memoryview(b"".join(parts) or b"\0")  # A zarr chunk cannot be empty.
        # The checksums are of this copy, since the arrays themselves may be changing.
        self._locations.update(
            {key: Packed(name, at, n, crc32c(view[at : at + n])) for key, at, n in places}
        )
        array = self._add_array(name, "uint8", (len(view),), None)
        (side,) = array.zarr.chunk_shape
        for place, start in enumerate(range(0, len(view), side)):
            array.write((place,), view[start : start + side])
        return len(places)

    def _finish(self) -> tuple[dict[str, StoredArray], list[str]]:
        """Return the arrays, and the files and folders that are yet to be synced."""
        self._settle_ties()
        stored = {name: array.finish() for name, array in self._arrays.items()}
        return stored, [path for array in self._arrays.values() for path in array.paths]


class _NativeRankWriter(RankWriter, _NativeDataWriter):
    def __init__(
        self, name: str, base: str | None, first: int, storage: Storage, path: str, plan: WritePlan
    ) -> None:
        super().__init__(storage, path, plan, folders.manifest_path(storage.join(path, name)))
        self._begin(storage, name, BaseCheckpoint(storage, base) if base else None, first)

    def _is_whole(self, key: str) -> bool:
        return self.pieces(key)[0].shape == self.index.tensors[key].shape

    def _commit(self) -> None:
        stored, written = self._finish()
        self._syncs.finish([*written, self._folder])
        self.result = stored, self._locations, self._base and self._base.sharing

    def _abort(self) -> None:
        self._syncs.stop()


class NativeWriter(CoordinatorWriter, _NativeDataWriter):
    def __init__(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        super().__init__(path, index, options)
        base = BaseCheckpoint(storage, options.base) if options.base else None
        self._begin(storage, f"data-{os.urandom(16).hex()}", base)
        self._sharings = [base.sharing] if base else []
        #: The arrays that other processes wrote.
        self._taken: dict[str, StoredArray] = {}
        self._locks = ExitStack()
        self._publishing = self._refused = False
        #: The directories that this save made, and the data folder that it replaces.
        self._made: list[str] = []
        self._old: str | None = None

    def _create_files(self) -> None:
        storage, path = self._storage, self.path
        self._made = storage.make_directories(path)
        storage.claim_directory(self._folder, self._locks)
        self._old = None if storage.remote else folders.folder_to_replace(storage, path)
        if self._old is not None:
            storage.copy_permissions(storage.join(path, self._old), self._folder)
        storage.create(folders.manifest_path(self._folder)).close()

    def _indivisible(self, key: str) -> str | None:
        if key not in self._packed:
            return None
        return (
            "strings, and tensors of over 32 axes, are stored whole. Put its parts in one process"
        )

    def _opener(self, number: int) -> Callable[[Storage, str, WritePlan], RankWriter]:
        base = self.options.base and self._storage.absolute(self.options.base)
        return partial(_NativeRankWriter, self._name, base, 2 * len(self._numbers) * number)

    def _take(self, results: Sequence[WriteResult]) -> None:
        self._locations = {}
        for stored, locations, sharing in results:
            self._sharings += [sharing] if sharing else []
            self._taken |= stored
            for key, location in locations.items():
                earlier = self._locations.get(key)
                self._locations[key] = location if earlier is None else earlier + location

    def _commit(self) -> None:
        storage = self._storage
        stored, written = (self._taken, []) if self._taken else self._finish()
        data = manifest.encode(Manifest(self._name, self.index, stored, self._locations), self.path)
        staged = folders.manifest_path(self._folder)
        # A new directory lasts only if the entry in its parent does.
        parents = map(os.path.dirname, self._made)
        self._syncs.finish([*written, self._folder, self.path, *parents])

        replaced = folders.present_data(storage, self.path) if self.options.overwrite else None
        require_kept(storage, staged, self.path)
        if self._old is not None:
            folders.spread_permissions(storage, self.path, self._name)
        self._publishing = True
        try:
            target = folders.manifest_path(self.path)
            storage.publish(staged, target, replace=self.options.overwrite, data=data)
        except FileExistsError:
            # A gateway, too, may send a request twice.
            if folders.folder_to_replace(storage, self.path) != self._name:
                self._refused = True
                raise already_exists(self.path) from None
            storage.remove(staged)
        self._locks.close()
        try:
            folders.sweep(storage, self.path, replaced)
        except CheckpointError as error:
            message = f"{self.path} was saved, but the data that it replaced remains: {error}"
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        for message in incremental.notices(self.path, self.options.base or "", self._sharings):
            warnings.warn(message, CheckpointWarning, stacklevel=2)

    def _abort(self) -> None:
        self._syncs.stop()
        if not self._publishing:
            folders.failed_saves.add(self._name)
        elif self._storage.remote and not self._refused:
            return  # A manifest that was sent and not acknowledged may still arrive.
        # If anything here fails the folder stays, for the next save to sweep.
        storage = self._storage
        with self._locks, suppress(CheckpointError):
            if not self._publishing or folders.live_folder(storage, self.path) != self._name:
                if not storage.can_list(self._folder):
                    storage.each(
                        storage.remove, (p for a in self._arrays.values() for p in a.paths)
                    )
                folders.delete_folder(storage, self._folder)
        for directory in (self._folder, *self._made):
            storage.remove_if_empty(directory)


class _GrowingArray:
    """An array whose chunks arrive from any threads. It is made on disk with the first."""

    def __init__(
        self, chunks: Chunks, key: str | None, base: BaseCheckpoint | None, syncs: EarlySync
    ) -> None:
        self.zarr = chunks.array
        self.paths: list[str] = []
        self._chunks, self._base, self._syncs = chunks, base, syncs
        self._metadata = self.zarr.metadata_bytes(key)
        self._checksums: dict[int, int] = {}
        self._digests: dict[int, str] = {}
        self._written_bytes = 0
        self._lock = threading.Lock()

    def write(self, cell: Shape, data: memoryview) -> None:
        chunks, storage, number = self._chunks, self._chunks.storage, self.zarr.number(cell)
        with self._lock:
            if not self.paths:
                directory = paths.join(chunks.folder, self.zarr.name)
                storage.make_directory(directory)
                with storage.create(paths.join(directory, arrays.METADATA_FILE)) as file:
                    file.write(self._metadata)
                self.paths += [file.path, directory]
        if storage.remote:  # A later save can then compare its values without a download.
            data = memoryview(b"".join([data, chunks.padding(data)]))
            self._digests[number] = hashlib.sha256(data).hexdigest()
        checksum, size = crc32c(chunks.padding(data), crc32c(data)) if self._base else 0, 0
        if not (
            self._base and self._base.share(chunks, cell, data, checksum, self._digests.get(number))
        ):
            checksum, size = chunks.write(cell, data)
        with self._lock:
            self._checksums[number] = checksum
            self._written_bytes += size
            self.paths.append(path := chunk_path(chunks.folder, self.zarr, cell))
        self._syncs.add(path, size)

    def read(self, cell: Shape, out: memoryview) -> None:
        if self._chunks.read(cell, out) != self._checksums[self.zarr.number(cell)]:
            file = chunk_path(self._chunks.folder, self.zarr, cell)
            raise damage(file, "it changed during the save")

    def finish(self) -> StoredArray:
        numbers = range(math.prod(self.zarr.grid))
        return StoredArray(
            self.zarr,
            crc32c(self._metadata),
            tuple(self._checksums[n] for n in numbers),
            tuple(self._digests[n] for n in numbers if self._digests),
            self._written_bytes if self._chunks.storage.remote else None,
        )


class Ties:
    def __init__(self, index: Index, pieces: Callable[[str], Sequence[Region]]) -> None:
        #: From each key that may share its storage, to the key under whose number that is kept.
        self.leaders: dict[str, str] = {}
        #: For each key, the regions in which it differs from what its group has stored.
        self.differences: dict[str, set[Region]] = defaultdict(set)
        self._digests: dict[tuple[str, Region], bytes] = {}
        self._lock = threading.Lock()
        for tie in index.origin.ties:
            keys = [key for key in tie if key in index.tensors and key not in self.leaders]
            forms = {key: (index.tensors[key], pieces(key)) for key in keys}
            if len(forms) > 1 and all(form == forms[keys[0]] for form in forms.values()):
                self.leaders |= dict.fromkeys(keys, keys[0])

    def compare(self, key: str, region: Region, data: memoryview) -> Literal["new", "same", "own"]:
        """Say whether these are the group's first bytes for the region, the same, or others."""
        if key not in self.leaders:
            return "new"
        digest, place = hashlib.sha256(data).digest(), (self.leaders[key], region)
        with self._lock:
            if place not in self._digests:
                self._digests[place] = digest
                return "new"
            if self._digests[place] == digest:
                return "same"
            self.differences[key].add(region)
            return "own"
