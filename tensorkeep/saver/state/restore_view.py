"""The view of a tree that is to be restored, which depends a little on what the source holds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from tensorkeep import dtypes, tree
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidTypeError, Mismatch
from tensorkeep.formats import Index
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.runtime.frameworks import arrays, jax, keras
from tensorkeep.runtime.frameworks.cells import Branch, Cell, Layout
from tensorkeep.runtime.frameworks.torch_modules import ModuleState
from tensorkeep.saver.state import state_dicts
from tensorkeep.saver.state.source import (
    ABSENT,
    Source,
    is_history,
    is_placeholder,
    is_plain,
    shaped,
)
from tensorkeep.saver.state.tree_view import TreeView
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.tree import Path, Ref, key_of

_NEW_TREE = "Use tensorkeep.load(path, like=tree)"


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """One way to see a tree. `fit` tries several."""

    #: Whether the objects themselves change. Otherwise a new tree is built.
    in_place: bool
    as_objects: bool = False
    #: Whether an object's own load code is asked to take other shapes, and other keys.
    other_shapes: bool = False
    other_keys: bool = False
    #: For each torch optimizer and group, the stored place of each of its parameters.
    orders: Mapping[Path, list[list[int]]] = field(default_factory=dict)


class RestoreView(TreeView):
    verb, outcome = "restored", "Nothing was restored."

    def __init__(self, root: object, source: Source, reading: Reading) -> None:
        self.source, self.reading, self.in_place = source, reading, reading.in_place
        #: What takes the place of each leaf that does not change in place.
        self.new: dict[Path, Any] = {}
        #: The leaves that were settled without a tensor being read, and those that could not be.
        self.taken: list[str] = []
        self.mismatches: list[Mismatch] = []
        #: What may stay as it is even in a strict restore, and why.
        self.optional: dict[str, str] = {}
        #: What a Keras model does once it has its weights, with its key prefix.
        self.hooks: list[tuple[str, Callable[[Set[str]], None]]] = []
        #: Whether there is an optimizer of Keras or TensorFlow.
        self.has_optimizer = False
        #: The keys of the tensors that only the source has, and that need no matching.
        self.stand_ins: set[str] = set()
        #: The key prefix of each Flax model or optimizer, which may be built anew.
        self.pytrees: list[str] = []
        #: The number of items in each list or tuple, by key prefix.
        self.lengths: dict[str, int] = {}
        #: The empty dicts and the Nones that cannot take what is stored in their place.
        self.hollow: list[Path] = []
        #: The keys that only a module or only the source has, which the module's code converts.
        self.converted: list[str] = []
        self._places: dict[str, int] = {}
        self._containers: dict[Path, Any] = {}
        super().__init__(root, source.reader.path, as_objects=reading.as_objects)
        self.has_optimizer |= any(hasattr(each, "apply_gradients") for each in self.objects.found)
        self._spare_extras()
        #: The paths of the tensors that are made anew, by key.
        self.fresh: dict[str, Path] = {}
        self._sort_leaves()

    def visit(self, node: Any, path: Path) -> Any:
        source, key = self.source, key_of(path)
        self._places.setdefault(key, len(self._places))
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
            values = shaped(node, stored, path, self.stand_in)
            if isinstance(values, list):
                self.new[path] = values
                self.taken.append(key)
                return None
        if path not in self.branches and (grown := self._grown(node, path)) is not None:
            load = partial(_refill, node) if self.in_place else None
            self.branches[path] = Branch(
                children=grown,
                build=lambda new: new,
                load=load,
                back_up=partial(_back_up, node),
            )
            self.taken += [key] * (not grown)
            node = grown
        if isinstance(node, dict) and not node and path not in self.branches:
            self.hollow.append(path)
        if isinstance(node, list | tuple):
            self.lengths[key_of((*path, ""))] = len(node)
        return super().visit(node, path)

    def place_of(self, key: str) -> int:
        """Return where a key comes in the tree's order. A model's keys may all have its place."""
        while key not in self._places:
            key = key.rpartition("/")[0]
        return self._places[key]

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
            grown = shaped([], stored, path, self.stand_in) if _differs(node, stored) else None
            return grown if isinstance(grown, list) else None
        if not path or not isinstance(stored, dict) or not self.source.is_record(stored):
            return None
        names = set(map(str, node))
        more = {name: x for name, x in stored.items() if str(name) not in names}
        return node | shaped({}, more, path, self.stand_in) if more else None

    def _take_value(self, own: Any, path: Path) -> None:
        key = key_of(path)
        stored = self.source.values.get(key, ABSENT)
        if stored is ABSENT:
            if info := self.source.tensors.get(key):
                why = f"is {own!r:.60} here, but stored as {info.dtype} of shape {info.shape}"
                self.mismatch("missing", key, f"{key!r} {why}. Put an array or a number there")
            elif own is None:
                self.hollow.append(path)
            else:
                self.mismatch("missing", key, f"{key!r} is not among the checkpoint's values")
        elif is_placeholder(stored) or (
            None not in (own, stored) and isinstance(own, str) != isinstance(stored, str)
        ):
            self.mismatch(
                "dtype", key, f"{key!r} is {own!r:.60} here, but stored as {stored!r:.60}"
            )
        else:
            self.taken.append(key)
            if type(stored) is not type(own) or repr(stored) != repr(own):
                self.new[path] = stored

    def mismatch(self, kind: Any, key: str, message: str) -> None:
        if not any(f"{key}/".startswith(f"{each}/") for each in self.optional):
            self.mismatches.append(Mismatch(kind, key, (key,), message))

    def module_branch(self, module: ModuleState, path: Path) -> Branch:
        return state_dicts.module_branch(self, module, path)

    def stateful_branch(self, stateful: Any, state: Any, path: Path) -> Branch:
        return state_dicts.stateful_branch(self, stateful, state, path)

    def stand_in(self, ref: Ref, path: Path) -> Cell:
        if (info := self.source.tensors.get(key_of(path))) is None:
            raise ValueError(f"{ref.key!r} is stored under a key that is not its path")
        with_torch = self.source.is_torch(key_of(path)) and "torch" in sys.modules
        with_torch |= any(path[: len(each)] == each for each in self.optimizers)
        with_torch |= path[:-1] in self.modules and path[-1] != "_extra_state"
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
                self.hooks.append((key_of(path), partial(_finalize, each)))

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
            self.hooks.append((prefix, partial(_relative, hook, prefix)))
        self.hooks.append((prefix, partial(_finalize, model)))
        return layout

    def _spare_extras(self) -> None:
        """Among objects too, a Keras model does without metrics and its optimizer's state."""
        found = self.objects.found
        extras = {"metric": [each for each in found if hasattr(each, "update_state")]}
        if found and not self.source.optimizer_keys:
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
                if self.reading.other_shapes:
                    state_dicts.resize(self, key, cell, path)
                self._take_number(key, self.cells[key])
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
            self.mismatch("dtype", key, f"{key!r} is stored as a number, and {error}")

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


def _differs(own: list[Any], stored: Any) -> bool:
    return isinstance(stored, dict | list | tuple) and len(stored) != len(own)


def _back_up(container: Any) -> Callable[[], None]:
    return partial(_refill, container, container.copy())


def _refill(container: Any, new: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(new)


def _set_rate(model: Any, training_config: str, state: Set[str], changed: Set[str]) -> None:
    if state & changed:
        keras.set_learning_rate(model, training_config)


def _relative(hook: Callable[[Set[str]], None], prefix: str, changed: Set[str]) -> None:
    hook({key.removeprefix(prefix) for key in changed if key.startswith(prefix)})


def _finalize(model: Any, changed: Set[str]) -> None:
    keras.finalize(model)
