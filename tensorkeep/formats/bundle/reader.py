"""Read tensors from a bundle.

A piece has one checksum for all of its bytes. So even a small region costs a pass over each piece
that it touches, though never more memory than one block.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from tensorkeep import regions
from tensorkeep.dtypes import Array, byte_view
from tensorkeep.errors import CorruptCheckpointError
from tensorkeep.executor import Steps, Task, batches
from tensorkeep.formats import Origin, Storage, diagnosis
from tensorkeep.formats.bundle import elements
from tensorkeep.formats.bundle.entries import BundlePiece, Entries, check_covered, parse_entries
from tensorkeep.formats.bundle.locate import data_path, index_path
from tensorkeep.formats.bundle.table import read_table
from tensorkeep.formats.checksums import masked
from tensorkeep.formats.reader import Reader, ReadItem, damage, filling, scatter, unread_bytes
from tensorkeep.formats.singlefile.sources import parsing
from tensorkeep.formats.storage.local_files import InputFile
from tensorkeep.lazy import np
from tensorkeep.regions import Region, are_slabs

_Job = tuple[str, BundlePiece, list[ReadItem]]

_MAX_PADDING = 4096
_WRONG_CHECKSUM = "the data fails its checksum, so it is damaged or from another save"


def open_bundle(format: str, storage: Storage, prefix: str) -> Reader:
    """Read the index of the bundle whose files begin with `prefix`."""
    path, origin = index_path(prefix), Origin(format=format, framework="tensorflow")
    try:
        with parsing(path, lambda e: f"the index is damaged: {e}"), storage.open(path) as file:
            entries = parse_entries(read_table(file), path, origin)
    except (FileNotFoundError, EOFError) as error:
        raise damage(path, "the index is missing or cut short") from error
    sizes, notices = _measure_shards(storage, prefix, entries)
    reader = _BundleReader(format, storage, prefix, entries, sizes)
    reader.notices = notices
    reader.stored_paths = [path, *(data_path(prefix, shard, entries.shards) for shard in sizes)]
    return reader


def _measure_shards(
    storage: Storage, prefix: str, entries: Entries
) -> tuple[dict[int, int], list[str]]:
    """Return the size of each data file, and notices of any bytes after its last tensor."""
    ends, sizes = Counter[int](), {}
    for piece in (piece for found in entries.pieces.values() for piece in found):
        ends[piece.shard] = max(ends[piece.shard], piece.offset + piece.nbytes)

    def unread(shard: int) -> list[str]:
        path, end = data_path(prefix, shard, entries.shards), ends[shard]
        with suppress(OSError, EOFError):  # Whatever reads the tensors will say so.
            size = sizes[shard] = storage.size(path) or -1
            if size > end:
                with storage.open(path) as file:  # TensorFlow can pad with zeros.
                    if size - end >= _MAX_PADDING or any(file.read(end, size - end)):
                        return unread_bytes(path, end, size, "after its last tensor")
        return []

    return sizes, [notice for found in storage.each(unread, ends) for notice in found]


class _BundleReader(Reader):
    def __init__(
        self, format: str, storage: Storage, prefix: str, entries: Entries, sizes: dict[int, int]
    ) -> None:
        super().__init__(format, prefix, entries.index)
        self._storage = storage
        self._shards = entries.shards
        self._pieces = entries.pieces
        self._sizes = sizes

    def save_id(self) -> object:
        return hash(tuple(piece.checksum for found in self._pieces.values() for piece in found))

    def is_sequential(self, key: str) -> bool:
        return True

    def nbytes(self, key: str) -> int:
        return sum(piece.nbytes for piece in self._pieces[key])

    def check_size(self, key: str, region: Region) -> None:
        pieces = self._pieces[key]
        whole = len(pieces) == 1 and pieces[0].region.shape == self.tensors[key].shape
        if not whole:
            check_covered(index_path(self.path), key, [piece.region for piece in pieces], region)
        for piece in pieces:
            end = piece.offset + piece.nbytes
            if self._sizes.get(piece.shard, -1) < end and (whole or piece.region.intersect(region)):
                size = self._storage.size(self._data_path(piece))
                if size is None or size < end:
                    raise self._missing_data(key, piece)
                self._sizes[piece.shard] = size

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        by_key = defaultdict(list)
        for item in items:
            by_key[item.key].append(item)
        jobs: list[_Job] = []
        for key, wanted in by_key.items():
            for piece in self._pieces[key]:
                region = piece.region
                meeting = [i for i in wanted if i.region == region or i.region.intersect(region)]
                if meeting:
                    jobs.append((key, piece, meeting))
        jobs.sort(key=lambda job: (job[1].shard, job[1].offset))
        for batch, nbytes in batches(jobs, lambda job: job[1].nbytes, regions.BLOCK_BYTES):
            yield Task(self._run(batch), nbytes, min(nbytes, regions.BLOCK_BYTES))

    def _run(self, jobs: Sequence[_Job]) -> Steps:
        with closing(_OpenShard(self._storage)) as shard:
            for key, piece, items in jobs:
                info = self.tensors[key]
                if info.itemsize is None:
                    scatter(self._read_elements(shard, key, piece), piece.region, items)
                    yield piece.nbytes
                    continue
                cursor = _ReadCursor(piece)
                for slab in piece.region.slabs(info.itemsize):
                    with filling(slab, items) as block:
                        self._advance(shard, key, cursor, block)
                    yield block.nbytes

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        info = self.info(key)
        whole = Region.whole(info.shape)
        if len(regions) == 1 or info.itemsize is None or not are_slabs(regions, info.shape):
            yield from super().stream(key, regions)
            return
        # What consecutive slabs share with a box is consecutive in that box too, so however the
        # tensor is sliced, each piece is read once from start to end.
        self.check_size(key, whole)
        cursors = [_ReadCursor(piece) for piece in self._pieces[key]]
        with closing(_OpenShard(self._storage)) as shard:
            for slab in regions:
                items = [ReadItem(key, slab, np.empty(slab.shape, info.numpy_dtype))]
                for cursor in cursors:
                    if (shared := slab.intersect(cursor.piece.region)) is not None:
                        with filling(shared, items) as block:
                            self._advance(shard, key, cursor, block)
                yield items[0].out

    def _advance(self, shard: _OpenShard, key: str, cursor: _ReadCursor, out: Array) -> None:
        """Read a piece's next bytes into `out`, and check the piece if they are its last."""
        piece = cursor.piece
        try:
            file = shard.open(self._data_path(piece))
            offset = piece.offset + cursor.done
            cursor.checksum = file.read_into(offset, byte_view(out), cursor.checksum)
        except (FileNotFoundError, EOFError) as error:
            raise self._missing_data(key, piece) from error
        cursor.done += out.nbytes
        if cursor.done == piece.nbytes and masked(cursor.checksum) != piece.checksum:
            raise self._damage(file.path, _WRONG_CHECKSUM, key)

    def _read_elements(self, shard: _OpenShard, key: str, piece: BundlePiece) -> Array:
        path = self._data_path(piece)
        try:
            data = shard.open(path).read(piece.offset, piece.nbytes)
        except (FileNotFoundError, EOFError) as error:
            raise self._missing_data(key, piece) from error
        try:
            found, checksum = elements.decode(self.tensors[key].dtype, data, piece.region.size)
        except ValueError as error:
            problem = f"the data is damaged or from another save: {error}"
            raise damage(path, problem, [key]) from error
        if masked(checksum) != piece.checksum:
            raise damage(path, _WRONG_CHECKSUM, [key])
        return np.array(found, object).reshape(piece.region.shape)

    def _data_path(self, piece: BundlePiece) -> str:
        return data_path(self.path, piece.shard, self._shards)

    def _missing_data(self, key: str, piece: BundlePiece) -> CorruptCheckpointError:
        """Return the error for a data file that is missing or too short."""
        path = self._data_path(piece)
        if self._storage.kind(path) != "file":
            return diagnosis.missing(self._storage, path, "this data file is missing", key)
        size = self._storage.size(path)
        return self._damage(
            path, f"it has {size} bytes, so it is cut short or from another save", key
        )

    def _damage(self, path: str, problem: str, key: str) -> CorruptCheckpointError:
        """Return the error for a bad data file, saying so if a failed download left it.

        Only files that begin as text are examined: real data is often empty or begins with zeros.
        """
        is_text = self._storage.read(path, 1) in (b"v", b"<", b"\n")
        stand_in = diagnosis.stand_in(self._storage, path, (key,)) if is_text else None
        return stand_in or damage(path, problem, [key])


@dataclass(slots=True)
class _ReadCursor:
    """How far a piece has been read, and the checksum up to there."""

    piece: BundlePiece
    done: int = 0
    checksum: int = 0


class _OpenShard:
    """Keeps one data file open at a time, as a bundle can have more than a process may open."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._file: InputFile | None = None

    def open(self, path: str) -> InputFile:
        if self._file is None or self._file.path != path:
            self.close()
            self._file = self._storage.open(path)
        return self._file

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
