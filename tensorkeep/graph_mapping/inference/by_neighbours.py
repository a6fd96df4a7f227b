"""Split a group by the pairs that are already settled: in its block, and in blocks like it."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkeep.graph_mapping import words
from tensorkeep.graph_mapping.grouping import grouped, grouped_sides
from tensorkeep.graph_mapping.inference import groups
from tensorkeep.graph_mapping.inference.groups import (
    Group,
    Splitter,
    partners_of,
    split_by,
)
from tensorkeep.graph_mapping.inference.layers import NAME_LABELS
from tensorkeep.graph_mapping.inference.units import Unit
from tensorkeep.graph_mapping.words import Label

#: More settled siblings than this add time and no certainty.
_MAX_SIBLINGS = 4
_LEAST_EXAMPLES = 2


@dataclass(frozen=True, slots=True)
class Scopes:
    """The scopes of both sides, by number. Every proper prefix of a unit's label is one."""

    #: For each unit and each of its name labels, its scopes from the outermost in.
    around: dict[Unit, dict[str, list[int]]]
    members: dict[int, list[Unit]]
    #: Equal for scopes whose labels differ only in their numbers.
    patterns: dict[int, int]
    by_label: dict[tuple[int, str, Label], Unit]

    def of(self, unit: Unit) -> Iterator[int]:
        return itertools.chain(*self.around[unit].values())

    def settled(self, groups: Sequence[Group]) -> dict[int, list[int]]:
        """Return for each scope the numbers of the pairs among `groups` that have a unit in it."""
        units = ((n, unit) for n, pair in enumerate(groups) if pair.is_pair for unit in pair.units)
        return grouped((scope, number) for number, unit in units for scope in self.of(unit))


def scopes_of(sources: Sequence[Unit], targets: Sequence[Unit]) -> Scopes:
    scopes = Scopes(defaultdict(dict), defaultdict(list), {}, {})
    numbers: dict[Hashable, int] = {}
    for side, units in enumerate((sources, targets)):
        for unit, ordering in itertools.product(units, NAME_LABELS):
            label, found = unit.labels.get(ordering, ()), []
            scope = pattern = numbers.setdefault((side, ordering), len(numbers))
            for token in label[:-1]:
                scope = numbers.setdefault((scope, token.word, token.numbers), len(numbers))
                pattern = numbers.setdefault((pattern, token.word), len(numbers))
                scopes.patterns[scope] = pattern
                scopes.members[scope].append(unit)
                found.append(scope)
            scopes.around[unit][ordering] = found
            scopes.by_label[side, ordering, label] = unit
    return scopes


def by_scope(groups: Sequence[Group], scopes: Scopes) -> Splitter:
    """Return a splitter that keeps together the units of corresponding scopes.

    Two scopes correspond if they hold the same settled pairs, and as many of a group's units.
    """
    settled = scopes.settled(groups)
    ids: dict[tuple[int, ...], int] = {}
    contents = {scope: ids.setdefault(tuple(found), len(ids)) for scope, found in settled.items()}
    holders = grouped((content, scope) for scope, content in contents.items())

    def splitter(group: Group) -> list[Group] | None:
        counts = [
            Counter(scope for unit in side for scope in scopes.of(unit) if scope in contents)
            for side in group.sides
        ]
        ours, theirs = ({(contents[s], n) for s, n in found.items()} for found in counts)
        shared = ours & theirs
        if not group.is_balanced:  # A block may then pass for its stage, which has lost a layer.
            total = counts[0] + counts[1]
            shared = {(c, n) for c, n in shared if all(total[scope] == n for scope in holders[c])}
        marks = {
            unit: frozenset((contents.get(s), found[s]) for s in scopes.of(unit)) & shared or None
            for found, side in zip(counts, group.sides, strict=True)
            for unit in side
        }
        return split_by(group, marks, "the layers beside it")

    return splitter


class ByAnalogy:
    """A splitter for repeated blocks: it pairs a layer as that layer was paired in other blocks.

    The partner is found relative to the partner of a settled layer in the same block: by how the
    two partners' names differ, or by how far apart they are.
    """

    def __init__(self, groups: Sequence[Group], scopes: Scopes, ranks: groups.Ranks) -> None:
        self._scopes, self._ranks = scopes, ranks
        self._partners = partners_of(groups)
        #: For a pattern and size of scope, each such scope with its settled units by their names.
        self._blocks: dict[Hashable, dict[int, dict[Label, Unit]]] = defaultdict(dict)
        self._names: dict[Hashable, set[Label]] = defaultdict(set)
        for unit in self._partners:
            for kind, scope, name in self._places(unit):
                self._blocks[kind].setdefault(scope, {})[name] = unit
                self._names[kind].add(name)
        self._relations: dict[Hashable, tuple[set[tuple[str, Hashable]], int]] = {}

    def _places(self, unit: Unit) -> Iterator[tuple[Hashable, int, Label]]:
        """Give the kind of each scope around the unit, innermost first, and its name in that."""
        for ordering, found in self._scopes.around[unit].items():
            for depth, scope in reversed(list(enumerate(found, 1))):
                kind = self._scopes.patterns[scope], len(self._scopes.members[scope])
                yield kind, scope, unit.labels[ordering][depth:]

    def __call__(self, group: Group) -> list[Group] | None:
        links: dict[Unit, set[Unit]] = defaultdict(set)
        for side, units in enumerate(group.sides):
            others = set(group.sides[1 - side])
            for unit in units:
                votes = self._votes(unit, 1 - side, by_distance=group.is_balanced)
                if len(votes) == 1 and votes.total() >= _LEAST_EXAMPLES:
                    for other in others.intersection(votes):
                        links[unit].add(other)
                        links[other].add(unit)
        marks = {u: frozenset({u, *found}) for u, found in links.items() if len(found) == 1}
        return split_by(group, marks, "the same layer in other blocks")

    def _votes(self, unit: Unit, side: int, *, by_distance: bool) -> Counter[Unit]:
        """Count the examples that point to each unit of `side`, in the innermost block with any.

        One example of a name is enough, but a distance could be chance.
        """
        votes = Counter[Unit]()
        for kind, scope, name in self._places(unit):
            if name in self._names.get(kind, ()) and (siblings := self._blocks[kind].get(scope)):
                for other, sibling in itertools.islice(siblings.items(), _MAX_SIBLINGS):
                    relations, count = self._learned(kind, name, other, side)
                    found = Counter[Unit]()
                    for ordering, relation in relations:
                        is_name = isinstance(relation, tuple)
                        target = self._follow(self._partners[sibling], ordering, relation, side)
                        if target and (is_name or by_distance):
                            found[target] = max(found[target], count + is_name)
                    votes += found
                break
        return votes

    def _learned(
        self, kind: Hashable, name: Label, other: Label, side: int
    ) -> tuple[set[tuple[str, Hashable]], int]:
        """Return how two layers' partners are related in every settled block, and in how many."""
        if (kind, name, other) not in self._relations:
            seen = [
                set(self._related(self._partners[block[name]], self._partners[block[other]], side))
                for block in self._blocks[kind].values()
                if name in block and other in block
            ]
            self._relations[kind, name, other] = set.intersection(*seen or [set()]), len(seen)
        return self._relations[kind, name, other]

    def _related(self, unit: Unit, anchor: Unit, side: int) -> Iterator[tuple[str, Hashable]]:
        """Give the ways to get from `anchor` to `unit`: a change of name, or a distance."""
        for ordering in groups.orderings_of([unit, anchor]):
            labels = unit.labels[ordering], anchor.labels[ordering]
            start = words.shared_length(labels)
            if ordering in NAME_LABELS and any(token.numbers for token in labels[0][:start]):
                yield ordering, (labels[0][start:], labels[1][start:])
            elif (distance := self._ranks.distance(side, ordering, anchor, unit)) is not None:
                yield ordering, distance

    def _follow(self, anchor: Unit, ordering: str, relation: Hashable, side: int) -> Unit | None:
        """Return the unit that one of `_related`'s relations leads to from `anchor`."""
        if isinstance(relation, int):
            return self._ranks.after(side, ordering, anchor, relation)
        assert isinstance(relation, tuple)
        label, (wanted, own) = anchor.labels.get(ordering, ()), relation
        start = len(label) - len(own)
        found = self._scopes.by_label.get((side, ordering, label[:start] + wanted))
        return found if label[start:] == own else None


def by_succession(groups: Sequence[Group], ranks: groups.Ranks) -> Splitter:
    """Return a splitter that pairs consecutively numbered layers with consecutively made ones.

    Layers numbered 1, 2, 3 within a block are taken to have been created one after the other, if
    all the settled ones were. That settles the branches of a block whose other side only counts its
    layers as they are made.
    """
    partners = partners_of(groups)
    proposed: dict[Unit, Unit | None] = {}
    for side in (0, 1):
        steps = list(_successors([unit for group in groups for unit in group.sides[side]]))
        distances = [
            ranks.distance(1 - side, "counter", partners[first], partners[second])
            for first, second in steps
            if first in partners and second in partners
        ]
        found = {
            other: ranks.after(1 - side, "counter", partners[known], distance)
            for step in steps
            for known, other, distance in ((*step, 1), (*step[::-1], -1))
            if known in partners and other not in partners
        }
        # Shapes of several kinds do not all fit by chance.
        fits = all(each and each.form == unit.form for unit, each in found.items())
        is_shown = fits and len({unit.form for unit in found}) > _LEAST_EXAMPLES
        if set(distances) <= {1} and (len(distances) >= _LEAST_EXAMPLES or is_shown):
            proposed |= found

    def splitter(group: Group) -> list[Group] | None:
        marks = {unit: proposed.get(unit, unit) for unit in group.units if proposed}
        return split_by(group, marks, "the layer that it follows or precedes")

    return splitter


def _successors(units: Sequence[Unit]) -> Iterator[tuple[Unit, Unit]]:
    """Give the convolutions of a block whose paths differ only in going on to the next number."""
    series: dict[Hashable, dict[tuple[int, ...], Unit]] = defaultdict(dict)
    for unit in (each for each in units if each.kind == "conv"):
        label = unit.labels.get("path", ())
        *outer, at = [n for n, token in enumerate(label) if token.numbers] or [0]
        if outer or unit.layer.own_name.isdigit():
            series[label[:at], label[at].word, label[at + 1 :]][label[at].numbers] = unit
    for found in series.values():
        for a, b in itertools.pairwise(sorted(found)):
            # The indices of a list have gaps, since layers without weights take one too.
            if b[0] - a[0] <= 1 or (len(b) == 1 and found[b].layer.own_name.isdigit()):
                yield found[a], found[b]


def producers_of(units: Sequence[Unit]) -> dict[Unit, Unit]:
    """Return for each norm the layer whose output it takes, where names or counts show that."""
    widths: dict[int, tuple[list[Unit], list[Unit]]] = defaultdict(lambda: ([], []))
    for unit in units:
        if unit.kind == "norm" and len(unit.shape) == 1:
            widths[unit.shape[0]][0].append(unit)
        elif unit.kind == "conv" or unit.is_dense:
            widths[unit.outputs][1].append(unit)
    kinds = ("norm", "conv")
    scopes = [{unit.layer.path[:-1] for unit in units if unit.kind == kind} for kind in kinds]
    are_apart, result = scopes[0].isdisjoint(scopes[1]), {}
    for norms, layers in widths.values():
        convolutions = [unit for unit in layers if unit.kind == "conv"]
        has_means = all("mean" in norm.parts for norm in norms)
        unbiased = [unit for unit in convolutions if "bias" not in unit.parts]
        # Where most convolutions are plain, as in a U-Net, the transposed ones often have no norm.
        plain = [unit for unit in convolutions if "transposed" not in unit.traits]
        plain *= 2 * len(plain) > len(convolutions)
        for producers in (convolutions, layers, unbiased, plain) if has_means else (convolutions,):
            if found := _in_each_scope(norms, producers) or (
                are_apart and _nth_to_nth(norms, producers)
            ):
                result.update(found)
                break
    return result


def _in_each_scope(norms: Sequence[Unit], layers: Sequence[Unit]) -> dict[Unit, Unit]:
    """Give every norm a layer of its own scope, or return nothing if some norm has none."""
    scopes = grouped_sides((norms, layers), lambda unit: unit.layer.path[:-1])
    found = [_nth_to_nth(*each) for each in scopes.values() if each[0]]
    return (
        {norm: producer for each in found for norm, producer in each.items()} if all(found) else {}
    )


def _nth_to_nth(norms: Sequence[Unit], layers: Sequence[Unit]) -> dict[Unit, Unit]:
    """Pair the n-th norm with the n-th layer, if all of their orderings agree on that."""
    if len(norms) != len(layers):
        return {}
    found = []
    for ordering in groups.orderings_of([*norms, *layers]):
        runs = groups.ordered(norms, ordering), groups.ordered(layers, ordering)
        if len(runs[0]) == len(runs[1]) == len(norms):
            pairs = [(layer, norm) for (norm,), (layer,) in zip(*runs, strict=True)]
            if (ordering == "stored" and not _follow(pairs)) or any(
                map(_are_numbered_apart, pairs)
            ):
                return {}
            found.append({norm: layer for layer, norm in pairs})
    return found[0] if found and all(each == found[0] for each in found) else {}


def _are_numbered_apart(pair: tuple[Unit, Unit]) -> bool:
    """Tell whether a person gave the two different numbers, as in `conv1` and `bn2`."""
    named = (unit for unit in pair if "path" in unit.layer.chosen and "run" not in unit.labels)
    return len({unit.labels["path"][-1].numbers for unit in named} - {()}) > 1


def _follow(pairs: Sequence[tuple[Unit, Unit]]) -> bool:
    """Tell whether each norm is stored after its layer. Only Keras puts another layer between."""
    is_keras = "run" in pairs[0][0].labels
    places = [[unit.labels["stored"] for unit in pair] for pair in pairs]
    series = places if is_keras else [[place for pair in places for place in pair]]
    return all(each == sorted(each) for each in series)


def producer_groups(groups: Sequence[Group], producers: Mapping[Unit, Unit]) -> dict[Unit, Group]:
    """Return for each norm with a producer the group that its producer is in."""
    holders = {unit: group for group in groups for unit in group.units}
    return {norm: holders[producer] for norm, producer in producers.items() if producer in holders}


def splitter(held: Mapping[Unit, Group]) -> Splitter:
    """Return a splitter that pairs norms as their convolutions are paired.

    Order alone will not do, since a shortcut can be defined at different points.
    """

    def split_norms(group: Group) -> list[Group] | None:
        if not all(unit in held for unit in group.units):
            return None
        return split_by(group, held, "its convolution")

    return split_norms


def waits_for_producers(norms: Group, held: Mapping[Unit, Group]) -> bool:
    """Tell whether all these norms' producers are in one group, which is then unsettled too."""
    found = {held.get(unit) for unit in norms.units}
    return len(found) == 1 and None not in found
