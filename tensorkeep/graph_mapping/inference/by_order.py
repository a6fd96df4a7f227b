"""Split a group by the order of its units, as far as the other layers bear that order out.

A unit can have several orders: where it is "stored", the numbers in its "path" and "name", Keras's
"counter" of creation, and its "custom" place. Two of them, one for each side, are first tried on all
the layers of a kind. If some then come at different points, the two orders differ, and they settle
nothing between layers that stand about as close as that.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tensorkeep.graph_mapping.inference import words
from tensorkeep.graph_mapping.inference.groups import Group, Marks, progress, split
from tensorkeep.graph_mapping.inference.parts import Unit

_REASONS = {
    "path": "numbering",
    "name": "numbering",
    "custom": "its usual place",
    "counter": "order of creation",
    "stored": "stored order",
    "run": "stored order",
}
_ORDERS = ("stored", "path", "name", "counter", "custom")
#: With this many layers in step that shapes or names have paired, an order is well borne out.
_ENOUGH_ANCHORS = 6

#: An order of the sources and an order of the targets.
Channels = tuple[str, str]
#: The units between two points at which both orders can be cut: the sources, and the targets.
Cell = tuple[list[Unit], list[Unit]]


def channels_of(units: Sequence[Unit], among: Iterable[str] = _ORDERS) -> list[str]:
    return [name for name in among if all(name in unit.labels for unit in units)]


def ordered(units: Sequence[Unit], channel: str) -> list[list[Unit]]:
    return words.in_order(units, lambda unit: unit.labels[channel])


def total_order(units: Sequence[Unit]) -> list[Unit] | None:
    for channel in channels_of(units):
        if len(runs := ordered(units, channel)) == len(units):
            return [unit for (unit,) in runs]
    return None


def is_placed(unit: Unit) -> bool:
    """Tell whether custom accounts for the whole of the unit's own name."""
    return unit.labels.get("custom", unit.suffix)[-1:] != unit.labels.get("path", ())[-1:] and any(
        not token.word for token in unit.labels.get("custom", ())[-1:]
    )


def kind_of(unit: Unit) -> Hashable:
    return unit.form[0]


def _cells(group: Group, among: Iterable[str]) -> dict[Channels, list[Cell]]:
    """Cut a balanced group by each pair of orders that cuts it at all."""
    orders = []
    for side in group.sides:
        runs = {name: ordered(side, name) for name in channels_of(side, among)}
        orders.append(
            {
                name: ([*itertools.chain(*each)], set(itertools.accumulate(map(len, each))))
                for name, each in runs.items()
                if len(each) > 1
            }
        )
    found = {}
    for channels in itertools.product(*orders):
        (ours, left), (theirs, right) = orders[0][channels[0]], orders[1][channels[1]]
        if len(cuts := left & right) > 1:
            bounds = itertools.pairwise(sorted({0, *cuts}))
            found[channels] = [(ours[a:b], theirs[a:b]) for a, b in bounds]
    return found


def agrees(group: Group, rest: Group) -> bool | None:
    """Tell whether the units of `rest` stand at the same points on both sides, if any order says."""
    others = set(rest.units)
    verdicts = [
        all(len(others.intersection(a)) == len(others.intersection(b)) for a, b in cells)
        for cells in (_cells(group, _ORDERS) if group.is_balanced and others else {}).values()
        if any(len(others.intersection(a)) in (0, len(a)) for a, _ in cells)
    ]
    return all(verdicts) if verdicts else None


class Ranks:
    """Where each unit stands in each of its orders, among the units of its kind on its side."""

    def __init__(self, sources: Sequence[Unit], targets: Sequence[Unit]) -> None:
        self._sides = sources, targets
        self._known: dict[tuple[int, str], dict[Unit, tuple[int, int]]] = {}

    def of(self, side: int, channel: str) -> dict[Unit, tuple[int, int]]:
        """Return for each unit the number of its sequence, and its rank in that."""
        if (side, channel) not in self._known:
            kinds = defaultdict(list)
            for unit in (each for each in self._sides[side] if channel in each.labels):
                kinds[kind_of(unit)].append(unit)
            found = (words.sequences(each, lambda u: u.labels[channel]) for each in kinds.values())
            self._known[side, channel] = {
                unit: (number, rank)
                for number, runs in enumerate(itertools.chain(*found))
                for rank, run in enumerate(runs)
                for unit in run
            }
        return self._known[side, channel]


@dataclass
class _Alignment:
    """Pairs that both orders put in a sequence, whether they are settled or only proposed."""

    #: For the source of each pair, its position by the sources' order and by the targets'.
    positions: dict[Unit, tuple[int, int]] = field(default_factory=dict)
    #: The positions of the settled pairs.
    anchors: list[int] = field(default_factory=list)
    #: How far apart the two positions of a pair can be.
    reach: int = 0

    def between(self, one: Unit, other: Unit) -> tuple[int, int]:
        """Return how far apart two sources stand, and how many settled pairs lie between them."""
        if one not in self.positions or other not in self.positions:
            return 0, 0
        (a, b), (c, d) = self.positions[one], self.positions[other]
        count = bisect.bisect(self.anchors, max(a, c)) - bisect.bisect(self.anchors, min(a, c))
        return min(abs(a - c), abs(b - d)), count


class ByOrder:
    """Splits the open groups among `groups`. `doubts` then says why some could not be split."""

    def __init__(self, groups: Sequence[Group], ranks: Ranks) -> None:
        self.doubts: dict[Group, str] = {}
        self._groups, self._ranks = groups, ranks
        self._cut: dict[Group, dict[Channels, list[Cell]]] = {}
        self._aligned: dict[Channels, dict[Unit, _Alignment]] = {}

    def _cells(self, group: Group) -> dict[Channels, list[Cell]]:
        if group not in self._cut:
            found = _cells(group, _ORDERS) | _cells(group, ["run"]) if group.is_balanced else {}
            self._cut[group] = found
        return self._cut[group]

    def _proposals(self, channels: Channels) -> Iterator[tuple[Unit, Unit, bool]]:
        for group in self._groups:
            if group.is_pair and not any(unit.purpose == "shortcut" for unit in group.units):
                yield group.sources[0], group.targets[0], True
            elif group.is_open:
                for ours, theirs in self._cells(group).get(channels, ()):
                    yield from (
                        (a, b, False) for a, b in zip(ours, theirs, strict=True) if len(ours) == 1
                    )

    def _alignments(self, channels: Channels) -> dict[Unit, _Alignment]:
        """Layers that both sides know the purpose of, such as queries, are aligned on their own."""
        if channels in self._aligned:
            return self._aligned[channels]
        ours, theirs = (self._ranks.of(side, name) for side, name in enumerate(channels))
        rows = defaultdict(list)
        for source, target, is_settled in self._proposals(channels):
            if source in ours and target in theirs:
                (left, a), (right, b) = ours[source], theirs[target]
                purpose = source.purpose if source.purpose == target.purpose else ""
                rows[left, right, purpose].append((a, b, source, is_settled))
        result = self._aligned[channels] = {}
        for row in rows.values():
            row.sort(key=lambda each: each[:2])
            again = sorted(range(len(row)), key=lambda n: row[n][1])
            found = _Alignment(
                {row[first][2]: (first, second) for second, first in enumerate(again)}
            )
            found.anchors = [number for number, each in enumerate(row) if each[3]]
            found.reach = max(abs(a - b) for a, b in found.positions.values())
            result.update(dict.fromkeys(found.positions, found))
        return result

    def _judged(self, channels: Channels, cells: Sequence[Cell]) -> _Verdict:
        """Keep the cuts between `cells` that are more than a guess."""
        aligned = self._alignments(channels)
        found = {id(aligned[u]): aligned[u] for ours, _ in cells for u in ours if u in aligned}
        alignment = max(found.values(), key=lambda each: each.reach, default=_Alignment())
        verdict = _Verdict(dict.fromkeys(itertools.chain(*cells[0]), 0), alignment.reach == 0)
        mark = 0
        for before, after in itertools.pairwise(cells):
            neighbours = (before[0][-1], after[0][0]), (before[1][-1], after[1][0])
            doubt, is_thin = _cut(channels, neighbours, alignment)
            verdict.doubt = doubt or verdict.doubt
            mark += not doubt
            verdict.marks.update(dict.fromkeys(itertools.chain(*after), mark))
            verdict.thin.update(itertools.chain(*before, *after) if is_thin and not doubt else ())
        verdict.cuts = mark
        return verdict

    def __call__(self, group: Group) -> list[Group] | None:
        verdicts = {c: self._judged(c, cells) for c, cells in self._cells(group).items()}
        if doubt := next((each.doubt for each in verdicts.values() if each.doubt), ""):
            self.doubts[group] = doubt
        verdicts = {c: v for c, v in verdicts.items() if v.is_in_step} or verdicts
        if not verdicts:
            return _by_pattern(group)
        parts = None
        for used in _attempts(group, verdicts):
            marks = {unit: tuple(verdicts[c].marks[unit] for c in used) for unit in group.units}
            best = min(used, key=lambda c: (-verdicts[c].cuts, c.count("stored"), "custom" in c))
            found, rest = split(group, marks, " and ".join(dict.fromkeys(map(_REASONS.get, best))))  # type: ignore[arg-type]
            thin = verdicts[best].thin
            found = [
                replace(each, is_thin=True) if each.units[0] in thin else each for each in found
            ]
            conflict = "the layers are stored in another order than they are numbered in"
            if not rest.units:
                return progress(found, rest)
            parts = parts or [*found, replace(rest, doubt=conflict)]
        return parts

    def between_anchors(self, group: Group) -> list[Group] | None:
        """Where one side has more layers, pair those that stand between the same settled pairs."""
        for channels in (
            () if group.is_balanced else itertools.product(*map(channels_of, group.sides))
        ):
            ranks = [self._ranks.of(side, name) for side, name in enumerate(channels)]
            places = [[r.get(u) for u in side] for r, side in zip(ranks, group.sides, strict=True)]
            if any(None in each or len({p and p[0] for p in each}) > 1 for each in places):
                continue
            wanted = [ranks[side][units[0]][0] for side, units in enumerate(group.sides)]
            anchors = sorted(
                (ranks[0][a][1], ranks[1][b][1])
                for a, b, is_settled in self._proposals(channels)
                if is_settled and a in ranks[0] and b in ranks[1]
                if [ranks[0][a][0], ranks[1][b][0]] == wanted
            )
            sides = [[each[side] for each in anchors] for side in (0, 1)]
            if len(anchors) < 2 or sides[1] != sorted(sides[1]):
                continue
            marks = {}
            for rank, known, units in zip(ranks, sides, group.sides, strict=True):
                for unit in units:
                    marks[unit] = (
                        bisect.bisect_left(known, rank[unit][1]),
                        bisect.bisect(known, rank[unit][1]),
                    )
            found, rest = split(group, marks, "the layers beside it")
            if not (rest.sources and rest.targets) and (parts := progress(found, rest)):
                return parts
        return None


@dataclass
class _Verdict:
    """What one pair of orders says of a group."""

    marks: dict[Unit, int]
    #: Whether every layer of its kind comes at the same point in both orders.
    is_in_step: bool
    cuts: int = 0
    doubt: str = ""
    thin: set[Unit] = field(default_factory=set)


def _attempts(group: Group, verdicts: dict[Channels, _Verdict]) -> Iterator[list[Channels]]:
    """Give the sets of orders to go by, in turn. The orders of one set must agree."""
    every = [each for each in verdicts if "run" not in each]
    if ("custom", "custom") in every and all(map(is_placed, group.units)):
        every = [("custom", "custom")]  # Libraries define a block's norms in any order.
    yield from filter(None, [every])
    # Where both models were numbered and run in different orders, each is compared with its like.
    alike = [each for each in every if each[0] == each[1]]
    if alike and {a for a, _ in every} == {b for _, b in every} == {a for a, _ in alike}:
        yield alike
    # Two Keras models of one architecture run their layers in one order, however they were made.
    if ("run", "run") in verdicts:
        yield [("run", "run")]


def _cut(
    channels: Channels, neighbours: Sequence[tuple[Unit, Unit]], alignment: _Alignment
) -> tuple[str, bool]:
    """Judge the cut between two neighbours on each side. Return any doubt, and if it is thin."""
    gap, anchors = alignment.between(*neighbours[0])
    if alignment.reach and gap <= alignment.reach * (1 + ("stored" in channels)):
        return "the two files have their layers in different orders", False
    are_run = [all("run" in unit.labels for unit in each) for each in neighbours]
    if all(are_run) and set(channels) <= {"run", "stored"}:
        return "", False
    if any(_is_beside_shortcut(*each) for each in neighbours):
        return "a shortcut is defined first in some libraries and last in others", False
    if "stored" not in channels or (anchors and not alignment.reach):
        return "", False
    unit = neighbours[0][0]
    could_follow = unit.kind in ("norm", "vector") or len(set(unit.shape[-2:])) == 1
    if all(a.words != b.words for a, b in neighbours) and not (any(are_run) and could_follow):
        return "only the order in which they were defined speaks for it", False
    return "", len(alignment.anchors) < (1 if could_follow else _ENOUGH_ANCHORS)


def _is_beside_shortcut(one: Unit, other: Unit) -> bool:
    """Tell whether just one is a shortcut, and the two are in the same block."""
    if (one.purpose == "shortcut") == (other.purpose == "shortcut"):
        return False
    labels = [unit.labels.get("name") or unit.labels["path"] for unit in (one, other)]
    tokens = [label[words.shared_length(labels) :][:1] for label in labels]
    return len({token.word for each in tokens for token in each}) > 1


def _by_pattern(group: Group) -> list[Group] | None:
    """Split by names that are equal but for a prefix and the point from which numbers count."""
    names = [channels_of(side, ("path", "name")) for side in group.sides]
    for channels in itertools.product(*names) if group.is_balanced else ():
        ours, theirs = (
            words.renumbered([unit.labels[name] for unit in side])
            for side, name in zip(group.sides, channels, strict=True)
        )
        if len(set(ours)) > 1 and Counter(ours) == Counter(theirs):
            marks: Marks = dict(zip(group.units, ours + theirs, strict=True))
            return progress(*split(group, marks, "numbering"))
    return None
