"""Turn the groups that matching left into an answer for each of the template's tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference import answers, by_name, groups, optional_parts, transfer
from tensorkeep.graph_mapping.inference.answers import KEPT, Answer, Doubt
from tensorkeep.graph_mapping.inference.flattening import Flattening
from tensorkeep.graph_mapping.inference.groups import Group
from tensorkeep.graph_mapping.inference.optional_parts import OptionalParts
from tensorkeep.graph_mapping.inference.units import Cut, Part, Piece, Unit
from tensorkeep.graph_mapping.table import Item, Recipe
from tensorkeep.text import natural_order

_MAX_CANDIDATES = 4
#: How many sources on either side of the likeliest position are looked at.
_WINDOW = 6


def assembled(
    groups: Sequence[Group],
    targets: Sequence[Unit],
    optional: OptionalParts,
    flattened: Mapping[Unit, Flattening],
) -> dict[Item, Answer]:
    """Return an answer for each tensor, joined from those for the pieces that its units hold."""
    cuts: dict[Item, dict[Cut | None, Answer]] = defaultdict(dict)
    for item, cut in (x for unit in targets for part in unit.parts.values() for x in part.pieces):
        cuts[item][cut] = None
    for group in (each for each in groups if each.sources and each.targets):
        if group.is_pair:
            pieces = _of_pair(group, optional, flattened)
        else:
            pieces = _of_open_group(group, flattened)
        for (item, cut), answer in pieces:
            cuts[item][cut] = answer
    result = {}
    for item, found in cuts.items():
        if None in found:
            result[item] = found[None]
        else:
            order = sorted(filter(None, found))
            join = partial(transfer.joined, order)
            result[item] = answers.combined([*map(found.get, order)], join)
    return result


def _of_pair(
    pair: Group, optional: OptionalParts, flattened: Mapping[Unit, Flattening]
) -> Iterator[tuple[Piece, Answer]]:
    source, target = pair.units
    flattening = flattened.get(target)
    source, target = map(optional_parts.with_parts_of, (source, target), (target, source))
    reason = ", ".join(pair.reasons) or "the only one that fits"
    for name, part in target.parts.items():
        why = transfer.obstacle(source, target, name)
        if name not in source.parts:
            canonical = optional.missing(pair.sources[0], pair.targets[0], name)
            if isinstance(canonical, Recipe) and why and source.kind == "norm":
                canonical = Doubt(why, (canonical,))
            for place in transfer.written(part, KEPT):
                yield place, answers.mapped(canonical, partial(_written, part, place))
            continue
        change = None
        if flattening and name in flattening.axes and flattening.is_sure:
            change = next(transfer.alternatives(source, target, name, flattened))
        elif flattening and name in flattening.axes:
            why = "it is next to a flattened feature map, whose channels may come first or last"
        if why:
            for place, found in _options([source], target, name, flattened):
                yield place, Doubt(why, found, topic=(target, why))
        else:
            for place, recipe in transfer.pieces(source, target, name, change).items():
                yield place, replace(recipe, reason=reason)


def _of_open_group(
    group: Group, flattened: Mapping[Unit, Flattening]
) -> Iterator[tuple[Piece, Answer]]:
    count = len(group.sources)
    why = group.doubt or f"nothing tells {count} layers of its shape apart"
    if is_uneven := not group.doubt and not group.is_balanced:
        why = f"the source has {count} of its shape for the template's {len(group.targets)}"
        why += " (a select rule or --include chooses among copies)" * (count > len(group.targets))
    kept = (KEPT,) * (count < len(group.targets) or count == 1)
    is_likely_new = count == 1 and group.doubt
    for target, sources in _candidates(group).items():
        for name in target.parts:
            for place, found in _options(sources, target, name, flattened):
                yield place, Doubt(why, kept + found if is_likely_new else found + kept, is_uneven)


def _options(
    sources: Sequence[Unit], target: Unit, name: str, flattened: Mapping[Unit, Flattening]
) -> Iterator[tuple[Piece, tuple[Recipe, ...]]]:
    """Give each piece of a part the ways in which it might be made from one of `sources`."""
    options = [
        transfer.pieces(source, target, name, change)
        for source in sources
        if name in source.parts
        for change in transfer.alternatives(source, target, name, flattened)
    ]
    for place in target.parts[name].pieces:
        yield place, tuple([each[place] for each in options if place in each])


def _written(part: Part, place: Piece, canonical: Recipe) -> Recipe:
    return transfer.written(part, canonical)[place]


def _candidates(group: Group) -> dict[Unit, list[Unit]]:
    """Return the few sources to offer for each target, best first by name, number and position."""
    sources, targets = map(_in_order, group.sides)
    is_small = len(sources) <= _MAX_CANDIDATES
    numbers = {unit: () if is_small else _numbers(unit) for unit in group.units}
    by_numbers = grouped((numbers[unit], at) for at, unit in enumerate(sources))
    result = {}
    for position, target in enumerate(targets):
        middle = position * len(sources) // len(targets)
        near = {*range(max(middle - _WINDOW, 0), min(middle + _WINDOW + 1, len(sources)))}
        near.update(by_numbers.get(numbers[target], ())[: 2 * _WINDOW])
        ranked = sorted(
            (
                -len(sources[at].words & target.words),
                numbers[sources[at]] != numbers[target],
                abs(at - middle),
                at,
            )
            for at in near
            if len(sources) == 1 or not by_name.differ_in_purpose(sources[at], target)
        )
        result[target] = [sources[each[-1]] for each in ranked[:_MAX_CANDIDATES]]
    return result


def _in_order(units: Sequence[Unit]) -> list[Unit]:
    if len(units) <= _MAX_CANDIDATES and "stored" not in units[0].labels:
        return sorted(units, key=lambda unit: (unit.layer.labels.get("path", ()), unit.key))
    return groups.total_order(units) or sorted(units, key=lambda unit: natural_order(unit.key))


def _numbers(unit: Unit) -> tuple[int, ...]:
    """Return the numbers of the blocks that a unit lies in."""
    return tuple(n for token in unit.layer.labels.get("path", ())[:-1] for n in token.numbers)
