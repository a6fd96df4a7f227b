"""Move every tensor of a reader, in bounded memory: the body of save, convert and verify."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkeep.executor import Executor, Steps, Task, batches
from tensorkeep.formats import Block, Format, Reader, Storage, WriteOptions
from tensorkeep.regions import BLOCK_BYTES, Region

#: Small tensors travel together, up to this much.
_BATCH_BYTES = BLOCK_BYTES // 2


@dataclass(frozen=True, slots=True)
class Move:
    """One task's share: the whole of each of `keys`, or else `regions` of its only key, in turn."""

    keys: tuple[str, ...]
    regions: tuple[Region, ...]
    nbytes: int


def plan_moves(
    reader: Reader, regions_of: Callable[[str], Sequence[Region]], *, sequential: bool
) -> list[Move]:
    """Cut the work into moves. With `sequential`, no tensor is shared between two."""
    moves, whole = [], []
    for key, info in reader.tensors.items():
        regions = regions_of(key)
        if len(regions) == 1:
            whole.append(key)
        elif sequential or info.itemsize is None:
            moves.append(Move((key,), tuple(regions), reader.nbytes(key)))
        else:
            moves += [Move((key,), (region,), region.size * info.itemsize) for region in regions]
    # The longest go first, so that no thread is left with one at the end.
    moves.sort(key=lambda move: -move.nbytes)
    groups = batches(whole, reader.nbytes, _BATCH_BYTES)
    return moves + [Move(tuple(keys), (), nbytes) for keys, nbytes in groups]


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
    held = min(move.nbytes, BLOCK_BYTES) if move.regions else move.nbytes
    return Task(parts() if move.regions else whole(), move.nbytes, 2 * held)


def copy(
    reader: Reader,
    format: Format,
    storage: Storage,
    path: str,
    options: WriteOptions,
    executor: Executor,
) -> None:
    """Write all that `reader` holds as a new checkpoint, or leave `path` as it was."""
    for key, info in reader.tensors.items():
        reader.check_size(key, Region.whole(info.shape))
    with format.create(storage, path, reader.index, options) as writer:
        moves = plan_moves(
            reader, writer.regions, sequential=reader.sequential or writer.sequential
        )
        executor.run(move_task(reader, move, writer.write) for move in moves)
        writer.commit()
