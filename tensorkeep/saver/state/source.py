"""What a checkpoint holds once the rules have applied, for objects that must take its form.

A fresh optimizer has no state and a list of losses may be empty, so these cannot be templates as
they are: they first grow what the checkpoint has for them.
"""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from tensorkeep import keras_layout, tree
from tensorkeep.formats import Reader
from tensorkeep.graph_mapping import roles
from tensorkeep.graph_mapping.graph import VARIABLE_SUFFIX
from tensorkeep.graph_mapping.rules.operations import Rule, apply_rules
from tensorkeep.graph_mapping.table import Item
from tensorkeep.graph_mapping.values import stored_in
from tensorkeep.saver.engine.computed import table_of
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import Path, Ref, key_of

ABSENT = object()

#: What the reader of torch files leaves where it would have had to run code.
_NOT_LOADED = re.compile(r"<.*, not loaded>")


class Source:
    def __init__(self, reader: Reader, rules: Sequence[Rule]) -> None:
        self.reader = reader
        self.rules = rules
        self._table = table = table_of(reader)
        before = {item: item.key for item in table.items}
        apply_rules(table, rules, reader.path)
        self._moved = before != {item: item.key for item in table.items}
        #: What each key was before the rules, where it was anything.
        self.stored_keys = {item.key: before[item] for item in table.items if item in before}
        self.has_graph = table.root is not None
        #: How each tensor is made from the stored ones.
        self.made = {item.key: item.value for item in table.items if item.value}
        self.tensors = {key: value.info for key, value in self.made.items()}
        #: The leaves that are not tensors.
        self.values = {i.key: tree.unflatten(i.leaf, {}) for i in table.items if i.value is None}

    @cached_property
    def _purposes(self) -> dict[Item, roles.Purpose]:
        return roles.classify(self._table)

    @cached_property
    def optimizer_keys(self) -> frozenset[str]:
        """The keys that hold an optimizer's state, by any framework's habits."""
        return frozenset(i.key for i, of in self._purposes.items() if of.of_optimizer or i.owner)

    @cached_property
    def dispensable(self) -> frozenset[str]:
        """The keys that a model need have no place for, such as metrics."""
        return frozenset(i.key for i, purpose in self._purposes.items() if purpose.role == "buffer")

    @cached_property
    def has_slots(self) -> bool:
        return any(self.tensors[key].shape for key in self.optimizer_keys & self.tensors.keys())

    def has_slots_for(self, model: str) -> bool:
        """`model` is a key prefix. Its optimizer may be stored unbuilt, beside others that are."""
        own = f"{model}optimizer/"
        keys = [k for k in self.tensors if k.startswith(own) or f"/.OPTIMIZER_SLOT/{own}" in k]
        return self.has_slots and (not keys or any(self.tensors[key].shape for key in keys))

    def attribute(self, group: str, name: str) -> str:
        """Return the text of an HDF5 attribute, or nothing."""
        attributes = self.reader.index.origin.attributes
        with suppress(ValueError, TypeError, AttributeError):
            return "".join(keras_layout.texts(attributes, group, name))
        return ""

    @cached_property
    def by_top_name(self) -> dict[str, set[str]]:
        """The stored keys under each first step of a path."""
        found: dict[str, set[str]] = defaultdict(set)
        for item, label in self._table.labels().items():
            if item.value and "/" in label:
                found[label.partition("/")[0]].update(s.key for s in stored_in(item.value))
        return found

    @cached_property
    def _of_torch(self) -> Set[str]:
        return set(self.reader.index.origin.order)

    def is_torch(self, key: str) -> bool:
        """Tell whether a tensor was torch's, rather than a NumPy array that was saved beside it."""
        is_other = self._of_torch and key in self.reader.tensors and key not in self._of_torch
        return self.reader.index.origin.framework == "torch" and not is_other

    def made_only_of(self, stored: Set[str]) -> list[str]:
        """Return the tensors that the rules made from none but these stored keys."""
        return [k for k, value in self.made.items() if {s.key for s in stored_in(value)} <= stored]

    def scalar(self, key: str) -> TensorInfo | None:
        """Describe the tensor of one number that is at `key`, if there is one."""
        info = self.tensors.get(key) or self.tensors.get(key + VARIABLE_SUFFIX)
        return info if info and info.itemsize and not info.shape else None

    @cached_property
    def _outline(self) -> Any:
        skeletons = () if self._moved else self.reader.index.tree
        return tree.unflatten(skeletons[0], None) if skeletons else ABSENT

    @cached_property
    def _keys(self) -> list[str]:
        return sorted([*self.tensors, *self.values])

    def names_in(self, path: Path) -> list[str]:
        """Return the names of the tensors that lie directly at `path`, and that a model needs."""
        prefix = key_of((*path, ""))
        keys = (key for key in self.keys_under(path) if key in self.tensors)
        names = (key.removeprefix(prefix) for key in keys if key not in self.dispensable)
        return [name for name in names if "/" not in name]

    def keys_under(self, path: Path) -> Iterator[str]:
        prefix = key_of((*path, ""))
        later = self._keys[bisect.bisect_left(self._keys, prefix) :]
        return takewhile(lambda key: key.startswith(prefix), later)

    def is_record(self, node: Any, depth: int = 0) -> bool:
        """Tell whether a stored tree holds only values, scalars, and lists of anything."""
        if isinstance(node, Ref):
            return self.scalar(node.key) is not None
        if not isinstance(node, dict):
            return isinstance(node, list) or is_plain(node)
        return depth < tree.MAX_DEPTH and all(self.is_record(x, depth + 1) for x in node.values())

    def subtree(self, path: Path) -> Any:
        """Return what is stored at `path`, with a `Ref` for each tensor, or else ABSENT."""
        node = self._outline
        for step in path:
            node = _child(node, step)
        if node is not ABSENT and not (isinstance(node, dict) and any("/" in str(k) for k in node)):
            return node
        # A flat table has only its keys to show for the containers.
        prefix, root = key_of((*path, "")), _Unknown()
        for key in self.keys_under(path):
            *steps, last = map(_step, key.removeprefix(prefix).split("/", tree.MAX_DEPTH // 2))
            holder = root
            for step in steps:
                holder = holder.setdefault(step, _Unknown()) if type(holder) is _Unknown else holder
            if type(holder) is _Unknown:
                holder[last] = self.values.get(key, Ref(key))
        return root or ABSENT


class _Unknown(dict[Any, Any]):
    """A container that may have been a dict or a list."""


def _step(text: str) -> str | int:
    return int(text) if re.fullmatch("0|[1-9][0-9]{0,17}", text) else text


def _child(node: Any, step: str | int) -> Any:
    if isinstance(node, dict):
        return node.get(step, node.get(str(step), node.get(_step(str(step)), ABSENT)))
    if isinstance(node, list | tuple) and isinstance(step, int) and 0 <= step < len(node):
        return node[step]
    return ABSENT


def is_placeholder(value: object) -> bool:
    return isinstance(value, str) and _NOT_LOADED.fullmatch(value) is not None


def is_plain(node: Any, depth: int = 0) -> bool:
    """Tell whether a tree has only numbers, text and None for leaves."""
    if not tree.is_container(node) and not isinstance(node, _Unknown):
        return tree.is_value(node) and not is_placeholder(node)
    children = node.values() if isinstance(node, dict) else node
    return depth < tree.MAX_DEPTH and all(is_plain(child, depth + 1) for child in children)


def is_history(node: Any, depth: int = 0) -> bool:
    """Tell whether a live tree has no leaves but values and NumPy's scalars."""
    if not tree.is_container(node):
        return tree.is_value(node) or isinstance(node, np.generic)
    children = node.values() if isinstance(node, dict) else node
    return depth < tree.MAX_DEPTH and all(is_history(child, depth + 1) for child in children)


def shaped(
    own: Any, stored: Any, path: Path, tensor: Callable[[Ref, Path], object], shrink: bool = False
) -> Any:
    """Return a tree of `stored`'s form, with `own`'s kinds of containers and tensors.

    Without `shrink`, the tensors that only `own` has stay in it, to be found missing. `tensor`
    gives a stand-in for each that only `stored` has.
    """
    if isinstance(stored, Ref):
        return tensor(stored, path) if own is ABSENT or is_plain(own) else own
    if is_placeholder(stored) and own is not ABSENT:
        return own
    if not isinstance(stored, dict | list | tuple):
        return stored
    if (
        type(stored) is _Unknown
        and not isinstance(own, dict)
        and {*stored} == {*range(len(stored))}
    ):
        stored = [stored[place] for place in range(len(stored))]
    if isinstance(stored, dict):
        ours = own if isinstance(own, dict) else {}
        names = {str(name): name for name in ours}
        items = {}
        for step, child in stored.items():
            name: Any = names.get(str(step), step) if type(stored) is _Unknown else step
            items[name] = shaped(ours.get(name, ABSENT), child, (*path, name), tensor, shrink)
        items |= {
            name: x for name, x in ours.items() if not (name in items or shrink or is_plain(x))
        }
        return type(ours)(items) if tree.is_container(ours) else items
    others = own if isinstance(own, list | tuple) else stored[:0]
    children = [
        shaped(_child(others, i), x, (*path, i), tensor, shrink) for i, x in enumerate(stored)
    ]
    children += [child for child in others[len(stored) :] if not (shrink or is_plain(child))]
    if hasattr(others, "_fields") and len(others) == len(children):
        return type(others)(*children)
    return tuple(children) if isinstance(others, tuple) else children
