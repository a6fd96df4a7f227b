"""The page of `inspect --html`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkeep.graph_mapping import ObjectGraph, builder
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.table import Table
from tensorkeep.saver.analysis.describe import TensorReport
from tensorkeep.saver.analysis.graph_paths import edges_towards, object_tree
from tensorkeep.saver.analysis.page.document import document, tree_data
from tensorkeep.tensors import GRAPH_KEY

_AS_REPORTED = ("path", "format", "parameters", "roles", "stored_bytes", "size_notes")


def inspection_page(
    report: Mapping[str, Any],
    tensors: Mapping[str, TensorReport],
    graph: ObjectGraph | None,
    left_out: int,
) -> str:
    """Return the page. `report` is the result of `InspectReport.to_json`."""

    def listed(values: Mapping[str, Any]) -> list[list[str]]:
        return [[key, str(value)[:2000]] for key, value in values.items()]

    damage = {key: {"damage": each["problem"]} for each in report["damage"] for key in each["keys"]}
    data = {
        **{name: report[name] for name in _AS_REPORTED},
        **tree_data(tensors, damage),
        "metadata": listed(report["metadata"]),
        "values": listed(report["values"]),
        "leftOut": left_out,
        "objects": graph and _objects(graph, tensors),
        "graphDamage": damage.get(GRAPH_KEY, {}).get("damage"),
    }
    return document("inspection", report["path"], data, "treemap", "graph")


def _objects(graph: ObjectGraph, tensors: Mapping[str, TensorReport]) -> list[list[Any]]:
    """List the objects that lead to `tensors`, parents first, and then the edges that tie them.

    Each is its name, and the numbers of its parent, its tensor and the object that it ties, or -1.
    """
    table = Table.of({key: tensor.info for key, tensor in tensors.items()}, graph, {})
    root, numbers = table.root, {key: number for number, key in enumerate(tensors)}
    assert root is not None
    items = grouped((item.node, item) for item in table.items if item.node)
    slots = grouped(
        (variable, (f"{name} of {path or 'the root'}", slot))
        for holder, path in builder.edge_paths(root).items()
        for (variable, name), slot in holder.slots.items()
        if slot in items
    )
    structure = object_tree(root, edges_towards(root, [*items, *slots]))
    holders = grouped((c, node) for node, edges in structure.edges.items() for c in edges.values())
    kept = builder.leading_to([*items, *slots], holders)
    objects, places = list[list[Any]](), dict[builder.DraftNode, int]()

    def add(node: builder.DraftNode, name: str, parent: int) -> None:
        at = places[node] = len(objects)
        variable = [numbers[i.key] for i in items[node] if i.attribute == builder.VARIABLE]
        objects.append([name, parent, variable[0] if variable else -1, -1])
        others = (item for item in items[node] if item.attribute != builder.VARIABLE)
        objects.extend([item.attribute + item.suffix, at, numbers[item.key], -1] for item in others)

    add(root, "root", -1)
    for node, (parent, edge) in structure.parents.items():
        if node in kept:
            add(node, edge, places[parent])
    for node in list(places):
        for name, slot in slots[node]:
            add(slot, name, places[node])
        for edge, child in structure.edges[node].items():
            if child in places and structure.parents.get(child) != (node, edge):
                objects.append([edge, places[node], -1, places[child]])
    return objects
