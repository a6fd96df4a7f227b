"""List the ways to make a few target tensors from a few sources, going by shapes alone.

Each comes with labels for its choices. Those that were right before are offered first, so a model's
later blocks cost one try each.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.grouping import grouped, grouped_sides
from tensorkeep.graph_mapping.inference.layouts import layouts
from tensorkeep.graph_mapping.rules import factors
from tensorkeep.graph_mapping.values import Value

_T = TypeVar("_T")
#: For each label, when it was last right. Later is greater.
Habits = Mapping[Hashable, int]
_MAX_ORDERS, _MAX_MISSES = 120, 24
#: How many tensors either side may have that the other has not.
_MAX_SPARE = 2
_KEPT_MATRIX, _MADE_UP = "a kept matrix", "a made-up vector"


class Arrangement(NamedTuple):
    """A value for each target, and the choices that led to it."""

    values: list[Value]
    labels: tuple[Hashable, ...] = ()


#: A list of values that stands for another, with how to get back to that.
_Variant = tuple[list[Value], Callable[[list[Value]], list[Value]]]
_Option = Callable[[], Arrangement]


def arrangements(
    targets: Sequence[Value], sources: Sequence[Value], habits: Habits, *, exact: bool
) -> Iterator[Arrangement]:
    """Give the likeliest first. `targets` are the template's own values, which may be kept.

    Unless `exact`, sizes may differ: a bias may be missing, added to another or taken off a mean,
    and a table may have more rows or fewer.
    """
    variants: list[tuple[_Variant, list[Value]]] = [(([*targets], list), [*sources])]
    variants += ((([*targets], list), each) for each, _ in _stacked(sources, targets))
    variants += ((each, [*sources]) for each in _stacked(targets, sources))
    if not exact:
        others = (*_multiplied_out(sources), *_resized(sources, targets))
        variants += ((([*targets], list), each) for each in others)
    found = []
    for (wanted, back), given in variants:
        classes = grouped_sides((range(len(wanted)), ()), lambda n: wanted[n].info.size)  # noqa: B023
        pools = grouped((each.info.size, each) for each in given)
        options = [
            _options([wanted[n] for n in numbers], pools.pop(size, []), habits, exact)
            for size, (numbers, _) in classes.items()
        ]
        if all(options) and sum(map(len, pools.values())) <= _MAX_SPARE * (not exact):
            order = [n for numbers, _ in classes.values() for n in numbers]
            found.append(_combined(options, order, back))
    return (each for row in itertools.zip_longest(*found) for each in row if each)


def _combined(
    options: Sequence[Sequence[_Option]],
    order: Sequence[int],
    back: Callable[[list[Value]], list[Value]],
) -> Iterator[Arrangement]:
    misses = 0
    for chosen in _by_rank(options):
        parts = []
        with suppress(ValueError):
            parts = [each() for each in chosen]
        labels = tuple(label for part in parts for label in part.labels)
        if len(parts) == len(options) and not _switches_off(labels):
            found = dict(zip(order, (x for part in parts for x in part.values), strict=True))
            yield Arrangement(back([found[n] for n in sorted(found)]), labels)
        elif (misses := misses + 1) > _MAX_MISSES:
            return


def _switches_off(labels: Sequence[Hashable]) -> bool:
    """Tell whether it keeps a matrix and makes up a vector, which could just cancel that layer."""
    return _KEPT_MATRIX in labels and _MADE_UP in labels


def _by_rank(lists: Sequence[Sequence[_T]]) -> Iterator[list[_T]]:
    """Give the product of several lists, in the order of the sum of the positions."""
    pending = [(0, (0,) * len(lists), 0)]
    while pending:
        total, places, first = heapq.heappop(pending)
        yield [each[at] for each, at in zip(lists, places, strict=True)]
        for n in (n for n in range(first, len(lists)) if places[n] + 1 < len(lists[n])):
            heapq.heappush(pending, (total + 1, (*places[:n], places[n] + 1, *places[n + 1 :]), n))


class _Allotment(NamedTuple):
    """Which source each of some targets of one size takes."""

    #: The source of each target, and then the sources that are left.
    order: tuple[int, ...]
    #: For the targets beyond the sources: the number that fills each, or None to keep it.
    fillers: tuple[int | None, ...] = ()
    #: For one target: whether to "add" or "subtract" the last source or, if none is left, 1.
    change: tuple[Literal["add", "subtract"], int] | None = None


def _options(
    targets: Sequence[Value], sources: Sequence[Value], habits: Habits, exact: bool
) -> list[_Option]:
    """Return the ways to fill targets of one size from sources of that size."""

    def rank(each: _Allotment) -> tuple[int, int]:
        taken = zip(targets, each.order, strict=False)
        pairs = ((x.info, sources[n].info) for x, n in taken if n < len(sources))
        return sum(len(a.shape) != len(b.shape) for a, b in pairs), -habits.get(each, 0)

    found = sorted(_assignments(targets, len(sources), exact), key=rank)
    counts = (len(layouts(a.info.shape, b.info.shape)) for a in sources for b in targets)
    ranks = itertools.product(range(len(found)), range(max(counts, default=1)))
    return [
        partial(_assigned, targets, sources, found[at], habits, layout)
        for at, layout in sorted(ranks, key=sum)
    ]


def _is_vector(value: Value) -> bool:
    return max(value.info.shape, default=1) == value.info.size


def _assignments(targets: Sequence[Value], sources: int, exact: bool) -> Iterator[_Allotment]:
    count, spare, are_vectors = len(targets), sources - len(targets), all(map(_is_vector, targets))
    if not sources:  # A batch norm has four vectors, and may do nothing.
        ways = itertools.product((0, 1, None), repeat=count * are_vectors)
        for fillers in ((None,) * count, *filter(None, ways)) if not exact and count <= 4 else ():
            yield _Allotment((*range(count),), fillers)
        return
    if abs(spare) > _MAX_SPARE * (not exact) or (spare < 0 and not are_vectors):
        return
    orders = list(itertools.islice(itertools.permutations(range(max(count, sources))), _MAX_ORDERS))
    if spare > 0:  # The one too many is mostly the first, such as the bias before a norm.
        orders.sort(key=lambda order: order[-1])
    kinds: tuple[Literal["add", "subtract"], ...] = ("subtract", "add")
    changes = [*itertools.product(kinds, range(count))] * (are_vectors and not exact and spare >= 0)
    for order in orders:
        for fillers in itertools.product((0, 1, None), repeat=max(-spare, 0)):
            for change in (*changes, None) if spare else (None, *changes):
                yield _Allotment(order, fillers, change)


def _assigned(
    targets: Sequence[Value], sources: Sequence[Value], way: _Allotment, habits: Habits, rank: int
) -> Arrangement:
    """Make the targets with the layouts of this rank. Raises ValueError if one has none."""
    found, labels = [], list[Hashable]([way])
    for number, (target, slot) in enumerate(zip(targets, way.order, strict=False)):
        if slot >= len(sources):
            filler = way.fillers[slot - len(sources)]
            found.append(target if filler is None else values.full(target.info, filler))
            labels += [_KEPT_MATRIX] * (not _is_vector(target)) + [_MADE_UP] * (filler is not None)
            continue
        value, shape = sources[slot], target.info.shape
        if not (options := layouts(value.info.shape, shape)):
            raise ValueError("no layout fits")
        options = sorted(options, key=lambda each: (not each.is_plain, -habits.get(each, 0)))
        labels.append(layout := options[rank % len(options)])
        value = layout.apply(value, shape)
        if way.change and way.change[1] == number:
            is_left = len(sources) > len(targets)
            other = sources[way.order[-1]] if is_left else values.full(value.info, 1)
            value = values.combined(way.change[0], [value, values.with_shape(other, shape)])
        found.append(value)
    return Arrangement(found, tuple(labels))


def _stacked(ours: Sequence[Value], theirs: Sequence[Value]) -> Iterator[_Variant]:
    """Stack those of `ours` that the other side holds several to a tensor, such as experts."""
    if len(ours) <= len(theirs):
        return
    sizes, seen = Counter(each.info.size for each in theirs), []
    alike = grouped((each.info, n) for n, each in enumerate(ours))

    def counts(size: int, many: int) -> list[int]:
        larger = (x // size for x in sizes if 0 < size < x and x % size == 0)
        return [1, *(count for count in larger if many % count == 0)]

    choices = itertools.product(*(counts(info.size, len(each)) for info, each in alike.items()))
    for chosen in itertools.islice(choices, 1, _MAX_ORDERS):
        for way in ("in runs", "in turns", "backwards"):
            pairs = zip(alike.values(), chosen, strict=True)
            stacks = sorted(x for numbers, count in pairs for x in _dealt(numbers, count, way))
            parts = ([ours[number] for number in each] for each in stacks)
            found = [values.stacked(each, 0) if each[1:] else each[0] for each in parts]
            unwanted = Counter(each.info.size for each in found) - sizes
            if stacks not in seen and unwanted.total() <= _MAX_SPARE:
                seen.append(stacks)
                yield found, partial(_unstacked, stacks)


def _dealt(numbers: list[int], count: int, way: str) -> list[list[int]]:
    """Deal numbers into stacks of `count`. Only the few parts of a fused layer go backwards."""
    width = len(numbers) // count
    if way == "in turns":
        return [numbers[n::width] for n in range(width)]
    step = -1 if way == "backwards" and count < 4 else 1
    return [numbers[n * count : (n + 1) * count][::step] for n in range(width)]


def _unstacked(stacks: Sequence[Sequence[int]], found: list[Value]) -> list[Value]:
    result = {
        number: values.indexed(value, 0, at) if stack[1:] else value
        for stack, value in zip(stacks, found, strict=True)
        for at, number in enumerate(stack)
    }
    return [result[number] for number in sorted(result)]


def _multiplied_out(sources: Sequence[Value]) -> Iterator[list[Value]]:
    """Put a weight in the place of the factors of a weight norm, a spectral norm or a mask."""
    for kind, function in factors.PRODUCTS.items() if len(sources) < 6 else ():
        for numbers in itertools.permutations(range(len(sources)), len(kind)):
            with suppress(ValueError):
                if len(sources[numbers[0]].info.shape) > 1:
                    rest = [each for n, each in enumerate(sources) if n not in numbers]
                    yield [function(*(sources[n] for n in numbers)), *rest]


def _resized(sources: Sequence[Value], targets: Sequence[Value]) -> Iterator[list[Value]]:
    """Cut the sources that are longer than a target on one axis, and extend those that are less.

    The rows that only one has are its last, or else its first. Added ones are the template's.
    """
    sizes = [{each.info.size for each in side} for side in (sources, targets)]
    lone = [each for each in targets if each.info.size not in sizes[0]]

    def resized(value: Value, at_end: bool) -> Value:
        forms = [value, values.transposed(value)] if len(value.info.shape) == 2 else [value]
        pairs = itertools.product(lone if value.info.size not in sizes[1] else (), forms)
        return next(filter(None, (_with_rows_of(*pair, at_end) for pair in pairs)), value)

    for at_end in (True, False):
        found = [resized(each, at_end) for each in sources]
        if any(a is not b for a, b in zip(found, sources, strict=True)):
            yield found


def _with_rows_of(target: Value, value: Value, at_end: bool) -> Value | None:
    ours, theirs = value.info.shape, target.info.shape
    axes = [axis for axis, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b]
    if len(ours) != len(theirs) or len(axes) != 1:
        return None
    axis, (fewer, more) = axes[0], sorted((ours[axes[0]], theirs[axes[0]]))
    if ours[axis] == more:
        return values.cut(value, axis, *((0, fewer) if at_end else (more - fewer, more)))
    rest = values.cut(target, axis, *((fewer, more) if at_end else (0, more - fewer)))
    parts = [values.cast(value, target.info.dtype, str(value)), rest]
    return values.concatenated(parts if at_end else parts[::-1], axis)
