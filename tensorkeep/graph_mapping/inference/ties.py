"""Handle tied weights, which one side stores under more names than the other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tensorkeep.graph_mapping import customs
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference import layers, transfer
from tensorkeep.graph_mapping.inference.answers import KEPT, Answer, Doubt
from tensorkeep.graph_mapping.inference.evidence import Evidence
from tensorkeep.graph_mapping.inference.groups import Group
from tensorkeep.graph_mapping.inference.units import Unit
from tensorkeep.graph_mapping.table import Item
from tensorkeep.graph_mapping.values import stored_in
from tensorkeep.lazy import np

_MAX_COPIES = 8


def copies(units: Sequence[Unit], others: Sequence[Unit], evidence: Evidence) -> list[list[Item]]:
    """Find tables that are stored several times over, where the other side has fewer of them.

    Keras 2 stores a shared variable under each layer that uses it, and marks none as a copy.
    """
    tables = grouped((u.form, u.items[0]) for u in units if u.is_table and len(u.items) == 1)
    wanted = Counter(unit.form for unit in others if unit.is_table)
    found = []
    for form, items in tables.items():
        is_surplus = 0 < wanted[form] < len(items) <= _MAX_COPIES
        if evidence.read and is_surplus and all(map(_is_as_stored, items)):
            arrays = map(evidence.read, map(layers.first_key, items))
            first = next(arrays)
            is_blank = first.size and first.min() == first.max()
            if not is_blank and all(np.array_equal(first, each) for each in arrays):
                found.append(items)
    return found


def _is_as_stored(item: Item) -> bool:
    """Tell whether the stored values show what the tensor is, whatever the rules have done."""
    is_merged = item.value and any(each.reader for each in stored_in(item.value))
    return not (is_merged or layers.is_rearranged(item))


def without_aliases(
    units: Sequence[Unit], others: Sequence[Unit], ties: Iterable[Sequence[Item]]
) -> list[Unit]:
    """Drop the extra names of each tied weight, keeping as many as the other side can pair."""
    by_item = {unit.items[0]: unit for unit in units if len(unit.parts) == 1 and not unit.suffix}
    surplus = Counter(unit.form for unit in units)
    surplus.subtract(unit.form for unit in others)
    purposes = {(unit.form, unit.purpose) for unit in others}
    aliases = {item for tie in ties for item in tie[1:]}
    changed: dict[Unit, Unit | None] = {}
    for unit in units:  # A whole layer that is shared, bias and all.
        if len(unit.parts) > 1 and aliases.issuperset(unit.items) and surplus[unit.form] > 0:
            changed[unit] = None
            surplus[unit.form] -= 1
    for tie in ties:
        tied = [by_item[item] for item in tie if item in by_item]
        if len(tied) > 1 and (count := min(surplus[tied[0].form], len(tied) - 1)) > 0:
            # First keep one name for each purpose that the other side has.
            firsts = {u.purpose: u for u in reversed(tied) if (u.form, u.purpose) in purposes}
            kept = sorted(tied, key=lambda unit: unit not in firsts.values())[:-count]
            changed |= {unit: None for unit in tied if unit not in kept}
            surplus[tied[0].form] -= count
            if len(kept) == 1:
                changed[kept[0]] = replace(kept[0], traits=kept[0].traits | {"tied"})
    return [each for unit in units if (each := changed.get(unit, unit))]


def heads_of_tables(groups: Sequence[Group], source: Evidence) -> Iterator[tuple[Item, Answer]]:
    """Fill an output head that has no source from the token embedding, or offer to."""
    tables = {
        g.sources[0].form: g.sources[0] for g in groups if g.is_pair and g.sources[0].is_table
    }
    lone = (unit for group in groups if not group.sources for unit in group.targets)
    for head in (unit for unit in lone if unit.purpose == "head" and unit.form in tables):
        # transformers ties them unless its file says otherwise.
        said = [
            each.get(customs.TIED, customs.MODEL_TYPE in each)
            for each in source.settings().values()
        ]
        for (item, _), recipe in transfer.pieces(tables[head.form], head, "kernel").items():
            tied = replace(recipe, reason="tied to the table, as the source's settings say")
            why = "only if the source's head is tied to that table"
            yield item, tied if True in said else Doubt(why, (recipe, KEPT))
