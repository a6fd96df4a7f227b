"""Pair the units of two sides, or say between which of them the evidence does not decide."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tensorkeep.graph_mapping.inference.groups import (
    Group,
    by_names,
    channels_of,
    merged,
    ordered,
    progress,
    refined,
    split,
    with_words,
)
from tensorkeep.graph_mapping.inference.parts import Unit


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
            parts = progress(*split(group, marks, "the layers beside it"))
        result += refined(parts) if parts else [group]
    return result


def total_order(units: Sequence[Unit]) -> list[Unit] | None:
    for channel in channels_of(units):
        if len(runs := ordered(units, channel)) == len(units):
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
    return kept + [merged(each, doubt) for each in doubtful.values()]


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
        pairs if reasons == ("rule",) else with_words(pairs, merged(pairs, ""))
        for (reasons, _), pairs in alike.items()
    )
    groups = [*itertools.chain(*checked)]
    unsplit = [Group(tuple(ours), tuple(theirs)) for ours, theirs in sides.values()]
    norms = [group for group in unsplit if group.units[0].kind == "norm"]
    others = refined(group for group in unsplit if group.units[0].kind != "norm")
    groups = _check_stored_order(groups + others)
    groups += refined(part for group in norms for part in _by_host(group, groups))
    if any(g.sources and g.targets and not g.is_pair for g in groups):
        groups = _by_container(groups)
    return _check_architecture(_check_stored_order(groups))


def _hosts(norms: Sequence[Unit], layers: Sequence[Unit]) -> dict[Unit, Unit] | None:
    """Where there is a norm for each layer of its width, the n-th belongs to the n-th."""
    for channel in channels_of([*norms, *layers]) if len(norms) == len(layers) else ():
        runs = ordered(norms, channel), ordered(layers, channel)
        if len(runs[0]) == len(runs[1]) == len(norms):
            return {norm: layer for (norm,), (layer,) in zip(*runs, strict=True)}
    return None


def _by_host(norms: Group, groups: Sequence[Group]) -> list[Group]:
    """A norm goes where its convolution goes, which a shortcut can put elsewhere in the order."""
    if len(norms.sources) < 2 or not norms.is_balanced or by_names(norms):
        return [norms]
    width = norms.units[0].shape
    places = {
        u: group
        for group in groups
        for u in group.units
        if u.kind == "conv" and u.shape[-1:] == width
    }
    sources = {unit for group in places.values() for unit in group.sources}
    ours = _hosts(norms.sources, [unit for unit in places if unit in sources])
    theirs = _hosts(norms.targets, [unit for unit in places if unit not in sources])
    if ours is None or theirs is None:
        return [norms]
    hosts = {norm: places[layer] for norm, layer in (ours | theirs).items()}
    found, rest = split(norms, {norm: id(host) for norm, host in hosts.items()}, "its convolution")
    parts = found + [rest] * bool(rest.units)
    doubt = "the convolution before it is not settled"
    return [p if hosts[p.units[0]].is_pair else replace(p, doubt=doubt) for p in parts]
