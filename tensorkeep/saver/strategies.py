"""How variables are moved: each strategy is a way to plan tasks for the one executor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tensorkeep import dtypes
from tensorkeep.executor import Executor, lane
from tensorkeep.formats import Index, Reader, ReadItem
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.graph_mapping import ObjectGraph
from tensorkeep.regions import Region
from tensorkeep.saveable import Saveable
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
            return Executor(threads=self.threads)
        lanes = max(1, min(devices, _MAX_LANES))
        return Executor(threads=lanes, memory_bytes=lanes * Executor().memory_bytes)

    def read(self, reader: Reader, items: Sequence[ReadItem], devices: Sequence[str]) -> None:
        """Fill `items`, each of which is for the device at the same place in `devices`."""
        shares = defaultdict(list)
        for item, device in zip(items, devices, strict=True):
            shares[device].append(item)
        lanes = (lane(reader.read_tasks(share)) for share in shares.values())
        self._executor(len(shares)).run(lanes if self.per_device else reader.read_tasks(items))

    def write(
        self,
        saveables: Mapping[str, Sequence[Saveable]],
        target: Target,
        *,
        sharded: bool = False,
        graph: ObjectGraph | None = None,
    ) -> None:
        """Save each key's saveables. With `sharded`, every device gets a data file of its own."""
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
        planner = lane_per_shard if self.per_device else batched
        copy(MemoryReader(Index(tensors), parts), target, self._executor(len(devices)), planner)


BULK = Strategy()


class BaseSaverBuilder:
    """Moves one tensor at a time, for the least memory.

    A restore is still all or nothing, so it reads twice: once to check, and once to assign.
    """

    _strategy: ClassVar[Strategy] = Strategy(threads=1, staging_bytes=0)


class BulkSaverBuilder(BaseSaverBuilder):
    """Moves everything in one batched plan, on all threads. This is the default."""

    _strategy = BULK
