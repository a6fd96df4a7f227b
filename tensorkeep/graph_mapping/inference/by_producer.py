"""Find each norm's producer, the layer whose output it takes, and split groups of norms by it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tensorkeep.graph_mapping.grouping import grouped_sides
from tensorkeep.graph_mapping.inference import orders
from tensorkeep.graph_mapping.inference.groups import Group, Splitter, split_by
from tensorkeep.graph_mapping.inference.units import Unit


def producers_of(units: Sequence[Unit]) -> dict[Unit, Unit]:
    """Return for each norm the layer whose output it takes, where names or counts show that."""
    widths: dict[int, tuple[list[Unit], list[Unit]]] = defaultdict(lambda: ([], []))
    for unit in units:
        if unit.kind == "norm" and len(unit.shape) == 1:
            widths[unit.shape[0]][0].append(unit)
        elif unit.kind == "conv" or unit.is_dense:
            widths[unit.outputs][1].append(unit)
    kinds = ("norm", "conv")
    scopes = [{unit.layer.path[:-1] for unit in units if unit.kind == kind} for kind in kinds]
    are_apart, result = scopes[0].isdisjoint(scopes[1]), {}
    for norms, layers in widths.values():
        convolutions = [unit for unit in layers if unit.kind == "conv"]
        has_means = all("mean" in norm.parts for norm in norms)
        unbiased = [unit for unit in convolutions if "bias" not in unit.parts]
        # Where most convolutions are plain, as in a U-Net, the transposed ones often have no norm.
        plain = [unit for unit in convolutions if "transposed" not in unit.traits]
        plain *= 2 * len(plain) > len(convolutions)
        for producers in (convolutions, layers, unbiased, plain) if has_means else (convolutions,):
            if found := _in_each_scope(norms, producers) or (
                are_apart and _nth_to_nth(norms, producers)
            ):
                result.update(found)
                break
    return result


def _in_each_scope(norms: Sequence[Unit], layers: Sequence[Unit]) -> dict[Unit, Unit]:
    """Give every norm a layer of its own scope, or return nothing if some norm has none."""
    scopes = grouped_sides((norms, layers), lambda unit: unit.layer.path[:-1])
    found = [_nth_to_nth(*each) for each in scopes.values() if each[0]]
    return (
        {norm: producer for each in found for norm, producer in each.items()} if all(found) else {}
    )


def _nth_to_nth(norms: Sequence[Unit], layers: Sequence[Unit]) -> dict[Unit, Unit]:
    """Pair the n-th norm with the n-th layer, if all of their orderings agree on that."""
    if len(norms) != len(layers):
        return {}
    found = []
    for ordering in orders.orderings_of([*norms, *layers]):
        runs = orders.ordered(norms, ordering), orders.ordered(layers, ordering)
        if len(runs[0]) == len(runs[1]) == len(norms):
            pairs = [(layer, norm) for (norm,), (layer,) in zip(*runs, strict=True)]
            if (ordering == "stored" and not _follow(pairs)) or any(
                map(_are_numbered_apart, pairs)
            ):
                return {}
            found.append({norm: layer for layer, norm in pairs})
    return found[0] if found and all(each == found[0] for each in found) else {}


def _are_numbered_apart(pair: tuple[Unit, Unit]) -> bool:
    """Tell whether a person gave the two different numbers, as in `conv1` and `bn2`."""
    named = (unit for unit in pair if "path" in unit.layer.chosen and "run" not in unit.labels)
    return len({unit.labels["path"][-1].numbers for unit in named} - {()}) > 1


def _follow(pairs: Sequence[tuple[Unit, Unit]]) -> bool:
    """Tell whether each norm is stored after its layer. Only Keras puts another layer between."""
    is_keras = "run" in pairs[0][0].labels
    places = [[unit.labels["stored"] for unit in pair] for pair in pairs]
    series = places if is_keras else [[place for pair in places for place in pair]]
    return all(each == sorted(each) for each in series)


def producer_groups(groups: Sequence[Group], producers: Mapping[Unit, Unit]) -> dict[Unit, Group]:
    """Return for each norm with a producer the group that its producer is in."""
    holders = {unit: group for group in groups for unit in group.units}
    return {norm: holders[producer] for norm, producer in producers.items() if producer in holders}


def splitter(held: Mapping[Unit, Group]) -> Splitter:
    """Return a splitter that pairs norms as their convolutions are paired.

    Order alone will not do, since a shortcut can be defined at different points.
    """

    def split_norms(group: Group) -> list[Group] | None:
        if not all(unit in held for unit in group.units):
            return None
        return split_by(group, held, "its convolution")

    return split_norms


def waits_for_producers(norms: Group, held: Mapping[Unit, Group]) -> bool:
    """Tell whether all these norms' producers are in one group, which is then unsettled too."""
    found = {held.get(unit) for unit in norms.units}
    return len(found) == 1 and None not in found
