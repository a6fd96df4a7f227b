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
from tensorkeep.runtime.variable import VariableSaveable
from tensorkeep.saveable import limits_of
from tensorkeep.saver.distributed.places import Place
from tensorkeep.saver.engine.write import Target, batched, copy, lane_per_shard
from tensorkeep.tensors import GRAPH_KEY, TensorInfo

_MAX_LANES = 64


def is_remote(saveable: object) -> bool:
    return isinstance(saveable, VariableSaveable) and saveable.remote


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
        saveables: Mapping[str, Sequence[VariableSaveable]],
        target: Target,
        place: Place,
        *,
        sharded: bool = False,
        graph: ObjectGraph | None = None,
    ) -> None:
        """Save each key's saveables. With `sharded`, every device gets a data file of its own.

        If some live in tasks, every process gets one instead, and finds the target at `place`.
        """
        limits = limits_of(each for found in saveables.values() for each in found)
        tensors = {key: found[0].info for key, found in saveables.items()}
        away = {key: [s for s in found if s.remote] for key, found in saveables.items()}
        parts = {
            key: [(each.region, each.lend()) for each in found if not each.remote]
            for key, found in saveables.items()
        }
        if graph is not None:
            tensors[GRAPH_KEY] = TensorInfo(dtypes.STRING, ())
            parts[GRAPH_KEY] = [(Region.whole(()), np.array(graph.to_bytes(), object))]
        try:
            with limited(limits):
                if any(away.values()):
                    from tensorkeep.saver.distributed import tasks

                    tasks.save(target, place, Index(tensors), parts, away, self.threads)
                else:
                    self._copy(MemoryReader(Index(tensors), parts), saveables, target, sharded)
        except DeadlineExceededError as error:
            raise DeadlineExceededError(
                f"{target.path}: the save was stopped: {error}. Nothing was changed. "
                "Raise the timeout, and save again.",
                path=target.path,
            ) from None

    def _copy(
        self,
        reader: Reader,
        saveables: Mapping[str, Sequence[VariableSaveable]],
        target: Target,
        sharded: bool,
    ) -> None:
        pieces = {
            key: [each.region for each in found]
            for key, found in saveables.items()
            if found[0].region.shape != found[0].info.shape
        }
        devices = sorted({each.device for found in saveables.values() for each in found})
        shards = {
            (key, each.region): devices.index(each.device)
            for key, found in saveables.items()
            for each in found
            if sharded or self.per_device
        }
        target = replace(target, options=replace(target.options, pieces=pieces, shards=shards))
        copy(reader, target, self._executor(len(devices)), _lanes if self.per_device else batched)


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
