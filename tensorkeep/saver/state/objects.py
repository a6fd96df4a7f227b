"""The variables and modules in a tree, ours and TensorFlow's, as one object graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.graph_mapping import ObjectGraph
from tensorkeep.graph_mapping.builder import VARIABLE, DraftNode, edge_paths, finish
from tensorkeep.regions import Region
from tensorkeep.runtime import PartitionedVariable, Variable
from tensorkeep.runtime.frameworks import keras, tensorflow
from tensorkeep.runtime.frameworks.cells import SPREAD, Cell
from tensorkeep.saver.tf_compat.checkpoint import Checkpoint
from tensorkeep.saver.tf_compat.module import Module, Structure, catch_up, slots_of
from tensorkeep.saver.tf_compat.var_list import saveables_of
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import Path


def variable_cell(leaf: object) -> Cell | None:
    """Return the cell of a variable of ours, of Keras or of TensorFlow."""
    if not isinstance(leaf, Variable | PartitionedVariable):
        found = keras.cell_of(leaf)
        return found or (tensorflow.cell_of(leaf) if tensorflow.is_variable(leaf) else None)
    info = TensorInfo(str(dtypes.dtype_name(leaf.dtype)), leaf.shape)
    parts = saveables_of(leaf)
    if any(part.remote for part in parts):
        if isinstance(leaf, Variable):  # In a tree, one part of a variable is a tensor of its own.
            parts[0].info, parts[0].region = info, Region.whole(info.shape)
        return Cell(
            info=info, read=SPREAD, store=parts[0].assign, identity=id(leaf), residents=parts
        )
    if isinstance(leaf, Variable):
        (own,) = parts
        copies = own.streams()
        return Cell(info=info, read=own.read, store=own.assign, identity=id(leaf), copies=copies)

    def store(values: Array) -> None:
        for part in parts:
            part.assign(part.region.view(values).copy())

    return Cell(info=info, read=leaf.numpy, store=store, identity=id(leaf), copies=True)


class Objects:
    """An object that is reached twice, by whatever paths, is one node."""

    def __init__(self) -> None:
        self._root = DraftNode()
        self._nodes: dict[int, DraftNode] = {}
        self._cells: dict[DraftNode, Cell] = {}
        #: Everything that was reached, which also keeps each id its own.
        self.found: list[Any] = []
        #: The path of each, once the graph is finished.
        self.paths: set[str] = set()
        self._keys: dict[DraftNode, str] = {}

    def add(self, path: Path, start: object) -> DraftNode:
        """Put `start`, and all that it leads to, at `path`."""
        done = len(self.found)
        top = self._node(start)
        if path:
            self._root.descend([str(step) for step in path[:-1]]).children[str(path[-1])] = top
        else:
            self._root = top
        while done < len(self.found):
            holder, done = self.found[done], done + 1
            node = self._nodes[id(holder)]
            if node not in self._cells:
                node.children = {name: self._node(x) for name, x in _edges(holder).items()}
        return top

    def _node(self, holder: Any) -> DraftNode:
        if id(holder) not in self._nodes:
            node = self._nodes[id(holder)] = DraftNode()
            self.found.append(holder)
            if cell := variable_cell(holder):
                self._cells[node], node.attributes[VARIABLE] = cell, tensorflow.name_of(holder)
        return self._nodes[id(holder)]

    def finish(self) -> tuple[ObjectGraph, dict[DraftNode, tuple[str, Cell]]]:
        """Return the graph, and the key and the cell of each variable's node."""
        holders = list(self.found)
        for holder in holders:
            for variable, name, slot in _slots(holder, holders):
                if id(variable) in self._nodes:
                    slots = self._nodes[id(holder)].slots
                    slots[self._nodes[id(variable)], name] = self._node(slot)
        self.paths = set(edge_paths(self._root).values()) - {""}
        graph, keys = finish(self._root)
        self._keys = {node: key for (node, _), key in keys.items()}
        return graph, {node: (key, self._cells[node]) for node, key in self._keys.items()}

    def keys_only_in(self, holders: list[Any]) -> list[str]:
        """Return the keys of the variables and slots that would go if `holders` did."""
        gone = {self._nodes[id(each)] for each in holders if id(each) in self._nodes}
        left = edge_paths(self._root, gone).keys()
        kept = left | {slot for node in left for slot in node.slots.values()}
        return [key for node, key in self._keys.items() if node not in kept]


def _edges(holder: Any) -> dict[str, object]:
    if tensorflow.is_trackable(holder):
        return tensorflow.edges_of(holder)
    if isinstance(holder, Module):
        catch_up(holder)
    structure = holder._structure() if isinstance(holder, Checkpoint) else Structure(holder)
    return structure.edges(structure.root)


def _slots(holder: Any, others: list[Any]) -> Iterator[tuple[object, str, object]]:
    if tensorflow.is_trackable(holder):
        yield from tensorflow.slots_of(holder, others)
    elif isinstance(holder, Module):
        for name, slots in slots_of(holder).items():
            yield from ((variable, name, slot) for variable, slot in slots.items())
