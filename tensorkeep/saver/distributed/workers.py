"""Spread a conversion over a Dask scheduler's workers, each of which plans it again for itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from tensorkeep import regions
from tensorkeep.errors import FailedPreconditionError
from tensorkeep.formats import Reader
from tensorkeep.formats.discovery.resolve import reopen
from tensorkeep.formats.multiwriter import WritePlan, WriteResult
from tensorkeep.formats.registry import Location
from tensorkeep.regions import Region
from tensorkeep.runtime.cluster.rpc import Link, workers_of
from tensorkeep.saver.distributed.tasks import call_workers
from tensorkeep.saver.engine.computed import ComputedReader
from tensorkeep.saver.engine.coordinator import coordinating, write_plan
from tensorkeep.saver.engine.strategy import Strategy
from tensorkeep.saver.engine.write import Target, WriteGroup

#: Makes the reader of the result from those of the inputs. It must be able to be pickled.
Derive = Callable[..., tuple[Reader, Any]]


@dataclass(frozen=True)
class WorkerGroup(WriteGroup):
    """A scheduler's workers, which write the reader that `derive` makes of the `inputs`."""

    scheduler: str
    inputs: Sequence[Reader]
    derive: Derive

    def write(self, reader: Reader, target: Target, strategy: Strategy) -> str:
        if not (addresses := workers_of(self.scheduler)):
            raise FailedPreconditionError(
                f"The scheduler at {self.scheduler} has no workers. Start some."
            )
        everyone = range(len(addresses))
        holders = {
            key: dict.fromkeys(_cut(reader, key, len(addresses)), everyone)
            for key in sorted(reader.tensors, key=reader.nbytes, reverse=True)
        }
        sources = [(each.location, each.save_version) for each in self.inputs]
        job = sources, self.derive, target, replace(strategy, progress=None)
        with coordinating(target, reader.index, holders) as coordinator:
            plans, done = coordinator.plans, []
            calls = [
                (Link("the worker", addresses[n]), _write, (*job, plan, _recipes(reader, plan)))
                for n, plan in plans.items()
            ]
            loads = [
                sum(
                    reader.nbytes(k) * len(own) // len(holders[k]) for k, own in plan.pieces.items()
                )
                for plan in plans.values()
            ]

            def note(call: int) -> None:
                done.append(loads[call])
                if strategy.progress is not None:
                    strategy.progress(sum(done), sum(loads))

            results = call_workers(calls, target.path, "changed", note)
            return coordinator.commit(dict(zip(plans, results, strict=True)))


def _cut(reader: Reader, key: str, count: int) -> list[Region]:
    """Cut a tensor into pieces, unless it is small or a part costs as much to read as all."""
    info = reader.tensors[key]
    whole = Region.whole(info.shape)
    count = min(count, (info.nbytes or 0) // (2 * regions.BLOCK_BYTES))
    if count < 2 or reader.is_sequential(key) or reader.held_bytes(key) or len(info.shape) > 32:
        return [whole]
    axis = next(axis for axis, side in enumerate(info.shape) if side > 1)
    sides = list(info.shape)
    sides[axis] = -(-sides[axis] // count)
    return list(whole.tiles(tuple(sides)))


def _recipes(reader: Reader, plan: WritePlan) -> list[object]:
    values = reader.values if isinstance(reader, ComputedReader) else {}
    return [(reader.tensors.get(key), str(values.get(key))) for key in plan.pieces]


def _write(
    sources: Sequence[tuple[Location, object]],
    derive: Derive,
    target: Target,
    strategy: Strategy,
    plan: WritePlan,
    recipes: list[object],
) -> WriteResult:
    """Write one plan in a worker, having checked that it planned the same conversion."""
    with ExitStack() as stack:
        reader, _ = derive(*(stack.enter_context(closing(reopen(*each))) for each in sources))
        if _recipes(reader, plan) != recipes:
            raise FailedPreconditionError(
                "a worker planned another conversion. Nothing was changed. Install the same "
                "release of tensorkeep everywhere."
            ).at(target.path)
        return write_plan(plan, reader, target, strategy)
