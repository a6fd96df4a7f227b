"""Spread a conversion over a Dask scheduler's workers, each of which plans it again for itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from tensorkeep import regions
from tensorkeep.errors import FailedPreconditionError, InvalidArgumentError
from tensorkeep.executor import Progress
from tensorkeep.formats import Reader
from tensorkeep.formats.multiwriter import WritePlan
from tensorkeep.regions import Region
from tensorkeep.runtime.cluster.rpc import Link, LostError, WorkerState, call_all, workers_of
from tensorkeep.saver.distributed.places import Place, Reopener
from tensorkeep.saver.distributed.sharing import Owners, coordinating, write_share
from tensorkeep.saver.engine.computed import DerivedReader
from tensorkeep.saver.engine.write import Target

#: Makes the reader of the result from those of the inputs. It must be able to be pickled.
Derive = Callable[..., tuple[Reader, Any]]


def require_native(target: Target) -> None:
    if target.format.name != "native":
        raise InvalidArgumentError(
            f"{target.path}: workers convert to the native format only, and this would be "
            f"{target.format.name}. Choose another ending, or leave the scheduler out.",
            path=target.path,
        )


def copy(
    scheduler: str,
    reader: Reader,
    inputs: Sequence[Reopener],
    derive: Derive,
    target: Target,
    place: Place,
    progress: Progress | None,
) -> str:
    """As `transfer.copy`, where `reader` is what `derive` makes of the `inputs`."""
    for key, info in reader.tensors.items():
        reader.check_size(key, Region.whole(info.shape))
    if not (addresses := workers_of(scheduler)):
        raise FailedPreconditionError(f"The scheduler at {scheduler} has no workers. Start some.")
    owners, loads = _dealt(reader, len(addresses))
    done = []
    with coordinating(target, reader.index, owners) as plan:
        numbers, job = list(plan.shares), (inputs, derive, place.portable(), target.path)
        calls = [
            (Link("the worker", addresses[n]), _write, (*job, share, _recipes(reader, share)))
            for n, share in plan.shares.items()
        ]

        def note(call: int) -> None:
            done.append(loads[numbers[call]])
            if progress is not None:
                progress(sum(done), sum(loads))

        try:
            receipts = call_all(calls, note)
        except LostError as error:
            raise FailedPreconditionError(
                f"{target.path}: nothing was changed, because {error}", path=target.path
            ) from None
        return plan.commit(dict(zip(numbers, receipts, strict=True)))


def _dealt(reader: Reader, count: int) -> tuple[Owners, list[int]]:
    """Give each piece, the largest first, to the worker with the least. Tied keys stay together."""
    leaders = {key: tie[0] for tie in reader.index.origin.ties for key in tie}
    owners: dict[str, dict[Region, int]] = {key: {} for key in reader.tensors}
    chosen: dict[tuple[str, Region], int] = {}
    loads = [0] * count
    for key in sorted(owners, key=lambda key: -reader.nbytes(key)):
        pieces = _cut(reader, key, count)
        for piece in pieces:
            least = loads.index(min(loads))
            owners[key][piece] = owner = chosen.setdefault((leaders.get(key, key), piece), least)
            loads[owner] += reader.nbytes(key) // len(pieces) + 1
    return owners, loads


def _cut(reader: Reader, key: str, count: int) -> list[Region]:
    """A tensor stays whole if it is small, or if a part of it costs as much to read as all."""
    info = reader.tensors[key]
    whole = Region.whole(info.shape)
    count = min(count, (info.nbytes or 0) // (2 * regions.BLOCK_BYTES))
    if count < 2 or reader.is_sequential(key) or reader.held_bytes(key) or len(info.shape) > 32:
        return [whole]
    axis = next(axis for axis, side in enumerate(info.shape) if side > 1)
    sides = list(info.shape)
    sides[axis] = -(-sides[axis] // count)
    return list(whole.tiles(tuple(sides)))


def _recipes(reader: Reader, share: WritePlan) -> list[object]:
    values = reader.values if isinstance(reader, DerivedReader) else {}
    return [(reader.tensors.get(key), str(values.get(key))) for key in share.pieces]


def _write(
    guest: WorkerState,
    inputs: Sequence[Reopener],
    derive: Derive,
    place: Place,
    path: str,
    share: WritePlan,
    recipes: list[object],
) -> Any:
    with ExitStack() as stack:
        opened = []
        for each in inputs:
            opened.append(each.open())
            stack.callback(opened[-1].close)
        reader, _ = derive(*opened)
        if _recipes(reader, share) != recipes:
            raise FailedPreconditionError(
                f"{path}: a worker planned another conversion. Nothing was changed. Install the "
                "same release of tensorkeep everywhere.",
                path=path,
            )
        return write_share(place.storage(), path, share, reader)
