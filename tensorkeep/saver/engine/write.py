"""Move every tensor of a reader, in bounded memory: the body of save, convert and verify."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tensorkeep import regions
from tensorkeep.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointWarning,
    InvalidArgumentError,
)
from tensorkeep.executor import Executor, Steps, Task, batches, lane
from tensorkeep.formats import Block, Format, Index, Reader, Storage, WriteOptions, Writer
from tensorkeep.formats.discovery.resolve import exactly_at
from tensorkeep.formats.registry import foreign_ending, format_for_target
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.regions import Region
from tensorkeep.validate import parse_size


@dataclass(frozen=True, slots=True)
class Move:
    """One task's share: the whole of each of `keys`, or else `regions` of its only key, in turn."""

    keys: tuple[str, ...]
    regions: tuple[Region, ...]
    nbytes: int
    #: What the reader holds meanwhile.
    held_bytes: int = 0


def plan_moves(
    reader: Reader,
    keys: Iterable[str],
    runs_of: Callable[[str], Sequence[Sequence[Region]]],
    *,
    in_order: bool,
) -> list[Move]:
    """Cut the work into moves. With `in_order`, no run of regions is shared between two."""
    moves, whole, tensors = [], [], reader.tensors
    for key in keys:
        runs = runs_of(key)
        parts = runs[0] if len(runs) == 1 else [region for run in runs for region in run]
        if len(parts) == 1 and parts[0].shape == tensors[key].shape:
            whole.append(key)
            continue
        if reader.is_sequential(key):
            runs = [parts]
        elif not in_order:
            runs = [[region] for region in parts]
        nbytes, size = reader.nbytes(key), max(reader.tensors[key].size, 1)
        moves += [
            Move((key,), tuple(r), nbytes * sum(x.size for x in r) // size, reader.held_bytes(key))
            for r in runs
            if r
        ]
    # The longest go first, so that no thread is left with one at the end.
    moves.sort(key=lambda move: -move.nbytes)
    sizes = zip(whole, map(reader.nbytes, whole), map(reader.held_bytes, whole), strict=True)
    for group, _ in batches(sizes, lambda each: each[2] or each[1], regions.BLOCK_BYTES // 2):
        together, nbytes_of, held = zip(*group, strict=True)
        moves.append(Move(together, (), sum(nbytes_of), sum(held)))
    return moves


def move_task(reader: Reader, move: Move, deliver: Callable[[Sequence[Block]], None]) -> Task:
    def whole() -> Steps:
        found = zip(move.keys, reader.borrow(move.keys), strict=True)
        deliver([Block(key, Region.whole(values.shape), values) for key, values in found])
        yield move.nbytes

    def parts() -> Steps:
        (key,) = move.keys
        size = sum(region.size for region in move.regions)
        for region, values in zip(move.regions, reader.stream(key, move.regions), strict=True):
            deliver([Block(key, region, values)])
            yield move.nbytes * region.size // max(size, 1)

    # A block may be held twice: as it was read, and as it is stored.
    held = min(move.nbytes, regions.BLOCK_BYTES) if move.regions else move.nbytes
    return Task(
        parts() if move.regions else whole(),
        move.nbytes,
        2 * held + move.held_bytes,
        move.keys[0],
    )


def write_options(
    overwrite: bool, compression: str | None, max_shard_size: int | str | None
) -> WriteOptions:
    limit = None if max_shard_size is None else parse_size(max_shard_size, "max_shard_size")
    return WriteOptions(overwrite=overwrite, compression=compression, max_shard_bytes=limit)


@dataclass(frozen=True, slots=True)
class Target:
    """Where and how a checkpoint is to be written."""

    storage: Storage
    path: str
    format: Format
    options: WriteOptions

    @staticmethod
    def at(
        path: PathLike, format: str | None, options: WriteOptions, storage_options: StorageOptions
    ) -> Target:
        storage, text = storage_for(path, storage_options)
        chosen = format_for_target(text, format)
        if options.max_shard_bytes is not None and chosen.name != "safetensors":
            raise InvalidArgumentError(
                f"{text}: a shard size is for safetensors, and this would be {chosen.name}. "
                "Leave it out, or end the path with .safetensors.",
                path=text,
            )
        if format is None and chosen.name == "native" and (ending := foreign_ending(text)):
            warnings.warn(
                f"{text!r} will be a directory in tensorkeep's native format, and not a {ending} "
                "file. Choose another ending, or confirm it with format='native' (--format).",
                CheckpointWarning,
                stacklevel=3,
            )
        return Target(storage, text, chosen, options)

    def check(self, index: Index) -> None:
        """Raise whatever writing would raise before its first byte."""
        self.format.check(self.storage, self.path, index, self.options)
        self.refuse_namesake()

    def refuse_namesake(self) -> None:
        """A checkpoint of another format would stay, and make the path ambiguous."""
        with self.storage.remembering():
            found = exactly_at(self.storage, self.path)
        for other, _ in found:
            if not isinstance(self.format, type(other)):
                raise CheckpointExistsError(
                    f"{self.path}: a {other.name} checkpoint is there, which {self.format.name} "
                    "does not replace. Nothing was changed. Choose another path.",
                    path=self.path,
                )


#: Decides the tasks of a copy.
Planner = Callable[[Reader, Writer], Iterable[Task]]


def batched(reader: Reader, writer: Writer) -> Iterable[Task]:
    moves = plan_moves(reader, reader.tensors, writer.runs, in_order=writer.sequential)
    return (move_task(reader, move, writer.write) for move in moves)


def one_by_one(reader: Reader, writer: Writer) -> Iterable[Task]:
    """Read each tensor on its own, so that damage between tensors stops none of them."""
    for key in reader.tensors:
        for move in plan_moves(reader, [key], writer.runs, in_order=writer.sequential):
            yield move_task(reader, move, writer.write)


def lane_per_shard(reader: Reader, writer: Writer) -> Iterable[Task]:
    """Give each shard's share to one task."""
    shares: dict[int, dict[str, list[Sequence[Region]]]] = defaultdict(lambda: defaultdict(list))
    for key in reader.tensors:
        runs, pieces = writer.runs(key), writer.pieces(key)
        for piece, run in zip(pieces, runs, strict=False):  # A writer may join the pieces.
            shares[writer.options.shard_of(key, piece)][key].append(run)
    for share in shares.values():
        moves = plan_moves(reader, share, share.__getitem__, in_order=True)
        yield lane(move_task(reader, move, writer.write) for move in moves)


def copy(reader: Reader, target: Target, executor: Executor, planner: Planner = batched) -> str:
    """Write all that `reader` holds as a new checkpoint, and return its path, or change nothing."""
    for key, info in reader.tensors.items():
        reader.check_size(key, Region.whole(info.shape))
    target.refuse_namesake()
    with target.format.create(target.storage, target.path, reader.index, target.options) as writer:
        executor.run(planner(reader, writer), waiting=max(reader.threads, target.storage.threads))
        writer.commit()
    return writer.path


def announce(target: Target) -> None:
    try:
        target.format.announce(target.storage, target.path)
    except CheckpointError as error:
        message = f"{target.path} was saved, but its state file was not: {error}"
        warnings.warn(message, CheckpointWarning, stacklevel=3)
