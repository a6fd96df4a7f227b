"""Find how a forward pass takes a weight apart, either itself or after a product with it.

The operations from the weight up to the slices are run again, on arrays that hold each element's
index along one axis and with ones for everything else. They are affine in the weight, so each slice
shows the indices that it was computed from.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.runtime.tracing.tape import TapeNode
from tensorkeep.saver.porting.example import array_of
from tensorkeep.saver.porting.pieces import Cut

#: For each axis of a weight, the indices that a tensor is made from.
_Box = tuple[frozenset[int], ...]
_PRODUCTS = ("product", "convolution")
#: A product, its bias and a recurrent layer's state may come between a weight and its slices.
_MAX_SUMS = 3
#: By the bytes of a dtype, the base in which indices are written, so that each digit is exact.
_BASES = {1: 2, 2: 8, 4: 1 << 14, 8: 1 << 14}


@dataclass(frozen=True, slots=True)
class WeightSplit:
    """The pieces of one weight, each as its cuts."""

    pieces: list[tuple[Cut, ...]]
    #: For each node from the weight up to the slices, the numbers of the pieces that it holds.
    held: dict[int, list[int]]


def splits_of(nodes: Sequence[TapeNode], users: Sequence[Sequence[int]]) -> dict[int, WeightSplit]:
    """Return the splits of the weights that have several pieces, by the weight's node."""
    found = {}
    for at in (at for at, node in enumerate(nodes) if node.key and node.size > 1):
        for through_products in (True, False):
            paths = _Paths(nodes, users, at, through_products)
            if split := paths.split():
                found[at] = split
                break
    return found


class _Paths:
    """The nodes that are affine in one weight, as far as they lead to a slice."""

    def __init__(
        self, nodes: Sequence[TapeNode], users: Sequence[Sequence[int]], start: int, products: bool
    ) -> None:
        self._nodes, self._users, self._start = nodes, users, start
        self._shape = nodes[start].shape
        #: For each node, its input that comes from the weight, and whether a product is behind it.
        self._parents, self._multiplied = {start: start}, {start: False}
        pending = [(start, 0)]
        for at, sums in pending:
            for user in (each for each in users[at] if each not in self._parents):
                node, is_past = nodes[user], self._multiplied[at]
                is_mixing = node.kind == "add" or (node.kind in _PRODUCTS and not is_past)
                is_plain = node.kind in ("move", "join")[: 1 + products] or _is_slice(node)
                is_passed = is_plain or (products and is_mixing and sums < _MAX_SUMS)
                if is_passed and node.is_floating and node.size:
                    self._parents[user], self._multiplied[user] = at, is_past or is_mixing
                    pending.append((user, sums + is_mixing))
        ends = [at for at in self._parents if self._is_narrower(at)]
        self._useful = {start}
        for at in ends:
            while at not in self._useful:
                self._useful.add(at)
                at = self._parents[at]

    def _is_narrower(self, at: int) -> bool:
        node = self._nodes[at]
        return _is_slice(node) and node.size < self._nodes[self._parents[at]].size

    def split(self) -> WeightSplit | None:
        if len(self._useful) < 3:
            return None
        try:
            boxes = self._boxes()
        except Exception:  # An operation that cannot be run on its own hides what it does.
            return None
        ends, inner = self._ends(boxes)
        distinct = list(dict.fromkeys(boxes[at] for at in ends if all(boxes[at])))
        axes = [{box[axis] for box in distinct} for axis in range(len(self._shape))]
        is_grid = len({boxes[at] for at in ends}) > 1 and len(distinct) == math.prod(map(len, axes))
        if not is_grid or any(
            sum(map(len, x)) != n for x, n in zip(axes, self._shape, strict=True)
        ):
            return None
        cuts = [
            {each: _cut(axis, each, self._shape[axis]) for each in found}
            for axis, found in enumerate(axes)
        ]
        if any(None in x.values() or len({c and c.groups for c in x.values()}) > 1 for x in cuts):
            return None
        if self._are_joined_again(ends):
            return None
        distinct.sort(key=lambda box: [*map(min, box)])
        return WeightSplit(
            [
                tuple(
                    cut for x, own in zip(cuts, box, strict=True) if len(x) > 1 and (cut := x[own])
                )
                for box in distinct
            ],
            {
                at: [
                    n
                    for n, box in enumerate(distinct)
                    if all(map(frozenset.__le__, box, boxes[at]))
                ]
                for at in (*inner, *ends)
            },
        )

    def _ends(self, boxes: Mapping[int, _Box]) -> tuple[list[int], list[int]]:
        """Return the nodes at which the weight's parts go their own ways, and those before them."""
        leads_on = set()
        for at in sorted(boxes, reverse=True):
            if at in leads_on or boxes[at] != boxes[self._parents[at]]:
                leads_on.add(self._parents[at])
        ends, inner, pending = [], [], [self._start]
        for at in pending:
            is_cut = self._multiplied[at] and boxes[at] != boxes[self._parents[at]]
            if is_cut or at not in leads_on:
                ends.append(at)
                continue
            inner.append(at)
            used = [user for user in self._users[at] if self._is_used(user)]
            pending += (user for user in used if user in boxes and self._parents[user] == at)
            ends += [at] * any(user not in boxes for user in used)
        return ends, inner

    def _is_used(self, at: int) -> bool:
        """Tell whether a node is more than a view that leads nowhere. An unused slice counts."""
        return self._nodes[at].kind != "move" or any(map(self._is_used, self._users[at]))

    def _are_joined_again(self, ends: Sequence[int]) -> bool:
        """Tell whether the slices soon meet again, as the halves of a rotary embedding do."""

        def joins(at: int, steps: int) -> Iterator[int]:
            for user in self._users[at] if steps else ():
                if self._nodes[user].kind == "join":
                    yield user
                if self._nodes[user].kind in ("join", "move", "slice", "multiply", "add"):
                    yield from joins(user, steps - 1)

        slices = grouped((self._parents[at], at) for at in ends if self._multiplied[at]).values()
        return any(len(x) == 2 and {*joins(x[0], 6)} & {*joins(x[1], 6)} for x in slices)

    def _boxes(self) -> dict[int, _Box]:
        weight, order = self._nodes[self._start], sorted(self._useful)
        zeros, ones = (self._run(np.full((), n), order) for n in (0, 1))
        base = _BASES[min(dtypes.ITEM_SIZES[self._nodes[at].dtype] for at in order)]
        found: dict[int, list[frozenset[int]]] = {at: [] for at in order}
        for axis, length in enumerate(weight.shape):
            indices = {at: np.where(ones[at] == zeros[at], np.nan, 0) for at in order[1:]}
            for digit in range(math.ceil(math.log(length, base))):
                line = np.arange(length) // base**digit % base
                line = line.reshape(-1, *[1] * (len(weight.shape) - axis - 1))
                for at, array in self._run(line, order).items():
                    with np.errstate(all="ignore"):
                        digits = np.rint((array - zeros[at]) / (ones[at] - zeros[at]))
                    indices[at] = indices[at] + digits * base**digit
            found[self._start].append(frozenset(range(length)))
            summed, shown = set(), {self._start: found[self._start][axis]}
            for at in order[1:]:
                node, parent, seen = self._nodes[at], self._parents[at], np.unique(indices[at])
                own, before = frozenset(seen[np.isfinite(seen)].tolist()), found[parent][axis]
                if parent in summed or (node.kind in _PRODUCTS and own != shown[parent]):
                    summed.add(at)
                shown[at] = own
                is_cut = _is_slice(node) and (not own or (at not in summed and own < before))
                found[at].append(frozenset(map(int, own)) if is_cut else before)
        return {at: tuple(box) for at, box in found.items()}

    def _run(self, weight: Array, order: Sequence[int]) -> dict[int, Array]:
        """Run the nodes in `order` with `weight` broadcast to the weight's shape."""
        tensors, results = (
            {self._start: _filled(self._nodes[self._start], weight)},
            dict[Any, Any](),
        )
        for at in order[1:]:
            node = self._nodes[at]
            assert node.run
            if node.run not in results:
                other = np.full((), int(node.kind in _PRODUCTS))
                inputs = [
                    tensors[x] if x == self._parents[at] else _filled(self._nodes[x], other, node)
                    for x in node.inputs
                ]
                results[node.run] = node.run(inputs)
            tensors[at] = results[node.run][node.place]
        return {at: array_of(tensors[at]).astype(np.float32) for at in order[1:]}


def _is_slice(node: TapeNode) -> bool:
    """Tell whether it is a slice, or an activation at constant indices."""
    is_indexed = node.kind == "lookup" and node.is_activation and len(node.inputs) == 1
    return is_indexed or node.kind == "slice"


def _filled(node: TapeNode, array: Array, user: TapeNode | None = None) -> Any:
    """Return a tensor like a node's that repeats `array`. A bias of `user` is zero."""
    assert node.make
    is_bias = user is not None and not node.is_activation and len(node.shape) < 2
    values = np.broadcast_to(array * (not is_bias), node.shape)
    return node.make(values.astype(dtypes.numpy_dtype(node.dtype), order="C"))


def _cut(axis: int, indices: frozenset[int], length: int) -> Cut | None:
    """Return the cut that has just these indices, if there is one."""
    start = min(indices)
    width = next(n for n in range(1, length + 1) if start + n not in indices)
    cut = Cut(axis, len(indices) // width, start, start + width)
    fits = length % cut.groups == 0 and set(cut.indices(length).tolist()) == indices
    return cut if fits else None
