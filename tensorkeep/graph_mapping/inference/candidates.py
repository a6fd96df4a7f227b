"""Choose, for a unit that is left open, the few sources that are worth offering."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference import by_name, orders
from tensorkeep.graph_mapping.inference.groups import Group
from tensorkeep.graph_mapping.inference.parts import Unit
from tensorkeep.text import natural_order

_MAX_CANDIDATES = 4
#: How many sources on either side of the likeliest position are looked at.
_WINDOW = 6


def likeliest(group: Group) -> dict[Unit, list[Unit]]:
    """Return each target's candidates, best first: by their names, numbers and positions."""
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
    return orders.total_order(units) or sorted(units, key=lambda unit: natural_order(unit.key))


def _numbers(unit: Unit) -> tuple[int, ...]:
    """Return the numbers of the blocks that a unit lies in."""
    return tuple(n for token in unit.layer.labels.get("path", ())[:-1] for n in token.numbers)
