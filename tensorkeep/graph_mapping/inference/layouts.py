"""List the ways in which one tensor's elements could lie in another, going by shapes alone.

No file shows which is right. They are for a forward pass to choose from.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import lru_cache
from typing import NamedTuple

from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.rules import head_rows
from tensorkeep.graph_mapping.values import Value
from tensorkeep.regions import Shape

#: With more axes than this, those of a tensor are taken to be in order.
_MAX_AXES = 5


class AxisLayout(NamedTuple):
    """Transpose the source, reshape it, and transpose again. Axes of length 1 do not count."""

    source_axes: tuple[int, ...]
    #: The target's axes, in the order in which they come after the reshape.
    target_axes: tuple[int, ...]
    #: Whether the axes that it merges or splits keep their order.
    is_plain: bool = True

    def apply(self, value: Value, shape: Shape) -> Value:
        first, second, _ = self
        if first != (*sorted(first),):
            long = [axis for axis, side in enumerate(value.info.shape) if side > 1]
            ones = [axis for axis in range(len(value.info.shape)) if axis not in long]
            # Where it can, one transpose also brings the axes of length 1 to their places.
            order = iter(long[axis] for axis in first)
            is_all = _long(shape) == tuple(value.info.shape[long[axis]] for axis in first)
            if is_all and len(shape) == len(value.info.shape):
                axes = [next(order) if side > 1 else ones.pop() for side in shape]
            else:
                axes = [*ones, *order]
            value = values.transposed(value, axes)
        if second != (*sorted(second),):
            value = values.with_shape(value, tuple(_long(shape)[axis] for axis in second))
            value = values.transposed(value, [*map(second.index, range(len(second)))])
        return values.with_shape(value, shape)


def _long(shape: Shape) -> Shape:
    return tuple(side for side in shape if side != 1)


@lru_cache(maxsize=1 << 10)
def layouts(source: Shape, target: Shape) -> list[AxisLayout]:
    """Return the distinct layouts that only merge axes or only split them, the simplest first."""
    source, target = _long(source), _long(target)

    def orders(shape: Shape) -> list[tuple[tuple[int, ...], list[int]]]:
        every = itertools.permutations(range(len(shape)))
        return [
            (axes, [*itertools.accumulate((shape[axis] for axis in axes), operator.mul)])
            for axes in itertools.islice(every, None if len(shape) <= _MAX_AXES else 1)
        ]

    ranked = sorted(
        (
            _reversals(first, ours, theirs) + _reversals(second, theirs, ours),
            _breaks(first) + _breaks(second),
            _breaks(second),
            AxisLayout(first, second),
        )
        for (first, ours), (second, theirs) in itertools.product(orders(source), orders(target))
        if {*ours} <= {*theirs} or {*theirs} <= {*ours}
    )
    distinct: dict[object, AxisLayout] = {}
    for reversals, _, _, layout in ranked:
        distinct.setdefault(
            _landings(layout, source, target), layout._replace(is_plain=not reversals)
        )
    return list(distinct.values())


def _reversals(axes: Sequence[int], ours: Sequence[int], theirs: Sequence[int]) -> int:
    """Count the axes that are out of order among those that make one axis of the other tensor."""
    pairs = zip(itertools.pairwise(axes), ours, strict=False)
    return sum(b < a for (a, b), boundary in pairs if boundary not in theirs)


def _breaks(axes: tuple[int, ...]) -> int:
    """Count the axes that do not follow the one that they followed before."""
    return sum(b != a + 1 for a, b in itertools.pairwise(axes))


def _landings(layout: AxisLayout, source: Shape, target: Shape) -> tuple[int, ...]:
    """Return where a few of the target's elements lie in the source, which tells layouts apart."""

    def moved(flat: int, shape: Shape, axes: tuple[int, ...], *, back: bool) -> int:
        turned = [shape[axis] for axis in axes]
        total = 0
        for place, axis in enumerate(axes):
            strides = math.prod(shape[axis + 1 :]), math.prod(turned[place + 1 :])
            total += flat // strides[back] % shape[axis] * strides[not back]
        return total

    samples = (number * 1_000_003 % max(math.prod(target), 1) for number in range(1, 25))
    middles = (moved(each, target, layout.target_axes, back=False) for each in samples)
    return tuple(moved(each, source, layout.source_axes, back=True) for each in middles)


class Shuffle(NamedTuple):
    """Within each `period` of an axis, transpose `rows` by `columns` runs of `run` elements.

    That covers rotary pairs and halves, a flatten's order, a pixel shuffle and interleaved heads.
    What a period has beyond them stays, as with a partial rotary embedding.
    """

    period: int
    rows: int
    columns: int
    run: int = 1

    def apply(self, value: Value, axis: int) -> Value:
        shape, span = value.info.shape, self.rows * self.columns * self.run
        axis = values.checked_axis(axis, value.info)
        count, before, after = shape[axis] // self.period, shape[:axis], shape[axis + 1 :]
        if span < self.period:
            whole = values.reshaped(value, [*before, count, self.period, *after])
            first, rest = values.split(whole, axis + 1, 2, [span, self.period - span])
            parts = [self._replace(period=span).apply(first, axis + 1), rest]
            return values.reshaped(values.concatenated(parts, axis + 1), shape)
        if self.is_rotary:
            function = head_rows.rotary_halves if self.columns == 2 else head_rows.rotary_pairs
            return function(value, count, axis)
        before, after = (*before, *[count] * (count > 1)), (*[self.run] * (self.run > 1), *after)
        split = values.reshaped(value, [*before, self.rows, self.columns, *after])
        order = [*range(len(split.info.shape))]
        order[len(before) : len(before) + 2] = len(before) + 1, len(before)
        return values.reshaped(values.transposed(split, order), shape)

    @property
    def is_rotary(self) -> bool:
        return self.run == 1 and 2 in (self.rows, self.columns)


def shuffles(lengths: Set[int], sides: Set[int]) -> list[Shuffle]:
    """Return the shuffles for axes of these `lengths` that the activations' `sides` suggest."""
    sides = {*sides, 2, *(side * side for side in sides if side <= 8), 4} - {0, 1}

    def found() -> Iterator[Shuffle]:
        for period in (n for n in sides | lengths if n and any(x % n == 0 for x in lengths)):
            for side in (each for each in sides if period % each == 0 and each < period):
                yield Shuffle(period, side, period // side)
                yield Shuffle(period, period // side, side)
                for other in (x for x in sides if period % (side * x) == 0):
                    if (run := period // (side * other)) in sides:
                        yield Shuffle(period, side, other, run)
            for span in (each for each in sides if 2 < each < period <= 512 and each % 2 == 0):
                yield from (Shuffle(period, 2, span // 2), Shuffle(period, span // 2, 2))

    def rank(each: Shuffle) -> tuple[object, ...]:
        is_partial = each.rows * each.columns * each.run < each.period
        return is_partial, each.run > 1, not each.is_rotary, each

    return sorted(set(found()), key=rank)


class Exchange(NamedTuple):
    """Put the blocks of an axis, which has them in `order`, in the order of their `lengths`."""

    lengths: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def period(self) -> int:
        return sum(self.lengths)

    def apply(self, value: Value, axis: int) -> Value:
        blocks = values.split(value, axis, len(self.order), [self.lengths[n] for n in self.order])
        return values.concatenated([blocks[self.order.index(n)] for n in sorted(self.order)], axis)


def exchanges(joins: Iterable[Sequence[int]]) -> Iterator[Exchange]:
    """Give the other orders of concatenations whose parts have these lengths: all, if few."""
    for lengths in joins:
        numbers = range(len(lengths))
        orders = [*itertools.permutations(numbers)][1:] if len(lengths) < 5 else [(*numbers[::-1],)]
        yield from (Exchange((*lengths,), order) for order in orders)
