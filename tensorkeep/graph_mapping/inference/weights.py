"""Infer a recipe for each of the template's weights, as a pure function of both descriptions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference import (
    assembly,
    by_neighbours,
    exports,
    flattening,
    heads,
    matching,
    optional_parts,
    purposes,
    readings,
    resizing,
    ties,
)
from tensorkeep.graph_mapping.inference.answers import Answer, Doubt
from tensorkeep.graph_mapping.inference.groups import Group, partners_of
from tensorkeep.graph_mapping.inference.optional_parts import OptionalParts
from tensorkeep.graph_mapping.inference.sides import Description
from tensorkeep.graph_mapping.inference.stand_ins import StandIns
from tensorkeep.graph_mapping.inference.units import Unit
from tensorkeep.graph_mapping.table import Item, Recipe, Values


@dataclass(frozen=True)
class Weights:
    """The result of inference. `answers` is keyed by the template's stored tensors."""

    answers: Mapping[Item, Answer]
    #: The tensors for which a copy of an equal key would be wrong, or may be.
    overruled: frozenset[Item] = frozenset()
    #: The tensors of layers that were paired.
    paired: frozenset[Item] = frozenset()
    #: The tensors of each of the template's layers, the main one first.
    layers: Sequence[Sequence[Item]] = ()
    #: The template's tensors that are one variable, according to the file or to their values.
    ties: Sequence[Sequence[Item]] = ()
    sources: Sequence[Unit] = ()
    targets: Sequence[Unit] = ()
    pairs: Sequence[Group] = ()
    #: The tensors of layers that little but their order or shape has paired.
    weak: frozenset[Item] = frozenset()

    @cached_property
    def with_bias(self) -> set[Item]:
        """The template's tensors in dense layers, whose bias shows how the kernel lies."""
        return {item for unit in self.targets if unit.kind == "dense" for item in unit.items}

    @property
    def partners(self) -> dict[Unit, Unit]:
        return partners_of(self.pairs)


def infer(source: Description, template: Description, known: Mapping[Item, Recipe]) -> Weights:
    """Return a recipe, a doubt or None for each of the template's weights.

    `known` has the recipes that are certain on other grounds, such as a rule or an equal key. They
    pair their layers, and those pairs are evidence for matching the other layers.
    """
    stand_ins = StandIns()
    source_layers, template_layers = stand_ins.substitute(source.layers, template.layers)
    sides = readings.units_of(
        (purposes.annotated(source_layers), source.evidence),
        (purposes.annotated(template_layers), template.evidence),
    )
    given, misfits, settled = _given(*sides, known, stand_ins)
    ours, theirs = ([unit for unit in side if unit not in settled] for side in sides)
    theirs = _without_new(theirs, ours, known)
    tied = [*template.ties, *ties.copies(theirs, ours, template.evidence)]
    theirs = ties.without_aliases(theirs, ours, tied)
    copies = [*source.ties, *ties.copies(ours, theirs, source.evidence)]
    ours = ties.without_aliases(ours, theirs, copies)
    producers = by_neighbours.producers_of(sides[0]) | by_neighbours.producers_of(sides[1])
    groups = matching.match(ours, theirs, given, producers)
    pairs = [group for group in groups if group.is_pair]

    optional = OptionalParts(groups, producers)
    flattened = flattening.flattenings(pairs, (source.evidence, template.evidence))
    found = assembly.assembled(groups, sides[1], optional, flattened)
    found |= ties.heads_of_tables(groups, source.evidence)
    found |= dict(optional.moved_biases(sides[1], found))
    overruled = optional.folded(found)
    overruled |= heads.rearranged(found | overruled, sides, (source.evidence, template.evidence))
    overruled |= resizing.resized(groups, misfits, sides[1])
    overruled |= exports.altered(found | overruled, source.evidence, template.evidence)
    found |= overruled

    used = {item for tie in copies for item in tie} | _used(
        groups, [*found.values(), *known.values()]
    )
    spare = source.labels.keys() - stand_ins.all_stored(used)
    overruled |= optional_parts.leftovers(pairs, found, source.labels, spare)
    return Weights(
        stand_ins.resolved(found | overruled),
        stand_ins.all_stored(overruled),
        stand_ins.all_stored(item for pair in pairs for item in pair.targets[0].items),
        [[each for item in u.items for each in stand_ins.stored(item)] for u in sides[1]],
        tied,
        *sides,
        pairs,
        stand_ins.all_stored(i for pair in pairs if pair.is_weak for i in pair.targets[0].items),
    )


def _without_new(
    targets: Sequence[Unit], sources: Sequence[Unit], known: Mapping[Item, Recipe]
) -> list[Unit]:
    """Leave out the targets that a rule keeps as new, unless both sides have as many of the form.

    In that case they stay, so that the other layers keep their positions.
    """
    new = {unit for unit in targets if unit.items[0] in known and not known[unit.items[0]].items}
    surplus = Counter(unit.form for unit in targets if new)
    surplus.subtract(unit.form for unit in sources if new)
    return [unit for unit in targets if unit not in new or surplus[unit.form] == 0]


def _used(groups: Sequence[Group], found: Sequence[Answer]) -> set[Item]:
    """Return the source's tensors that some answer takes, or that an open question is about."""
    used = {i for g in groups if g.targets and not g.is_pair for u in g.sources for i in u.items}
    for answer in filter(None, found):
        recipes = answer.candidates[:1] if isinstance(answer, Doubt) else (answer,)
        used.update(item for recipe in recipes for item in recipe.items)
    return used


def _given(
    sources: Sequence[Unit],
    targets: Sequence[Unit],
    known: Mapping[Item, Recipe],
    stand_ins: StandIns,
) -> tuple[list[Group], dict[Unit, Unit], set[Unit]]:
    """Return the pairs that `known` implies, those whose shapes differ, and the settled units."""
    if not known:
        return [], {}, set()
    holders = grouped((item, unit) for unit in sources for item in stand_ins.all_stored(unit.items))
    pairs, misfits, settled = [], {}, set[Unit]()
    for target in targets:
        items = [each for item in target.items for each in stand_ins.stored(item)]
        recipes = [known[item] for item in items if item in known]
        touched = list({u: None for r in recipes for item in r.items for u in holders[item]})
        alike = [u for u in touched if u.form == target.form or _both_have_kernels(u, target)]
        if len(touched) > 1:
            alike = [u for u in alike if (u.form, u.purpose) == (target.form, target.purpose)]
            alike = alike or _joined_at(target, touched, known)
        if len(alike) == 1:
            is_key = all(recipe.reason.startswith("equal") for recipe in recipes)
            pairs.append(Group((alike[0],), (target,), ("key" if is_key else "rule",)))
        elif len(touched) == 1:
            misfits[target] = touched[0]
        if any(recipe.items for recipe in recipes):
            # Of several slices or fused layers that fit, nothing shows which the recipe takes.
            whole = (u for u in touched if not (u.is_fused and u.form == target.form))
            settled.update((target, *(whole if not alike else alike if len(alike) == 1 else ())))
    return pairs, misfits, settled


def _joined_at(target: Unit, sources: Sequence[Unit], known: Mapping[Item, Recipe]) -> list[Unit]:
    """Return the source that a rule concatenates into a fused unit's position, in a list.

    The list is empty unless the rule does nothing but join layers of that unit's form.
    """
    view, *_ = next(iter(target.parts.values())).views
    recipe = view.item and known.get(view.item)
    if not (recipe and view.cut) or any(unit.form != target.form for unit in sources):
        return []
    (axis, start, stop), get = view.cut, Values()
    for is_turned in (False, True):
        with suppress(ValueError):
            kernels = [get(unit.items[0]) for unit in sources]
            turned = [values.transposed(each) for each in kernels] if is_turned else kernels
            if str(recipe.value(get)) == str(values.concatenated(turned, axis)):
                return list(sources[start // (stop - start) :][:1])
    return []


def _both_have_kernels(one: Unit, other: Unit) -> bool:
    """Tell whether two kernels have the same sides, in whatever order."""
    sizes = [sorted(unit.shape) for unit in (one, other)]
    return sizes[0] == sizes[1] and "kernel" in one.parts and "kernel" in other.parts
