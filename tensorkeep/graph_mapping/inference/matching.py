"""Pair the units of two sides, or say between which of them the evidence does not decide.

The strongest evidence that splits any group is used first, and then all of it is tried again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorkeep.graph_mapping.inference import by_name, by_neighbours, by_order
from tensorkeep.graph_mapping.inference.groups import Group, Splitter, merged
from tensorkeep.graph_mapping.inference.parts import Unit

#: The reasons for a pair that no doubt about the two models can shake.
_PROOFS = frozenset({"rule", "key", "name"})


def match(
    sources: Sequence[Unit],
    targets: Sequence[Unit],
    given: Sequence[Group],
    hosts: Mapping[Unit, Unit],
) -> list[Group]:
    """Return groups that hold every unit once, with the pairs `given` among them."""
    everything = merged([Group(tuple(sources), tuple(targets)), *given], "")
    background = by_name.background_of(*everything.sides)
    own = (
        by_name.by_parts,
        by_name.by_purpose,
        by_name.by_whole_name,
        partial(by_name.by_words, background=background),
    )
    groups = [*_checked(given), *_refined(_by_form(sources, targets), own)]
    if any(group.is_open for group in groups):
        groups = _with_context(groups, everything, hosts, own)
    return _audited(groups, background)


def _by_form(sources: Sequence[Unit], targets: Sequence[Unit]) -> list[Group]:
    sides: dict[object, tuple[list[Unit], list[Unit]]] = defaultdict(lambda: ([], []))
    for side, units in enumerate((sources, targets)):
        for unit in units:
            sides[unit.form][side].append(unit)
    return [Group(tuple(ours), tuple(theirs)) for ours, theirs in sides.values()]


def _checked(given: Sequence[Group]) -> Iterator[Group]:
    """An equal path is no proof if the two variables' names point elsewhere."""
    alike = defaultdict(list)
    for pair in given:
        alike[pair.reasons, pair.targets[0].signature].append(pair)
    for (reasons, _), pairs in alike.items():
        yield from by_name.without_crossed(pairs, merged(pairs, "")) if "key" in reasons else pairs


def _refined(groups: Iterable[Group], splitters: Sequence[Splitter]) -> list[Group]:
    done, pending = [], list(groups)
    while pending:
        group = pending.pop()
        parts = next(filter(None, (s(group) for s in splitters)), None) if group.is_open else None
        if parts is None:
            done.append(group)
        else:
            pending += parts
    return done


def _with_context(
    groups: list[Group], everything: Group, hosts: Mapping[Unit, Unit], own: Sequence[Splitter]
) -> list[Group]:
    scopes, ranks = by_neighbours.Scopes(*everything.sides), by_order.Ranks(*everything.sides)
    while any(group.is_open for group in groups):
        order, held = by_order.ByOrder(groups, ranks), by_neighbours.host_groups(groups, hosts)
        waiting = {g for g in groups if g.is_open and _waits_for_hosts(g, held)}

        def in_order(group: Group, *, norms: bool) -> list[Group] | None:
            """Norms come last, since the layers around them mostly show where they go."""
            is_due = group not in waiting and norms == ("norm" in str(group.units[0].form[0]))  # noqa: B023
            parts = order(group) if is_due else None  # noqa: B023
            return parts and by_name.without_crossed(parts, group)

        steps: tuple[Callable[[], Splitter], ...] = (
            partial(by_neighbours.by_scope, groups, scopes),
            partial(by_neighbours.ByAnalogy, groups, scopes, ranks),
            partial(by_neighbours.by_host, held),
            lambda: partial(in_order, norms=False),
            lambda: partial(in_order, norms=True),
            lambda: partial(by_name.by_parts, is_last_resort=True),
            lambda: order.between_anchors,  # noqa: B023
        )
        for splitter in (step() for step in steps):
            found = {g: parts for g in groups if g.is_open and (parts := splitter(g))}
            if found:
                parts = [part for each in found.values() for part in each]
                groups = [g for g in groups if g not in found] + _refined(parts, own)
                break
        else:
            doubts = order.doubts | dict.fromkeys(waiting, "the layer before it is not settled")
            return [replace(g, doubt=doubts[g]) if g in doubts else g for g in groups]
    return groups


def _waits_for_hosts(norms: Group, held: Mapping[Unit, Group]) -> bool:
    found = {held.get(unit) for unit in norms.units}
    return len(found) == 1 and None not in found


def _audited(groups: list[Group], background: set[str]) -> list[Group]:
    """Withdraw the pairs that rest on the two models being the same, where they are not."""
    pairs = [group for group in groups if group.is_pair]
    strangers = [u for g in groups if not g.is_balanced for u in max(g.sides, key=len)]
    unknown = sum(len(group.targets) for group in groups if not group.sources)
    has_layers = any(
        len(g.targets[0].items) > 1 or g.targets[0].traits & {"table", "dense"} for g in pairs
    ) or any(_PROOFS.intersection(g.reasons) for g in pairs)
    near = {place for unit in strangers for place in _neighbourhood(unit)}

    def doubt(pair: Group) -> str:
        source, target = pair.units
        if _PROOFS.intersection(pair.reasons[:1]) - {"name"}:
            return ""
        if by_name.differ_in_purpose(source, target):
            return f"one is named as a {source.purpose} and the other as a {target.purpose}"
        if _PROOFS.intersection(pair.reasons) or _are_named_alike(source, target):
            return ""
        are_bare = "" in source.layer.tensors and "" in target.layer.tensors
        if (are_bare and not has_layers) or unknown > len(pairs):
            return "only its shape fits, and the two models differ"
        ours, theirs = source.words - background, target.words - background
        is_renamed = ours and theirs and not (source.purpose and target.purpose)
        is_placed = {"the layers beside it", "its convolution", "its usual place", "numbering"}
        if is_renamed and not is_placed.intersection(pair.reasons):
            if any(near.intersection(_neighbourhood(unit)) for unit in pair.units):
                return "only its shape fits, and a layer beside it has no counterpart"
        return ""

    return [replace(g, doubt=why) if g.is_pair and (why := doubt(g)) else g for g in groups]


def _neighbourhood(unit: Unit) -> list[object]:
    """Return what a layer shares with those that could take its place: a scope and an input."""
    is_linear = unit.form[0] == "linear" and not unit.is_table
    in_block = any(token.numbers for token in unit.labels.get("path", ())[:-1])
    if not is_linear:
        return []
    return [(unit.layer.path[:-1] if in_block else (), unit.inputs)]


def _are_named_alike(source: Unit, target: Unit) -> bool:
    ours, theirs = (
        {unit.labels[name][-1][:2] for name in ("path", "name") if name in unit.labels}
        for unit in (source, target)
    )
    return bool(ours & theirs)
