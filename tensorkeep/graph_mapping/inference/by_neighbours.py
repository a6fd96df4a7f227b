"""Split a group by the pairs that are already settled: in its block, and in blocks like it."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from tensorkeep.graph_mapping.inference import by_order, words
from tensorkeep.graph_mapping.inference.groups import Group, Splitter, progress, split
from tensorkeep.graph_mapping.inference.parts import Unit
from tensorkeep.graph_mapping.inference.words import Label

_NAMES = ("path", "name")
#: More settled siblings than this add time and no certainty.
_MAX_SIBLINGS = 4


class Scopes:
    """The scopes of both sides, by number. Every proper prefix of a unit's label is one."""

    def __init__(self, sources: Sequence[Unit], targets: Sequence[Unit]) -> None:
        #: For each unit and channel, its scopes from the outermost in.
        self.around: dict[Unit, dict[str, list[int]]] = defaultdict(dict)
        self.members: dict[int, list[Unit]] = defaultdict(list)
        #: Equal for scopes whose labels differ only in their numbers.
        self.patterns: dict[int, int] = {}
        self.by_label: dict[tuple[int, str, Label], Unit] = {}
        numbers: dict[Hashable, int] = {}
        for side, units in enumerate((sources, targets)):
            for unit, channel in itertools.product(units, _NAMES):
                label, found = unit.labels.get(channel, ()), []
                scope = pattern = numbers.setdefault((side, channel), len(numbers))
                for token in label[:-1]:
                    scope = numbers.setdefault((scope, token.word, token.numbers), len(numbers))
                    pattern = numbers.setdefault((pattern, token.word), len(numbers))
                    self.patterns[scope] = pattern
                    self.members[scope].append(unit)
                    found.append(scope)
                self.around[unit][channel] = found
                self.by_label[side, channel, label] = unit

    def of(self, unit: Unit) -> Iterator[int]:
        return itertools.chain(*self.around[unit].values())


def by_scope(groups: Sequence[Group], scopes: Scopes) -> Splitter:
    """Two scopes correspond if they hold the same settled pairs, and as many of a group's units."""
    settled: dict[int, list[int]] = defaultdict(list)
    for number, pair in enumerate(groups):
        for unit in pair.units if pair.is_pair else ():
            for scope in scopes.of(unit):
                settled[scope].append(number)
    ids: dict[tuple[int, ...], int] = {}
    contents = {scope: ids.setdefault(tuple(found), len(ids)) for scope, found in settled.items()}

    def splitter(group: Group) -> list[Group] | None:
        counts = [
            Counter(scope for unit in side for scope in scopes.of(unit) if scope in contents)
            for side in group.sides
        ]
        ours, theirs = ({(contents[s], n) for s, n in found.items()} for found in counts)
        shared = ours & theirs
        marks = {
            unit: frozenset((contents.get(s), found[s]) for s in scopes.of(unit)) & shared or None
            for found, side in zip(counts, group.sides, strict=True)
            for unit in side
        }
        return progress(*split(group, marks, "the layers beside it"))

    return splitter


class ByAnalogy:
    """Decides once for a repeated block: a layer goes where its like went in the settled blocks.

    Where that is, is measured from the partner of a settled layer of the same block: by how the
    two partners' names differ, or by how far apart they stand.
    """

    def __init__(self, groups: Sequence[Group], scopes: Scopes, ranks: by_order.Ranks) -> None:
        self._scopes, self._ranks = scopes, ranks
        pairs = [group.units for group in groups if group.is_pair]
        self._partners = {a: b for pair in pairs for a, b in (pair, pair[::-1])}
        #: For a pattern and size of scope, each such scope with its settled units by their names.
        self._blocks: dict[Hashable, dict[int, dict[Label, Unit]]] = defaultdict(dict)
        self._names: dict[Hashable, set[Label]] = defaultdict(set)
        for unit in self._partners:
            for kind, scope, name in self._places(unit):
                self._blocks[kind].setdefault(scope, {})[name] = unit
                self._names[kind].add(name)
        self._relations: dict[Hashable, list[tuple[str, Hashable]]] = {}
        self._at: dict[tuple[int, str], dict[tuple[int, int], list[Unit]]] = {}

    def _places(self, unit: Unit) -> Iterator[tuple[Hashable, int, Label]]:
        """Give the kind of each scope around the unit, innermost first, and its name in that."""
        for channel, found in self._scopes.around[unit].items():
            for depth, scope in reversed(list(enumerate(found, 1))):
                kind = self._scopes.patterns[scope], len(self._scopes.members[scope])
                yield kind, scope, unit.labels[channel][depth:]

    def __call__(self, group: Group) -> list[Group] | None:
        links: dict[Unit, set[Unit]] = defaultdict(set)
        for side, units in enumerate(group.sides):
            others = set(group.sides[1 - side])
            for unit in units:
                for other in others.intersection(self._proposed(unit, 1 - side)):
                    links[unit].add(other)
                    links[other].add(unit)
        marks = {
            unit: frozenset({unit, *found}) for unit, found in links.items() if len(found) == 1
        }
        return progress(*split(group, marks, "the same layer in other blocks"))

    def _proposed(self, unit: Unit, side: int) -> Iterator[Unit]:
        """Give the units of `side` that the innermost block with an example points to."""
        for kind, scope, name in self._places(unit):
            if name in self._names.get(kind, ()) and (siblings := self._blocks[kind].get(scope)):
                for other, sibling in itertools.islice(siblings.items(), _MAX_SIBLINGS):
                    for channel, relation in self._learned(kind, name, other, side):
                        yield from self._follow(self._partners[sibling], channel, relation, side)
                return

    def _learned(
        self, kind: Hashable, name: Label, other: Label, side: int
    ) -> list[tuple[str, Hashable]]:
        """Return the relations between the partners of two layers that hold in every block."""
        if (kind, name, other) not in self._relations:
            seen = [
                set(self._related(self._partners[block[name]], self._partners[block[other]], side))
                for block in self._blocks[kind].values()
                if name in block and other in block
            ]
            self._relations[kind, name, other] = list(set.intersection(*seen)) if seen else []
        return self._relations[kind, name, other]

    def _related(self, unit: Unit, anchor: Unit, side: int) -> Iterator[tuple[str, Hashable]]:
        for channel in by_order.channels_of([unit, anchor]):
            labels = unit.labels[channel], anchor.labels[channel]
            start = words.shared_length(labels)
            if channel in _NAMES and any(token.numbers for token in labels[0][:start]):
                yield channel, (labels[0][start:], labels[1][start:])
                continue
            ranks = self._ranks.of(side, channel)
            if unit in ranks and anchor in ranks and ranks[unit][0] == ranks[anchor][0]:
                yield channel, ranks[unit][1] - ranks[anchor][1]

    def _follow(self, anchor: Unit, channel: str, relation: Hashable, side: int) -> list[Unit]:
        if isinstance(relation, tuple):
            wanted, own = relation
            label = anchor.labels.get(channel, ())
            start = len(label) - len(own)
            found = self._scopes.by_label.get((side, channel, label[:start] + wanted))
            return [found] if found and label[start:] == own else []
        ranks = self._ranks.of(side, channel)
        if (side, channel) not in self._at:
            self._at[side, channel] = defaultdict(list)
            for unit, place in ranks.items():
                self._at[side, channel][place].append(unit)
        if anchor not in ranks or not isinstance(relation, int):
            return []
        there = self._at[side, channel][ranks[anchor][0], ranks[anchor][1] + relation]
        return there if len(there) == 1 else []


def hosts_of(units: Sequence[Unit]) -> dict[Unit, Unit]:
    """Return for each norm the layer whose output it takes, where each such layer has one norm."""
    widths: dict[int, tuple[list[Unit], list[Unit]]] = defaultdict(lambda: ([], []))
    for unit in units:
        if unit.kind == "norm" and len(unit.shape) == 1:
            widths[unit.shape[0]][0].append(unit)
        elif unit.kind == "conv" or (unit.form[0] == "linear" and not unit.is_table):
            widths[unit.outputs][1].append(unit)
    result = {}
    for norms, layers in widths.values():
        convolutions = [unit for unit in layers if unit.kind == "conv"]
        has_means = all("mean" in norm.parts for norm in norms)
        for hosts in (convolutions, layers) if has_means else (convolutions,):
            if found := _in_each_scope(norms, hosts) or _nth_to_nth(norms, hosts):
                result.update(found)
                break
    return result


def _in_each_scope(norms: Sequence[Unit], layers: Sequence[Unit]) -> dict[Unit, Unit]:
    scopes: dict[tuple[str, ...], tuple[list[Unit], list[Unit]]] = defaultdict(lambda: ([], []))
    for side, units in enumerate((norms, layers)):
        for unit in units:
            scopes[unit.layer.path[:-1]][side].append(unit)
    found = [_nth_to_nth(*each) for each in scopes.values()]
    return {norm: host for each in found for norm, host in each.items()} if all(found) else {}


def _nth_to_nth(norms: Sequence[Unit], layers: Sequence[Unit]) -> dict[Unit, Unit]:
    if len(norms) != len(layers):
        return {}
    for channel in by_order.channels_of([*norms, *layers]):
        runs = by_order.ordered(norms, channel), by_order.ordered(layers, channel)
        if len(runs[0]) == len(runs[1]) == len(norms):
            found = {norm: layer for (norm,), (layer,) in zip(*runs, strict=True)}
            is_before = any(n.labels[channel] < x.labels[channel] for n, x in found.items())
            return {} if channel == "stored" and is_before else found
    return {}


def host_groups(groups: Sequence[Group], hosts: Mapping[Unit, Unit]) -> dict[Unit, Group]:
    """Return for each norm with a host the group that its host is in."""
    holders = {unit: group for group in groups for unit in group.units}
    return {norm: holders[host] for norm, host in hosts.items() if host in holders}


def by_host(held: Mapping[Unit, Group]) -> Splitter:
    """A norm goes where its convolution goes, which a shortcut can put elsewhere in the order."""

    def splitter(group: Group) -> list[Group] | None:
        if not all(unit in held for unit in group.units):
            return None
        return progress(*split(group, held, "its convolution"))

    return splitter
