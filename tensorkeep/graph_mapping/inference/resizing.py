"""Offer rules for a vocabulary, a position table or a head that has grown or been cut.

Nothing shows that the rows that both have mean the same, so these are never filled unasked.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.inference.answers import KEPT, Doubt
from tensorkeep.graph_mapping.inference.groups import Group
from tensorkeep.graph_mapping.inference.layers import shape_of
from tensorkeep.graph_mapping.inference.units import Part, Unit
from tensorkeep.graph_mapping.table import Getter, Item, Recipe
from tensorkeep.graph_mapping.values import Value

#: Of more tables of one purpose than this, none is likely enough to be offered.
_MAX_ALIKE = 4


def resized(
    groups: Sequence[Group], named: Mapping[Unit, Unit], template: Sequence[Unit]
) -> Iterator[tuple[Item, Doubt]]:
    """Give a doubt for each unpaired table or head that differs from a source only in its rows.

    `named` has the targets to which an equal key or a rule gave a source of another shape.
    """
    sources = [*(u for g in groups if not g.targets for u in g.sources), *named.values()]
    targets = [*(u for g in groups if not g.sources for u in g.targets), *named]
    inner = {unit.inputs for unit in template if unit.is_linear}
    kinds: dict[object, tuple[list[Unit], list[Unit]]] = defaultdict(lambda: ([], []))
    for side, units in enumerate((sources, targets)):
        for unit in (each for each in units if each.is_linear and not each.suffix):
            kinds[unit.inputs, unit.purpose][side].append(unit)
            if unit.is_table:
                kinds[unit.inputs, None][side].append(unit)
    pairs = {
        target: source
        for ours, theirs in reversed(kinds.values())
        if len(ours) == len(theirs) <= _MAX_ALIKE
        for target in theirs
        if target.purpose and (source := _most_alike(ours, target))
    }
    pairs |= {t: s for t, s in named.items() if s.is_linear and t.is_linear}
    found = [
        (source, target)
        for target, source in pairs.items()
        if source.inputs == target.inputs and source.outputs != target.outputs
        if target.is_table or target.purpose == "head" or target.outputs not in inner
    ]
    tables = {(s.outputs, t.outputs) for s, t in found if s.is_table or t.is_table}
    for target in (unit for unit in targets if unit.kind == "vector"):  # A head's bias, on its own.
        fitting = [s for s in sources if s.kind == "vector" and (*s.shape, *target.shape) in tables]
        found += [(fitting[0], target)] if len(fitting) == 1 else []
    for source, target in found:
        old, new = (u.shape[0] if u.kind == "vector" else u.outputs for u in (source, target))
        for name in source.parts.keys() & target.parts.keys():
            ours, theirs = source.parts[name], target.parts[name]
            recipes = [
                Recipe((*ours.items,), "", partial(_rows, ours, theirs, old, new, at_start))
                for at_start in ([True, False] if target.purpose == "position table" else [True])
            ]
            why = f"it has {new:,} rows for the source's {old:,}, which need not mean the same"
            if (old, new) in tables:
                topic = old, new, len(recipes)
                yield theirs.items[0], Doubt(why, (*recipes, KEPT), topic=topic)
            else:
                why = f"it has {new:,} outputs for the source's {old:,}, as a new head would"
                yield theirs.items[0], Doubt(why, (KEPT, *recipes), topic=target)


def _most_alike(sources: Sequence[Unit], target: Unit) -> Unit | None:
    shared = [len(unit.words & target.words) for unit in sources]
    return sources[shared.index(max(shared))] if shared.count(max(shared)) == 1 else None


def _rows(ours: Part, theirs: Part, old: int, new: int, at_start: bool, get: Getter) -> Value:
    """Take the rows that both have, from the start or the end, and the template's for the rest."""
    value, shape = get(ours.items[0]), shape_of(theirs.items[0])
    turned = [any(step.op == "transpose" for step in p.views[0].steps) for p in (ours, theirs)]
    axis = -2 if turned[1] else -1
    if turned[0] != turned[1]:
        value = values.transposed(values.with_shape(value, value.info.shape[-2:]))
    sides = list(shape)
    sides[axis] = old
    value = values.with_shape(value, tuple(sides))
    if new < old:
        return values.cut(value, axis, *((0, new) if at_start else (old - new, old)))
    span = (old, new) if at_start else (0, new - old)
    fresh = values.cut(get.template(theirs.items[0].key), axis, *span)
    return values.concatenated([value, fresh] if at_start else [fresh, value], axis)
