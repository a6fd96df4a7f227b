"""Turn a name-based table into an object-based one, and back."""

from __future__ import annotations

import itertools

from tensorkeep.errors import InvalidArgumentError
from tensorkeep.graph_mapping import optimizers, slot_links, values
from tensorkeep.graph_mapping.builder import COUNTER, VARIABLE, DraftNode
from tensorkeep.graph_mapping.names import name_based_keys
from tensorkeep.graph_mapping.optimizers import State
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.tensors import TensorInfo


def to_names(table: Table, *, paths_if_ambiguous: bool, where: str) -> None:
    """Drop the object graph, and key each tensor by its variable's name."""
    if table.root is None:
        return
    names = {item.key: item.name for item in table.items}
    keys = name_based_keys(names, paths_if_ambiguous=paths_if_ambiguous, where=where)
    for item in table.items:
        item.key, item.node = keys[item.key], None
    table.root = None


def to_objects(table: Table) -> None:
    """Build an object graph: scopes become edges, and optimizer state becomes slots.

    Every name is kept in the graph.
    """
    if table.root is not None:
        return
    states = slot_links.loose_states(table)
    slots = {item for item, (_, variable) in states.items() if variable}
    table.root = root = DraftNode()
    optimizer_nodes: dict[str, DraftNode] = {}

    def by_name(item: Item) -> None:
        item.node = root.descend(item.key.split("/"))
        item.node.attributes[VARIABLE] = item.key

    def optimizer(state: State) -> DraftNode:
        if state.optimizer not in optimizer_nodes:
            base = "ema" if state.name == optimizers.AVERAGE else "optimizer"
            edges = (f"{base}_{n}" if n else base for n in itertools.count())
            free = next(edge for edge in edges if edge not in root.children)
            optimizer_nodes[state.optimizer] = root.descend([free])
        return optimizer_nodes[state.optimizer]

    # TensorFlow has no slots of slots, so those stay at the paths of their names.
    states = {item: found for item, found in states.items() if found[1] not in slots}
    for item in table.items:
        if item.value is not None and item not in states:
            by_name(item)
    for item, (state, variable) in sorted(states.items(), key=lambda pair: pair[1][0].optimizer):
        if variable is not None and variable.node is None:
            by_name(item)
            continue
        holder, node = optimizer(state), DraftNode(attributes={VARIABLE: item.key})
        if variable is None or variable.node is None:
            item.node = holder.children.setdefault(state.name, node)
        else:
            item.node = holder.slots.setdefault((variable.node, state.name), node)
        if item.node is not node:
            by_name(item)
    table.rewire()


def add_save_counter(table: Table, where: str) -> None:
    if table.root is None:
        raise InvalidArgumentError(
            "only an object-based result has a save_counter. Add --keys objects."
        ).at(where)
    node = table.root.descend([COUNTER])
    if not any(item.node is node for item in table.items):
        node.attributes[VARIABLE] = COUNTER
        table.items.append(Item("", values.zero(TensorInfo("int64", ())), node=node))
        table.rewire()
