"""Pair the units of the two sides, leaving in groups those that the evidence cannot tell apart.

The strongest evidence that splits any group is used first, and then all of it is tried again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from tensorkeep.graph_mapping.grouping import grouped, grouped_sides
from tensorkeep.graph_mapping.inference import by_name, by_neighbours
from tensorkeep.graph_mapping.inference.by_neighbours import Scopes
from tensorkeep.graph_mapping.inference.by_order import ByOrder
from tensorkeep.graph_mapping.inference.groups import Group, Ranks, Splitter, merged
from tensorkeep.graph_mapping.inference.layers import NAME_LABELS
from tensorkeep.graph_mapping.inference.units import Unit

Splitters = Sequence[Splitter]

#: The reasons of the pairs that were certain before matching began.
_GIVEN = (("rule",), ("key",))


def match(
    sources: Sequence[Unit],
    targets: Sequence[Unit],
    given: Sequence[Group],
    producers: Mapping[Unit, Unit],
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
    forms = grouped_sides((sources, targets), lambda unit: unit.form)
    by_form = (Group(tuple(ours), tuple(theirs)) for ours, theirs in forms.values())
    groups = [*_checked(given), *_refined(by_form, own)]
    scopes = cache(partial(by_neighbours.scopes_of, *everything.sides))
    if any(group.is_open for group in groups):
        groups = _with_context(groups, scopes, Ranks(*everything.sides), producers, own)
    return _audited(groups, scopes, background)


def _checked(given: Sequence[Group]) -> Iterator[Group]:
    """Put in doubt the pairs made by equal keys whose variables' names point to other layers."""
    alike = grouped(((pair.reasons, pair.targets[0].signature), pair) for pair in given)
    for (reasons, _), pairs in alike.items():
        yield from by_name.without_crossed(pairs, merged(pairs, "")) if "key" in reasons else pairs


def _refined(groups: Iterable[Group], splitters: Splitters) -> list[Group]:
    """Split the groups, and their parts in turn, until no splitter splits any more."""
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
    groups: list[Group],
    scopes: Callable[[], Scopes],
    ranks: Ranks,
    producers: Mapping[Unit, Unit],
    own: Splitters,
) -> list[Group]:
    """Split the open groups by evidence from outside them: other pairs, and the orderings."""
    while unsettled := [group for group in groups if group.is_open]:
        order, held = ByOrder(groups, ranks), by_neighbours.producer_groups(groups, producers)
        waiting = {g for g in unsettled if held and by_neighbours.waits_for_producers(g, held)}
        by_pairs: list[Callable[[], Splitter]] = []
        if any(group.is_pair for group in groups):
            by_pairs.append(partial(by_neighbours.by_scope, groups, scopes()))
            by_pairs.append(partial(by_neighbours.ByAnalogy, groups, scopes(), ranks))
        steps: tuple[Callable[[], Splitter], ...] = (
            *by_pairs,
            partial(by_neighbours.splitter, held),
            # Norms come last, since the layers around them mostly show where they go.
            partial(_in_order, order, waiting, norms=False),
            partial(_in_order, order, waiting, norms=True),
            partial(by_neighbours.by_succession, groups, ranks),
            lambda: partial(by_name.by_parts, is_last_resort=True),
            lambda: order.between_anchors,  # noqa: B023
        )
        for splitter in (step() for step in steps):
            found = {g: parts for g in unsettled if (parts := splitter(g))}
            found = {g: parts for g, parts in found.items() if not any(map(_mixes_purposes, parts))}
            if found:
                parts = [part for each in found.values() for part in each]
                groups = [g for g in groups if g not in found] + _refined(parts, own)
                break
        else:
            doubts = order.doubts | dict.fromkeys(waiting, "the layer before it is not settled")
            return [replace(g, doubt=doubts[g]) if g in doubts else g for g in groups]
    return groups


def _mixes_purposes(group: Group) -> bool:
    """Tell whether a group pairs different purposes, such as a query with a key.

    Evidence that would do so is not trusted for the rest of its split either.
    """
    return group.is_pair and by_name.differ_in_purpose(group.sources[0], group.targets[0])


def _in_order(order: ByOrder, waiting: set[Group], *, norms: bool) -> Splitter:
    def splitter(group: Group) -> list[Group] | None:
        is_due = group not in waiting and norms == group.units[0].is_norm
        parts = order(group) if is_due else None
        return parts and by_name.without_crossed(parts, group)

    return splitter


def _audited(
    groups: Sequence[Group], scopes: Callable[[], Scopes], background: Set[str]
) -> list[Group]:
    """Put in doubt the inferred pairs at the places where the two models visibly differ.

    Shapes and orders are evidence only because both files are taken to hold one architecture.
    """
    pairs = [group for group in groups if group.is_pair]
    named = sum(map(_is_named, pairs))
    # A layer that is repeated in many blocks is still one unknown layer.
    unknown = {(u.form, u.words) for group in groups if not group.sources for u in group.targets}
    has_layers = named or any(
        len(g.targets[0].items) > 1 or g.targets[0].traits & {"table", "dense"} for g in pairs
    )
    unmatched = (u for g in groups if not g.is_balanced for u in max(g.sides, key=len))
    unmatched_inputs = {unit.inputs for unit in unmatched if unit.is_dense}
    targets = (unit for group in groups for unit in group.targets)
    inputs = {unit.inputs for unit in targets if unit.is_dense or unit.kind == "conv"}

    @cache
    def pairs_by_scope() -> dict[int, set[int]]:
        return {scope: set(found) for scope, found in scopes().settled(pairs).items()}

    def crosses_blocks(pair: Group) -> bool:
        """Tell whether both layers lie in numbered blocks that have no other pair in common."""
        blocks = []
        for unit in pair.units:
            label = unit.labels.get("path", ())[:-1]
            depths = [depth for depth, token in enumerate(label) if token.numbers]
            if not depths:
                return False
            blocks.append(pairs_by_scope()[scopes().around[unit]["path"][depths[-1]]])
        smaller, larger = sorted(blocks, key=len)
        shared = islice(filter(larger.__contains__, smaller), 2)
        return len(smaller) > 2 and len(list(shared)) == 1

    def judged(pair: Group) -> Group:
        source, target = pair.units
        if by_name.differ_in_purpose(source, target):
            why = f"one is named as a {source.purpose} and the other as a {target.purpose}"
            return replace(pair, doubt=why)
        if crosses_blocks(pair):
            return replace(pair, doubt="the other layers of its block go to another block")
        if _is_named(pair):
            return pair
        are_bare = "" in source.layer.tensors and "" in target.layer.tensors
        if (are_bare and not has_layers) or len(unknown) > len(pairs):
            return replace(pair, doubt="only its shape fits, and the two models differ")
        ours, theirs = (unit.words - background for unit in pair.units)
        is_head = target.is_dense and target.outputs not in inputs
        if is_head and ours and theirs and not (source.purpose and target.purpose):
            if target.inputs in unmatched_inputs and not pair.reasons:
                return replace(pair, doubt="only its shape fits, and the models' heads differ")
            # Where all else kept its name, a head that did not may well be a new one.
            return replace(pair, is_weak=pair.is_weak or named == len(pairs) - 1 > 0)
        return pair

    return [judged(g) if g.is_pair and g.reasons not in _GIVEN else g for g in groups]


def _is_named(pair: Group) -> bool:
    """Tell whether a pair rests on a rule, a key or names, or its layers' own names are equal."""
    if pair.reasons in _GIVEN or "name" in pair.reasons:
        return True
    ours, theirs = (
        {unit.labels[name][-1][:2] for name in NAME_LABELS if name in unit.labels}
        for unit in pair.units
    )
    return bool(ours & theirs)
