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
from typing import NamedTuple, TypeVar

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
_Option = Callable[[], Arrangement | None]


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
            parts = [part for each in chosen if (part := each())]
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


def _options(
    targets: Sequence[Value], sources: Sequence[Value], habits: Habits, exact: bool
) -> list[_Option]:
    """Return the ways to fill targets of one size from sources of that size."""
    count, spare = len(targets), len(sources) - len(targets)
    is_vector = all(max(x.info.shape, default=1) == x.info.size for x in targets)
    if abs(spare) > (_MAX_SPARE if sources else 4) * (not exact) or (
        spare < 0 and sources and not is_vector
    ):
        return []
    fillers = (0, 1, None) if is_vector else (None,)
    changes: list[Hashable] = [()]
    if spare < 0:
        changes = [(None,) * count] * (not sources) + [*itertools.product(fillers, repeat=-spare)]
    elif spare and is_vector:
        changes = [*itertools.product(("subtract", "add"), range(count)), ()]
    elif not exact and is_vector:
        changes += itertools.product((1, -1), range(count))
    slots = range(max(count, len(sources)))
    orders = itertools.islice(itertools.permutations(slots), _MAX_ORDERS if sources else 1)
    if spare > 0:  # The one too many is mostly the first, such as the bias before a norm.
        orders = iter(sorted(orders, key=lambda order: order[-1]))
    labels = [(is_vector, spare, *each) for each in itertools.product(orders, changes)]

    def rank(label: tuple[bool, int, tuple[int, ...], Hashable]) -> tuple[int, int]:
        pairs = (
            (x, sources[n]) for x, n in zip(targets, label[2], strict=False) if n < len(sources)
        )
        return sum(len(a.info.shape) != len(b.info.shape) for a, b in pairs), -habits.get(label, 0)

    labels.sort(key=rank)
    ways = max(
        (len(layouts(s.info.shape, t.info.shape)) for s in sources for t in targets), default=1
    )

    def option(label: tuple[bool, int, tuple[int, ...], tuple], way: int) -> Arrangement | None:  # type: ignore[type-arg]
        _, _, order, change = label
        found, used = [], list[Hashable]([label])
        for number, (target, slot) in enumerate(zip(targets, order, strict=False)):
            if slot >= len(sources):
                filler = change[slot - len(sources)]
                found.append(target if filler is None else values.full(target.info, filler))
                used += [_KEPT_MATRIX] * (not is_vector) + [_MADE_UP] * (filler is not None)
                continue
            value, shape = sources[slot], target.info.shape
            ranked = sorted(
                layouts(value.info.shape, shape), key=lambda x: (not x.is_plain, -habits.get(x, 0))
            )
            if not ranked:
                return None
            used.append(layout := ranked[way % len(ranked)])
            value = layout.apply(value, shape)
            if spare > 0 and change[1:] == (number,):
                value = values.combined(
                    change[0], [value, values.with_shape(sources[order[-1]], shape)]
                )
            elif spare == 0 and change[1:] == (number,):
                value = values.combined("add", [value, values.full(value.info, change[0])])
            found.append(value)
        return Arrangement(found, tuple(used))

    ranks = sorted(itertools.product(range(len(labels)), range(ways)), key=lambda x: (sum(x), x))
    return [partial(option, labels[at], way) for at, way in ranks]  # type: ignore[arg-type]


def _stacked(ours: Sequence[Value], theirs: Sequence[Value]) -> Iterator[_Variant]:
    """Stack those of `ours` that the other side holds several to a tensor, such as experts."""
    sizes = Counter(each.info.size for each in theirs)
    alike = grouped((each.info, n) for n, each in enumerate(ours))
    counts = [
        [
            1,
            *(
                x // info.size
                for x in sizes
                if x > info.size > 0 == x % info.size == len(numbers) % (x // info.size)
            ),
        ]
        for info, numbers in alike.items()
    ]
    seen = []
    for chosen in (
        itertools.islice(itertools.product(*counts), 1, _MAX_ORDERS)
        if len(ours) > len(theirs)
        else ()
    ):
        for way in ("in runs", "in turns", "backwards"):
            stacks = []
            for numbers, count in zip(alike.values(), chosen, strict=True):
                width = len(numbers) // count
                runs = [numbers[n * count : (n + 1) * count] for n in range(width)]
                stacks += [numbers[n::width] for n in range(width)] if way == "in turns" else runs
            stacks = sorted(x[::-1] if way == "backwards" and len(x) < 4 else x for x in stacks)
            found = [
                values.stacked([ours[n] for n in x], 0) if x[1:] else ours[x[0]] for x in stacks
            ]
            if (
                stacks not in seen
                and (Counter(x.info.size for x in found) - sizes).total() <= _MAX_SPARE
            ):
                seen.append(stacks)
                yield found, partial(_unstacked, stacks)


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
        for target in lone if value.info.size not in sizes[1] else ():
            for turned in [value, *[values.transposed(value)] * (len(value.info.shape) == 2)]:
                ours, theirs = turned.info.shape, target.info.shape
                if len(ours) == len(theirs) and sum(map(int.__ne__, ours, theirs)) == 1:
                    axis = [*map(int.__ne__, ours, theirs)].index(True)
                    length, more = ours[axis], theirs[axis] - ours[axis]
                    if more < 0:
                        return values.cut(
                            turned, axis, *((0, length + more) if at_end else (-more, length))
                        )
                    rest = values.cut(
                        target, axis, *((length, length + more) if at_end else (0, more))
                    )
                    turned = values.cast(turned, target.info.dtype, str(value))
                    return values.concatenated([turned, rest][:: 1 if at_end else -1], axis)
        return value

    for at_end in (True, False):
        found = [resized(each, at_end) for each in sources]
        if any(a is not b for a, b in zip(found, sources, strict=True)):
            yield found
