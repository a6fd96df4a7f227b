"""Write a bundle that TensorFlow reads, with one commit point.

The data is staged in a hidden folder. A data file's name holds the number of shards, so files of
another count can be put beside the old ones unseen, and one rename of the index switches to them.
When the count is the same, the save goes by way of one more, empty, shard and then switches again.

Several processes can share a save to a disk, each filling one of the staged data files.

Remote storage has no locks, so there a save claims a count that is free, by creating its first
data file exclusively. It then deletes the files of the index that it replaced, and stale ones.
"""

from __future__ import annotations

import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from tensorkeep import protos
from tensorkeep.dtypes import stored_bytes
from tensorkeep.errors import CheckpointError, CheckpointExistsError, CheckpointWarning
from tensorkeep.formats import Index
from tensorkeep.formats.bundle import elements, entries, locate
from tensorkeep.formats.bundle.entries import BundlePiece, Entries
from tensorkeep.formats.bundle.reader import open_bundle
from tensorkeep.formats.bundle.table import build_table, read_table
from tensorkeep.formats.checksums import masked
from tensorkeep.formats.multiwriter import CoordinatorWriter, RankWriter, WritePlan, WriteResult
from tensorkeep.formats.storage import Storage, paths, staging
from tensorkeep.formats.storage.local_files import OutputFile
from tensorkeep.formats.storage.staging import Stage
from tensorkeep.formats.writer import Block, WriteOptions, Writer, already_exists, refuse_contents
from tensorkeep.regions import Region
from tensorkeep.skeletons import other_leaves
from tensorkeep.text import quoted

#: TensorFlow writes slices of any dtype but reassembles only these, so the others go whole.
_SLICEABLE = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "qint8", "qint32", "quint8"),
    *("bfloat16", "float32", "float64", "complex64", "complex128"),
}


def check(storage: Storage, prefix: str, index: Index, options: WriteOptions) -> None:
    """Refuse what a bundle cannot hold, and a target that may not be replaced."""
    advice = "Make it a NumPy array, or exclude it."
    if index.origin.format == "torch":
        advice = "Exclude it, or for Lightning's kind of .ckpt give --format torch."
    problems = {
        key: f"it is not a tensor. {advice}"
        for skeleton in index.tree
        for key in other_leaves(skeleton)
    }
    for key, info in index.tensors.items():
        if (info.tf_dtype or info.dtype) not in entries.DTYPE_NUMBERS:
            problems[key] = f"TensorFlow has no {info.dtype}. Cast it."
        elif key[:1] in ("", "\0") or not protos.survives(key):
            problems[key] = "it cannot be a TensorFlow key. Rename it."
    refuse_contents(prefix, "tf-bundle", problems)
    storage.check_writable(prefix)
    with storage.remembering():
        _check_target(storage, prefix, overwrite=options.overwrite)


def _check_target(storage: Storage, prefix: str, *, overwrite: bool) -> None:
    has_index = locate.exists(storage, prefix)
    if has_index or (data := locate.data_files(storage, prefix)):
        # Data with no index is kept for its owner, unless it is that of a killed first save.
        if not overwrite and (
            has_index or _names(data) - _names(staging.leftovers(storage, prefix))
        ):
            raise already_exists(prefix)
        return
    for path in (prefix, locate.index_path(prefix)):
        if (kind := storage.kind(path)) or not os.path.basename(path):
            if locate.exists(storage, prefix):  # Another save has committed meanwhile.
                _check_target(storage, prefix, overwrite=overwrite)
                return
            taken = "is taken by something that is not a tensor bundle"
            cause = taken if kind else "ends with a slash"
            raise CheckpointExistsError(
                f"{path} {cause}. Nothing was changed. "
                "A bundle's path is the prefix of its files: choose one such as folder/model.ckpt.",
                path=path,
            )


class _BundleDataWriter(Writer):
    """Fills data files that are already there."""

    sequential = True

    def _begin(self, local: Storage, files: Sequence[str]) -> None:
        self._local, self._files = local, files
        self._ends = [0] * len(files)
        self._cursors: dict[tuple[str, Region], _WriteCursor] = {}
        self._by_key = {key: self._lay_out(key) for key in self.index.tensors}

    def _written(self) -> dict[str, list[BundlePiece]]:
        return {key: [each.piece() for each in found] for key, found in self._by_key.items()}

    def _lay_out(self, key: str) -> list[_WriteCursor]:
        """Reserve room for a tensor, so that threads can write side by side. Strings come last."""
        itemsize = self.index.tensors[key].itemsize
        cursors = []
        for region in self.pieces(key):
            cursor = _WriteCursor(region, self.options.shard_of(key, region))
            self._reserve(cursor, region.size * (itemsize or 0))
            cursor.slabs = region.slabs(itemsize)[::-1]
            self._cursors.update(((key, slab), cursor) for slab in cursor.slabs)
            cursors.append(cursor)
        return cursors

    def _reserve(self, cursor: _WriteCursor, nbytes: int) -> None:
        with self._lock:
            cursor.offset = self._ends[cursor.shard]
            self._ends[cursor.shard] += nbytes

    def _write(self, blocks: Sequence[Block]) -> None:
        placed = ((self._cursors[block.key, block.region], block) for block in blocks)
        for shard, group in itertools.groupby(placed, lambda pair: pair[0].shard):
            with self._local.edit(self._files[shard]) as file:
                for cursor, block in group:
                    self._append(file, cursor, block)

    def _append(self, file: OutputFile, cursor: _WriteCursor, block: Block) -> None:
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


class _BundleRankWriter(RankWriter, _BundleDataWriter):
    def __init__(
        self, shard: int, staged: str, storage: Storage, prefix: str, plan: WritePlan
    ) -> None:
        file = storage.join(os.path.dirname(prefix), staged)
        super().__init__(storage, prefix, plan, file)
        self._shard = shard
        self._begin(storage, [file])

    def _commit(self) -> None:
        self._local.sync(self._files)
        self.result = {
            key: [replace(piece, shard=self._shard) for piece in found]
            for key, found in self._written().items()
        }


class BundleWriter(CoordinatorWriter, _BundleDataWriter):
    def __init__(self, storage: Storage, prefix: str, index: Index, options: WriteOptions) -> None:
        super().__init__(prefix, index, options)
        self._storage = storage
        self._directory = os.path.dirname(prefix)
        #: The pieces that other processes wrote.
        self._taken: dict[str, list[BundlePiece]] = {}
        #: The data files that were last put in place, and the shard count in their names.
        self._placed: list[str] = []
        self._placed_count = 0
        self._stage = stage = Stage(storage, prefix)
        count = max(options.shards.values(), default=0) + 1
        self._begin(stage.local, [stage.file(shard) for shard in range(count)])

    def _create_files(self) -> None:
        self._stage.open(like=[locate.index_path(self.path)])
        for file in self._files:
            self._local.create(file).close()

    def pieces(self, key: str) -> Sequence[Region]:
        if self._indivisible(key):
            return [Region.whole(self.index.tensors[key].shape)]
        return super().pieces(key)

    def _indivisible(self, key: str) -> str | None:
        info = self.index.tensors[key]
        if (dtype := info.tf_dtype or info.dtype) in _SLICEABLE:
            return None
        advice = "Use the native format" if info.itemsize else "Put its parts in one process"
        return f"TensorFlow cannot read slices of {dtype}. {advice}"

    def _opener(self, number: int) -> Callable[[Storage, str, WritePlan], RankWriter]:
        folder, name = os.path.split(self._files[number])
        return partial(_BundleRankWriter, number, paths.join(os.path.basename(folder), name))

    def _take(self, results: Sequence[WriteResult]) -> None:
        for key in self.index.tensors:
            found = (piece for result in results for piece in result.get(key, ()))
            self._taken[key] = sorted(found, key=lambda piece: piece.region.start)

    def _commit(self) -> None:
        storage = self._storage
        described = Entries(len(self._ends), self.index, self._taken or self._written())
        outdated = _outdated_graph(storage, self.path, self.index)
        if storage.remote:
            self._commit_unlocked(described)
        else:
            self._commit_locked(described)
        self._stage.close()
        if outdated:
            warnings.warn(outdated, CheckpointWarning, stacklevel=2)

    def _commit_locked(self, described: Entries) -> None:
        storage, count = self._storage, described.shards
        storage.sync(map(self._stage.file, range(count)))
        with storage.lock(self._directory, wait=True):
            _check_target(storage, self.path, overwrite=self.options.overwrite)
            detour = _shard_count(storage, self.path) == count
            self._like = next(iter(locate.data_files(storage, self.path)), self.path)
            self._stage.journal(locate.data_path(self.path, n, count) for n in range(count))
            self._switch(replace(described, shards=count + detour))
            with self._tidying():
                # Without hard links the empty shard stays, which TensorFlow does not mind.
                if detour and storage.link(self._placed[0], self._stage.file("link")):
                    self._switch(described)
                for path in locate.data_files(storage, self.path):
                    if path not in self._placed:
                        storage.remove(path)

    def _switch(self, described: Entries) -> None:
        """Put the data under the names for `described.shards`, then commit an index for them."""
        storage, count = self._storage, described.shards
        sources, self._placed, self._placed_count = self._placed, [], count
        for shard in range(count):
            staged = self._stage.file(shard)
            if sources:
                storage.link(sources[shard], staged)  # If this fails, so does the rename.
            elif shard == len(self._ends):
                storage.create(staged).close()
                storage.sync([staged])
            self._placed.append(locate.data_path(self.path, shard, count))
            storage.copy_permissions(self._like, staged)
            storage.rename(staged, self._placed[-1])
        storage.sync([self._directory])
        self._publish_index(described, replace=True)

    def _publish_index(self, described: Entries, *, replace: bool) -> object:
        with self._stage.local.create(self._stage.file("index")) as file:
            file.write(build_table(entries.records(described)))
        return self._stage.publish(
            "index", locate.index_path(self.path), replace=replace, commits=True
        )

    def _commit_unlocked(self, described: Entries) -> None:
        storage, overwrite = self._storage, self.options.overwrite
        _check_target(storage, self.path, overwrite=overwrite)
        count = self._placed_count = self._claim_count(described.shards)
        for shard in range(described.shards, count):
            self._stage.local.create(self._stage.file(shard)).close()
        self._placed = [locate.data_path(self.path, shard, count) for shard in range(count)]
        for shard in range(1, count):
            self._stage.publish(shard, self._placed[shard], replace=True)
        old_index, replaced = storage.version(locate.index_path(self.path)), None
        old_count, old_files = _committed_files(storage, self.path)
        staging.require_kept(storage, self._placed[0], self.path)
        try:
            replaced = self._publish_index(replace(described, shards=count), replace=overwrite)
        except FileExistsError:
            # A gateway, too, may send a request twice.
            if _shard_count(storage, self.path) != count:
                raise already_exists(self.path) from None
        with self._tidying():
            # If two saves deleted these, the later could strike a third that has reused the names.
            is_ours = replaced in (None, old_index)
            if is_ours and old_count not in (count, _shard_count(storage, self.path)):
                for path, version in reversed(old_files.items()):  # The claim goes last.
                    if storage.version(path) == version:
                        storage.remove(path)
            self._stage.settle()
            delete_stale(storage, self.path, count)

    def _claim_count(self, count: int) -> int:
        """Upload the first data file under the lowest count, from `count` on, that is free."""
        storage, prefix = self._storage, self.path
        while True:
            files = [locate.data_path(prefix, shard, count) for shard in range(count)]
            # An index that has lost its data must not come to name ours.
            if count != _shard_count(storage, prefix):
                self._stage.journal(files)
                with suppress(FileExistsError):
                    self._stage.publish(0, files[0], replace=False)
                    return count
                if not self.options.overwrite and not storage.is_stale(files[0]):
                    raise already_exists(prefix)
            count += 1

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        try:
            yield
            self._stage.sweep()
        except CheckpointError as error:
            message = f"{self.path} was saved, but some old files remain: {error}"
            warnings.warn(message, CheckpointWarning, stacklevel=2)

    def _abort(self) -> None:
        storage = self._storage
        with closing(self._stage), suppress(CheckpointError):
            if self._stage.is_sent:
                return
            with storage.lock(self._directory, wait=True):
                if self._placed and _shard_count(storage, self.path) != self._placed_count:
                    for path in reversed(self._placed):  # No index names them.
                        storage.remove(path)
            self._stage.settle()


class _WriteCursor:
    """Where a piece goes, and how far it has been written."""

    def __init__(self, region: Region, shard: int) -> None:
        self.region = region
        self.shard = shard
        self.slabs: list[Region] = []
        self.offset = self.nbytes = self.checksum = 0

    def piece(self) -> BundlePiece:
        return BundlePiece(self.region, self.shard, self.offset, self.nbytes, masked(self.checksum))


def _outdated_graph(storage: Storage, prefix: str, index: Index) -> str | None:
    """Return a warning if a graph file beside the bundle names tensors that `index` changes."""
    graph = prefix + ".meta"
    if locate.format_name(storage, prefix) == "saved-model":
        graph = storage.join(os.path.dirname(os.path.dirname(prefix)), "saved_model.pb")
    if storage.kind(graph) != "file":
        return None
    try:
        old = open_bundle("tf-bundle", storage, prefix).tensors
    except CheckpointError:
        return f"{graph!r} was not written with {prefix!r}, and may name other tensors."
    if changed := [key for key, info in old.items() if index.tensors.get(key) != info]:
        return (
            f"{graph!r} was left as it is, and still expects the old {quoted(changed, 3)}. "
            "TensorFlow cannot restore by it any more: export the graph again, or delete it."
        )
    return None


def _shard_count(storage: Storage, prefix: str) -> int | None:
    """Return the count in the present index, or None if there is no readable one."""
    try:
        with storage.open(locate.index_path(prefix)) as file:
            _, header = next(read_table(file))
        return int(protos.parse("BundleHeader", header).num_shards)
    except (FileNotFoundError, EOFError, ValueError, StopIteration):
        return None


def _committed_files(storage: Storage, prefix: str) -> tuple[int | None, dict[str, object]]:
    """Return the present index's count, and the version of each data file that it names."""
    count = _shard_count(storage, prefix)
    ending = f"-of-{count or 0:05d}"
    files = (path for path in data_files(storage, prefix) if path.endswith(ending))
    versions = {path: storage.version(path) for path in files}
    # Otherwise the count was given up meanwhile, and these may be the files of a save under way.
    return (count, versions) if count and _shard_count(storage, prefix) == count else (None, {})


def data_files(storage: Storage, prefix: str) -> list[str]:
    """Return the data files beside a prefix or, where nothing is listed, those of its index."""
    if (found := locate.data_files(storage, prefix)) or storage.can_list(os.path.dirname(prefix)):
        return found
    count = _shard_count(storage, prefix) or 0
    files = (locate.data_path(prefix, shard, count) for shard in range(count))
    return list(itertools.takewhile(storage.kind, files))


def delete_stale(storage: Storage, prefix: str, count: int | None = None) -> None:
    """Delete the data files of killed saves at a URL: each count whose files are all stale."""
    counts = defaultdict[int, list[str]](list)
    for path in locate.data_files(storage, prefix):
        counts[int(path.rpartition("-")[2])].append(path)
    for other, files in counts.items():
        if (
            other != count
            and all(map(storage.is_stale, files))
            and _shard_count(storage, prefix) not in (None, other)
        ):
            for path in reversed(files):
                storage.remove(path)


def _names(files: Sequence[str]) -> set[str]:
    return set(map(os.path.basename, files))


def delete(storage: Storage, prefix: str) -> None:
    """Delete a bundle, index first, so that what is left never passes for a checkpoint."""
    if locate.exists(storage, prefix):
        for path in [locate.index_path(prefix), *data_files(storage, prefix), prefix + ".meta"]:
            storage.remove(path)
