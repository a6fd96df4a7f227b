"""Save a tree whose tensors are sharded over the processes of a torch.distributed or JAX job."""

from __future__ import annotations

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

from tensorkeep import dtypes
from tensorkeep.errors import CheckpointWarning, InvalidArgumentError
from tensorkeep.formats import Index
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.memory import MemoryReader, Part, Parts
from tensorkeep.regions import Region
from tensorkeep.runtime.cluster.process_groups import JaxGroup, ProcessGroup, TorchGroup
from tensorkeep.runtime.frameworks import dtensor, jax, torch
from tensorkeep.saver.distributed.sharing import Owners, Plan, coordinating, write_share
from tensorkeep.saver.engine.write import Target, announce
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import quoted

#: Replicas up to this size are compared. To compare larger ones would cost as much as writing them.
_COMPARED_BYTES = 64 << 10


def group_of(tree: object) -> AbstractContextManager[ProcessGroup | None]:
    """Give the job's processes if the tree has sharded tensors, and otherwise None.

    This comes before any check, so that a process which fails one can tell the others.
    """
    if TorchGroup.is_running() or JaxGroup.is_running():
        for leaf in _leaves(tree):
            if dtensor.is_dtensor(leaf) and TorchGroup.is_running():
                return TorchGroup()
            if jax.is_spread(leaf) and JaxGroup.is_running():
                return JaxGroup()
    return nullcontext()


def _leaves(root: object) -> Iterator[object]:
    waiting: list[Any] = [root]
    seen: dict[int, object] = {}
    while waiting:
        if id(node := waiting.pop()) in seen or isinstance(node, type):
            continue
        yield seen.setdefault(id(node), node)
        if isinstance(node, dict | list | tuple):
            waiting += node.values() if isinstance(node, dict) else node
        elif torch.is_optimizer(node):  # A new one has no state yet.
            waiting.append(node.param_groups)
        elif all(callable(getattr(node, m, None)) for m in ("state_dict", "load_state_dict")):
            waiting.append(node.state_dict())
        elif "jax.tree_util" in sys.modules:
            waiting += sys.modules["jax.tree_util"].tree_leaves(node)


@dataclass(frozen=True, slots=True)
class _Holdings:
    """What one process tells the first."""

    tensors: Mapping[str, TensorInfo]
    #: For each key, its regions here, each with its checksum if it is small.
    regions: Mapping[str, Mapping[Region, int | None]]
    values: Mapping[str, str]


def save(
    group: ProcessGroup,
    cleanup: ExitStack,
    target: Target,
    index: Index,
    parts: Mapping[str, Parts],
    sharded: Sequence[str],
    values: Mapping[str, object],
) -> None:
    """`cleanup` must outlast the group's block, so that nothing is removed while others write."""
    plans: list[Plan] = []
    differing: list[str] = []

    def begin(found: list[_Holdings]) -> list[Any]:
        _require_alike(target.path, found)
        differing.extend(_differing(found))
        owners = _dealt(index, found, set(sharded))
        plans.append(cleanup.enter_context(coordinating(target, index, owners)))
        return [plans[0].shares.get(rank) for rank in range(group.size)]

    def commit(receipts: list[Any]) -> list[None]:
        plans[0].commit(dict(enumerate(receipts)))
        announce(target)
        return [None] * group.size

    regions = {k: {p[0]: _checksum(index.tensors[k], p) for p in own} for k, own in parts.items()}
    texts = {key: repr(value) for key, value in values.items()}
    share = group.round(_Holdings(index.tensors, regions, texts), begin)
    reader = MemoryReader(index, parts)
    group.round(share and write_share(target.storage, target.path, share, reader), commit)
    if differing:
        warnings.warn(
            f"{target.path}: {quoted(differing)} differ between processes that each have them, and "
            "one process's were stored. To keep them all, gather them into a list first.",
            CheckpointWarning,
            stacklevel=3,
        )


def _checksum(info: TensorInfo, part: Part) -> int | None:
    region, values = part
    if not info.itemsize or not 0 < region.size * info.itemsize <= _COMPARED_BYTES:
        return None
    return crc32c(dtypes.stored_bytes(values() if callable(values) else values))


def _require_alike(path: str, found: Sequence[_Holdings]) -> None:
    first = found[0].tensors
    for rank, each in enumerate(found):
        if keys := [k for k in {**first, **each.tensors} if first.get(k) != each.tensors.get(k)]:
            raise InvalidArgumentError(
                f"{path}: processes 0 and {rank} do not both have {quoted(keys)} with one shape "
                "and dtype. Nothing was written. Every process must save the same tree.",
                path=path,
                keys=keys,
            )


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


def _dealt(index: Index, found: Sequence[_Holdings], sharded: set[str]) -> Owners:
    """A replica goes to the holder with the least to write, and a plain tensor to the first."""
    leaders = {key: tie[0] for tie in index.origin.ties for key in tie}
    owners: dict[str, dict[Region, int]] = {key: {} for key in index.tensors}
    loads = Counter[int]()
    for key, info in index.tensors.items():
        holders = defaultdict(list)
        for rank, each in enumerate(found if key in sharded else found[:1]):
            for region in each.regions[key]:
                holders[region].append(rank)
        for region, ranks in holders.items():
            tied = owners.get(leaders.get(key, key), {}).get(region)
            owners[key][region] = owner = (
                tied if tied in ranks else min(ranks, key=loads.__getitem__)
            )
            loads[owner] += region.size * (info.itemsize or 1)
    return owners


def require_one_checkpoint(path: str, versions: list[object]) -> list[object]:
    if others := [rank for rank, each in enumerate(versions) if each != versions[0]]:
        raise InvalidArgumentError(
            f"{path}: processes 0 and {others[0]} have opened different checkpoints. Nothing was "
            "restored. Give them the same path, and do not save over it meanwhile.",
            path=path,
        )
    return versions
