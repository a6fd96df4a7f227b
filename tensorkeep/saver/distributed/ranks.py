"""Save and restore a tree that is sharded over the processes of a torch.distributed or JAX job.

Every rank makes the same call. Rank 0 coordinates, and all go on or all raise.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from tensorkeep import dtypes
from tensorkeep.errors import CheckpointWarning, InvalidArgumentError
from tensorkeep.formats import Reader
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.formats.multiwriter import WritePlan, WriteResult
from tensorkeep.regions import Region
from tensorkeep.runtime.cluster.process_groups import ProcessGroup, process_group_of
from tensorkeep.saveable import Piece, Saveable
from tensorkeep.saver.distributed.tasks import TASKS, TaskGroup
from tensorkeep.saver.engine.coordinator import Coordinator, coordinating, write_plan
from tensorkeep.saver.engine.strategy import Strategy
from tensorkeep.saver.engine.write import Target
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import quoted

#: Replicas up to this size are compared. To compare larger ones would cost as much as writing them.
_COMPARED_BYTES = 64 << 10


@contextmanager
def group_of(tree: object) -> Iterator[TaskGroup]:
    """Give the processes that hold a tree. A failure in the block reaches all of them."""
    if (processes := process_group_of(tree)) is None:
        yield TASKS
    else:
        with processes:
            yield RankGroup(processes)


@dataclass(frozen=True, slots=True)
class _Holdings:
    """What one rank tells the coordinator of its tree."""

    tensors: Mapping[str, TensorInfo]
    #: For each key, its regions here, each with its checksum if it is small.
    regions: Mapping[str, Mapping[Region, int | None]]
    values: Mapping[str, str]


class RankGroup(TaskGroup):
    """The ranks of a job. Each writes and reads its own shards."""

    def __init__(self, processes: ProcessGroup) -> None:
        self._processes = processes

    def reaches(self, saveable: Saveable) -> bool:
        return not saveable.in_tasks

    def write(self, reader: Reader, target: Target, strategy: Strategy) -> str:
        assert isinstance(reader, MemoryReader)
        processes, index = self._processes, reader.index
        begun: list[Coordinator] = []
        differing: list[str] = []

        def begin(found: list[_Holdings]) -> list[WritePlan | None]:
            _require_alike(target.path, found)
            differing.extend(_differing(found))
            holders: dict[str, dict[Region, list[int]]] = defaultdict(lambda: defaultdict(list))
            for key, saveable in reader.saveables.items():  # A plain tensor is taken from rank 0.
                for rank, each in enumerate(found if saveable.is_sharded else found[:1]):
                    for region in each.regions[key]:
                        holders[key][region].append(rank)
            begun.append(cleanup.enter_context(coordinating(target, index, holders)))
            return [begun[0].plans.get(rank) for rank in range(processes.size)]

        def commit(results: list[WriteResult]) -> list[str]:
            return [begun[0].commit(dict(enumerate(results)))] * processes.size

        # After a failure the ranks meet before the clean-up, so that none is still writing.
        with ExitStack() as cleanup, processes:
            regions = {
                key: {at: _checksum(each.info, at, piece) for at, piece in each.pieces.items()}
                for key, each in reader.saveables.items()
            }
            values = {key: repr(leaf) for key, leaf in index.other_leaves().items()}
            plan = processes.round(_Holdings(index.tensors, regions, values), begin)
            path: str = processes.round(plan and write_plan(plan, reader, target, strategy), commit)
        if differing:
            warnings.warn(
                f"{target.path}: {quoted(differing)} differ between processes that each have them, "
                "and one process's were stored. To keep them all, gather them into a list first.",
                CheckpointWarning,
                stacklevel=4,
            )
        return path

    def agree(self, reader: Reader | None = None) -> None:
        require = partial(_require_one_checkpoint, reader.path) if reader else list
        self._processes.round(reader and reader.save_version, require)


def _checksum(info: TensorInfo, region: Region, piece: Piece) -> int | None:
    if not info.itemsize or not 0 < region.size * info.itemsize <= _COMPARED_BYTES:
        return None
    return crc32c(dtypes.stored_bytes(piece.read()))


def _require_alike(path: str, found: Sequence[_Holdings]) -> None:
    first = found[0].tensors
    for rank, each in enumerate(found):
        if keys := [k for k in {**first, **each.tensors} if first.get(k) != each.tensors.get(k)]:
            raise InvalidArgumentError(
                f"processes 0 and {rank} do not both have {quoted(keys)} with one shape and "
                "dtype. Nothing was written. Every process must save the same tree."
            ).at(path, keys)


def _differing(found: Sequence[_Holdings]) -> list[str]:
    seen: dict[tuple[str, Region | None], set[object]] = defaultdict(set)
    names = {key: None for each in found for key in each.values}
    for each in found:
        for key in names:
            seen[key, None].add(each.values.get(key))
        for key, regions in each.regions.items():
            for region, checksum in regions.items():
                seen[key, region].add(checksum)
    return list({key: None for (key, _), versions in seen.items() if len(versions) > 1})


def _require_one_checkpoint(path: str, versions: list[object]) -> list[object]:
    if others := [rank for rank, each in enumerate(versions) if each != versions[0]]:
        raise InvalidArgumentError(
            f"processes 0 and {others[0]} have opened different checkpoints. Nothing was "
            "restored. Give them the same path, and do not save over it meanwhile."
        ).at(path)
    return versions
