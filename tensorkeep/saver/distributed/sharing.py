"""One checkpoint from several processes: plan the shares, write each where it lies, commit once.

A cluster's tasks, Dask's workers and the ranks of torch or JAX differ only in how the shares and
the receipts travel. Until the commit nothing is visible, so any failure leaves the path as it was.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.executor import Executor
from tensorkeep.formats import Index, Reader, Storage
from tensorkeep.formats.multiwriter import CoordinatorWriter, WritePlan
from tensorkeep.regions import Region
from tensorkeep.saver.engine.write import Target, move_task, plan_moves

#: For each key, the number of the process that writes each piece.
Owners = Mapping[str, Mapping[Region, int]]


@dataclass(frozen=True, slots=True)
class Plan:
    #: By process. One with nothing to write has none.
    shares: Mapping[int, WritePlan]
    _numbers: Mapping[int, int]
    _writer: CoordinatorWriter

    def commit(self, receipts: Mapping[int, Any]) -> str:
        """Make the checkpoint visible, and return its path."""
        self._writer.accept({self._numbers[each]: receipts.get(each) for each in self.shares})
        self._writer.commit()
        return self._writer.path


def require_shareable(target: Target) -> None:
    name, path = target.format.name, target.path
    if name == "native" or (name == "tf-bundle" and not target.storage.remote):
        return
    what = (
        "a bundle at a URL is made on one machine" if name == "tf-bundle" else f"{name} is one file"
    )
    raise UnsupportedFormatError(
        f"{path}: {what}, so several processes cannot write it. Nothing was changed. Save in the "
        "native format, and convert that.",
        path=path,
    )


@contextmanager
def coordinating(target: Target, index: Index, owners: Owners) -> Iterator[Plan]:
    """Begin the checkpoint. Unless the block commits it, what was written is removed."""
    require_shareable(target)
    # A bundle has a data file for each number, so processes with nothing to write get none.
    processes = sorted({process for found in owners.values() for process in found.values()})
    numbers = {process: number for number, process in enumerate(processes)}
    options = replace(
        target.options,
        pieces={key: list(found) for key, found in owners.items()},
        shards={
            (k, piece): numbers[p] for k, found in owners.items() for piece, p in found.items()
        },
    )
    target.refuse_namesake()
    with target.format.create(target.storage, target.path, index, options) as writer:
        assert isinstance(writer, CoordinatorWriter)
        yield Plan({processes[n]: share for n, share in writer.shares().items()}, numbers, writer)


def write_share(
    storage: Storage, path: str, share: WritePlan, reader: Reader, threads: int = 0
) -> Any:
    """Store a share durably, from a reader that has its pieces, and return the receipt."""
    with share.open(storage, path, share) as writer:
        moves = plan_moves(reader, share.pieces, writer.runs, in_order=writer.sequential)
        tasks = (move_task(reader, move, writer.write) for move in moves)
        waiting = max(reader.threads, storage.threads)
        Executor(threads=threads, timed=True).run(tasks, waiting=waiting)
        writer.commit()
    return writer.receipt
