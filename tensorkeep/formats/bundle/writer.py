"""Write a bundle that TensorFlow reads, with one commit point.

The data is staged in a hidden folder. A data file's name holds the number of shards, so files of
another count can be put beside the old ones unseen, and one rename of the index switches to them.
When the count is the same, the save goes by way of one more, empty, shard and then switches again.
"""

from __future__ import annotations

import itertools
import os
import re
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from tensorkeep import protos
from tensorkeep.dtypes import stored_bytes
from tensorkeep.errors import CheckpointError, CheckpointExistsError, CheckpointWarning
from tensorkeep.formats.bundle import elements, entries, locate
from tensorkeep.formats.bundle.entries import Entries, Piece
from tensorkeep.formats.bundle.table import build_table, read_table
from tensorkeep.formats.checksums import masked
from tensorkeep.formats.index import Index
from tensorkeep.formats.storage import OutputFile, Storage
from tensorkeep.formats.writer import Block, WriteOptions, Writer, already_exists, refuse_contents
from tensorkeep.regions import Region
from tensorkeep.tree import other_leaves

#: TensorFlow writes slices of any dtype but reassembles only these, so the others go whole.
_SLICEABLE = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "qint8", "qint32", "quint8"),
    *("bfloat16", "float32", "float64", "complex64", "complex128"),
}
_STAGED_FILE = re.compile(r"\d+|link|index")


def check(storage: Storage, prefix: str, index: Index, options: WriteOptions) -> None:
    """Refuse what a bundle cannot hold, and a target that may not be replaced."""
    problems = {
        key: "it is not a tensor. Make it a NumPy array, or exclude it."
        for skeleton in index.tree
        for key in other_leaves(skeleton)
    }
    for key, info in index.tensors.items():
        if (info.tf_dtype or info.dtype) not in entries.DTYPE_NUMBERS:
            problems[key] = f"TensorFlow has no {info.dtype}. Cast it."
        elif key[:1] in ("", "\0") or not protos.survives(key):
            problems[key] = "it cannot be a TensorFlow key. Rename it."
    if options.compression is not None:
        problems[options.compression] = "a bundle has no compression. Leave it off."
    refuse_contents(prefix, "tf-bundle", problems)
    _check_target(storage, prefix, overwrite=options.overwrite)


def _check_target(storage: Storage, prefix: str, *, overwrite: bool) -> None:
    if locate.exists(storage, prefix) or locate.data_files(storage, prefix):
        if not overwrite:
            raise already_exists(prefix)
        return
    for path in (prefix, locate.index_path(prefix)):
        if storage.kind(path) or not os.path.basename(path):
            raise CheckpointExistsError(
                f"{path} is taken by something that is not a tensor bundle. Nothing was changed. "
                "A bundle's path is the prefix of its files: choose one such as folder/model.ckpt.",
                path=path,
            )


class BundleWriter(Writer):
    sequential = True

    def __init__(self, storage: Storage, prefix: str, index: Index, options: WriteOptions) -> None:
        check(storage, prefix, index, options)
        super().__init__(prefix, index, options)
        self._storage = storage
        self._directory, base = os.path.split(prefix)
        self._stage_prefix = f".{base[:100]}.staging-"
        self._stage = os.path.join(self._directory, self._stage_prefix + os.urandom(8).hex())
        self._ends = [0] * (max(options.shards.values(), default=0) + 1)
        self._cursors: dict[tuple[str, Region], _Cursor] = {}
        self._pieces = {key: self._lay_out(key) for key in index.tensors}
        #: The data files that were last put in place, and the shard count in their names.
        self._placed: list[str] = []
        self._placed_count = 0
        self._locks = ExitStack()
        self._made = storage.make_directories(self._directory)
        try:
            storage.claim_directory(self._stage, self._locks)
            for shard in range(len(self._ends)):
                storage.create(self._staged(shard)).close()
        except BaseException:
            self.abort()
            raise

    def pieces(self, key: str) -> Sequence[Region]:
        info = self.index.tensors[key]
        if (info.tf_dtype or info.dtype) in _SLICEABLE:
            return super().pieces(key)
        return [Region.whole(info.shape)]

    def _staged(self, name: int | str) -> str:
        return os.path.join(self._stage, str(name))

    def _lay_out(self, key: str) -> list[_Cursor]:
        """Reserve room for a tensor, so that threads can write side by side. Strings come last."""
        itemsize = self.index.tensors[key].itemsize
        cursors = []
        for region in self.pieces(key):
            cursor = _Cursor(region, self.options.shard_of(key, region))
            self._reserve(cursor, region.size * (itemsize or 0))
            cursor.slabs = region.slabs(itemsize)[::-1]
            self._cursors.update(((key, slab), cursor) for slab in cursor.slabs)
            cursors.append(cursor)
        return cursors

    def _reserve(self, cursor: _Cursor, nbytes: int) -> None:
        with self._lock:
            cursor.offset = self._ends[cursor.shard]
            self._ends[cursor.shard] += nbytes

    def _write(self, blocks: Sequence[Block]) -> None:
        placed = ((self._cursors[block.key, block.region], block) for block in blocks)
        for shard, group in itertools.groupby(placed, lambda pair: pair[0].shard):
            with self._storage.edit(self._staged(shard)) as file:
                for cursor, block in group:
                    self._append(file, cursor, block)

    def _append(self, file: OutputFile, cursor: _Cursor, block: Block) -> None:
        if cursor.slabs.pop() != block.region:
            raise self._invalid(block.key, f"was given {block.region} out of order")
        info = self.index.tensors[block.key]
        if info.itemsize is None:
            data, cursor.checksum = elements.encode(info.dtype, block.values.ravel().tolist())
            self._reserve(cursor, len(data))
            file.seek(cursor.offset)
            file.write(data)
            cursor.nbytes = len(data)
        else:
            file.seek(cursor.offset + cursor.nbytes)
            cursor.checksum = file.write(stored_bytes(block.values), cursor.checksum)
            cursor.nbytes += block.values.nbytes

    def _commit(self) -> None:
        storage, count = self._storage, len(self._ends)
        pieces = {key: [each.piece() for each in found] for key, found in self._pieces.items()}
        described = Entries(count, self.index, pieces)
        storage.sync([*map(self._staged, range(count)), *map(os.path.dirname, self._made)])
        with storage.lock(self._directory, wait=True):
            _check_target(storage, self.path, overwrite=self.options.overwrite)
            detour = _shard_count(storage, self.path) == count
            self._switch(replace(described, shards=count + detour))
            try:
                # Without hard links the empty shard stays, which TensorFlow does not mind.
                if detour and self._can_link():
                    self._switch(described)
                self._clear_up()
            except CheckpointError as error:
                message = f"{self.path} was saved, but some old files remain: {error}"
                warnings.warn(message, CheckpointWarning, stacklevel=2)
        self._abort()

    def _can_link(self) -> bool:
        first = locate.data_path(self.path, 0, len(self._ends) + 1)
        return self._storage.link(first, self._staged("link"))

    def _switch(self, described: Entries) -> None:
        """Put the data under the names for `described.shards`, then commit an index for them."""
        storage, count = self._storage, described.shards
        sources, self._placed, self._placed_count = self._placed, [], count
        for shard in range(count):
            staged = self._staged(shard)
            if sources:
                storage.link(sources[shard], staged)  # If this fails, so does the rename.
            elif shard == len(self._ends):
                storage.create(staged).close()
                storage.sync([staged])
            self._placed.append(locate.data_path(self.path, shard, count))
            storage.rename(staged, self._placed[-1])
        storage.sync([self._directory])
        with storage.create(self._staged("index")) as file:
            file.write(build_table(entries.records(described)))
        storage.publish(self._staged("index"), locate.index_path(self.path), replace=True)

    def _clear_up(self) -> None:
        storage = self._storage
        for path in locate.data_files(storage, self.path):
            if path not in self._placed:
                storage.remove(path)
        for name in storage.names(self._directory or os.curdir):
            if re.fullmatch(re.escape(self._stage_prefix) + "[0-9a-f]{16}", name):
                with storage.lock(os.path.join(self._directory, name), wait=False) as abandoned:
                    if abandoned:
                        _delete_stage(storage, os.path.join(self._directory, name))

    def _abort(self) -> None:
        storage = self._storage
        with self._locks, suppress(CheckpointError):
            _delete_stage(storage, self._stage)
            with storage.lock(self._directory, wait=True):
                if _shard_count(storage, self.path) != self._placed_count:
                    for path in self._placed:  # No index names them.
                        storage.remove(path)
            for directory in self._made:
                storage.remove_if_empty(directory)


class _Cursor:
    """Where a piece goes, and how far it has been written."""

    def __init__(self, region: Region, shard: int) -> None:
        self.region = region
        self.shard = shard
        self.slabs: list[Region] = []
        self.offset = self.nbytes = self.checksum = 0

    def piece(self) -> Piece:
        return Piece(self.region, self.shard, self.offset, self.nbytes, masked(self.checksum))


def _shard_count(storage: Storage, prefix: str) -> int | None:
    """Return the count in the present index, or None if there is no readable one."""
    try:
        with storage.open(locate.index_path(prefix)) as file:
            _, header = next(read_table(file))
        return int(protos.parse("BundleHeader", header).num_shards)
    except (FileNotFoundError, EOFError, ValueError, StopIteration):
        return None


def _delete_stage(storage: Storage, stage: str) -> None:
    if not storage.is_link(stage):
        for name in filter(_STAGED_FILE.fullmatch, storage.names(stage)):
            storage.remove(os.path.join(stage, name))
        storage.remove_if_empty(stage)


def delete(storage: Storage, prefix: str) -> None:
    """The index goes first, so that what is left at any moment is never taken for a checkpoint."""
    if locate.exists(storage, prefix):
        storage.remove(locate.index_path(prefix))
        for path in [*locate.data_files(storage, prefix), prefix + ".meta"]:
            storage.remove(path)
