"""Infer the recipe of each of the template's weights: a pure function of the two descriptions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tensorkeep.graph_mapping import customs
from tensorkeep.graph_mapping.inference import (
    answers,
    by_neighbours,
    candidates,
    heads,
    matching,
    optional_parts,
    places,
    readings,
    resizing,
    spatial,
    ties,
    transfer,
)
from tensorkeep.graph_mapping.inference.answers import KEPT, Answer, Doubt
from tensorkeep.graph_mapping.inference.groups import Group
from tensorkeep.graph_mapping.inference.optional_parts import OptionalParts
from tensorkeep.graph_mapping.inference.parts import Cut, Unit
from tensorkeep.graph_mapping.inference.sides import Description
from tensorkeep.graph_mapping.inference.stand_ins import StandIns
from tensorkeep.graph_mapping.inference.transfer import Piece
from tensorkeep.graph_mapping.table import Item, Recipe


@dataclass(frozen=True)
class Weights:
    """What inference found, by the template's stored tensors."""

    answers: Mapping[Item, Answer]
    #: The tensors for which a copy of an equal key would be wrong, or may be.
    overruled: frozenset[Item] = frozenset()
    #: The tensors of layers that were paired.
    paired: frozenset[Item] = frozenset()
    #: The template's tensors that are one variable, by the file's word or by their values.
    ties: Sequence[Sequence[Item]] = ()
    sources: Sequence[Unit] = ()
    targets: Sequence[Unit] = ()
    pairs: Sequence[Group] = ()

    @cached_property
    def with_bias(self) -> set[Item]:
        """The template's tensors in dense layers, whose bias shows how the kernel lies."""
        return {item for unit in self.targets if unit.kind == "dense" for item in unit.items}

    @property
    def partners(self) -> dict[Unit, Unit]:
        return {a: b for pair in self.pairs for a, b in (pair.units, pair.units[::-1])}


def infer(source: Description, template: Description, known: Mapping[Item, Recipe]) -> Weights:
    """Answer for each of the template's weights.

    `known` has the recipes that are certain on other grounds, such as a rule or an equal key. They
    tie their layers together, and the other layers are matched in their light.
    """
    stand_ins = StandIns(source.layers, template.layers)
    sides = readings.units_of(
        (places.placed(stand_ins.sources), source.evidence),
        (places.placed(stand_ins.targets), template.evidence),
    )
    given, named, settled = _given(*sides, known, stand_ins)
    ours, theirs = ([unit for unit in side if unit not in settled] for side in sides)
    tied = [*template.ties, *ties.copies(theirs, ours, template.evidence)]
    theirs = ties.without_aliases(theirs, ours, tied)
    copies = [*source.ties, *ties.copies(ours, theirs, source.evidence)]
    ours = ties.without_aliases(ours, theirs, copies)
    hosts = by_neighbours.hosts_of(sides[0]) | by_neighbours.hosts_of(sides[1])
    groups = matching.match(ours, theirs, given, hosts)
    pairs = [group for group in groups if group.is_pair]

    optional = OptionalParts(groups, hosts)
    only_pools = source.evidence.only_pools or template.evidence.only_pools
    flattened = spatial.flattenings(pairs, only_pools=only_pools)
    found = _assembled(groups, sides[1], optional, flattened)
    overruled, folded = optional.folded(found)
    found |= overruled
    overruled |= heads.rearranged(found, sides, (source.evidence, template.evidence))
    lone = [
        [u for g in groups if not g.is_pair and not g.sides[1 - n] for u in g.sides[n]]
        for n in (0, 1)
    ]
    inner = {unit.inputs for unit in sides[1] if unit.form[0] == "linear"}
    overruled |= resizing.resized([*lone[0], *named.values()], [*lone[1], *named], named, inner)
    found |= overruled
    found |= _heads_of_tables(lone[1], pairs, source)
    found |= (moved := dict(optional.moved_biases(sides[1], found)))

    spare = _spare(
        source,
        groups,
        known,
        [
            *folded,
            *(i for r in moved.values() for i in r.items),
            *(i for tie in copies for i in tie),
        ],
        stand_ins,
    )
    doubted = [(g.sources[0], g.targets[0]) for g in pairs if g.reasons != ("rule",)]
    for target, why in optional_parts.leftovers(doubted, source.labels, spare):
        for item in target.items:
            if isinstance(answer := found.get(item), Recipe):
                found[item] = overruled[item] = Doubt(why, (answer,), topic=target)

    def stored(items: Iterator[Item]) -> frozenset[Item]:
        return frozenset(each for item in items for each in stand_ins.stored(item))

    paired = stored(item for pair in pairs for item in pair.targets[0].items)
    return Weights(stand_ins.resolved(found), stored(iter(overruled)), paired, tied, *sides, pairs)


def _given(
    sources: Sequence[Unit],
    targets: Sequence[Unit],
    known: Mapping[Item, Recipe],
    stand_ins: StandIns,
) -> tuple[list[Group], dict[Unit, Unit], set[Unit]]:
    """Return the pairs that `known` makes, those whose shapes differ, and all that it settles."""
    holders: dict[Item, list[Unit]] = defaultdict(list)
    for unit in sources if known else ():
        for item in (each for item in unit.items for each in stand_ins.stored(item)):
            holders[item].append(unit)
    pairs, misfits, settled = [], {}, set[Unit]()
    for target in targets if known else ():
        items = [each for item in target.items for each in stand_ins.stored(item)]
        recipes = [known[item] for item in items if item in known]
        touched = list({u: None for r in recipes for item in r.items for u in holders[item]})
        alike = [u for u in touched if u.form == target.form or _both_have_kernels(u, target)]
        if len(touched) > 1:
            alike = [u for u in alike if (u.form, u.purpose) == (target.form, target.purpose)]
        if len(alike) == 1:
            is_key = all(recipe.reason.startswith("equal") for recipe in recipes)
            pairs.append(Group((alike[0],), (target,), ("key" if is_key else "rule",)))
        elif len(touched) == 1:
            misfits[target] = touched[0]
        if any(recipe.items for recipe in recipes) or len(recipes) == len(items):
            settled.update((target, *(touched if not alike else alike if len(alike) == 1 else ())))
    return pairs, misfits, settled


def _both_have_kernels(one: Unit, other: Unit) -> bool:
    """Tell whether two kernels have the same sides, in whatever order."""
    sizes = [sorted(unit.shape) for unit in (one, other)]
    return sizes[0] == sizes[1] and "kernel" in one.parts and "kernel" in other.parts


def _assembled(
    groups: Sequence[Group],
    targets: Sequence[Unit],
    optional: OptionalParts,
    flattened: Mapping[Unit, spatial.Flattening],
) -> dict[Item, Answer]:
    """Answer for each tensor from the answers for its pieces, which several units may hold."""
    cuts: dict[Item, dict[Cut | None, Answer]] = defaultdict(dict)
    for view in (v for unit in targets for part in unit.parts.values() for v in part.views):
        if view.item is not None:
            cuts[view.item][view.cut] = None
    for group in (each for each in groups if each.sources and each.targets):
        if group.is_pair:
            pieces = _of_pair(group, optional, flattened)
        else:
            pieces = _of_open_group(group, flattened)
        for (item, cut), answer in pieces:
            cuts[item][cut] = answer
    result = {}
    for item, found in cuts.items():
        order = sorted(found, key=lambda cut: cut or ())
        join = partial(transfer.joined, order)
        result[item] = (
            found[None] if None in found else answers.combined([*map(found.get, order)], join)
        )
    return result


def _of_pair(
    pair: Group, optional: OptionalParts, flattened: Mapping[Unit, spatial.Flattening]
) -> Iterator[tuple[Piece, Answer]]:
    source, target = pair.units
    flattening = flattened.get(target)
    source, target = map(optional_parts.with_parts_of, (source, target), (target, source))
    reason = ", ".join(pair.reasons) or "the only one that fits"
    for name, part in target.parts.items():
        why = transfer.obstacle(source, target, name)
        if name not in source.parts:
            neutral = optional.missing(*pair.units, name)
            if isinstance(neutral, Recipe) and why and source.kind == "norm":
                neutral = Doubt(why, (neutral,))
            for place in transfer.written(part, KEPT):
                write = partial(lambda at, x, each: transfer.written(x, each)[at], place, part)
                yield place, answers.mapped(neutral, write)
            continue
        if flattening and name in flattening.axes:
            why = "it is next to a flattened feature map, whose channels may come first or last"
        if why:
            yield from _doubts(Doubt(why), [source], target, name, flattened)
        else:
            for place, recipe in transfer.pieces(source, target, name).items():
                yield place, replace(recipe, reason=reason)


def _of_open_group(
    group: Group, flattened: Mapping[Unit, spatial.Flattening]
) -> Iterator[tuple[Piece, Answer]]:
    count = len(group.sources)
    why = group.doubt or f"nothing tells {count} layers of its shape apart"
    if is_uneven := not group.doubt and not group.is_balanced:
        why = f"the source has {count} of its shape for the template's {len(group.targets)}"
        why += " (a select rule or --include chooses among copies)" * (count > len(group.targets))
    could_be_new = count < len(group.targets) or count == 1
    for target, sources in candidates.likeliest(group).items():
        for name in target.parts:
            for place, doubt in _doubts(
                Doubt(why, (), is_uneven), sources, target, name, flattened
            ):
                found = (*doubt.candidates, *[KEPT] * could_be_new)
                yield (
                    place,
                    replace(doubt, candidates=found[:: -1 if count == 1 and group.doubt else 1]),
                )


def _doubts(
    doubt: Doubt,
    sources: Sequence[Unit],
    target: Unit,
    name: str,
    flattened: Mapping[Unit, spatial.Flattening],
) -> Iterator[tuple[Piece, Doubt]]:
    options = [
        transfer.pieces(source, target, name, change)
        for source in sources
        if name in source.parts
        for change in transfer.alternatives(source, target, name, flattened)
    ]
    for view in target.parts[name].views:
        if view.item is not None:
            place = view.item, view.cut
            yield place, replace(doubt, candidates=tuple(o[place] for o in options if place in o))


def _heads_of_tables(
    lone: Sequence[Unit], pairs: Sequence[Group], source: Description
) -> Iterator[tuple[Item, Answer]]:
    """A head with no source may be the table of tokens, which a file of tied weights stores once."""
    tables = {p.sources[0].form: p.sources[0] for p in pairs if p.sources[0].is_table}
    for head in (unit for unit in lone if unit.purpose == "head" and unit.form in tables):
        # transformers ties them unless its file says otherwise.
        settings = source.evidence.settings().values()
        is_tied = any(each.get(customs.TIED, "model_type" in each) is True for each in settings)
        for (item, _), recipe in transfer.pieces(tables[head.form], head, "kernel").items():
            recipe = replace(recipe, reason="tied to the table, as the source's settings say")
            why = "only if the source's head is tied to that table"
            yield item, recipe if is_tied else Doubt(why, (recipe, KEPT))


def _spare(
    source: Description,
    groups: Sequence[Group],
    known: Mapping[Item, Recipe],
    accounted: Sequence[Item],
    stand_ins: StandIns,
) -> set[Item]:
    """Return the source's tensors that nothing takes, and that no open question is about."""
    used = {*accounted, *(item for recipe in known.values() for item in recipe.items)}
    for group in (each for each in groups if each.targets):
        for unit in group.sources:
            ours = optional_parts.with_parts_of(unit, group.targets[0]).parts
            wanted = optional_parts.with_parts_of(group.targets[0], unit).parts
            parts = (part for name, part in ours.items() if name in wanted or not group.is_pair)
            used.update(item for part in parts for item in part.items)
    return source.labels.keys() - {each for item in used for each in stand_ins.stored(item)}
