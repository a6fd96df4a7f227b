"""How the work of a save or a restore is spread over threads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkeep import regions
from tensorkeep.executor import Executor, Progress, Task, by_tensor, lane
from tensorkeep.formats import Reader, ReadItem, Storage, Writer
from tensorkeep.regions import Region
from tensorkeep.saver.engine.moves import move_task, plan_moves

_MAX_LANES = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class Strategy:
    """Groups the same reads and writes into tasks in different ways, and runs them."""

    threads: int = 0
    #: Where files cannot be held open, values up to this size wait in memory until all are read.
    staging_bytes: int = 2 << 30
    #: Whether all the work for one device, or one data file, is one task with a thread of its own.
    per_device: bool = False
    #: Whether each tensor is read on its own, so that damage between tensors stops none of them.
    per_tensor: bool = False
    progress: Progress | None = None

    def read(self, reader: Reader, items: Sequence[tuple[str, ReadItem]]) -> None:
        """Fill the items, each of which is for the device named beside it."""
        shares = defaultdict(list)
        for device, item in items:
            shares[device if self.per_device else ""].append(item)
        if self.per_device:
            tasks = [lane(reader.read_tasks(share), device) for device, share in shares.items()]
        else:
            tasks = list(reader.keyed_tasks(shares[""]))
        self._run(tasks, reader, reader.threads, abandon=True)

    def scan(self, reader: Reader, wanted: Sequence[tuple[str, str, Region]]) -> None:
        """Check the regions, each of which is for the device named before its key."""
        shares = defaultdict(list)
        for device, key, region in wanted:
            shares[device if self.per_device else ""].append((key, region))
        if self.per_device:
            tasks = [lane(reader.scan_tasks(share), device) for device, share in shares.items()]
        else:
            plan, size = reader.scan_tasks, regions.BLOCK_BYTES
            tasks = list(by_tensor(plan, shares[""], lambda each: each[0], reader.nbytes, size))
        self._run(tasks, reader, reader.threads, abandon=True)

    def copy(self, reader: Reader, writer: Writer, storage: Storage) -> None:
        """Give `writer` all that it takes, from `reader`."""
        self._run(
            list(self._copy_tasks(reader, writer)), reader, max(reader.threads, storage.threads)
        )

    def _copy_tasks(self, reader: Reader, writer: Writer) -> Iterator[Task]:
        keys, in_order = writer.index.tensors, writer.sequential
        if not self.per_device:
            for group in ([key] for key in keys) if self.per_tensor else [keys]:
                moves = plan_moves(reader, group, writer.runs, in_order=in_order)
                yield from (move_task(reader, move, writer.write) for move in moves)
            return
        shards: dict[int, dict[str, list[Sequence[Region]]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for key in keys:  # A writer may join the pieces into fewer runs.
            for piece, run in zip(writer.pieces(key), writer.runs(key), strict=False):
                shards[writer.options.shard_of(key, piece)][key].append(run)
        for number, runs in shards.items():
            moves = plan_moves(reader, runs, runs.__getitem__, in_order=True)
            yield lane((move_task(reader, move, writer.write) for move in moves), str(number))

    def _run(self, tasks: list[Task], reader: Reader, waiting: int, abandon: bool = False) -> None:
        lanes = max(1, min(len(tasks), _MAX_LANES)) if self.per_device else 0
        executor = Executor(
            threads=lanes or self.threads or threads_for(reader, waiting),
            memory_bytes=Executor().memory_bytes * (lanes or 1),
            progress=self.progress,
            timed=True,
            abandon=abandon,
        )
        executor.run(tasks, waiting=waiting)


BULK = Strategy()


def threads_for(reader: Reader, waiting: int) -> int:
    """Return 1 for thousands of tiny local tensors, which would contend for the GIL, or else 0."""
    if (count := len(reader.tensors)) < 1000 or waiting:
        return 0
    return int(sum([info.nbytes or 0 for info in reader.tensors.values()]) <= count << 14)
