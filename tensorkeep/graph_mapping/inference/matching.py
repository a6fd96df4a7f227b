"""Pair the units of two sides, or say between which of them the evidence does not decide.

Units of one signature begin as one group. Evidence only ever splits a group into smaller ones with
as many units on each side, so a pair is made when nothing else is left, never for scoring best.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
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


def _split(group: Group, marks: Marks, reason: str) -> tuple[list[Group], Group]:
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


def _progress(found: list[Group], rest: Group) -> list[Group] | None:
    parts = found + [rest] * bool(rest.units)
    return parts if len(parts) > 1 else None


def _by_tag(group: Group) -> list[Group] | None:
    marks = {unit: unit.tag or None for unit in group.units}
    if found := _progress(*_split(group, marks, "role")):
        return found
    if any(unit.traits & {"dense or table", "unoriented"} for unit in group.units):
        return None
    marks = {unit: "table" if "table" in unit.traits else None for unit in group.units}
    return _progress(*_split(group, marks, "role"))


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
        found, rest = _split(group, marks, "name")
        if rest.targets and any(marks[each.targets[0]] <= words.VAGUE for each in found):  # type: ignore[operator]
            continue
        if (parts := _progress(found, rest)) is None:
            continue
        # Names may permute the layers that they name, but a lone name may also be a false friend.
        if rest.targets and group.is_balanced and not _agrees_with_order(group, rest):
            return [replace(group, doubt=_CONFLICT)]
        return parts
    return None


def _agrees_with_order(group: Group, rest: Group) -> bool:
    unnamed = set(rest.units)
    verdicts = [
        Counter(marks[u] for u in group.sources if u in unnamed)
        == Counter(marks[u] for u in group.targets if u in unnamed)
        for _, _, marks in _order_marks(group)
    ]
    return all(verdicts)


def _channels(units: Sequence[Unit], among: Iterable[str] = _ORDERS) -> list[str]:
    return [name for name in among if all(name in unit.labels for unit in units)]


def _ordered(units: Sequence[Unit], channel: str) -> list[list[Unit]]:
    return words.in_order(units, lambda unit: unit.labels[channel])


def _order_marks(
    group: Group, channels: Iterable[str] = _ORDERS
) -> Iterator[tuple[str, str, Marks]]:
    """Give the marks of each order of the sources against each order of the targets."""
    sides = (group.sources, group.targets)
    orders = [{name: _ordered(side, name) for name in _channels(side, channels)} for side in sides]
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
        found, rest = _split(group, marks, reason)
        parts = found + [replace(rest, doubt="its orders disagree")] * bool(rest.units)
        if not rest.units:
            break
    return parts and _with_words(parts, group)


def _with_words(parts: list[Group], whole: Group) -> list[Group]:
    """Withdraw the pairs in which each unit has a word that belongs to another on the far side."""
    ours, theirs = (
        set[str]().union(*(u.words for u in side)) for side in (whole.sources, whole.targets)
    )
    shared, result, crossed = ours & theirs, list[Group](), list[Group]()
    for part in parts:
        left, right = (side[0].words & shared for side in (part.sources, part.targets))
        is_crossed = (left - right and right - left) or len({u.tag for u in part.units} - {""}) > 1
        (crossed if part.is_pair and is_crossed else result).append(part)
    return result + [_merged(crossed, _CONFLICT)] * bool(crossed)


def _merged(groups: Sequence[Group], doubt: str) -> Group:
    sources = tuple(unit for each in groups for unit in each.sources)
    return Group(sources, tuple(unit for each in groups for unit in each.targets), (), doubt)


def _refined(groups: Iterable[Group]) -> list[Group]:
    done, pending = [], list(groups)
    while pending:
        group = pending.pop()
        splitters = (
            ()
            if group.doubt or not (group.sources and group.targets)
            else (_by_tag, _by_words, _by_order)
        )
        parts = None if group.is_pair else next(filter(None, (s(group) for s in splitters)), None)
        if parts is None:
            done.append(group)
        else:
            pending += parts
    return done


def _by_container(groups: list[Group]) -> list[Group]:
    """Containers correspond if they hold the same groups, and a pair is among those."""
    contents: dict[tuple[int, tuple[str, ...]], Counter[int]] = defaultdict(Counter)
    for number, group in enumerate(groups):
        for side, units in enumerate((group.sources, group.targets)):
            for path in (unit.layer.path for unit in units):
                for depth in range(1, len(path)):
                    contents[side, path[:depth]][number] += 1
    anchored = {
        place: frozenset(found.items())
        for place, found in contents.items()
        if any(groups[number].is_pair for number in found)
    }
    ours, theirs = ({v for (s, _), v in anchored.items() if s == side} for side in (0, 1))
    numbers = {found: number for number, found in enumerate(ours & theirs)}

    def mark(side: int, unit: Unit) -> Hashable:
        places = ((side, unit.layer.path[:depth]) for depth in range(len(unit.layer.path)))
        return frozenset(numbers[anchored[p]] for p in places if anchored.get(p) in numbers) or None

    result = []
    for group in groups:
        parts = None
        if not group.doubt and not group.is_pair:
            marks = {u: mark(0, u) for u in group.sources} | {u: mark(1, u) for u in group.targets}
            parts = _progress(*_split(group, marks, "the layers beside it"))
        result += _refined(parts) if parts else [group]
    return result


def total_order(units: Sequence[Unit]) -> list[Unit] | None:
    for channel in _channels(units):
        if len(runs := _ordered(units, channel)) == len(units):
            return [unit for (unit,) in runs]
    return None


def _by_position_alone(group: Group) -> bool:
    return any("stored order" in reason for reason in group.reasons)


def _check_stored_order(groups: list[Group]) -> list[Group]:
    """A stored order counts only where layers that were paired without it keep their places too."""
    families = defaultdict(list)
    for group in groups:
        if group.is_pair and not any(unit.tag for unit in group.units):
            unit = group.targets[0]
            families[unit.kind, unit.shape[:-2] if unit.kind == "conv" else ()].append(group)
    doubted = set[int]()
    for family in families.values():
        sides = [{g.sources[0]: g for g in family}, {g.targets[0]: g for g in family}]
        orders = [total_order(list(side)) for side in sides]
        before: dict[int, set[tuple[int, int]]] = defaultdict(set)
        numbers = {id(group): (n + 1) ** 2 for n, group in enumerate(family)}
        for side, order in zip(sides, orders, strict=True):
            count = total = 0
            for group in (side[unit] for unit in order or ()):
                if _by_position_alone(group):
                    before[id(group)].add((count, total))
                else:
                    count, total = count + 1, total + numbers[id(group)]
        doubted.update(key for key, found in before.items() if len(found) > 1)
    spoiled = {g.targets[0].signature for g in groups if id(g) in doubted}

    def is_spoiled(group: Group) -> bool:
        return group.is_pair and _by_position_alone(group) and group.targets[0].signature in spoiled

    return (
        _withdrawn(groups, is_spoiled, "the two files store their layers in different orders")
        if spoiled
        else groups
    )


def _withdrawn(
    groups: list[Group], is_doubtful: Callable[[Group], bool], doubt: str
) -> list[Group]:
    kept, doubtful = list[Group](), defaultdict[object, list[Group]](list)
    for group in groups:
        (doubtful[group.targets[0].signature] if is_doubtful(group) else kept).append(group)
    return kept + [_merged(each, doubt) for each in doubtful.values()]


def _check_architecture(groups: list[Group]) -> list[Group]:
    """Shapes and order are evidence only because the two models are taken to be the same."""
    pairs = [group for group in groups if group.is_pair]
    strangers = sum(len(group.targets) for group in groups if not group.sources)
    differ = any(not group.is_balanced for group in groups)
    alike = {id(g) for g in pairs if _named_alike(g) or {"rule", "key", "name"} & set(g.reasons)}
    has_layers = any(
        len(g.targets[0].items) > 1 or g.targets[0].traits & {"table", "dense"} for g in pairs
    )

    def is_doubtful(group: Group) -> bool:
        if not group.is_pair or id(group) in alike:
            return False
        source, target = group.units
        if "" in source.layer.tensors and "" in target.layer.tensors and not has_layers:
            return True
        renamed = source.words and target.words and 2 * len(alike) >= len(pairs)
        return 2 * strangers > len(pairs) + strangers or bool(differ and renamed)

    return _withdrawn(groups, is_doubtful, "only its shape fits, and the two models differ")


def _named_alike(pair: Group) -> bool:
    ours, theirs = (
        {unit.labels[name][-1][:2] for name in ("path", "name") if name in unit.labels}
        for unit in pair.units
    )
    return bool(ours & theirs)


def match(sources: Sequence[Unit], targets: Sequence[Unit], given: Sequence[Group]) -> list[Group]:
    """Return groups that hold every unit once, with the pairs `given` among them."""
    sides: dict[object, tuple[list[Unit], list[Unit]]] = defaultdict(lambda: ([], []))
    for side, units in enumerate((sources, targets)):
        for unit in units:
            sides[unit.signature][side].append(unit)
    alike = defaultdict(list)
    for pair in given:
        alike[pair.reasons, pair.targets[0].signature].append(pair)
    checked = (
        pairs if reasons == ("rule",) else _with_words(pairs, _merged(pairs, ""))
        for (reasons, _), pairs in alike.items()
    )
    groups = [
        *itertools.chain(*checked),
        *_refined(Group(tuple(s), tuple(t)) for s, t in sides.values()),
    ]
    if any(g.sources and g.targets and not g.is_pair for g in groups):
        groups = _by_container(groups)
    return _check_architecture(_check_stored_order(groups))
