"""Groups of units that may correspond, and how evidence splits them.

Units of one form begin as one group. Evidence only ever splits a group into smaller ones with as
many units on each side, so a pair is made when nothing else is left, never for scoring best.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from tensorkeep.graph_mapping.grouping import grouped_sides
from tensorkeep.graph_mapping.inference.units import Unit

#: A value for units of both sides to be compared by. Units correspond only if theirs are equal.
Marks = Mapping[Unit, Hashable]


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
