"""The view of a tree that is to be restored, which depends a little on what the source holds."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Set
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from tensorkeep import dtypes, tree
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidTypeError, Mismatch
from tensorkeep.formats import Index
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.runtime.frameworks import arrays, jax, keras, torch
from tensorkeep.runtime.frameworks.cells import Branch, Cell, Layout
from tensorkeep.saver.live.source import (
    ABSENT,
    Source,
    is_history,
    is_placeholder,
    is_plain,
    shaped,
)
from tensorkeep.saver.live.view import View, children_of, with_children
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.tree import Path, Ref, key_of

_NEW_TREE = "Use tensorkeep.load(path, like=tree)"


class TargetView(View):
    """With `in_place` the objects themselves change, and otherwise a new tree is built."""

    verb, outcome = "restored", "Nothing was restored."

    def __init__(
        self, root: object, source: Source, *, in_place: bool, as_objects: bool = False
    ) -> None:
        self.source, self.in_place = source, in_place
        #: What takes the place of each leaf that does not change in place.
        self.new: dict[Path, Any] = {}
        #: The leaves that were settled without a tensor being read, and those that could not be.
        self.taken: list[str] = []
        self.mismatches: list[Mismatch] = []
        #: What may stay as it is even in a strict restore, and why.
        self.optional: dict[str, str] = {}
        self.hooks: list[Callable[[Set[str]], None]] = []
        #: torch's optimizers, and whether there is one of Keras or TensorFlow.
        self.optimizers: dict[Path, Any] = {}
        self.has_optimizer = False
        #: The keys of the tensors that only the source has, and that need no matching.
        self.stand_ins: set[str] = set()
        #: The key prefix of each Flax model or optimizer, which may be built anew.
        self.pytrees: list[str] = []
        #: The number of items in each list or tuple, by key prefix.
        self.lengths: dict[str, int] = {}
        self._own_states: dict[Path, Any] = {}
        self._containers: dict[Path, Any] = {}
        super().__init__(root, source.reader.path, as_objects=as_objects)
        self.has_optimizer |= any(hasattr(each, "apply_gradients") for each in self.objects.found)
        self._spare_extras()
        #: The paths of the tensors that are made anew, by key.
        self.fresh: dict[str, Path] = {}
        self._sort_leaves()

    def visit(self, node: Any, path: Path) -> Any:
        source, key = self.source, key_of(path)
        if type(node) in (bool, int, float, complex) and (info := source.scalar(key)):
            # A step that began as a Python number is an array after one jitted update.
            return self.add_leaf(Cell(info=info, read="", store="", make=np.ndarray.item), path)
        if tree.is_value(node):
            self._take_value(node, path)
            return node
        if tree.is_container(node):
            self._containers.setdefault(path, node)
        if jax.is_model(node) or (path[-1:] == ("params",) and isinstance(node, Mapping)):
            self._add_pytree(node, key_of((*path, "")))
        if type(node) is list and is_plain(node) and is_plain(stored := source.subtree(path)):
            # A history of numbers has whatever length it was saved with.
            values = shaped(node, stored, path, self._stand_in)
            if isinstance(values, list):
                self.new[path] = values
                self.taken.append(key)
                return None
        if path not in self.branches and (grown := self._grown(node, path)) is not None:
            self._own_states[path] = node.copy()
            load = partial(_refill, node) if self.in_place else None
            self.branches[path] = Branch(children=grown, build=lambda new: new, load=load)
            self.taken += [key] * (not grown)
            node = grown
        if isinstance(node, list | tuple):
            self.lengths[key_of((*path, ""))] = len(node)
        return super().visit(node, path)

    def _add_pytree(self, node: Any, prefix: str) -> None:
        self.has_optimizer |= hasattr(node, "opt_state")
        if not prefix.startswith(tuple(self.pytrees[-1:])):
            self.pytrees.append(prefix)

    def _grown(self, node: Any, path: Path) -> Any:
        """Return a list or an inner dict of numbers in the form that is stored, if that differs."""
        if type(node) not in (list, dict) or not is_history(node):
            return None
        if (stored := self.source.subtree(path)) is ABSENT:
            return None
        if type(node) is list:
            grown = shaped([], stored, path, self._stand_in) if _differs(node, stored) else None
            return grown if isinstance(grown, list) else None
        if not path or not isinstance(stored, dict) or not self.source.is_record(stored):
            return None
        names = set(map(str, node))
        more = {name: x for name, x in stored.items() if str(name) not in names}
        return node | shaped({}, more, path, self._stand_in) if more else None

    def _take_value(self, own: Any, path: Path) -> None:
        key = key_of(path)
        stored = self.source.values.get(key, ABSENT)
        if stored is ABSENT:
            if info := self.source.tensors.get(key):
                why = f"is {own!r:.60} here, but stored as {info.dtype} of shape {info.shape}"
                self._mismatch("missing", key, f"{key!r} {why}. Put an array or a number there")
            elif own is not None:
                self._mismatch("missing", key, f"{key!r} is not among the checkpoint's values")
        elif is_placeholder(stored) or (
            None not in (own, stored) and isinstance(own, str) != isinstance(stored, str)
        ):
            self._mismatch(
                "dtype", key, f"{key!r} is {own!r:.60} here, but stored as {stored!r:.60}"
            )
        else:
            self.taken.append(key)
            if type(stored) is not type(own) or repr(stored) != repr(own):
                self.new[path] = stored

    def _mismatch(self, kind: Any, key: str, message: str) -> None:
        if not any(f"{key}/".startswith(f"{each}/") for each in self.optional):
            self.mismatches.append(Mismatch(kind, key, (key,), message))

    def state_of(self, stateful: Any, path: Path) -> Any:
        """Return the state_dict in the form that is stored, which `load_state_dict` will get."""
        own = self._own_states[path] = stateful.state_dict()
        stored, key, kind = self.source.subtree(path), key_of(path), type(stateful).__name__
        if stored is ABSENT and (own or torch.is_optimizer(stateful)):
            self._mismatch("missing", key, f"{key!r}: the checkpoint has no state for this {kind}")
            return {}
        if not torch.is_optimizer(stateful):
            state = shaped(own, {} if stored is ABSENT else stored, path, self._stand_in)
            if not isinstance(own, Mapping) or not isinstance(state, dict):
                return state
            for name in own.keys() - state.keys():
                state[name] = own[name]
                if str(name).startswith("_"):
                    self.optional[key_of((*path, name))] = "private state that is not stored"
            return state
        self.optimizers[path] = stateful
        groups = [{**group, "params": []} for group in own["param_groups"]]
        blank = [{n: torch.without_tensors(x) for n, x in group.items()} for group in groups]
        state = shaped({"state": {}, "param_groups": blank}, stored, path, self._stand_in)
        problems = list(torch.optimizer_problems(stateful, state, _shape_of))
        for problem in problems:
            self._mismatch("shape", key, f"{key!r}: {problem}" if key else problem)
        if problems:
            return {}
        for number, name, cell in list(torch.sharded_state(stateful, state, own["state"])):
            if cell is None:
                why = f"how to shard {name!r} is not known. Let the optimizer take a step first"
                self._mismatch("shape", key, f"{key!r}: {why}")
                return {}
            state["state"][number][name] = cell
        for at, (group, ours) in enumerate(zip(state["param_groups"], groups, strict=True)):
            for name in ours.keys() - group.keys():
                group[name] = ours[name]
                self.optional[key_of((*path, "param_groups", at, name))] = "it is not stored"
        return {"state": {}} | state

    def _stand_in(self, ref: Ref, path: Path) -> Cell:
        if (info := self.source.tensors.get(key_of(path))) is None:
            raise ValueError(f"{ref.key!r} is stored under a key that is not its path")
        with_torch = self.source.is_torch(key_of(path)) and "torch" in sys.modules
        with_torch |= any(path[: len(each)] == each for each in self.optimizers)
        self.stand_ins.add(key_of(path))

        def make(values: Array) -> object:
            if ref.node is not None and "tensor" not in ref.node:
                return tree.unflatten(ref.node, {ref.key: values})
            return arrays.to_torch(values) if with_torch and info.itemsize else values

        return Cell(info=info, read="", store="", make=make)

    def add_objects(self, holder: Any, path: Path) -> None:
        if hasattr(holder, "compile") and self.source.has_slots_for(key_of((*path, ""))):
            keras.build_optimizer(holder)
        done = len(self.objects.found)
        super().add_objects(holder, path)
        for each in self.objects.found[done:]:
            if hasattr(each, "finalize_state"):
                self.hooks.append(partial(_finalize, each))

    def layout_of(self, model: Any, prefix: str) -> Layout:
        source = self.source
        if hasattr(model, "compile") and source.has_slots_for(prefix):
            keras.build_optimizer(model)
        if keras.is_version_3(model):
            layout = keras.layout_3(model)
        else:
            stored = [key.removeprefix(prefix) for key in source.tensors if key.startswith(prefix)]
            layout = keras.layout_2_like(model, stored, with_optimizer=source.has_slots)
            training = source.attribute(prefix.rstrip("/"), "training_config")
            layout.hooks.append(partial(_set_rate, model, training, set(layout.extras)))
        if hasattr(model, "apply_gradients") or getattr(model, "optimizer", None) is not None:
            self.has_optimizer = True
        for key, kind in layout.extras.items():
            absent = prefix + key not in source.tensors
            if absent and (kind == "metric" or not source.optimizer_keys):
                self.optional[prefix + key] = f"the checkpoint has no {kind} state"
                del layout.cells[key]
        for hook in layout.hooks:
            self.hooks.append(partial(_relative, hook, prefix))
        self.hooks.append(partial(_finalize, model))
        return layout

    def _spare_extras(self) -> None:
        """Among objects too, a Keras model does without metrics and its optimizer's state."""
        found = self.objects.found
        extras = {"metric": [each for each in found if hasattr(each, "update_state")]}
        if not self.source.optimizer_keys:
            models = (each for each in found if hasattr(each, "compile"))
            extras["optimizer"] = [getattr(model, "optimizer", None) for model in models]
        for kind, holders in extras.items():
            keys = self.objects.keys_only_in(holders)
            self.optional |= dict.fromkeys(keys, f"the checkpoint has no {kind} state")

    def _sort_leaves(self) -> None:
        """Decide which tensors are made anew, and find every leaf that cannot be restored."""
        loaded = {path for path, branch in self.branches.items() if branch.load}
        paths = {key: path for path, key in self.keys.items()}
        for key, cell in list(self.cells.items()):
            path = paths.get(key)
            handed = path is not None and any(path[:n] in loaded for n in range(len(path) + 1))
            is_number = cell.store == "" or isinstance(self._leaves.get(key), np.generic)
            if key == GRAPH_KEY:
                continue
            if not self.in_place or ((handed or is_number) and callable(cell.make)):
                if isinstance(cell.make, str) or path is None:
                    self.problems[key] = str(cell.make)
                    continue
                self.fresh[key] = path
                self._take_number(key, cell)
            elif isinstance(cell.store, str):
                self.problems[key] = cell.store
        if self.in_place:
            for path in filter(self._is_fixed, [*self.new, *self.fresh.values()]):
                self.problems[key_of(path)] = (
                    f"it is in no dict or list, so cannot change. {_NEW_TREE}"
                )
        else:
            kinds = {key_of(path) for path, branch in self.branches.items() if not branch.build}
            for key in kinds | {prefix.rstrip("/") for prefix in self.models}:
                self.problems = {k: v for k, v in self.problems.items() if not k.startswith(key)}
                self.problems[key] = (
                    "it is an object to be changed in place. Use tensorkeep.restore"
                )
        if self.in_place and (
            tree.is_value(self.root) or (type(self.root) in (dict, tuple) and not self.root)
        ):
            self.problems[""] = f"there is nothing in {self.root!r:.60}. Give a model or a tree"
        self.raise_problems()

    def _take_number(self, key: str, cell: Cell) -> None:
        """Fill an array of one number from a stored Python number."""
        number = self.source.values.get(key)
        if cell.info.shape or not cell.info.itemsize or not isinstance(number, int | float):
            return
        assert callable(cell.make)
        path = self.fresh.pop(key)
        del self.cells[key]
        try:
            values = dtypes.cast(np.asarray(number), cell.info.dtype)
            self.new[path] = cell.make(dict.fromkeys(cell.shards, values) or values)
            self.taken.append(key)
        except (ValueError, OverflowError) as error:
            self._mismatch("dtype", key, f"{key!r} is stored as a number, and {error}")

    def _is_fixed(self, path: Path) -> bool:
        """Tell whether nothing above a leaf can take a new one."""
        above = [path[:length] for length in range(len(path) + 1)]
        if any(each in self.branches and self.branches[each].load for each in above):
            return False
        outside = takewhile(lambda each: each not in self.branches, above)
        return not any(isinstance(self._containers.get(each), dict | list) for each in outside)

    def template(self) -> MemoryReader:
        """Return the tensors for the mapper, which looks at no values but the graph's."""

        def refuse(key: str) -> Array:
            raise InvalidTypeError(f"{self.where}: {key!r} has no values of its own.", keys=[key])

        tensors = {key: cell.info for key, cell in self.cells.items() if key not in self.stand_ins}
        reads = {
            key: cell.read if callable(cell.read) else partial(refuse, key)
            for key, cell in self.cells.items()
        }
        return MemoryReader(Index(tensors, origin=self.origin()), reads)

    def make(self, tie: list[str], values: Any) -> None:
        """Make one new tensor for those of the keys that are not overwritten in place."""
        keys = [key for key in tie if key in self.fresh]
        make = self.cells[keys[0]].make
        assert callable(make)
        self.new |= dict.fromkeys((self.fresh[key] for key in keys), make(values))

    def store(self, tie: list[str], values: Any) -> None:
        store = next(self.cells[key].store for key in tie if key not in self.fresh)
        assert callable(store)
        store(values)

    def load_states(self, changed: Set[str], undo: list[Callable[[], object]]) -> None:
        """Hand its new state to each object that loads its own, noting how to take that back."""
        scopes = {key[:at] for key in changed for at, char in enumerate(f"{key}/") if char == "/"}
        for path, branch in self.branches.items():
            if branch.load and changed and (not path or key_of(path) in scopes):
                before = self._own_states.get(path, branch.children)
                if path in self._own_states and path not in self.optimizers:
                    before = copy.deepcopy(before)  # The object may load into the same tensors.
                undo.append(partial(branch.load, before))
                branch.load(self._rebuilt(branch.children, path, {}, changing=False))

    def result(self) -> Any:
        """Return the tree with its new leaves. In place, they go into its own dicts and lists."""
        if self.in_place and not self.new:
            return self.root
        return self._rebuilt(self.root, (), {}, changing=self.in_place, opened=False)

    def _rebuilt(
        self, node: Any, path: Path, made: dict[int, Any], *, changing: bool, opened: bool = True
    ) -> Any:
        branch = None if opened else self.branches.get(path)
        if branch is not None:
            if branch.build is None or (branch.load and self.in_place):
                return node
            if not branch.load or id(node) not in made:  # A shared variable stays one.
                new = self._rebuilt(branch.children, path, made, changing=False)
                same = self.in_place and all(new[n] is x for n, x in branch.children.items())
                made[id(node)] = node if same else branch.build(new)
            return made[id(node)]
        if path in self.new:
            if changing and type(node) is list:
                node[:] = self.new[path]
                return node
            return self.new[path]
        if not tree.is_container(node):
            return node
        names, old = zip(*children_of(node), strict=True) if node else ((), ())
        children = [
            self._rebuilt(child, (*path, name), made, changing=changing, opened=False)
            for name, child in zip(names, old, strict=True)
        ]
        if self.in_place and all(a is b for a, b in zip(old, children, strict=True)):
            return node
        if not changing or isinstance(node, tuple):
            return with_children(node, children)
        for name, child in zip(names, children, strict=True):
            node[name] = child
        return node


def _differs(own: list[Any], stored: Any) -> bool:
    return isinstance(stored, dict | list | tuple) and len(stored) != len(own)


def _refill(container: Any, new: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(new)


def _set_rate(model: Any, training_config: str, state: Set[str], changed: Set[str]) -> None:
    if state & changed:
        keras.set_learning_rate(model, training_config)


def _shape_of(leaf: Any) -> tuple[int, ...] | None:
    return leaf.info.shape if isinstance(leaf, Cell) else None


def _relative(hook: Callable[[Set[str]], None], prefix: str, changed: Set[str]) -> None:
    hook({key.removeprefix(prefix) for key in changed if key.startswith(prefix)})


def _finalize(model: Any, changed: Set[str]) -> None:
    keras.finalize(model)
