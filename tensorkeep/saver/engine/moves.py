"""Cut the reading of many tensors into tasks of bounded memory, for saves, scans and diffs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tensorkeep import regions
from tensorkeep.collector import without_collections
from tensorkeep.executor import Steps, Task, batches
from tensorkeep.formats import Block, Reader
from tensorkeep.regions import Region


@dataclass(frozen=True, slots=True)
class Move:
    """What one task reads: the whole of each of `keys`, or else `regions` of its only key."""

    keys: tuple[str, ...]
    regions: tuple[Region, ...]
    nbytes: int
    #: What the reader holds meanwhile.
    held_bytes: int = 0


@without_collections()
def plan_moves(
    reader: Reader,
    keys: Iterable[str],
    runs_of: Callable[[str], Sequence[Sequence[Region]]],
    *,
    in_order: bool,
) -> list[Move]:
    """Cut the work into moves. With `in_order`, no run of regions is shared between two."""
    moves, single, whole, tensors = [], [], [], reader.tensors
    small_bytes = regions.BLOCK_BYTES // 32
    for key in keys:
        runs = runs_of(key)
        parts = runs[0] if len(runs) == 1 else [region for run in runs for region in run]
        if len(parts) == 1 and parts[0].shape == tensors[key].shape:
            nbytes, held = reader.nbytes(key), reader.held_bytes(key)
            # The smallest go together, wherever they lie, so that they make few packs and requests.
            if nbytes < small_bytes:
                whole.append((key, nbytes, held))
            else:
                single.append(Move((key,), (), nbytes, held))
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
    moves += single
    for group, _ in batches(whole, lambda each: each[2] or each[1], regions.BLOCK_BYTES // 2):
        together, nbytes_of, held_of = zip(*group, strict=True)
        moves.append(Move(together, (), sum(nbytes_of), sum(held_of)))
    return moves


def move_task(reader: Reader, move: Move, deliver: Callable[[Sequence[Block]], None]) -> Task:
    """Return the task that reads a move, and gives its blocks to `deliver`."""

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
