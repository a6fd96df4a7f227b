"""Write one checkpoint from several processes: assign the pieces, write each plan, commit once.

A cluster's tasks, Dask's workers and the ranks of torch or JAX differ only in how the plans and
their results travel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import Index, Reader
from tensorkeep.formats.multiwriter import CoordinatorWriter, WritePlan, WriteResult
from tensorkeep.regions import Region
from tensorkeep.saver.engine.strategy import Strategy
from tensorkeep.saver.engine.write import Target

#: For each key, the numbers of the processes that could write each piece.
Holders = Mapping[str, Mapping[Region, Sequence[int]]]


def assign_pieces(index: Index, holders: Holders) -> dict[tuple[str, Region], int]:
    """Give each piece in turn to its holder with the least to write. Tied keys stay together."""
    leaders = index.origin.tie_leaders(holders)
    owners: dict[tuple[str, Region], int] = {}
    chosen: dict[tuple[str, Region], int] = {}
    loads = Counter[int]()
    for key, pieces in holders.items():
        for region, processes in pieces.items():
            least = min(processes, key=loads.__getitem__)
            tied = chosen.setdefault((leaders.get(key, key), region), least)
            owners[key, region] = owner = tied if tied in processes else least
            loads[owner] += region.size * (index.tensors[key].itemsize or 1)
    return owners


@dataclass(frozen=True, slots=True)
class Coordinator:
    """A checkpoint that has been begun, and waits for the results of its `plans`."""

    #: By process. One with nothing to write has none.
    plans: Mapping[int, WritePlan]
    target: Target
    writer: CoordinatorWriter

    def commit(self, results: Mapping[int, WriteResult]) -> str:
        """Take each process's result, make the checkpoint visible, and return its path."""
        self.writer.accept([results.get(process) for process in self.plans])
        return self.target.commit(self.writer)


@contextmanager
def coordinating(target: Target, index: Index, holders: Holders) -> Iterator[Coordinator]:
    """Begin the checkpoint. Unless the block commits it, what was written is removed."""
    if reason := target.format.why_one_writer(target.storage):
        raise UnsupportedFormatError(
            f"{reason}, so several processes cannot write it. Nothing was changed. Save in the "
            "native format, and convert that."
        ).at(target.path)
    owners = assign_pieces(index, holders)
    # A bundle has a data file for each number, so processes with nothing to write get none.
    processes = sorted(set(owners.values()))
    numbers = {process: number for number, process in enumerate(processes)}
    options = replace(
        target.options,
        pieces={key: list(pieces) for key, pieces in holders.items()},
        shards={place: numbers[process] for place, process in owners.items()},
    )
    with replace(target, options=options).create(index) as writer:
        assert isinstance(writer, CoordinatorWriter)
        yield Coordinator(
            {processes[n]: plan for n, plan in writer.plans().items()}, target, writer
        )


def write_plan(plan: WritePlan, reader: Reader, target: Target, strategy: Strategy) -> WriteResult:
    """Store one process's pieces durably, from a reader that has them."""
    with plan.open(target.storage, target.path, plan).begin() as writer:
        Strategy(threads=strategy.threads).copy(reader, writer, target.storage)
        writer.commit()
    return writer.result
