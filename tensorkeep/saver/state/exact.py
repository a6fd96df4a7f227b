"""Restore a plain tree from a checkpoint that has just its keys, shapes and dtypes.

This is the usual resume, and there is nothing in it to plan. With many small tensors, planning
would take far longer than reading. Whatever differs in any way is left to `plan.py`, which also
makes every refusal.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from tensorkeep import tree
from tensorkeep.formats import Reader
from tensorkeep.regions import Region
from tensorkeep.runtime.frameworks.plain import PlainTree
from tensorkeep.saver.engine.read import Assignment, ReadGroup, assign_all
from tensorkeep.saver.mapping import MapReport, Match
from tensorkeep.tensors import GRAPH_KEY


def restore_exactly(reader: Reader, root: object) -> tuple[tuple[str, ...], MapReport] | None:
    """Return the keys that were set and their sources, or change nothing and return None."""
    origin = reader.index.origin
    # Names of layers or variables may show that equal keys are not the same tensors.
    if GRAPH_KEY in reader.tensors or origin.layer_names or origin.quantized:
        return None
    live = PlainTree.of(root)
    if live is None or not live.tensors or live.tensors != reader.tensors:
        return None
    is_mixed = 0 < len(live.order) < len(live.tensors)
    if (origin.order or is_mixed) and list(origin.order) != (live.order or list(live.tensors)):
        return None
    values = {key: tree.unflatten(x, {}) for key, x in reader.index.other_leaves().items()}
    kinds = {key: type(holder[name]) for key, (holder, name) in live.values.items()}
    if kinds != {key: type(value) for key, value in values.items()}:
        return None
    overlaps = dict(_overlaps(live))
    if not all(is_tie and reader.is_stored_once(*keys) for keys, is_tie in overlaps.items()):
        return None

    twins = {later for _, later in overlaps}
    work = [
        Assignment(key, key, info.shape, Region.whole(info.shape), piece)
        for (key, info), piece in zip(live.tensors.items(), live.pieces, strict=True)
        if key not in twins
    ]
    assign_all(reader, work, ReadGroup())
    for key, (holder, name) in live.values.items():
        holder[name] = values[key]
    return (*live.tensors, *live.values), MapReport(
        source=reader.path,
        template="<memory>",
        matches=_EqualKeys(live.tensors),
        open={},
        candidates={},
        kept={},
        unused=tuple(values),
        warnings=(),
    )


def _overlaps(live: PlainTree) -> Iterator[tuple[tuple[str, str], bool]]:
    """Give neighbours in memory that share some of it, and whether they are the very same."""
    keys, infos = list(live.tensors), list(live.tensors.values())
    starts = np.array(live.addresses, np.uint64)
    order = starts.argsort(kind="stable")
    stops = starts + np.array([info.nbytes for info in infos], np.uint64)
    for at in np.flatnonzero(stops[order[:-1]] > starts[order[1:]]):
        a, b = order[at : at + 2]
        yield (keys[a], keys[b]), starts[a] == starts[b] and infos[a] == infos[b]


class _EqualKeys(Mapping[str, Match]):
    """The matches of keys with themselves, which are made when they are asked for."""

    def __init__(self, keys: Mapping[str, object]) -> None:
        self._keys = keys

    def __getitem__(self, key: str) -> Match:
        if key not in self._keys:
            raise KeyError(key)
        return Match((key,), repr(key), "equal key")

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return repr(dict(self))
