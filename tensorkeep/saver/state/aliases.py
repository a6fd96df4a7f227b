"""Find the tensors of a tree that share memory, and refuse stored values that cannot all hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import Mismatch
from tensorkeep.formats import Reader
from tensorkeep.graph_mapping.match import KeyMatch
from tensorkeep.regions import Region
from tensorkeep.saveable import Memory, Saveable
from tensorkeep.saver.state.restore_view import RestoreView
from tensorkeep.text import quoted


def groups_of(view: RestoreView, reader: Reader) -> dict[str, list[str]]:
    """Return each key that has to be read, with all the keys of its tensor."""
    # To a new tree, one NumPy array in two places is two descriptions and not a tie.
    ties = [tie for tie in view.ties() if view.in_place or view.saveables[tie[0]].framework]
    groups = {key: [key] for key in reader.tensors}
    conflicts: list[Mismatch] = []
    for tie in ties:
        if sourced := [key for key in tie if key in groups]:
            conflicts += _differing(reader, sourced, view.saveables[tie[0]])
            groups[sourced[0]] = list(tie)
            for key in sourced[1:]:
                del groups[key]
    if view.in_place:
        memories = {key: memory for key in groups if (memory := view.saveables[key].memory)}
        for cluster in _clusters(memories):
            conflicts += _overwritten(reader, view.saveables, cluster)
            for piece in (p for key in cluster for p in view.saveables[key].pieces.values()):
                piece.overlaps = True
    if conflicts:
        advice = "Give each memory of its own, or drop one of the stored tensors with a rule."
        KeyMatch({}, conflicts, ()).require(view.where, advice)
    return groups


def _read(reader: Reader, key: str, saveable: Saveable) -> list[Array]:
    found = (
        [reader.read(key, at) for at in saveable.pieces]
        if saveable.is_sharded
        else reader.borrow([key])
    )
    return list(map(_bits, found))


def _bits(values: Array) -> Array:
    return (
        values if values.dtype == object else np.frombuffer(dtypes.stored_bytes(values), np.uint8)
    )


def _differing(reader: Reader, tie: list[str], saveable: Saveable) -> Iterator[Mismatch]:
    def is_equal(key: str, region: Region) -> bool:
        slabs = region.slabs(saveable.info.itemsize)
        pairs = zip(reader.stream(tie[0], slabs), reader.stream(key, slabs), strict=True)
        # Each stream is run to its end, where damage shows that would pass for a difference.
        return all([np.array_equal(_bits(first), _bits(second)) for first, second in pairs])  # noqa: C419

    regions = saveable.pieces if saveable.is_sharded else [Region.whole(saveable.info.shape)]
    for key in (key for key in tie[1:] if not reader.is_stored_once(tie[0], key)):
        if not all(is_equal(key, region) for region in regions):
            why = f"{tie[0]!r} and {key!r} are one tensor here, but their stored values differ"
            yield Mismatch("ambiguous", key, (tie[0], key), why)


def _extent(memory: Memory) -> tuple[int, int]:
    """Return the first address of a tensor, and the one after its last."""
    low, high = memory.address, memory.address + memory.itemsize
    for side, step in zip(memory.shape, memory.strides, strict=True):
        low, high = low + min(step, 0) * (side - 1), high + max(step, 0) * (side - 1)
    return low, high


def _may_repeat(memory: Memory) -> bool:
    """Tell whether a tensor's own elements may overlap, as those of a sliding window do."""
    reach = memory.itemsize
    for step, side in sorted(zip(map(abs, memory.strides), memory.shape, strict=True)):
        if side > 1 and step < reach:
            return True
        reach += step * (side - 1)
    return False


def _clusters(memories: Mapping[str, Memory]) -> Iterator[dict[str, Memory]]:
    """Give the sets of tensors whose extents meet, though their elements need not."""
    clusters: list[dict[str, Memory]] = []
    end = ("", 0)
    for device, (low, high), key in sorted((m.device, _extent(m), k) for k, m in memories.items()):
        if (device, low) >= end:
            clusters.append({})
        clusters[-1][key] = memories[key]
        end = max(end, (device, high))
    return (each for each in clusters if len(each) > 1 or any(map(_may_repeat, each.values())))


def _overwritten(
    reader: Reader, saveables: Mapping[str, Saveable], cluster: Mapping[str, Memory]
) -> Iterator[Mismatch]:
    """Rehearse the restore in scratch memory, and find the tensors that lose their values."""
    lows, highs = zip(*map(_extent, cluster.values()), strict=True)
    start = min(lows)
    scratch = np.empty(max(highs) - start, np.uint8)

    def place_and_values(key: str) -> tuple[Array, Array]:
        _, address, shape, strides, size = cluster[key]
        place: Array = np.ndarray((*shape, size), np.uint8, scratch, address - start, (*strides, 1))
        (values,) = _read(reader, key, saveables[key])
        if values.dtype == object:
            values = np.array(list(map(hash, values.flat)), np.intp).view(np.uint8)
        return place, values.reshape(place.shape)

    for key in cluster:
        np.copyto(*place_and_values(key))
    if lost := [key for key in cluster if not np.array_equal(*place_and_values(key))]:
        others = quoted(key for key in cluster if key != lost[0]) or "itself"
        why = f"{lost[0]!r} overlaps {others} in memory, and the stored values there differ"
        yield Mismatch("ambiguous", lost[0], tuple(cluster), why)
