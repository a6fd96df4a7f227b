"""Link optimizer slots to their variables, and keep them in step when rules regroup those."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from tensorkeep.graph_mapping import builder, optimizers
from tensorkeep.graph_mapping.builder import VARIABLE, DraftNode
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.optimizers import State
from tensorkeep.graph_mapping.patterns import Pattern
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.graph_mapping.values import Value

Change = Callable[[Sequence[Value]], Sequence[Value]]


def _states(named: dict[str, Item]) -> dict[Item, tuple[State, Item | None]]:
    shapes = {name: item.value.info.shape for name, item in named.items() if item.value}
    found = optimizers.states_by_name(shapes).items()
    return {named[n]: (s, None if s.variable is None else named[s.variable]) for n, s in found}


def loose_states(table: Table) -> dict[Item, tuple[State, Item | None]]:
    """Return the optimizer state outside any graph, with each slot's variable."""
    return _states({item.key: item for item in table.items if item.node is None})


def _by_node(table: Table) -> dict[DraftNode, Item]:
    return {item.node: item for item in table.items if item.node and item.attribute == VARIABLE}


def link_slots(table: Table) -> None:
    """Set the `owner` of each slot that has none yet, from the graph or else from names."""
    counts = Counter(item.name for item in table.items)
    in_graph = {item.name: item for item in table.items if item.name and counts[item.name] == 1}
    states = loose_states(table) | _states(in_graph)
    links = {item: (of, state.name) for item, (state, of) in states.items() if of}
    if table.root is not None:
        items = _by_node(table)
        links |= _listed_slots(table.root, items)
        pairs = list(optimizers.parallel_slots(table.root))
        for holder in builder.edge_paths(table.root):
            pairs += [(slot, variable, name) for (variable, name), slot in holder.slots.items()]
        links |= {items[s]: (items[v], name) for s, v, name in pairs if s in items and v in items}
    for item, (owner, name) in links.items():
        if item.owner is None and owner is not item:
            item.owner, item.slot = owner, name


def has_orphans(table: Table) -> bool:
    """Tell whether any item looks like a slot and has no variable, which a rule could give it."""
    holders = optimizers.optimizer_nodes(table.root) if table.root else ()
    lists = filter(None, (each.children.get("_variables") for each in holders))
    listed = {node for each in lists for node in each.children.values()}
    return any(
        optimizers.may_be_slot(item.called) or (item.node in listed and item.value.info.shape)
        for item in table.items
        if item.value and not item.owner
    )


def _listed_slots(root: DraftNode, items: dict[DraftNode, Item]) -> dict[Item, tuple[Item, str]]:
    """Return the variable and the name of each slot in a newer Keras optimizer's list.

    Only its name ties such a slot to its variable: [Adam/]m/dense/kernel in tf_keras, and
    adam/dense_kernel_momentum in Keras 3.
    """
    named = grouped((item.name.replace("/", "_"), item) for item in items.values())
    links = {}
    for listed in filter(
        None, (n.children.get("_variables") for n in optimizers.optimizer_nodes(root))
    ):
        for slot in (items[node] for node in listed.children.values() if node in items):
            parts, words = slot.name.split("/"), slot.name.partition("/")[2].split("_")
            guesses = [("_".join(parts[n:]), parts[n - 1]) for n in (1, 2) if n < len(parts)]
            guesses += [
                ("_".join(words[:n]), "_".join(words[n:])) for n in range(len(words) - 1, 0, -1)
            ]
            stem, name = next((guess for guess in guesses if guess[0] in named), ("", ""))
            if stem and len(named[stem]) == 1 and slot.has_shape_of(named[stem][0]):
                links[slot] = (named[stem][0], name)
    return links


def slots_following(table: Table, variables: Iterable[Item]) -> list[Item]:
    """Return the slots of `variables` that have their shapes, and so must change as they do."""
    chosen = set(variables)
    return [i for i in table.items if i.owner and i.owner in chosen and i.has_shape_of(i.owner)]


def regroup(table: Table, sources: Sequence[str], targets: Sequence[str], change: Change) -> bool:
    """Replace each group of tensors that `sources` match with the tensors `targets`.

    The first source's pattern finds the groups, and its stars fill in the others'. Returns whether
    there were any. Patterns go by key or object path here, since a name gives no place in a graph.
    """
    labels = table.labels()
    tensors = {label: item for item, label in labels.items() if item.value is not None}
    first, *rest = map(Pattern, sources)
    linked = builder.edge_paths(table.root) if table.root else {}
    leaders = [
        t for t, i in tensors.items() if first.matches(t) and (not i.node or i.node in linked)
    ]
    groups = []
    for label in leaders:
        wanted = [label, *(first.replace(label, each.text) for each in rest)]
        if missing := [each for each in wanted if each not in tensors]:
            raise ValueError(f"{label!r} is there, but its partner {missing[0]!r} is not")
        paths = [first.replace(label, target) for target in targets]
        groups.append(([tensors[each] for each in wanted], paths))
    replace_groups(table, groups, change)
    return bool(leaders)


def replace_groups(
    table: Table, groups: Iterable[tuple[Sequence[Item], Sequence[str]]], change: Change
) -> None:
    """Replace each group of tensors, and their slots, with what `change` makes at its paths."""
    linked = builder.edge_paths(table.root) if table.root else {}
    used, made = list[Item](), list[tuple[list[str], DraftNode]]()
    items = _by_node(table)
    slots_of: dict[DraftNode | None, dict[tuple[DraftNode, str], Item]] = defaultdict(dict)
    for holder in linked:
        for (variable, name), slot in holder.slots.items():
            if slot in items:
                slots_of[variable][holder, name] = items[slot]
    for group, paths in groups:
        nodes = [DraftNode(attributes={VARIABLE: p}) if group[0].node else None for p in paths]
        _add(table, group, paths, nodes, change)
        made += [(builder.split_path(p), n) for p, n in zip(paths, nodes, strict=True) if n]
        used += [*group, *_regroup_slots(table, [slots_of[i.node] for i in group], nodes, change)]
    if stranded := sorted(slot.key for slot in set(slots_following(table, used)) - set(used)):
        raise ValueError(
            f"the slot {stranded[0]!r} cannot follow its variable: strip the optimizer first"
        )
    gone = {item.node for item in used}
    for node in linked:
        node.children = {edge: child for edge, child in node.children.items() if child not in gone}
    for edges, node in made:
        table.attach(edges, node)
    table.remove(used)


def _add(
    table: Table,
    group: Sequence[Item],
    keys: Sequence[str],
    nodes: Sequence[DraftNode | None],
    change: Change,
) -> None:
    try:
        results = change([item.value for item in group if item.value])
    except ValueError as error:
        raise ValueError(f"it cannot be applied to {group[0].key!r}: {error}") from error
    table.items += [Item(k, v, node=n) for k, v, n in zip(keys, results, nodes, strict=True)]


def _regroup_slots(
    table: Table,
    slots: Sequence[dict[tuple[DraftNode, str], Item]],
    variables: Sequence[DraftNode | None],
    change: Change,
) -> list[Item]:
    """Make slots for the new `variables` from the `slots` of each old one. Return those used."""
    used = []
    for holder, name in slots[0]:
        old = [each[holder, name] for each in slots if (holder, name) in each]
        if len(old) == len(slots):
            new = {
                variable: DraftNode(
                    attributes={VARIABLE: f"{variable.attributes[VARIABLE]}/{name}"}
                )
                for variable in filter(None, variables)
            }
            holder.slots.update(((variable, name), node) for variable, node in new.items())
            _add(table, old, [name] * len(new), list(new.values()), change)
            used += old
    return used
