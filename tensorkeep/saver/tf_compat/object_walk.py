"""Walk from object to object, and give each variable the key that TensorFlow would."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensorkeep import dtypes
from tensorkeep.graph_mapping.builder import VARIABLE, DraftNode, finish
from tensorkeep.lazy import np
from tensorkeep.saveable import Piece, Saveable
from tensorkeep.tensors import GRAPH_KEY, TensorInfo


class ObjectWalk:
    """Builds a graph of live objects. One that is reached twice, by any paths, is one node."""

    def __init__(self, edges_of: Callable[[Any], Mapping[str, object]]) -> None:
        self.root = DraftNode()
        #: Everything that was reached, nearest first. This also keeps each id its own.
        self.found: list[Any] = []
        self.nodes: dict[int, DraftNode] = {}
        #: The key of each variable's node, after `finish`.
        self.keys: dict[DraftNode, str] = {}
        self._edges_of = edges_of

    def add(self, start: object, path: Sequence[object] = ()) -> DraftNode:
        """Put `start`, and all that it leads to, at `path`."""
        done = len(self.found)
        top = self._node(start)
        if path:
            self.root.descend([str(step) for step in path[:-1]]).children[str(path[-1])] = top
        else:
            self.root = top
        while done < len(self.found):
            holder, done = self.found[done], done + 1
            edges = self._edges_of(holder).items()
            self.nodes[id(holder)].children = {name: self._node(child) for name, child in edges}
        return top

    def _node(self, holder: object) -> DraftNode:
        if id(holder) not in self.nodes:
            self.nodes[id(holder)] = DraftNode()
            self.found.append(holder)
        return self.nodes[id(holder)]

    def add_slots(
        self, slots_of: Callable[[Any, list[Any]], Iterable[tuple[object, str, object]]]
    ) -> None:
        """Add the slots whose optimizer and variable were both reached."""
        reached = list(self.found)
        ids = set(self.nodes)
        for holder in reached:
            for variable, name, slot in slots_of(holder, reached):
                if id(variable) in ids:
                    self.nodes[id(holder)].slots[self.nodes[id(variable)], name] = self._node(slot)

    def finish(self, saveable_of: Callable[[Any], Saveable | None]) -> dict[str, Saveable]:
        """Return the variables by key, followed by the graph itself."""
        variables = {}
        for each in self.found:
            if saveable := saveable_of(each):
                variables[node := self.nodes[id(each)]] = saveable
                name = getattr(each, "_shared_name", each.name)  # TensorFlow's has no ":0".
                node.attributes[VARIABLE] = str(name).removesuffix(":0")
        graph, keys = finish(self.root)
        self.keys = {node: key for (node, _), key in keys.items()}
        stored = Piece.of(np.array(graph.to_bytes(), object))
        saveables = {key: variables[node] for node, key in self.keys.items()}
        return saveables | {GRAPH_KEY: Saveable.whole(TensorInfo(dtypes.STRING, ()), stored)}
