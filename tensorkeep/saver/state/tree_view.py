"""A tree of live objects, seen as the checkpoint that their own frameworks would write.

Saving copies from that view. Restoring uses it as the template, and then puts values in its cells.
"""

from __future__ import annotations

import copy
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorkeep import dtypes, keras_layout, tree
from tensorkeep.errors import CheckpointError, InvalidTypeError
from tensorkeep.formats import Index
from tensorkeep.formats.memory import Parts
from tensorkeep.graph_mapping.builder import escape
from tensorkeep.origin import Origin
from tensorkeep.regions import Region
from tensorkeep.runtime.frameworks import jax, keras, numpy, tensorflow, torch, torch_optimizers
from tensorkeep.runtime.frameworks.cells import SPREAD, Branch, Cell, Layout
from tensorkeep.runtime.frameworks.torch_modules import ModuleState
from tensorkeep.saver.state.objects import Objects, variable_cell
from tensorkeep.saver.tf_compat.module import Module
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import bullets
from tensorkeep.tree import Path, Ref, key_of


class TreeView:
    """With `as_objects`, Keras models have the keys of a TensorFlow checkpoint, not of HDF5."""

    verb, outcome = "stored", "Nothing was written."

    def __init__(self, root: object, where: str, *, as_objects: bool = False) -> None:
        self.root, self.where = root, where
        self.cells: dict[str, Cell] = {}
        #: The leaves that are not tensors.
        self.values: dict[str, Any] = {}
        self.branches: dict[Path, Branch] = {}
        #: The key prefix of each model: an object whose weights are all of what is stored for it.
        self.models: list[str] = []
        self.problems: dict[str, str] = {}
        #: The key of each tensor that is a leaf of the tree itself.
        self.keys: dict[Path, str] = {}
        #: Whether there is a Keras model, and one of version 2 that has the keys of HDF5.
        self.has_keras = self.has_keras_2 = False
        #: torch's modules and optimizers.
        self.modules: dict[Path, ModuleState] = {}
        self.optimizers: dict[Path, Any] = {}
        self._trained: dict[str, list[Hashable]] = {}
        self.objects = Objects()
        self._as_objects = as_objects
        self._ancestors: set[int] = set()
        self._leaves: dict[str, Any] = {}
        self._variables: list[tuple[Path, object, Ref]] = []
        self._holders: list[tuple[Path, dict[str, Ref]]] = []
        self._origins: list[Origin] = []

        plain = self.visit(root, ())
        renamed = self._join_objects()
        self.raise_problems()
        skeleton, arrays = tree.flatten(plain, where=f"{where}: these leaves", outcome=self.outcome)
        for key, leaf in self._leaves.items():
            cell = leaf if isinstance(leaf, Cell) else numpy.cell_of(leaf, arrays[key])
            self.cells[renamed.get(key, key)] = cell
        is_flat = self.models == [""] and () not in self.branches
        self._tree = () if is_flat else (skeleton,)

    def raise_problems(self) -> None:
        if self.problems:
            lines = (f"{key!r}: {why}." if key else f"{why}." for key, why in self.problems.items())
            raise InvalidTypeError(
                f"{self.where}: these cannot be {self.verb}:{bullets(lines)}{self.outcome}",
                path=self.where,
                keys=self.problems,
            )

    def visit(self, node: Any, path: Path) -> Any:
        """Return `node` as plain containers. What `flatten` will refuse is left as it is."""
        if tree.is_value(node):
            self.values[key_of(path)] = node
            return node
        if isinstance(node, np.ndarray | np.generic):
            self._leaves[self.keys.setdefault(path, key_of(path))] = node
            return node
        if id(node) in self._ancestors or len(path) >= tree.MAX_DEPTH:
            return node
        self._ancestors.add(id(node))
        try:
            if not tree.is_container(node):
                return self._adapt(node, path)
            return with_children(node, [self.visit(x, (*path, n)) for n, x in children_of(node)])
        except CheckpointError:
            raise
        except ValueError as error:
            self.problems[key_of(path)] = str(error)
            return None
        finally:
            self._ancestors.remove(id(node))

    def _adapt(self, node: Any, path: Path) -> Any:
        if isinstance(node, type):
            return node
        if cell := variable_cell(node):
            self._variables.append((path, node, ref := self.add_leaf(cell, path)))
            return ref
        cell = node if isinstance(node, Cell) else None
        if cell := cell or torch.cell_of(node) or jax.cell_of(node) or tensorflow.cell_of(node):
            return self.add_leaf(cell, path)
        if keras.is_version_3(node) or keras.is_version_2(node):
            keras.require_built(node)
            self.has_keras = True
            if not (self._as_objects and tensorflow.is_trackable(node)):
                return self._add_keras(node, path)
        if isinstance(node, Module) or tensorflow.is_trackable(node):
            self.add_objects(node, path)
            self._holders.append((path, {}))
            return self._holders[-1][1]
        if torch.is_module(node):
            self.models.append(key_of((*path, "")))
            self.modules[path] = ModuleState(node)
            branch: Branch | None = self.module_branch(self.modules[path], path)
        elif all(callable(getattr(node, m, None)) for m in ("state_dict", "load_state_dict")):
            state = node.state_dict()
            held = torch_optimizers.held_by(node, state)
            self.optimizers |= {(*path, *at): optimizer for at, optimizer in held.items()}
            branch = self.stateful_branch(node, state, path)
        else:
            branch = jax.branch_of(node)
        if branch is None:
            return node
        self.branches[path] = branch
        return self.visit(branch.children, path)

    def add_leaf(self, cell: Cell, path: Path) -> Ref:
        self._leaves[self.keys.setdefault(path, key_of(path))] = cell
        return Ref(key_of(path))

    def module_branch(self, module: ModuleState, path: Path) -> Branch:
        return module.branch()

    def stateful_branch(self, stateful: Any, state: Any, path: Path) -> Branch:
        return Branch(children=state)

    def add_objects(self, holder: object, path: Path) -> None:
        self.objects.add(path, holder)

    def layout_of(self, model: Any, prefix: str) -> Layout:
        is_3 = keras.is_version_3(model)
        return keras.layout_3(model) if is_3 else keras.layout_2(model, whole=None)

    def _add_keras(self, model: Any, path: Path) -> dict[str, Ref]:
        prefix = key_of((*path, ""))
        layout = self.layout_of(model, prefix)
        attributes = {
            group: {name: _attribute(value) for name, value in found.items()}
            for group, found in layout.attributes.items()
        }
        origin = keras_layout.origin_of(layout.cells, attributes)
        self._origins.append(
            replace(
                origin,
                order=tuple(prefix + key for key in origin.order),
                layer_names={prefix + key: name for key, name in origin.layer_names.items()},
                attributes={(prefix + k).rstrip("/"): found for k, found in attributes.items()},
                config=layout.config,
            )
        )
        self.models.append(prefix)
        self.has_keras_2 |= keras.is_version_2(model)
        self._trained |= {prefix + group: found for group, found in layout.trained.items()}
        for key, cell in layout.cells.items():
            self._leaves[prefix + key] = replace(cell, framework="keras")
        return {key: Ref(prefix + key) for key in layout.cells}

    def _join_objects(self) -> dict[str, str]:
        """Give objects their keys. Beside them, a variable in the tree joins the graph too."""
        if not self._holders or self.problems:
            return {}
        nodes = [self.objects.add(path, variable) for path, variable, _ in self._variables]
        graph, found = self.objects.finish()
        renamed = {}
        for node, (path, _, ref) in zip(nodes, self._variables, strict=True):
            renamed[ref.key] = self.keys[path] = found[node][0]
            ref.key = found[node][0]
        cells = dict(found.values())
        for path, refs in self._holders:
            prefix = "".join(f"{escape(str(step))}/" for step in path)
            refs.update((k.removeprefix(prefix), Ref(k)) for k in cells if k.startswith(prefix))
            self.models.append(prefix)
        for key in self._leaves.keys() & {*cells, GRAPH_KEY}:
            self.problems[key] = "the objects in the tree need this key. Rename it"
        data, info = np.array(graph.to_bytes(), object), TensorInfo(dtypes.STRING, ())
        self.cells |= cells | {GRAPH_KEY: Cell(info=info, read=lambda: data, store="")}
        return renamed

    def ties(self) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(keys) for keys in self.keys_by_identity.values() if len(keys) > 1)

    @cached_property
    def keys_by_identity(self) -> dict[Hashable, list[str]]:
        groups = defaultdict(list)
        for key, cell in self.cells.items():
            if cell.identity is not None:
                groups[cell.identity].append(key)
        return dict(groups)

    def trained(self) -> dict[str, list[str | None]]:
        """Return, for each Keras optimizer that only numbers its slots, its variables' keys."""
        return {
            group: [self._key_of(each) or None for each in identities]
            for group, identities in self._trained.items()
            if identities
        }

    def _key_of(self, identity: Hashable) -> str:
        return self.keys_by_identity.get(identity, [""])[0]

    def _torch_trained(self) -> dict[str, tuple[str, ...]]:
        found = {}
        for path, optimizer in self.optimizers.items():
            identities = map(torch.identity, torch_optimizers.parameters_of(optimizer))
            if any(keys := tuple(map(self._key_of, identities))):
                found[key_of((*path, ""))] = keys
        return found

    def origin(self) -> Origin:
        """One framework's conventions are claimed only if they hold for every tensor."""
        attributes = {k: found for each in self._origins for k, found in each.attributes.items()}
        for group, keys in self.trained().items():
            listed = _attribute(json.dumps(keys))
            attributes[group] = {**attributes[group], keras_layout.TRAINED: listed}
        frameworks = {cell.framework for cell in self.cells.values()} - {None}
        if GRAPH_KEY in self.cells and frameworks <= {"keras", "tensorflow"} and not self._origins:
            frameworks = {"tensorflow"} if frameworks else frameworks
        framework = frameworks.pop() if len(frameworks) == 1 else None
        formats = {"torch"} if framework == "torch" else {each.format for each in self._origins}
        order = [k for k, cell in self.cells.items() if cell.framework == "torch"]
        return Origin(
            format=formats.pop() if framework and len(formats) == 1 else None,
            framework=framework,
            order=(*order, *(key for each in self._origins for key in each.order)),
            layer_names={k: name for each in self._origins for k, name in each.layer_names.items()},
            ties=self.ties(),
            config=self._origins[0].config if len(self._origins) == 1 else "",
            attributes=attributes,
            versions={
                key_of((*path, scope)): version
                for path, module in self.modules.items()
                for scope, version in module.versions().items()
            },
            trained=self._torch_trained(),
        )

    def index(self, metadata: tree.Skeleton) -> Index:
        tensors = {key: cell.info for key, cell in self.cells.items()}
        return Index(tensors, self._tree, metadata, self.origin())

    def parts(self, *, shards: bool = False, tasks: bool = False) -> dict[str, Parts]:
        """Lend what is on the host, and fetch the rest one tensor at a time as it is written.

        With `shards` or `tasks`, tensors that are spread in that way give what this process has.
        """
        parts: dict[str, Parts] = {}
        for key, cell in self.cells.items():
            lazy = cell.copies and cell.info.itemsize
            if callable(cell.read):
                parts[key] = [(Region.whole(cell.info.shape), cell.read if lazy else cell.read())]
            elif cell.read == SPREAD and cell.shards and shards:
                parts[key] = [(at, read if lazy else read()) for at, read in cell.shards.items()]
            elif cell.residents and tasks:
                parts[key] = [(s.region, s.lend()) for s in cell.residents if not s.remote]
            else:
                self.problems[key] = cell.read
        if len(spread := [key for key, why in self.problems.items() if why == SPREAD]) > 1:
            self.problems = {k: why for k, why in self.problems.items() if k not in spread[1:]}
        self.raise_problems()
        return parts


def _attribute(value: str | list[str]) -> list[Any]:
    return ["text", [], [value]] if isinstance(value, str) else ["text", [len(value)], value]


def children_of(container: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, dict):
        return iter(container.items())
    return zip(getattr(container, "_fields", range(len(container))), container, strict=True)


def with_children(container: Any, children: list[Any]) -> Any:
    """Return a new container of the same kind and names."""
    if isinstance(container, dict):
        result = copy.copy(container)  # A state_dict has attributes besides its items.
        for name, child in zip(container, children, strict=True):
            result[name] = child
        return result
    return children if type(container) is list else tuple.__new__(type(container), children)
