"""See a tree as the template of a restore. Its lists and optimizers take the stored form."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any, Self

import numpy as np

from tensorkeep import dtypes, tree
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidTypeError
from tensorkeep.formats import Index
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.graph_mapping.builder import edge_paths
from tensorkeep.records.kinds import same_kind
from tensorkeep.runtime.frameworks.adapter import Branch
from tensorkeep.runtime.frameworks.restoring import Attempt, Restoring
from tensorkeep.runtime.frameworks.stored import ABSENT, has_only_values, is_placeholder
from tensorkeep.saveable import Piece, Saveable, wait_for
from tensorkeep.saver.state.source import Source
from tensorkeep.saver.state.tree_view import TreeView
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.tree import Path, key_of

_NEW_TREE = "Use tensorkeep.load(path, like=tree)"


class RestoreView(TreeView):
    """A tree's tensors and objects, in the form that one restore attempt needs."""

    verb, outcome = "restored", "Nothing was restored."
    restoring: Restoring

    def __init__(self, root: object, source: Source, attempt: Attempt) -> None:
        super().__init__(root, source.path, as_objects=attempt.as_objects, place=attempt.place)
        self.source, self.attempt, self.in_place = source, attempt, attempt.in_place
        self.restoring = Restoring(
            source, attempt, lambda x: TreeView(x, source.path).walk().saveables
        )
        #: What takes the place of each leaf that does not change in place.
        self.new: dict[Path, Any] = {}
        #: The paths of the tensors that are made anew, by key.
        self.fresh: dict[str, Path] = {}
        #: The key prefix of each model that can be built anew, as Flax's can.
        self.pytrees: list[str] = []
        #: The number of items in each list or tuple, by key prefix.
        self.lengths: dict[str, int] = {}
        #: The empty dicts and the Nones that cannot take what is stored in their place.
        self.empty: list[Path] = []
        self._places: dict[str, int] = {}
        self._containers: dict[Path, Any] = {}

    def walk(self) -> Self:
        super().walk()
        self._note_extras()
        self._sort_leaves()
        return self

    def visit(self, node: Any, path: Path) -> Any:
        source, key = self.source, key_of(path)
        self._places.setdefault(key, len(self._places))
        if type(node) in (bool, int, float, complex) and (info := source.scalar(key)):
            # A step that began as a Python number is an array after one jitted update.
            return self.add_leaf(
                Saveable(info=info, make=np.ndarray.item, is_placeholder=True), path
            )
        if tree.is_value(node):
            self._take_value(node, path)
            return node
        if tree.is_container(node):
            self._containers.setdefault(path, node)
        branch, prefix = self.branches.get(path), key_of((*path, ""))
        is_params = path[-1:] == ("params",) and isinstance(node, Mapping)
        is_pytree = is_params or (branch and branch.is_model and branch.build)
        if is_pytree and not prefix.startswith(tuple(self.pytrees[-1:])):
            self.pytrees.append(prefix)
        if (
            type(node) is list
            and has_only_values(node)
            and has_only_values(stored := source.subtree(path))
        ):
            # A history of numbers has whatever length it was saved with.
            values = self.restoring.shaped(node, stored, path)
            if isinstance(values, list):
                self.new[path] = values
                self.restoring.taken.append(key)
                return None
        if path not in self.branches and (grown := self._grown(node, path)) is not None:
            load = partial(refill, node) if self.in_place else None
            self.branches[path] = Branch(
                children=grown,
                build=lambda new: new,
                load=load,
                back_up=partial(_back_up, node),
            )
            self.restoring.taken += [key] * (not grown)
            node = grown
        if isinstance(node, dict) and not node and path not in self.branches:
            self.empty.append(path)
        if isinstance(node, list | tuple):
            self.lengths[prefix] = len(node)
        return super().visit(node, path)

    def place_of(self, key: str) -> int:
        """Return where a key comes in the tree's order. A model's keys may all have its place."""
        while key not in self._places:
            key = key.rpartition("/")[0]
        return self._places[key]

    def _grown(self, node: Any, path: Path) -> Any:
        """Return a list or an inner dict of numbers in the form that is stored, if that differs."""
        if type(node) not in (list, dict) or not has_only_values(node, scalars=True):
            return None
        if (stored := self.source.subtree(path)) is ABSENT:
            return None
        if type(node) is list:
            grown = self.restoring.shaped([], stored, path) if _differs(node, stored) else None
            return grown if isinstance(grown, list) else None
        if not path or not isinstance(stored, dict) or not self.source.is_record(stored):
            return None
        names = set(map(str, node))
        more = {name: x for name, x in stored.items() if str(name) not in names}
        return node | self.restoring.shaped({}, more, path) if more else None

    def _take_value(self, own: Any, path: Path) -> None:
        key = key_of(path)
        stored = self.source.values.get(key, ABSENT)
        if stored is ABSENT:
            if info := self.source.tensors.get(key):
                why = f"is {own!r:.60} here, but stored as {info.dtype} of shape {info.shape}"
                self.restoring.mismatch(
                    "missing", key, f"{key!r} {why}. Put an array or a number there"
                )
            elif own is None:
                self.empty.append(path)
            else:
                self.restoring.mismatch(
                    "missing", key, f"{key!r} is not among the checkpoint's values"
                )
        elif is_placeholder(stored):
            self.restoring.mismatch(
                "dtype", key, f"{key!r} is {own!r:.60} here, but stored as {stored!r:.60}"
            )
        else:
            try:
                stored = same_kind(own, stored)
            except ValueError as error:
                self.restoring.mismatch("dtype", key, f"{key!r} {error}")
                return
            self.restoring.taken.append(key)
            if type(stored) is not type(own) or repr(stored) != repr(own):
                self.new[path] = stored

    def _note_extras(self) -> None:
        """Note as optional the variables and slots that are reached only through extra objects."""
        walk = self.objects
        for kind, holders in (
            pair for _, each in self.all_branches for pair in each.extras.items()
        ):
            if gone := {walk.nodes[id(each)] for each in holders if id(each) in walk.nodes}:
                left = edge_paths(walk.root, gone).keys()
                kept = left | {slot for node in left for slot in node.slots.values()}
                keys = (key for node, key in walk.keys.items() if node not in kept)
                self.restoring.optional |= dict.fromkeys(
                    keys, f"the checkpoint has no {kind} state"
                )

    def _sort_leaves(self) -> None:
        """Decide which tensors are made anew, and find every leaf that cannot be restored."""
        loaded = {path for path, branch in self.branches.items() if branch.load}
        paths = {key: path for path, key in self.keys.items()}
        for key, saveable in list(self.saveables.items()):
            path = paths.get(key)
            handed = path is not None and any(path[:n] in loaded for n in range(len(path) + 1))
            if key == GRAPH_KEY:
                continue
            if self.in_place and not (saveable.make and (handed or saveable.is_placeholder)):
                if saveable.cannot_assign:
                    self.problems[key] = saveable.cannot_assign
            elif saveable.make is None or path is None:
                self.problems[key] = saveable.cannot_make
            else:
                self.fresh[key] = path
                self._resize(key, path)
                self._take_number(key, self.saveables[key])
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

    def _resize(self, key: str, path: Path) -> None:
        """Give a tensor the stored shape, if `other_shapes` lets its object's code convert it."""
        own, stored = self.saveables[key], self.source.tensors.get(key)
        if self.attempt.other_shapes and stored and stored.shape != own.info.shape:
            for length in () if own.is_sharded else reversed(range(len(path))):
                branch = self.branches.get(path[:length])
                if resized := branch and branch.resized(path[length:], own, stored):
                    self.saveables[key] = resized
                    return

    def _take_number(self, key: str, saveable: Saveable) -> None:
        """Fill an array of one number from a stored Python number."""
        number = self.source.values.get(key)
        if saveable.info.shape or not saveable.info.itemsize or not isinstance(number, int | float):
            return
        assert saveable.make
        path = self.fresh.pop(key)
        del self.saveables[key]
        try:
            values = dtypes.cast(np.asarray(number), saveable.info.dtype)
            self.new[path] = saveable.make(*[values] * len(saveable.pieces))
            self.restoring.taken.append(key)
        except (ValueError, OverflowError) as error:
            self.restoring.mismatch("dtype", key, f"{key!r} is stored as a number, and {error}")

    def _is_fixed(self, path: Path) -> bool:
        """Tell whether nothing above a leaf can take a new one."""
        above = [path[:length] for length in range(len(path) + 1)]
        if any(each in self.branches and self.branches[each].load for each in above):
            return False
        outside = takewhile(lambda at: at not in self.branches or self.branches[at].refill, above)
        return not any(isinstance(self._containers.get(each), dict | list) for each in outside)

    def template(self) -> MemoryReader:
        """Return the tensors as a reader, to be matched. Little but the graph is read from it."""

        def refuse(key: str) -> Array:
            raise InvalidTypeError(f"{self.where}: {key!r} has no values of its own.", keys=[key])

        own = {k: each for k, each in self.saveables.items() if k not in self.restoring.stand_ins}
        for key, each in own.items():
            if each.cannot_read or each.is_placeholder or each.is_sharded or each.in_tasks:
                own[key] = Saveable.whole(each.info, Piece(partial(refuse, key)))
        wait_for(own.values())
        return MemoryReader(
            Index({k: each.info for k, each in own.items()}, origin=self.origin()), own
        )


def _differs(own: list[Any], stored: Any) -> bool:
    return isinstance(stored, dict | list | tuple) and len(stored) != len(own)


def _back_up(container: Any) -> Callable[[], None]:
    return partial(refill, container, container.copy())


def refill(container: Any, new: Any) -> None:
    """Give a list, a dict or a set other contents."""
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(new)
