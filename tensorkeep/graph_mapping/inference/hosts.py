"""Find the layer whose output each norm takes: its host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tensorkeep.graph_mapping.inference import orders
from tensorkeep.graph_mapping.inference.groups import Group, Splitter, progress, split
from tensorkeep.graph_mapping.inference.parts import Unit


def hosts_of(units: Sequence[Unit]) -> dict[Unit, Unit]:
    """Return for each norm the layer whose output it takes, where each such layer has one norm."""
    widths: dict[int, tuple[list[Unit], list[Unit]]] = defaultdict(lambda: ([], []))
    for unit in units:
        if unit.kind == "norm" and len(unit.shape) == 1:
            widths[unit.shape[0]][0].append(unit)
        elif unit.kind == "conv" or (unit.form[0] == "linear" and not unit.is_table):
            widths[unit.outputs][1].append(unit)
    result = {}
    for norms, layers in widths.values():
        convolutions = [unit for unit in layers if unit.kind == "conv"]
        has_means = all("mean" in norm.parts for norm in norms)
        for hosts in (convolutions, layers) if has_means else (convolutions,):
            if found := _in_each_scope(norms, hosts) or _nth_to_nth(norms, hosts):
                result.update(found)
                break
    return result


def _in_each_scope(norms: Sequence[Unit], layers: Sequence[Unit]) -> dict[Unit, Unit]:
    scopes: dict[tuple[str, ...], tuple[list[Unit], list[Unit]]] = defaultdict(lambda: ([], []))
    for side, units in enumerate((norms, layers)):
        for unit in units:
            scopes[unit.layer.path[:-1]][side].append(unit)
    found = [_nth_to_nth(*each) for each in scopes.values()]
    return {norm: host for each in found for norm, host in each.items()} if all(found) else {}


def _nth_to_nth(norms: Sequence[Unit], layers: Sequence[Unit]) -> dict[Unit, Unit]:
    if len(norms) != len(layers):
        return {}
    for channel in orders.channels_of([*norms, *layers]):
        runs = orders.ordered(norms, channel), orders.ordered(layers, channel)
        if len(runs[0]) == len(runs[1]) == len(norms):
            found = {norm: layer for (norm,), (layer,) in zip(*runs, strict=True)}
            is_before = any(n.labels[channel] < x.labels[channel] for n, x in found.items())
            return {} if channel == "stored" and is_before else found
    return {}


def host_groups(groups: Sequence[Group], hosts: Mapping[Unit, Unit]) -> dict[Unit, Group]:
    """Return for each norm with a host the group that its host is in."""
    holders = {unit: group for group in groups for unit in group.units}
    return {norm: holders[host] for norm, host in hosts.items() if host in holders}


def by_host(held: Mapping[Unit, Group]) -> Splitter:
    """A norm goes where its convolution goes, which a shortcut can put elsewhere in the order."""

    def splitter(group: Group) -> list[Group] | None:
        if not all(unit in held for unit in group.units):
            return None
        return progress(*split(group, held, "its convolution"))

    return splitter


def waits_for_hosts(norms: Group, held: Mapping[Unit, Group]) -> bool:
    """Tell whether all these norms' hosts are in one group, which is then not settled either."""
    found = {held.get(unit) for unit in norms.units}
    return len(found) == 1 and None not in found
