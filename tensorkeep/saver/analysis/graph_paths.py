"""Find every path to each object of a graph, and tell ties from a framework's own lists.

Keras lists each layer and variable several times, as in `keras_api/layers/0` or an optimizer's
`_trainable_variables/3`. Those are paths to the variable, but nobody has shared anything.
"""

from __future__ import annotations

import heapq
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from tensorkeep.graph_mapping import builder, optimizers
from tensorkeep.graph_mapping.builder import DraftNode
from tensorkeep.graph_mapping.grouping import grouped

#: A few dozen objects can have billions of paths. These bound them for one object, and in all.
MAX_PATHS = 1000
_MAX_CHARACTERS = 1 << 25

#: Keras 3 keeps a functional model's layers in `_operations`, and nowhere else.
_LIST = re.compile(r"_(?!operations\Z).*|.*variables", re.DOTALL)
_KERAS_2_LIST = re.compile(r"layers|metrics|\w*(?:trainable_weights|losses)|weights")
_CAPTURE = re.compile(r"capture_\d+")
#: Where one object has several edges to a child, later kinds here only repeat the earlier.
_EDGE_KINDS = tuple(map(re.compile, [r"layer_with_weights-\d+", r"layer-\d+|\d+|_.*"]))

Edges = Mapping[DraftNode, Mapping[str, DraftNode]]


@dataclass(frozen=True, slots=True)
class ObjectTree:
    """A graph as its author built it, without a framework's lists of what is also elsewhere."""

    #: The parent and the edge by which each object is best reached. Parents come first.
    parents: Mapping[DraftNode, tuple[DraftNode, str]]
    #: Those edges, and the others that share an object.
    edges: Edges


def edges_towards(root: DraftNode, wanted: Iterable[DraftNode]) -> Edges:
    """Return the edges of each object, without those from which none of `wanted` is reached."""
    nodes = builder.edge_paths(root)
    parents = grouped((child, node) for node in nodes for child in node.children.values())
    kept = builder.leading_to(wanted, parents)
    return {node: {e: c for e, c in node.children.items() if c in kept} for node in nodes}


def object_tree(root: DraftNode, edges: Edges) -> ObjectTree:
    """Reach each object through as few of a framework's lists as possible, and then directly."""
    held = optimizers.optimizer_nodes(root)
    parents: dict[DraftNode, tuple[DraftNode, str]] = {}
    own: dict[DraftNode, dict[str, DraftNode]] = {}

    def detour(node: DraftNode) -> int:
        """Return 0 for an ordinary object, and more for one that only lists others."""
        holder, name = parents.get(node, (root, ""))
        if node in held or name == "keras_api":
            return 1
        if not all(map(str.isdigit, node.children)):
            return 0
        is_keras_2 = "keras_api" in holder.children or "keras_api" in parents.get(holder, ())
        is_listing = _LIST.fullmatch(name) or (is_keras_2 and _KERAS_2_LIST.fullmatch(name))
        return bool(is_listing or holder in held) + name.endswith("variables")

    order = itertools.count()
    queue = [((0, 0, 0), next(order), root, root, "")]
    while queue:
        (_, detours, depth), _, node, parent, name = heapq.heappop(queue)
        if node in own:
            continue
        if node is not root:
            parents[node] = parent, name
            own[parent][name] = node
        own[node], listing = {}, detour(node)
        for edge, child in _best_named(edges[node]):
            cost = listing or bool(_CAPTURE.fullmatch(edge))
            if not cost and child not in held:
                own[node][edge] = child
            # A list takes a variable only if no layer does, however deep that layer lies.
            rank = (int(bool(cost and child.attributes)), detours + cost, depth + 1)
            heapq.heappush(queue, (rank, next(order), child, node, edge))
    ordered = {n: {e: c for e, c in edges[n].items() if e in found} for n, found in own.items()}
    return ObjectTree(parents, ordered)


def _best_named(children: Mapping[str, DraftNode]) -> Iterator[tuple[str, DraftNode]]:
    def kind(edge: str) -> int:
        return next((n for n, each in enumerate(_EDGE_KINDS, 1) if each.fullmatch(edge)), 0)

    for child, names in grouped((child, edge) for edge, child in children.items()).items():
        best = min(map(kind, names)) if len(names) > 1 else None
        yield from ((edge, child) for edge in names if best is None or kind(edge) == best)


def every_path(root: DraftNode, edges: Edges) -> tuple[dict[DraftNode, list[str]], bool]:
    """Return each object's paths that have no cycle, shortest first, and at most `MAX_PATHS`.

    Also returns whether the search ended before its bound on all paths together.
    """
    paths: dict[DraftNode, list[str]] = defaultdict(list)
    queue = deque[tuple[str | None, tuple[DraftNode, ...]]]([(None, (root,))])
    room = _MAX_CHARACTERS
    while queue and room > 0:
        at, trail = queue.popleft()
        for edge, child in edges[trail[-1]].items():
            path = builder.join_path(at, edge)
            room -= len(path) + 16
            if len(paths[child]) < MAX_PATHS and child not in trail:
                paths[child].append(path)
                queue.append((path, (*trail, child)))
    return paths, not queue
