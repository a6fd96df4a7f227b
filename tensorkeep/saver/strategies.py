"""How variables are moved: each strategy is a way to plan tasks for the one executor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tensorkeep import dtypes
from tensorkeep.errors import DeadlineExceededError
from tensorkeep.executor import Executor, Task, lane, limited
from tensorkeep.formats import Index, Reader, ReadItem, Writer
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.graph_mapping import ObjectGraph
from tensorkeep.regions import Region
from tensorkeep.saveable import Saveable, limits_of
from tensorkeep.saver.transfer import Target, batched, copy, lane_per_shard
from tensorkeep.tensors import GRAPH_KEY, TensorInfo

_MAX_LANES = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class Strategy:
    threads: int = 0
    #: Values up to this size wait in memory until all are read. Larger restores read twice instead.
    staging_bytes: int = 2 << 30
    #: Whether each device's share is one task, with a thread of its own.
    per_device: bool = False

    def _executor(self, devices: int) -> Executor:
        if not self.per_device:
            return Executor(threads=self.threads, timed=True)
        lanes = max(1, min(devices, _MAX_LANES))
        return Executor(threads=lanes, memory_bytes=lanes * Executor().memory_bytes, timed=True)

    def read(self, reader: Reader, items: Sequence[ReadItem], devices: Sequence[str]) -> None:
        """Fill `items`, each of which is for the device at the same place in `devices`."""
        shares = defaultdict(list)
        for item, device in zip(items, devices, strict=True):
            shares[device].append(item)
        lanes = (lane(reader.read_tasks(share), device) for device, share in shares.items())
        tasks = reader.keyed_tasks(items)
        replace(self._executor(len(shares)), abandon=True).run(lanes if self.per_device else tasks)

    def run(self, tasks: Sequence[tuple[str, Task]], *, abandon: bool = False) -> None:
        """Run tasks, each of which is for the device that is named beside it."""
        devices = dict.fromkeys(device for device, _ in tasks)
        lanes = (lane((task for at, task in tasks if at == each), each) for each in devices)
        executor = replace(self._executor(len(devices)), abandon=abandon)
        executor.run(lanes if self.per_device else (task for _, task in tasks))

    def write(
        self,
        saveables: Mapping[str, Sequence[Saveable]],
        target: Target,
        *,
        sharded: bool = False,
        graph: ObjectGraph | None = None,
    ) -> None:
        """Save each key's saveables. With `sharded`, every device gets a data file of its own."""
        limits = limits_of(each for found in saveables.values() for each in found)
        tensors = {key: found[0].info for key, found in saveables.items()}
        parts = {key: [(s.region, s.read()) for s in found] for key, found in saveables.items()}
        pieces = {
            key: [region for region, _ in found]
            for key, found in parts.items()
            if found[0][0].shape != tensors[key].shape
        }
        devices = sorted({each.device for found in saveables.values() for each in found})
        shards = {
            (key, each.region): devices.index(each.device)
            for key, found in saveables.items()
            for each in found
            if sharded or self.per_device
        }
        if graph is not None:
            tensors[GRAPH_KEY] = TensorInfo(dtypes.STRING, ())
            parts[GRAPH_KEY] = [(Region.whole(()), np.array(graph.to_bytes(), object))]
        target = replace(target, options=replace(target.options, pieces=pieces, shards=shards))
        reader = MemoryReader(Index(tensors), parts)
        planner = _lanes if self.per_device else batched
        try:
            with limited(limits):
                copy(reader, target, self._executor(len(devices)), planner)
        except DeadlineExceededError as error:
            raise DeadlineExceededError(
                f"{target.path}: the save was stopped: {error}. Nothing was changed. "
                "Raise the timeout, and save again.",
                path=target.path,
            ) from None


def _lanes(reader: Reader, writer: Writer) -> Iterator[Task]:
    return (replace(task, key=str(n)) for n, task in enumerate(lane_per_shard(reader, writer)))


BULK = Strategy()


class BaseSaverBuilder:
    """Moves one tensor at a time, for the least memory.

    A restore is still all or nothing, so it reads twice: once to check, and once to assign.
    """

    _strategy: ClassVar[Strategy] = Strategy(threads=1, staging_bytes=0)


class BulkSaverBuilder(BaseSaverBuilder):
    """Moves everything in one batched plan, on all threads. This is the default."""

    _strategy = BULK
