"""Pieces of weights: the parts of a tensor that a model's code takes apart and uses separately.

A fused projection has a piece for its queries, its keys and its values, a recurrent kernel one for
each gate, and a stack one for each layer. Most weights are one piece.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorkeep.dtypes import Array
from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.rules import head_rows
from tensorkeep.graph_mapping.values import Value
from tensorkeep.regions import Shape
from tensorkeep.tensors import TensorInfo


class Cut(NamedTuple):
    """The range from `start` to `stop` in each of the `groups` equal parts of an axis."""

    axis: int
    groups: int
    start: int
    stop: int

    def indices(self, length: int) -> Array:
        return np.arange(length).reshape(self.groups, -1)[:, self.start : self.stop].ravel()


@dataclass(frozen=True, slots=True)
class WeightPiece:
    key: str
    whole: TensorInfo
    cuts: tuple[Cut, ...] = ()

    @property
    def info(self) -> TensorInfo:
        shape = list(self.whole.shape)
        for cut in self.cuts:
            shape[cut.axis] = cut.groups * (cut.stop - cut.start)
        return replace(self.whole, shape=tuple(shape))

    def of(self, whole: Value) -> Value:
        """Return this piece of a value that has the shape of the whole weight."""
        for axis, groups, start, stop in self.cuts:
            shape = whole.info.shape
            if groups == 1:
                whole = values.cut(whole, axis, start, stop)
            else:
                rows = values.cut(_grouped(whole, axis, groups), axis + 1, start, stop)
                whole = values.reshaped(rows, _with(shape, axis, -1))
        return whole

    def put(self, array: Array, whole: Array) -> None:
        """Write this piece's values into an array of the whole weight."""
        shape, index = list(whole.shape), [slice(None)] * whole.ndim
        for axis, groups, start, stop in reversed(self.cuts):
            shape[axis : axis + 1] = groups, shape[axis] // groups
            index[axis : axis + 1] = slice(None), slice(start, stop)
        place = whole.reshape(shape)[tuple(index)]
        place[...] = array.reshape(place.shape)


def _with(shape: Shape, axis: int, *sides: int) -> Shape:
    return (*shape[:axis], *sides, *shape[axis + 1 :])


def _grouped(value: Value, axis: int, groups: int) -> Value:
    return values.reshaped(value, _with(value.info.shape, axis, groups, -1))


def joined(found: Mapping[WeightPiece, Value], depth: int = 0) -> Value:
    """Return the whole weight, from a value for each of its pieces."""
    if depth == len(next(iter(found)).cuts):
        return next(iter(found.values()))
    rows = sorted(grouped((piece.cuts[depth], piece) for piece in found).items())
    parts = [joined({piece: found[piece] for piece in row}, depth + 1) for _, row in rows]
    (axis, groups, *_), widths = rows[0][0], [cut.stop - cut.start for cut, _ in rows]
    if groups == 1:
        return values.concatenated(parts, axis)
    if len(widths) == 3 and widths[1] == widths[2] and widths[0] % widths[1] == 0:
        heads = groups * widths[0] // widths[1]
        return head_rows.qkv_by_head(values.concatenated(parts, axis), heads, groups, axis)
    whole = values.concatenated([_grouped(each, axis, groups) for each in parts], axis + 1)
    return values.reshaped(whole, _with(parts[0].info.shape, axis, -1))
