"""Split a group by the order of its units, as far as the other layers confirm that order.

Two orderings, one for each side, are first tried on all the layers of a kind. If they put some
layers at different positions, they settle nothing between layers that are about as close as that
difference. Even where they agree, some cuts between neighbours are only a guess.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

from tensorkeep.graph_mapping import customs, words
from tensorkeep.graph_mapping.inference import groups
from tensorkeep.graph_mapping.inference.fusions import QKV
from tensorkeep.graph_mapping.inference.groups import (
    Group,
    Orderings,
    Ranks,
    Segment,
    parts_if_split,
    split,
    split_by,
    without,
)
from tensorkeep.graph_mapping.inference.layers import NAME_LABELS
from tensorkeep.graph_mapping.inference.units import Unit
from tensorkeep.graph_mapping.words import Label

_REASONS = {
    "path": "numbering",
    "name": "numbering",
    "custom": "its usual place",
    "counter": "order of creation",
    "stored": "stored order",
    "run": "stored order",
}
_DISPUTED = "the layers are stored in another order than they are numbered in"
_SHORTCUT_WORDS = frozenset(customs.SHORTCUT_WORDS.split())
#: An ordering is well confirmed if it agrees with this many pairs made by shapes or names.
_ENOUGH_ANCHORS = 6

#: Two units that follow each other on one side.
Neighbours = tuple[Unit, Unit]


@dataclass
class _Alignment:
    """Pairs that both orders put in a sequence, whether they are settled or only proposed."""

    #: For the source of each pair, its position by the sources' order and by the targets'.
    positions: dict[Unit, tuple[int, int]] = field(default_factory=dict)
    #: The positions of the settled pairs.
    anchors: list[int] = field(default_factory=list)
    #: How far apart the two positions of a pair can be.
    reach: int = 0
    #: How many settled pairs, of any kind, the two orders keep in step.
    support: int = 0

    def between(self, one: Unit, other: Unit) -> tuple[int, int]:
        """Return how far apart two sources stand, and how many settled pairs lie between them."""
        if one not in self.positions or other not in self.positions:
            return 0, 0
        (a, b), (c, d) = self.positions[one], self.positions[other]
        count = bisect.bisect(self.anchors, max(a, c)) - bisect.bisect(self.anchors, min(a, c))
        return min(abs(a - c), abs(b - d)), count


@dataclass
class _Verdict:
    """What one pair of orders says of a group."""

    marks: dict[Unit, int]
    #: Whether every layer of its kind comes at the same point in both orders.
    is_in_step: bool
    cuts: int = 0
    doubt: str = ""
    weak: set[Unit] = field(default_factory=set)


class ByOrder:
    """Splits the open groups among `groups`. `doubts` then says why some could not be split."""

    def __init__(self, groups: Sequence[Group], ranks: Ranks) -> None:
        self.doubts: dict[Group, str] = {}
        self._groups, self._ranks = groups, ranks
        self._cut: dict[Group, dict[Orderings, list[Segment]]] = {}
        self._aligned: dict[Orderings, dict[Unit, _Alignment]] = {}
        self._anchors: dict[Orderings, dict[tuple[int, int], list[list[int]]]] = {}

    def __call__(self, group: Group) -> list[Group] | None:
        verdicts = {c: self._judged(c, segments) for c, segments in self._segments(group).items()}
        verdicts = {c: v for c, v in verdicts.items() if v.is_in_step} or verdicts
        if not verdicts:
            return _by_pattern(group)
        if self._is_stored_against_numbers(group, verdicts):
            self.doubts[group] = _DISPUTED
            return None
        if doubt := next((each.doubt for each in verdicts.values() if each.doubt), ""):
            self.doubts[group] = doubt
        parts = None
        for used in _attempts(group, verdicts):
            marks = {unit: tuple(verdicts[c].marks[unit] for c in used) for unit in group.units}
            best = min(used, key=lambda c: (-verdicts[c].cuts, c.count("stored"), "custom" in c))
            reason = " and ".join(dict.fromkeys(_REASONS[name] for name in best))
            found, rest = split(group, marks, reason)
            weak = verdicts[best].weak
            found = [replace(g, is_weak=True) if g.units[0] in weak else g for g in found]
            if not rest.units:
                return parts_if_split(found, rest)
            parts = parts or _split_undisputed(
                group, rest, [verdicts[c] for c in used if "stored" not in c]
            )
        return parts

    def _is_stored_against_numbers(self, group: Group, among: Collection[Orderings]) -> bool:
        """Tell whether a side has only its stored order, and its own numbering contradicts it."""
        for side, units in enumerate(group.sides):
            if (
                all(orderings[side] == "stored" for orderings in among)
                and "run" not in units[0].labels
            ):
                ranks, latest = self._ranks.of(side, "path"), dict[int, int]()
                for unit in itertools.chain(*groups.ordered(units, "stored")):
                    number, rank = ranks.get(unit, (-1, 0))
                    if rank < latest.get(number, 0):
                        return True
                    latest[number] = rank
        return False

    def _segments(self, group: Group) -> dict[Orderings, list[Segment]]:
        if group not in self._cut:
            self._cut[group] = groups.segments_of(group)
            if "run" in group.sources[0].labels:
                self._cut[group] |= groups.segments_of(group, ["run"])
        return self._cut[group]

    def _proposals(self, orderings: Orderings) -> Iterator[tuple[Unit, Unit, bool]]:
        """Give the pairs that the orderings would make, and the settled ones except shortcuts.

        The flag says whether a pair is settled.
        """
        for group in self._groups:
            if group.is_pair and not any(unit.purpose == "shortcut" for unit in group.units):
                yield group.sources[0], group.targets[0], True
            elif group.is_open:
                segments = self._segments(group).get(orderings, ())
                yield from (
                    (ours[0], theirs[0], False) for ours, theirs in segments if len(ours) == 1
                )

    def _alignments(self, orderings: Orderings) -> dict[Unit, _Alignment]:
        """Return the alignment that each source is part of, under two orderings.

        Layers whose purpose both sides know, such as queries, are aligned on their own.
        """
        if orderings in self._aligned:
            return self._aligned[orderings]
        ours, theirs = (self._ranks.of(side, name) for side, name in enumerate(orderings))
        rows = defaultdict(list)
        for source, target, is_settled in self._proposals(orderings):
            if source in ours and target in theirs:
                (left, a), (right, b) = ours[source], theirs[target]
                is_known = source.purpose == target.purpose and source.purpose != "head"
                rows[left, right, source.purpose * is_known].append((a, b, source, is_settled))
        found = []
        for row in rows.values():
            row.sort(key=lambda each: each[:2])
            again = sorted(range(len(row)), key=lambda n: row[n][1])
            positions = {row[first][2]: (first, second) for second, first in enumerate(again)}
            anchors = [number for number, each in enumerate(row) if each[3]]
            reach = max(abs(a - b) for a, b in positions.values())
            found.append(_Alignment(positions, anchors, reach))
        support = sum(len(x.anchors) for x in found if not x.reach and len(x.positions) > 1)
        found = [replace(each, support=support) for each in found]
        self._aligned[orderings] = {unit: each for each in found for unit in each.positions}
        return self._aligned[orderings]

    def _judged(self, orderings: Orderings, segments: Sequence[Segment]) -> _Verdict:
        """Keep the cuts between `segments` that are more than a guess."""
        aligned = self._alignments(orderings)
        found = (aligned[unit] for ours, _ in segments for unit in ours if unit in aligned)
        alignment = max(found, key=lambda each: each.reach, default=_Alignment())
        verdict = _Verdict(dict.fromkeys(itertools.chain(*segments[0]), 0), alignment.reach == 0)
        units = (unit for segment in segments for unit in itertools.chain(*segment))
        blocks = {_block_of(unit) for unit in units if unit.purpose == "shortcut"}
        for before, after in itertools.pairwise(segments):
            neighbours = (before[0][-1], after[0][0]), (before[1][-1], after[1][0])
            doubt, is_weak = _cut(orderings, neighbours, alignment, blocks)
            verdict.doubt = doubt or verdict.doubt
            verdict.cuts += not doubt
            verdict.marks.update(dict.fromkeys(itertools.chain(*after), verdict.cuts))
            verdict.weak.update(itertools.chain(*before, *after) if is_weak else ())
        return verdict

    def between_anchors(self, group: Group) -> list[Group] | None:
        """Pair the layers that stand between the same settled pairs, where one side has more."""
        if all(any(unit.words for unit in side) for side in group.sides):
            return None  # Their names would say so.
        pairs = itertools.product(*(groups.orderings_of(side) for side in group.sides))
        for first, second in () if group.is_balanced else pairs:
            ranks = self._ranks.of(0, first), self._ranks.of(1, second)
            places = {u: ranks[n].get(u, (-1, 0)) for n in (0, 1) for u in group.sides[n]}
            ours, theirs = ({places[unit][0] for unit in side} for side in group.sides)
            anchors = self._settled((first, second)).get((min(ours), min(theirs)), [[], []])
            if len(ours) + len(theirs) > 2 or len(anchors[0]) < _ENOUGH_ANCHORS:
                continue
            marks = {
                unit: (bisect.bisect_left(known, rank), bisect.bisect(known, rank))
                for known, side in zip(anchors, group.sides, strict=True)
                for unit in side
                for rank in places[unit][1:]
            }
            found, rest = split(group, marks, "its place between two other layers")
            if not (rest.sources and rest.targets) and (parts := parts_if_split(found, rest)):
                return parts
        return None

    def _settled(self, orderings: Orderings) -> dict[tuple[int, int], list[list[int]]]:
        """Return, for two sequences whose settled pairs are in step, those pairs' ranks in each."""
        if orderings not in self._anchors:
            ours, theirs = (self._ranks.of(side, name) for side, name in enumerate(orderings))
            rows = defaultdict(list)
            for a, b, is_settled in self._proposals(orderings):
                if is_settled and a in ours and b in theirs:
                    rows[ours[a][0], theirs[b][0]].append((ours[a][1], theirs[b][1]))
            found = {key: [*map(list, zip(*sorted(row), strict=True))] for key, row in rows.items()}
            self._anchors[orderings] = {k: x for k, x in found.items() if x[1] == sorted(x[1])}
        return self._anchors[orderings]


def _split_undisputed(group: Group, disputed: Group, numbered: Sequence[_Verdict]) -> list[Group]:
    """Split off what the numbering settles outside the `disputed` units, and doubt the rest."""
    marks = {unit: tuple(each.marks[unit] for each in numbered) for unit in group.units}
    doubtful = set(disputed.units)
    found = [g for g in split(group, marks, "numbering")[0] if doubtful.isdisjoint(g.units)]
    return [*found, replace(without(group, found), doubt=_DISPUTED)]


def _attempts(group: Group, verdicts: dict[Orderings, _Verdict]) -> Iterator[list[Orderings]]:
    """Give the sets of orders to go by, in turn. The orders of one set must agree."""
    every = [each for each in verdicts if "run" not in each]
    if ("custom", "custom") in every and all(unit.layer.is_placed for unit in group.units):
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
    orderings: Orderings, sides: Sequence[Neighbours], found: _Alignment, branching: Set[Label]
) -> tuple[str, bool]:
    """Judge the cut between two neighbours on each side. Return any doubt, and if it is weak.

    `branching` has the blocks whose shortcuts are among the units to be ordered.
    """
    gap, anchors = found.between(*sides[0])
    if found.reach and gap <= found.reach * (1 + ("stored" in orderings)):
        return "the two files have their layers in different orders", False
    are_run = [all("run" in unit.labels for unit in each) for each in sides]
    if all(are_run) and set(orderings) <= {"run", "stored"}:
        return "", False
    for labels in ([_own_label(unit) for unit in each] for each in sides if branching):
        if any(labels[0][:n] in branching for n in range(1, words.shared_length(labels) + 1)):
            return "a shortcut is defined first in some libraries and last in others", False
    if doubt := next(filter(None, (_side_by_side(*each) for each in sides)), ""):
        return doubt, False
    if "stored" not in orderings:
        is_skewed = _skip_differently(orderings, sides)
        return "each model lacks another of these blocks" * is_skewed, False
    unit, is_apart = sides[0][0], anchors and not found.reach
    could_follow = unit.is_norm or len(set(unit.shape[-2:])) == 1
    # Words that the other side does not explain count against it, unless that side has no names.
    are_worded = [a.words != b.words for a, b in sides]
    are_named = [all(map(_is_named_in_a_block, each)) for each in sides]
    if all(are_worded) or (any(are_worded) and all(are_named) and _are_siblings(sides)):
        is_chain = any(are_run) and could_follow and found.support
        is_confirmed = set(orderings) == {"stored"} and len(found.anchors) >= _ENOUGH_ANCHORS
        if not (is_chain or (is_apart and is_confirmed)):
            return "only the order in which they were defined speaks for it", False
    return "", not is_apart and found.support < (1 if could_follow else _ENOUGH_ANCHORS)


def _is_named_in_a_block(unit: Unit) -> bool:
    is_named = unit.layer.chosen or unit.layer.own_name.isdigit()
    return bool(is_named) and any(token.numbers for token in unit.labels.get("path", ())[:-1])


def _are_siblings(sides: Sequence[Neighbours]) -> bool:
    """Tell whether no block's number comes between the neighbours, on some side."""
    for units in sides:
        labels = [unit.labels.get("path", ())[:-1] for unit in units]
        start = words.shared_length(labels)
        if not any(token.numbers for label in labels for token in label[start:]):
            return True
    return False


def _own_label(unit: Unit) -> Label:
    return unit.labels.get("name") or unit.labels.get("path", ())


def _block_of(shortcut: Unit) -> Label:
    """Return the label up to its last number, not counting any in the shortcut's own name."""
    label = _own_label(shortcut)
    own = [n for n, token in enumerate(label) if token.word in _SHORTCUT_WORDS]
    numbered = [n for n, token in enumerate(label[: max(own, default=-1)], 1) if token.numbers]
    return label[: max(numbered, default=0)]


def _side_by_side(first: Unit, second: Unit) -> str:
    """Return why two layers of one block may come either way round, if their purposes say so."""
    purposes = first.purpose, second.purpose
    is_sibling = first.layer.path[:-1] == second.layer.path[:-1]
    if is_sibling and set(purposes) == {"gate", "up"}:
        return "either the gate or the up projection may come first"
    if is_sibling and set(purposes) <= set(QKV) and purposes not in (QKV[:2], QKV[1:], QKV[::-2]):
        return "the query, key and value are not defined in that order"
    return ""


def _skip_differently(orderings: Orderings, sides: Sequence[Neighbours]) -> bool:
    """Tell whether blocks that are called alike on both sides are not numbered alike."""
    steps = []
    for ordering, units in zip(orderings, sides, strict=True):
        labels = [unit.labels[ordering][:-1] for unit in units]
        start = words.shared_length(labels)
        tokens = [t for label in labels for t in label[start : start + 1]]
        if [len(token.numbers) for token in tokens] != [1, 1] or not tokens[0].word:
            return False
        first, second = tokens
        steps.append((first.word, second.numbers[0] - first.numbers[0]))
    return steps[0][0] == steps[1][0] and steps[0][1] != steps[1][1]


def _by_pattern(group: Group) -> list[Group] | None:
    """Split by names that are equal but for a prefix and the point from which numbers count."""
    said = [[unit.words for unit in side] for side in group.sides]
    own = [frozenset.union(*each) - frozenset.intersection(*each) for each in said]
    if not group.is_balanced or (own[0] and own[1] and own[0].isdisjoint(own[1])):
        return None
    names = [groups.orderings_of(side, NAME_LABELS) for side in group.sides]
    for orderings in itertools.product(*names):
        ours, theirs = (
            words.renumbered([unit.labels[name] for unit in side])
            for side, name in zip(group.sides, orderings, strict=True)
        )
        if len(set(ours)) > 1 and Counter(ours) == Counter(theirs):
            marks = dict(zip(group.units, ours + theirs, strict=True))
            return split_by(group, marks, "numbering")
    return None
