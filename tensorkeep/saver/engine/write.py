"""Write a checkpoint from a reader: the one pipeline of every save, conversion and average.

A writer is created, given every block, and committed. Until the commit nothing is visible, so any
failure leaves the path as it was.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorkeep.collector import without_collections
from tensorkeep.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointWarning,
    InvalidArgumentError,
)
from tensorkeep.executor import bounded
from tensorkeep.formats import Index, Reader, WriteOptions, Writer
from tensorkeep.formats.discovery.resolve import exactly_at, find
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.formats.registry import Location, default_format, foreign_ending, format_for_target
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.regions import Region
from tensorkeep.runtime.cluster.process_groups import ALONE
from tensorkeep.saveable import Piece, Saveable
from tensorkeep.saver.engine.strategy import BULK, Strategy
from tensorkeep.skeletons import without
from tensorkeep.validate import parse_size


@dataclass(frozen=True, slots=True)
class Target(Location):
    """Where and how a checkpoint is to be written."""

    options: WriteOptions
    #: Whether it stands alone, so that its format may write a state file. A saver keeps its own.
    is_alone: bool = False
    is_planned: bool = False
    #: Whether the caller knows that no other format's checkpoint has this path.
    is_vacant: bool = False

    @staticmethod
    def at(
        path: PathLike,
        format: str | None,
        storage_options: StorageOptions,
        overwrite: bool = True,
        compression: str | None = None,
        max_shard_size: int | str | None = None,
    ) -> Target:
        """Check the user's arguments, and choose the format."""
        limit = None if max_shard_size is None else parse_size(max_shard_size, "max_shard_size")
        options = WriteOptions(overwrite=overwrite, compression=compression, max_shard_bytes=limit)
        storage, text = storage_for(path, storage_options)
        storage.expect_writes()
        chosen = format_for_target(text, format)
        chosen.check_options(text, options)
        if format is None and chosen is default_format() and (ending := foreign_ending(text)):
            warnings.warn(
                f"{text!r} will be a directory in tensorkeep's native format, and not a {ending} "
                "file. Choose another ending, or confirm it with format='native' (--format).",
                CheckpointWarning,
                stacklevel=3,
            )
        return Target(storage, text, chosen, options, is_alone=True)

    def based_on(self, base: PathLike | None, storage_options: StorageOptions) -> Target:
        """Return a target that shares what it can with the checkpoint that `base` means."""
        if base is None:
            return self
        self.format.require_incremental(self.path)
        storage, text = storage_for(base, storage_options)
        try:
            with storage.remembering():
                at = find(storage, text)
        except CheckpointError as error:
            error.add_note(f"This is the base of a save to {self.path}. Nothing was written.")
            raise
        if at.format.name != self.format.name:
            raise InvalidArgumentError(
                f"its base {at.path} is {at.format.name}, whose files it cannot share. Nothing was "
                f"written. Convert the base to {self.format.name}, or leave it out."
            ).at(self.path)
        if self.storage.kind(at.format.commit_file(at.path)) != "file":
            message = f"{self.path} is written in full: its base {at.path} is on other storage."
            warnings.warn(message, CheckpointWarning, stacklevel=3)
            return self
        return replace(self, options=replace(self.options, base=at.path))

    def planned(self, reader: Reader) -> Target:
        """Let the format look at what it is to hold, unless it has done so."""
        if self.is_planned:
            return self
        options = self.format.plan(reader, self.path, self.options)
        return replace(self, options=options, is_planned=True)

    def stored(self, index: Index) -> Index:
        """Return the part of an index that is written."""
        if not (omitted := self.options.omitted):
            return index
        keys = {key: key for key in index.tensors if key not in omitted}
        return replace(
            index,
            tensors={key: index.tensors[key] for key in keys},
            tree=tuple(without(skeleton, omitted) for skeleton in index.tree),
            origin=index.origin.rekeyed(keys),
        )

    def check(self, index: Index) -> None:
        """Raise whatever writing would raise before its first byte."""
        self.format.check(self.storage, self.path, self.stored(index), self.options)
        self._refuse_other_format()

    @without_collections()
    def create(self, index: Index) -> Writer:
        self._refuse_other_format()
        return self.format.create(self.storage, self.path, self.stored(index), self.options)

    def commit(self, writer: Writer) -> str:
        """Make the checkpoint visible, and return its path."""
        writer.commit()
        try:
            if self.is_alone:
                self.format.announce(self.storage, self.path)
        except CheckpointError as error:
            message = f"{self.path} was saved, but its state file was not: {error}"
            warnings.warn(message, CheckpointWarning, stacklevel=5)
        return writer.path

    def _refuse_other_format(self) -> None:
        """Refuse a path where another format's checkpoint would stay, and make it ambiguous."""
        if self.is_vacant:
            return
        with self.storage.remembering():
            found = exactly_at(self.storage, self.path)
        for other in (each.format for each in found):
            if not isinstance(self.format, type(other)):
                raise CheckpointExistsError(
                    f"a {other.name} checkpoint is there, which {self.format.name} does not "
                    "replace. Nothing was changed. Choose another path."
                ).at(self.path)


class WriteGroup:
    """The processes that write one checkpoint. This base class is the group of one."""

    processes = ALONE

    def reaches(self, saveable: Saveable) -> bool:
        """Tell whether the group has all of a tensor, and can write each piece where it lies."""
        return not (saveable.is_sharded or saveable.in_tasks)

    def write(self, reader: Reader, target: Target, strategy: Strategy) -> str:
        with target.create(reader.index) as writer:
            strategy.copy(reader, writer, target.storage)
            return target.commit(writer)

    def nbytes_written(self, reader: Reader) -> int:
        """Return the size of the values of the checkpoint that `reader` was just written to."""
        return sum(map(reader.nbytes, reader.tensors))

    def in_background(self) -> WriteGroup:
        """Return the same processes for another thread, which shares no connection with this."""
        return self

    def snapshot_remote(self, pieces: Sequence[Piece]) -> list[Piece]:
        """Have other processes keep the present values of their pieces, and return the copies."""
        return list(pieces)


ONE_WRITER = WriteGroup()


def write(
    reader: Reader, target: Target, strategy: Strategy = BULK, group: WriteGroup = ONE_WRITER
) -> str:
    """Write all that `reader` holds as a new checkpoint, and return its path, or change nothing."""
    for key, info in () if isinstance(reader, MemoryReader) else reader.tensors.items():
        reader.check_size(key, Region.whole(info.shape))
    with bounded(reader.session_limits, target.path, "save"):
        return group.write(reader, target.planned(reader), strategy)
