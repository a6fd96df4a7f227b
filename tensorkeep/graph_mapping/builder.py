"""An object graph while it is being built or changed, and the keys that TensorFlow would give it.

A key is never chosen: it follows from the first path to its node, breadth first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tensorkeep.graph_mapping.graph import Attribute, Node, ObjectGraph, Slot

VARIABLE = "VARIABLE_VALUE"
COUNTER = "save_counter"
ATTRIBUTES = "/.ATTRIBUTES/"
SLOT = "/.OPTIMIZER_SLOT/"

_N = TypeVar("_N")


@dataclass(eq=False, slots=True)
class DraftNode:
    """A mutable node of an object graph, which links to other nodes directly."""

    children: dict[str, DraftNode] = field(default_factory=dict)
    #: From each attribute's name to its variable name.
    attributes: dict[str, str] = field(default_factory=dict)
    #: From a variable's node and a slot's name to the slot's node.
    slots: dict[tuple[DraftNode, str], DraftNode] = field(default_factory=dict)
    registered_saver: bytes = b""

    def descend(self, edges: Sequence[str]) -> DraftNode:
        """Return the node at the end of `edges`, making any that are missing."""
        node = self
        for edge in edges:
            node = node.children.setdefault(edge, DraftNode())
        return node


def escape(edge: str) -> str:
    return edge.replace(".", "..").replace("/", ".S")


def split_path(path: str) -> list[str]:
    """Return the edges of a path. A lone dot, which no key has but people type, stays a dot."""
    return [
        ".".join(run.replace(".S", "/") for run in part.split("..")) for part in path.split("/")
    ]


def join_path(parent: str | None, edge: str) -> str:
    """Append an edge to a path.

    `parent` is None for the root, whose path is no edge at all rather than one empty edge.
    """
    return escape(edge) if parent is None else f"{parent}/{escape(edge)}"


def edge_paths(root: DraftNode, avoiding: Container[DraftNode] = ()) -> dict[DraftNode, str]:
    """Return the first path to every node that edges lead to, breadth first."""
    paths, queue = {root: ""}, [root]
    for node in queue:
        for edge, child in node.children.items():
            if child not in paths and child not in avoiding:
                paths[child] = join_path(None if node is root else paths[node], edge)
                queue.append(child)
    return paths


def paths_from(root: DraftNode) -> dict[DraftNode, str]:
    """Return the first path to every node, slots included."""
    paths = edge_paths(root)
    for holder, path in list(paths.items()):
        for (variable, name), slot in holder.slots.items():
            if variable in paths and slot not in paths:
                paths[slot] = f"{paths[variable]}{SLOT}{path}/{escape(name)}"
    return paths


def attribute_key(path: str, attribute: str) -> str:
    return f"{path}{ATTRIBUTES}{escape(attribute)}"


def draft_of(graph: ObjectGraph) -> list[DraftNode]:
    """Return a draft of each node, by number."""
    drafts = [DraftNode(registered_saver=node.registered_saver) for node in graph.nodes]
    for draft, node in zip(drafts, graph.nodes, strict=True):
        draft.children = {edge: drafts[number] for edge, number in node.children.items()}
        draft.attributes = {each.name: each.full_name for each in node.attributes}
        draft.slots = {(drafts[s.variable], s.name): drafts[s.node] for s in node.slots}
    return drafts or [DraftNode()]


def leading_to(nodes: Iterable[_N], parents: Mapping[_N, Sequence[_N]]) -> set[_N]:
    """Return `nodes` and every node from which one of them can be reached."""
    queue = list(nodes)
    found = set(queue)
    for node in queue:
        fresh = set(parents.get(node, ())) - found
        queue += fresh
        found |= fresh
    return found


def finish(root: DraftNode) -> tuple[ObjectGraph, dict[tuple[DraftNode, str], str]]:
    """Freeze a draft into a graph, and return that with the key of each node's attributes.

    Nodes that lead to no value are dropped.
    """
    paths = paths_from(root)
    slots = {
        node: {
            (variable, name): slot
            for (variable, name), slot in node.slots.items()
            if variable in paths and variable.attributes and slot.attributes
        }
        for node in paths
    }
    parents = defaultdict(list)
    for node in paths:
        for child in node.children.values():
            parents[child].append(node)
    valued = (node for node in paths if node.attributes or slots[node] or node.registered_saver)
    kept = leading_to(valued, parents) | {root}

    numbers = {node: number for number, node in enumerate(n for n in paths if n in kept)}
    keys = {(node, a): attribute_key(paths[node], a) for node in numbers for a in node.attributes}
    nodes = (
        Node(
            {edge: numbers[child] for edge, child in node.children.items() if child in numbers},
            tuple(Attribute(a, name, keys[node, a]) for a, name in node.attributes.items()),
            tuple(Slot(numbers[v], name, numbers[slot]) for (v, name), slot in slots[node].items()),
            node.registered_saver,
        )
        for node in numbers
    )
    return ObjectGraph(tuple(nodes)), keys
