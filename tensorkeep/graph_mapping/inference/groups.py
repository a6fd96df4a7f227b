"""Groups of units that may correspond, and how evidence splits them.

Units of one form begin as one group. Evidence only ever splits a group into smaller ones with as
many units on each side, so a pair is made when nothing else is left, never for scoring best.

A unit can have several: its "stored" position, the numbers in its "path" and "name", Keras's order
of creation ("counter") and of execution ("run"), and its usual position in a forward pass
("custom"). Each may be only partial.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from tensorkeep.graph_mapping import words
from tensorkeep.graph_mapping.grouping import grouped, grouped_sides
from tensorkeep.graph_mapping.inference.units import Unit

#: A value for units of both sides to be compared by. Units correspond only if theirs are equal.
Marks = Mapping[Unit, Hashable]
ORDERS = ("stored", "path", "name", "counter", "custom")

#: An ordering of the sources and an ordering of the targets.
Orderings = tuple[str, str]
#: The units between two points at which both orders can be cut: the sources, and the targets.
Segment = tuple[list[Unit], list[Unit]]


@dataclass(eq=False, slots=True)  # Not frozen, which would treble the cost of making one.
class Group:
    """Units of the source and of the template that may correspond. One of each is a pair."""

    sources: tuple[Unit, ...]
    targets: tuple[Unit, ...]
    #: The evidence that has set it apart.
    reasons: tuple[str, ...] = ()
    #: Why it may not be split or paired.
    doubt: str = ""
    #: Whether it rests on an ordering that little other evidence supports.
    is_weak: bool = False

    @property
    def is_balanced(self) -> bool:
        return len(self.sources) == len(self.targets)

    @property
    def is_pair(self) -> bool:
        return len(self.sources) == len(self.targets) == 1 and not self.doubt

    @property
    def is_open(self) -> bool:
        """Whether more evidence could still split it."""
        return bool(self.sources and self.targets) and not (self.doubt or self.is_pair)

    @property
    def sides(self) -> tuple[tuple[Unit, ...], tuple[Unit, ...]]:
        return self.sources, self.targets

    @property
    def units(self) -> tuple[Unit, ...]:
        return self.sources + self.targets


#: Returns the parts of an open group, or None if its evidence does not split it.
Splitter = Callable[[Group], list[Group] | None]


def split(group: Group, marks: Marks, reason: str) -> tuple[list[Group], Group]:
    """Return the balanced groups of units with equal marks, and a group of the rest.

    A unit with no mark, or with None, is always among the rest.
    """
    if not marks:
        return [], group
    reasons = tuple(dict.fromkeys(filter(None, (*group.reasons, reason))))
    found = [
        Group(tuple(sources), tuple(targets), reasons, is_weak=group.is_weak)
        for mark, (sources, targets) in grouped_sides(group.sides, marks.get).items()
        if mark is not None and len(sources) == len(targets)
    ]
    return found, without(group, found)


def without(group: Group, parts: Sequence[Group]) -> Group:
    if not parts:
        return group
    taken = {unit for each in parts for unit in each.units}
    sources, targets = ([unit for unit in side if unit not in taken] for side in group.sides)
    return Group(tuple(sources), tuple(targets), group.reasons, group.doubt, group.is_weak)


def parts_if_split(found: list[Group], rest: Group) -> list[Group] | None:
    """Return `found` and `rest` as one list, or None if the group was not really split."""
    parts = found + [rest] * bool(rest.units)
    return parts if len(parts) > 1 else None


def split_by(group: Group, marks: Marks, reason: str) -> list[Group] | None:
    """Return all the parts into which `marks` split the group, or None if it stays whole."""
    return parts_if_split(*split(group, marks, reason))


def partners_of(groups: Sequence[Group]) -> dict[Unit, Unit]:
    """Map each paired unit, of either side, to the other unit of its pair."""
    pairs = (group.units for group in groups if group.is_pair)
    return {a: b for pair in pairs for a, b in (pair, pair[::-1])}


def merged(groups: Sequence[Group], doubt: str) -> Group:
    """Join groups into one, with this doubt and no reasons."""
    sources = tuple(unit for each in groups for unit in each.sources)
    return Group(sources, tuple(unit for each in groups for unit in each.targets), (), doubt)


def orderings_of(units: Sequence[Unit], among: Sequence[str] = ORDERS) -> list[str]:
    """Return the orderings in which all of `units` have a label."""
    shared = set(among).intersection(*[unit.labels for unit in units])
    return [name for name in among if name in shared]


def ordered(units: Sequence[Unit], ordering: str) -> list[list[Unit]]:
    return words.in_order(units, lambda unit: unit.labels[ordering])


def total_order(units: Sequence[Unit]) -> list[Unit] | None:
    """Sort the units by the first ordering that has no ties, or return None."""
    for ordering in orderings_of(units):
        if len(runs := ordered(units, ordering)) == len(units):
            return [unit for (unit,) in runs]
    return None


def segments_of(group: Group, among: Sequence[str] = ORDERS) -> dict[Orderings, list[Segment]]:
    """Cut a balanced group into segments, by each pair of orderings that cuts it at all."""
    orders = []
    for side in group.sides if group.is_balanced else ():
        runs = {name: ordered(side, name) for name in orderings_of(side, among)}
        if all(len(each) == 1 for each in runs.values()):
            return {}
        orders.append(
            [
                (name, [*itertools.chain(*each)], set(itertools.accumulate(map(len, each))))
                for name, each in runs.items()
                if len(each) > 1
            ]
        )
    found = {}
    for (first, ours, left), (second, theirs, right) in itertools.product(*orders or ([], [])):
        if len(cuts := left & right) > 1:
            bounds = itertools.pairwise(sorted({0, *cuts}))
            found[first, second] = [(ours[a:b], theirs[a:b]) for a, b in bounds]
    return found


def agrees(group: Group, rest: Group) -> bool | None:
    """Tell whether `rest` has the same positions in `group` on both sides, or None if unknown."""
    others = set(rest.units)
    verdicts = [
        all(len(others.intersection(a)) == len(others.intersection(b)) for a, b in segments)
        for segments in (segments_of(group) if others else {}).values()
        if any(len(others.intersection(a)) in (0, len(a)) for a, _ in segments)
    ]
    return all(verdicts) if verdicts else None


class Ranks:
    """Each unit's position in each ordering, among the units of its kind on its side."""

    def __init__(self, sources: Sequence[Unit], targets: Sequence[Unit]) -> None:
        self._sides = sources, targets
        self._known: dict[tuple[int, str], dict[Unit, tuple[int, int]]] = {}
        self._at: dict[tuple[int, str, int, int], list[Unit]] = {}

    def of(self, side: int, ordering: str) -> dict[Unit, tuple[int, int]]:
        """Return for each unit the number of its sequence, and its rank in that."""
        if (side, ordering) not in self._known:
            kinds = grouped((u.form[0], u) for u in self._sides[side] if ordering in u.labels)
            found = (words.sequences(each, lambda u: u.labels[ordering]) for each in kinds.values())
            ranks = self._known[side, ordering] = {}
            for number, runs in enumerate(itertools.chain(*found)):
                for rank, run in enumerate(runs):
                    ranks.update(dict.fromkeys(run, (number, rank)))
                    self._at[side, ordering, number, rank] = run
        return self._known[side, ordering]

    def distance(self, side: int, ordering: str, start: Unit, end: Unit) -> int | None:
        """Return how many places `end` stands after `start`, if they are in one sequence."""
        first, second = map(self.of(side, ordering).get, (start, end))
        return second[1] - first[1] if first and second and first[0] == second[0] else None

    def after(self, side: int, ordering: str, start: Unit, distance: int) -> Unit | None:
        """Return the unit that stands so many places after `start`, if just one does."""
        number, rank = self.of(side, ordering).get(start, (-1, 0))
        there = self._at.get((side, ordering, number, rank + distance), [])
        return there[0] if len(there) == 1 else None
