"""See a tree of live objects as the checkpoint that their own frameworks would write.

Saving copies from that view. Restoring uses it as the template, and then assigns its saveables.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from tensorkeep import tree
from tensorkeep.errors import CheckpointError, InvalidTypeError
from tensorkeep.graph_mapping.builder import escape
from tensorkeep.origin import Origin
from tensorkeep.records.kinds import Fields
from tensorkeep.runtime.frameworks import numpy, registry
from tensorkeep.runtime.frameworks.adapter import Adapter, Branch
from tensorkeep.runtime.frameworks.records import PerRank, per_rank
from tensorkeep.runtime.frameworks.restoring import Restoring
from tensorkeep.runtime.partitioned import saveable_of
from tensorkeep.saveable import Saveable
from tensorkeep.saver.tf_compat.checkpoint import structure_of
from tensorkeep.saver.tf_compat.module import Leaf, Module, catch_up, slots_in
from tensorkeep.saver.tf_compat.object_walk import ObjectWalk
from tensorkeep.text import bullets
from tensorkeep.tree import Path, Ref, key_of


class _OwnAdapter(Adapter):
    """The adapter for tensorkeep's own variables and modules."""

    def variable(self, leaf: Any) -> Saveable | None:
        return saveable_of(leaf, alone=True) if isinstance(leaf, Leaf) else None

    def is_object(self, node: Any) -> bool:
        return isinstance(node, Module)

    def edges(self, holder: Any) -> Mapping[str, object]:
        if isinstance(holder, Module):
            catch_up(holder)
        structure = structure_of(holder)
        return structure.edges(structure.root)

    def slots(self, holder: Any, others: list[Any]) -> Iterable[tuple[object, str, object]]:
        return slots_in(holder)


_ADAPTERS = (_OwnAdapter(), *registry.ADAPTERS)


def _variable(leaf: object) -> Saveable | None:
    return next(filter(None, (each.variable(leaf) for each in _ADAPTERS)), None)


def _adapter_of(holder: object) -> Adapter:
    """Return the adapter that knows an object's edges. Plain containers count as ours."""
    return next((each for each in _ADAPTERS if each.is_object(holder)), _ADAPTERS[0])


class TreeView:
    """The tensors of a tree by key, with its skeleton and the branches that hold them."""

    verb, outcome = "stored", "Nothing was written."
    restoring: Restoring | None = None

    def __init__(
        self, root: object, where: str, *, as_objects: bool = False, place: tuple[int, int] = (0, 1)
    ) -> None:
        """`place` is this process's rank and the number of ranks."""
        self.root, self.where, self._as_objects, self._place = root, where, as_objects, place
        self.saveables: dict[str, Saveable] = {}
        #: The one skeleton, or none if the tree is a lone model with a flat table of keys.
        self.skeletons: tuple[tree.Skeleton, ...] = ()
        #: The objects whose children are part of the tree.
        self.branches: dict[Path, Branch] = {}
        #: Those, the tables, and what adapters say of graphs of objects, in the tree's order.
        self.all_branches: list[tuple[Path, Branch]] = []
        #: The key prefix of each model that can only be changed in place.
        self.models: list[str] = []
        #: By key, why a leaf cannot be handled.
        self.problems: dict[str, str] = {}
        #: The key of each tensor that is a leaf of the tree itself.
        self.keys: dict[Path, str] = {}
        self.objects = ObjectWalk(lambda x: {} if _variable(x) else _adapter_of(x).edges(x))
        self._ancestors: set[int] = set()
        self._leaves: dict[str, Any] = {}
        self._variables: list[tuple[Path, object, Ref]] = []
        self._holders: list[tuple[Path, dict[str, Ref]]] = []

    def walk(self) -> Self:
        """Visit the whole tree, and raise for all the leaves that cannot be handled."""
        plain = self.visit(self.root, ())
        renamed = self._join_objects()
        self.raise_problems()
        where = f"{self.where}: these leaves"
        skeleton, arrays = tree.flatten(plain, where=where, outcome=self.outcome)
        for key, leaf in self._leaves.items():
            saveable = leaf if isinstance(leaf, Saveable) else numpy.saveable_of(leaf, arrays[key])
            self.saveables[renamed.get(key, key)] = saveable
        self.skeletons = () if self.models == [""] and () not in self.branches else (skeleton,)
        return self

    def raise_problems(self) -> None:
        if self.problems:
            lines = (f"{key!r}: {why}." if key else f"{why}." for key, why in self.problems.items())
            raise InvalidTypeError(
                f"these cannot be {self.verb}:{bullets(lines)}{self.outcome}"
            ).at(self.where, self.problems)

    def visit(self, node: Any, path: Path) -> Any:
        """Return `node` as plain containers. What `flatten` will refuse is left as it is."""
        if isinstance(node, np.ndarray | np.generic) and not tree.is_value(node):
            self._leaves[self.keys.setdefault(path, key_of(path))] = node
            return node
        if tree.is_value(node) or id(node) in self._ancestors or len(path) >= tree.MAX_DEPTH:
            return node
        self._ancestors.add(id(node))
        try:
            if not tree.is_container(node):
                return node if isinstance(node, type) else self._adapt(node, path)
            return tree.rebuild(node, [self.visit(x, (*path, n)) for n, x in tree.children(node)])
        except CheckpointError:
            raise
        except ValueError as error:
            self.problems[key_of(path)] = str(error)
            return None
        finally:
            self._ancestors.remove(id(node))

    def _adapt(self, node: Any, path: Path) -> Any:
        if isinstance(node, Saveable):
            return self.add_leaf(node, path)
        if isinstance(node, PerRank):
            return self._add_branch(per_rank(node, path, self._place, self.restoring), path)
        if saveable := _variable(node):
            self._variables.append((path, node, ref := self.add_leaf(saveable, path)))
            return ref
        for adapter in _ADAPTERS:
            if saveable := adapter.saveable(node):
                return self.add_leaf(saveable, path)
            if branch := adapter.branch(node, path, self._as_objects, self.restoring):
                return self._add_branch(branch, path)
            if adapter.is_object(node):
                return self._add_objects(node, path)
        return node

    def add_leaf(self, saveable: Saveable, path: Path) -> Ref:
        self._leaves[self.keys.setdefault(path, key_of(path))] = saveable
        return Ref(key_of(path))

    def _add_branch(self, branch: Branch, path: Path) -> Any:
        prefix = key_of((*path, ""))
        self.all_branches.append((path, branch))
        self.models += [prefix] * (branch.is_model and not branch.build)
        if branch.is_table:
            self._leaves |= {prefix + key: each for key, each in branch.children.items()}
            return {key: Ref(prefix + key) for key in branch.children}
        self.branches[path] = branch
        visited = self.visit(branch.children, path)
        return Fields.of(branch.header, visited) if branch.header else visited

    def _add_objects(self, holder: object, path: Path) -> dict[str, Ref]:
        done = len(self.objects.found)
        self.objects.add(holder, path)
        notes = (
            each.among_objects(self.objects.found[done:], self.restoring) for each in _ADAPTERS
        )
        self.all_branches += ((path, branch) for branch in notes if branch)
        self._holders.append((path, {}))
        return self._holders[-1][1]

    def _join_objects(self) -> dict[str, str]:
        """Give objects their keys. Beside them, a variable in the tree joins the graph too."""
        if not self._holders or self.problems:
            return {}
        nodes = [self.objects.add(variable, path) for path, variable, _ in self._variables]
        self.objects.add_slots(lambda holder, others: _adapter_of(holder).slots(holder, others))
        found, renamed = self.objects.finish(_variable), {}
        for node, (path, _, ref) in zip(nodes, self._variables, strict=True):
            renamed[ref.key] = self.keys[path] = self.objects.keys[node]
            ref.key = self.keys[path]
        for path, refs in self._holders:
            prefix = "".join(f"{escape(str(step))}/" for step in path)
            own = (key for key in self.objects.keys.values() if key.startswith(prefix))
            refs.update((key.removeprefix(prefix), Ref(key)) for key in own)
            self.models.append(prefix)
        for key in self._leaves.keys() & found:
            self.problems[key] = "the objects in the tree need this key. Rename it"
        self.saveables |= found
        self._note_unreached()
        return renamed

    def _note_unreached(self) -> None:
        """Refuse the variables that a graph of objects leaves out, which would be lost unseen."""
        advice = "Save the model itself, in the native format and outside any TensorFlow object"
        for path, branch in self.all_branches:
            for name in (name for name, x in branch.required if id(x) not in self.objects.nodes):
                key = key_of((*path, name))
                if self.restoring:
                    self.restoring.mismatch("missing", key, f"{key!r} {branch.why_unreached}")
                else:
                    self.problems[key] = f"it {branch.why_unreached}. {advice}"

    @cached_property
    def keys_by_identity(self) -> dict[Hashable, list[str]]:
        groups = defaultdict(list)
        for key, saveable in self.saveables.items():
            if saveable.identity is not None:
                groups[saveable.identity].append(key)
        return dict(groups)

    def ties(self) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(keys) for keys in self.keys_by_identity.values() if len(keys) > 1)

    def origin(self) -> Origin:
        """Return what a checkpoint records of the tree's models."""

        def first_key(identity: Hashable) -> str:
            return self.keys_by_identity.get(identity, [""])[0]

        parts = [each.origin(key_of((*path, "")), first_key) for path, each in self.all_branches]
        return registry.joined_origin(self.saveables, parts, self.ties())
