"""Groups of units that may correspond, and the evidence that splits them.

Units of one signature begin as one group. Evidence only ever splits a group into smaller ones with
as many units on each side, so a pair is made when nothing else is left, never for scoring best.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorkeep.graph_mapping.inference import words
from tensorkeep.graph_mapping.inference.parts import Unit

#: Gives each unit of a group, on both sides, a mark. Units correspond only if theirs are equal.
Marks = Mapping[Unit, Hashable]

_ORDERS = {
    "stored": "stored order",
    "path": "numbering",
    "name": "numbering",
    "counter": "order of creation",
}
_CONFLICT = "names and order disagree"


@dataclass(frozen=True)
class Group:
    sources: tuple[Unit, ...]
    targets: tuple[Unit, ...]
    reasons: tuple[str, ...] = ()
    #: Why it may not be split or paired.
    doubt: str = ""

    @property
    def is_balanced(self) -> bool:
        return len(self.sources) == len(self.targets)

    @property
    def is_pair(self) -> bool:
        return len(self.sources) == len(self.targets) == 1 and not self.doubt

    @property
    def units(self) -> tuple[Unit, ...]:
        return self.sources + self.targets


def split(group: Group, marks: Marks, reason: str) -> tuple[list[Group], Group]:
    """Return the balanced groups of equal marks, and the rest. The mark None is never equal."""
    sides: dict[Hashable, tuple[list[Unit], list[Unit]]] = defaultdict(lambda: ([], []))
    for side, units in enumerate((group.sources, group.targets)):
        for unit in units:
            sides[marks[unit]][side].append(unit)
    reasons = tuple(dict.fromkeys((*group.reasons, reason)))
    found = [
        Group(tuple(sources), tuple(targets), reasons)
        for mark, (sources, targets) in sides.items()
        if mark is not None and len(sources) == len(targets)
    ]
    taken = {unit for each in found for unit in each.units}
    sources, targets = (
        [u for u in side if u not in taken] for side in (group.sources, group.targets)
    )
    return found, replace(group, sources=tuple(sources), targets=tuple(targets))


def progress(found: list[Group], rest: Group) -> list[Group] | None:
    parts = found + [rest] * bool(rest.units)
    return parts if len(parts) > 1 else None


def _by_tag(group: Group) -> list[Group] | None:
    marks = {unit: unit.tag or None for unit in group.units}
    if found := progress(*split(group, marks, "role")):
        return found
    if any(unit.traits & {"dense or table", "unoriented"} for unit in group.units):
        return None
    marks = {unit: "table" if "table" in unit.traits else None for unit in group.units}
    return progress(*split(group, marks, "role"))


def _words_of(unit: Unit) -> frozenset[str]:
    return unit.words | {"embedding"} if "table" in unit.traits else unit.words


def _by_words(group: Group) -> list[Group] | None:
    ours, theirs = (
        Counter(word for unit in side for word in _words_of(unit))
        for side in (group.sources, group.targets)
    )
    shared = {w for w in ours.keys() & theirs.keys() if ours[w] + theirs[w] < len(group.units)}
    balanced = {word for word in shared if ours[word] == theirs[word]}
    for vocabulary in (shared, shared - words.VAGUE, balanced - words.VAGUE):
        marks = {unit: _words_of(unit) & vocabulary or None for unit in group.units}
        found, rest = split(group, marks, "name")
        if rest.targets and any(marks[each.targets[0]] <= words.VAGUE for each in found):  # type: ignore[operator]
            continue
        if (parts := progress(found, rest)) is None:
            continue
        # Names may permute the layers that they name, but a lone name may also be a false friend.
        if rest.targets and group.is_balanced and not _agrees_with_order(group, rest):
            return [replace(group, doubt=_CONFLICT)]
        return parts
    return None


def _by_own_name(group: Group) -> list[Group] | None:
    """Names that people chose outweigh any order, numbers and all, if both sides have them all."""
    for ours, theirs in itertools.product(("path", "name"), repeat=2):
        marks = {unit: unit.layer.chosen.get(ours) for unit in group.sources}
        marks |= {unit: unit.layer.chosen.get(theirs) for unit in group.targets}
        found, rest = split(group, marks, "name")
        if len(found) > 1 and not rest.units:
            return with_words(found, group)
    return None


def by_names(group: Group) -> list[Group] | None:
    return _by_tag(group) or _by_words(group) or _by_own_name(group)


def _agrees_with_order(group: Group, rest: Group) -> bool:
    unnamed = set(rest.units)
    verdicts = [
        Counter(marks[u] for u in group.sources if u in unnamed)
        == Counter(marks[u] for u in group.targets if u in unnamed)
        for _, _, marks in _order_marks(group)
    ]
    return all(verdicts)


def channels_of(units: Sequence[Unit], among: Iterable[str] = _ORDERS) -> list[str]:
    return [name for name in among if all(name in unit.labels for unit in units)]


def ordered(units: Sequence[Unit], channel: str) -> list[list[Unit]]:
    return words.in_order(units, lambda unit: unit.labels[channel])


def _order_marks(
    group: Group, channels: Iterable[str] = _ORDERS
) -> Iterator[tuple[str, str, Marks]]:
    """Give the marks of each order of the sources against each order of the targets."""
    sides = (group.sources, group.targets)
    orders = [{name: ordered(side, name) for name in channels_of(side, channels)} for side in sides]
    forms = [
        {n: words.renumbered([u.labels[n] for u in side]) for n in found if n in ("path", "name")}
        for side, found in zip(sides, orders, strict=True)
    ]
    for ours, theirs in itertools.product(*orders):
        runs = orders[0][ours], orders[1][theirs]
        left, right = (set(itertools.accumulate(map(len, each))) for each in runs)
        marks: dict[Unit, Hashable] = {}
        if len(cuts := left & right) > 1:
            for each in runs:
                mark = 0
                for position, unit in enumerate(itertools.chain(*each), 1):
                    marks[unit] = mark
                    mark += position in cuts
            yield ours, theirs, marks
        elif ours in forms[0] and theirs in forms[1]:
            labels = forms[0][ours], forms[1][theirs]
            if len(set(labels[0])) > 1 and Counter(labels[0]) == Counter(labels[1]):
                yield ours, theirs, dict(zip(group.units, labels[0] + labels[1], strict=True))


def _by_order(group: Group) -> list[Group] | None:
    evidence = list(_order_marks(group)) if group.is_balanced else []
    # Where both models were numbered and run in different orders, each is compared with its like.
    alike = [each for each in evidence if each[0] == each[1]]
    comparable = {e[0] for e in evidence} == {e[1] for e in evidence} == {e[0] for e in alike}
    parts = None
    # Two Keras models of one architecture run their layers in one order, however they were made.
    run = list(_order_marks(group, ["run"])) if evidence else []
    for used in filter(None, (evidence, alike if comparable else [], run)):
        marks = {unit: tuple(found[unit] for _, _, found in used) for unit in group.units}
        channels = min((each[:2] for each in used), key=lambda pair: pair.count("stored"))
        reason = " and ".join(dict.fromkeys(_ORDERS.get(name, "stored order") for name in channels))
        found, rest = split(group, marks, reason)
        parts = found + [
            replace(rest, doubt="the layers are stored in another order than they are numbered in")
        ] * bool(rest.units)
        if not rest.units:
            break
    return parts and with_words(parts, group)


def with_words(parts: list[Group], whole: Group) -> list[Group]:
    """Withdraw the pairs in which each unit has a word that belongs to another on the far side."""
    ours, theirs = (
        set[str]().union(*(u.words for u in side)) for side in (whole.sources, whole.targets)
    )
    shared, result, crossed = ours & theirs, list[Group](), list[Group]()
    for part in parts:
        left, right = (side[0].words & shared for side in (part.sources, part.targets))
        is_crossed = (left - right and right - left) or len({u.tag for u in part.units} - {""}) > 1
        (crossed if part.is_pair and is_crossed else result).append(part)
    return result + [merged(crossed, _CONFLICT)] * bool(crossed)


def merged(groups: Sequence[Group], doubt: str) -> Group:
    sources = tuple(unit for each in groups for unit in each.sources)
    return Group(sources, tuple(unit for each in groups for unit in each.targets), (), doubt)


def refined(groups: Iterable[Group]) -> list[Group]:
    done, pending = [], list(groups)
    while pending:
        group = pending.pop()
        splitters = (
            () if group.doubt or not (group.sources and group.targets) else (by_names, _by_order)
        )
        parts = None if group.is_pair else next(filter(None, (s(group) for s in splitters)), None)
        if parts is None:
            done.append(group)
        else:
            pending += parts
    return done
