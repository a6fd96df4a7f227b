"""The interface by which every format is written."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import CheckpointExistsError, FailedPreconditionError, InvalidArgumentError
from tensorkeep.formats.index import Index
from tensorkeep.regions import Region, covers, find_overlap
from tensorkeep.text import bullets, quoted

if TYPE_CHECKING:
    from tensorkeep.formats.reader import Reader
    from tensorkeep.formats.registry import Location


@dataclass(frozen=True, slots=True, kw_only=True)
class WriteOptions:
    overwrite: bool = False
    compression: str | None = None
    #: The path of a checkpoint in the same format and storage, whose unchanged files are shared.
    base: str | None = None
    #: Cut the checkpoint into files of this many bytes of values, or of one larger tensor.
    max_shard_bytes: int | None = None
    #: For tensors that arrive as separate parts, the regions of those parts.
    pieces: Mapping[str, Sequence[Region]] = field(default_factory=dict)
    #: The number of the data file for a key's piece, in formats that have data files.
    shards: Mapping[tuple[str, Region], int] = field(default_factory=dict)
    #: The files that go beside the tensors, by name, and the keys that need not be stored.
    side_files: Mapping[str, bytes] = field(default_factory=dict)
    omitted: frozenset[str] = frozenset()
    #: The template or else the source, for a format that takes the rest of a model from it.
    model: Location | None = None
    #: An adapter that was merged, and the source's weights for which the template has no key.
    adapter: Location | None = None
    left_out: Reader | None = None

    def shard_of(self, key: str, piece: Region) -> int:
        return self.shards.get((key, piece), 0)


@dataclass(slots=True)  # Not frozen, which would treble the cost of making one.
class Block:
    """The `values` of one region of one tensor, in any strides and byte order."""

    key: str
    region: Region
    values: Array


class Writer(ABC):
    """Writes one checkpoint, which nobody sees until `commit`.

    Its tensors are declared when it is made. Each is then written as the regions that `regions`
    gives, every one exactly once. As a context manager it aborts unless it was committed.
    """

    #: Whether the regions of a run must arrive in order, from one thread.
    sequential = False

    def __init__(self, path: str, index: Index, options: WriteOptions) -> None:
        self.path = path
        self.index = index
        self.options = options
        self._lock = threading.Lock()
        self._open = True
        self._broken = False
        for key, pieces in options.pieces.items():
            shape = index.tensors[key].shape
            inside = all(piece.fits(shape) for piece in pieces)
            if not inside or find_overlap(pieces) or not covers(pieces, Region.whole(shape)):
                raise self._invalid(key, f"has parts that do not make up its shape {shape}")
        # A list finds its one region by identity, which is much quicker than hashing it.
        self._pending: dict[str, set[Region] | list[Region]] = {
            key: set(found) if len(found := self.regions(key)) > 1 else [*found]
            for key in index.tensors
        }

    @abstractmethod
    def _write(self, blocks: Sequence[Block]) -> None: ...

    @abstractmethod
    def _commit(self) -> None: ...

    @abstractmethod
    def _abort(self) -> None:
        """Remove what was written, unless a failed `_commit` has already made it the checkpoint."""

    def begin(self) -> Self:
        """Make the files that the writes will fill. A failure leaves nothing behind."""
        try:
            self._create_files()
        except BaseException:
            self.abort()
            raise
        return self

    def _create_files(self) -> None:
        """Do the work of `begin`. `_abort` must be able to follow it at any point."""

    def pieces(self, key: str) -> Sequence[Region]:
        """Return the parts in which the tensor is stored."""
        declared = key in self.options.pieces and [p for p in self.options.pieces[key] if p.size]
        return declared or [Region.whole(self.index.tensors[key].shape)]

    def runs(self, key: str) -> Sequence[Sequence[Region]]:
        """Return the regions in which this writer takes the tensor, as a run for each piece."""
        return [piece.slabs(self.index.tensors[key].itemsize) for piece in self.pieces(key)]

    def regions(self, key: str) -> Sequence[Region]:
        runs = self.runs(key)
        return runs[0] if len(runs) == 1 else [region for run in runs for region in run]

    def write(self, blocks: Sequence[Block]) -> None:
        """Store `blocks`, keeping no reference to them. Small tensors are best given together."""
        with self._lock:
            self._require_open()
            try:
                self._claim(blocks)
            except BaseException:
                self._broken = True
                raise
        try:
            self._write(blocks)
        except BaseException:
            self._broken = True
            raise

    def _claim(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            key, region, values = block.key, block.region, block.values
            if region not in (pending := self._pending.get(key, [])):
                raise self._invalid(key, f"has no region {region} left to write")
            declared = self.index.tensors[key].dtype
            if declared in dtypes.VARIABLE_LENGTH:
                fits = values.dtype == object
            else:
                fits = dtypes.dtype_name(values.dtype) == declared
            if not fits or values.shape != region.shape:
                raise self._invalid(
                    key,
                    f"takes {declared} of shape {region.shape} at {region}, "
                    f"not {values.dtype} of shape {values.shape}",
                )
            pending.remove(region)

    def commit(self) -> None:
        """Make the checkpoint durable and visible. No `write` may still be running."""
        self._require_open()
        missing = [key for key, regions in self._pending.items() if regions]
        if missing or self._broken:
            cause = "a write failed" if self._broken else f"{quoted(missing)} not fully written"
            raise FailedPreconditionError(f"cannot commit: {cause}. Nothing was changed.").at(
                self.path, missing
            )
        self._commit()
        self._open = False

    def abort(self) -> None:
        """Leave the path as it was. Does nothing after a commit or an abort."""
        if self._open:
            self._open = False
            self._abort()

    def _require_open(self) -> None:
        if not self._open:
            raise FailedPreconditionError("this writer has finished.").at(self.path)

    def _invalid(self, key: str, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{key!r} {problem}.").at(self.path, [key])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()


def already_exists(path: str) -> CheckpointExistsError:
    return CheckpointExistsError(
        "a checkpoint is already there. Choose another path, or replace it with overwrite=True "
        "(--overwrite)."
    ).at(path)


def refuse_contents(path: str, format: str, problems: Mapping[str, str]) -> None:
    """Raise, if there are any, for the keys that a format cannot hold and the reason for each."""
    if problems:
        lines = bullets(f"{key!r}: {problem}" for key, problem in problems.items())
        raise InvalidArgumentError(
            f"the format {format} cannot hold these:{lines}Nothing was written. The native format "
            "holds them all."
        ).at(path, problems)
