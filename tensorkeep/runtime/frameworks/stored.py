"""What a checkpoint holds, for objects that must take its form before they can be restored.

A fresh optimizer has no state and a list of losses may be empty, so these cannot be templates as
they are: they first grow what the checkpoint has for them.
"""

from __future__ import annotations

import bisect
import enum
import re
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from tensorkeep import tree
from tensorkeep.origin import Origin
from tensorkeep.records import kinds
from tensorkeep.records.kinds import Fields
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import Path, Ref, key_of

ABSENT = object()
#: What the reader of torch files leaves where it would have had to run code.
_NOT_LOADED = re.compile(r"<.*, not loaded>")


@dataclass(kw_only=True)
class StoredTree(ABC):
    """A checkpoint's keys once any rules have applied, without the values of its tensors."""

    path: str
    origin: Origin
    tensors: Mapping[str, TensorInfo]
    #: The leaves that are not tensors.
    values: Mapping[str, Any]
    #: What each key was before the rules, where it was anything.
    stored_keys: Mapping[str, str]
    #: The skeleton of its containers, if it has one and the rules have moved no key.
    skeletons: Sequence[tree.Skeleton]

    @property
    @abstractmethod
    def optimizer_keys(self) -> Set[str]:
        """The keys that hold an optimizer's state."""

    @property
    @abstractmethod
    def dispensable(self) -> Set[str]:
        """The keys that a model need have no place for, such as metrics."""

    @abstractmethod
    def file_beside(self, name: str) -> bytes | None:
        """Return a small file from the checkpoint's folder, if it is there."""

    @property
    @abstractmethod
    def outline(self) -> Any:
        """The stored tree with a `Ref` for each tensor, or ABSENT if there is no skeleton."""

    @cached_property
    def has_slots(self) -> bool:
        return any(self.tensors[key].shape for key in self.optimizer_keys & self.tensors.keys())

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
        keys = self._keys
        later = (keys[place] for place in range(bisect.bisect_left(keys, prefix), len(keys)))
        return takewhile(lambda key: key.startswith(prefix), later)

    def subtree(self, path: Path) -> Any:
        """Return what is stored at `path`, with a `Ref` for each tensor, or else ABSENT."""
        node = self.outline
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


class Holder:
    """An object of tensorkeep's own in a tree, whose children an adapter gives."""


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


def has_only_values(node: Any, *, scalars: bool = False) -> bool:
    """Tell whether a tree's leaves are all plain values or, with `scalars`, NumPy's too."""

    def opens(each: object) -> bool:
        return type(each) is _Unknown or (tree.is_container(each) and type(each) is not Fields)

    found = tree.leaves(node, opens)
    if scalars:
        return all(tree.is_value(leaf) or isinstance(leaf, np.generic) for leaf in found)
    return all(tree.is_value(leaf) and not is_placeholder(leaf) for leaf in found)


def shaped(
    own: Any, stored: Any, path: Path, tensor: Callable[[Ref, Path], object], shrink: bool = False
) -> Any:
    """Return a tree of `stored`'s form, with `own`'s kinds of containers and tensors.

    Without `shrink`, the tensors that only `own` has stay in it, to be found missing. `tensor`
    gives a stand-in for each that only `stored` has.
    """
    if isinstance(stored, Ref):
        return tensor(stored, path) if own is ABSENT or has_only_values(own) else own
    if is_placeholder(stored) and own is not ABSENT:
        return own
    if tree.is_value(stored):  # A wrong enum is refused, but an object's code may convert the rest.
        return kinds.same_kind(own, stored) if _are_enums(own, stored) else stored
    # These take the stored form when they are opened.
    if isinstance(own, Holder) or not (tree.is_value(own) or kinds.kind_of(own) is None):
        return own
    is_record = type(stored) is Fields and not tree.is_container(own)
    if is_record and (blank := stored.blank()) is not None:
        return blank
    if (
        type(stored) is _Unknown
        and not isinstance(own, dict)
        and {*stored} == {*range(len(stored))}
    ):
        stored = [stored[place] for place in range(len(stored))]
    if isinstance(stored, dict):
        kind = type(stored) if type(stored) in (Counter, OrderedDict) else dict
        ours = own if isinstance(own, dict) else kind()
        names = {str(name): name for name in ours}
        # DCP turns integer keys into text, such as the milestones of a scheduler.
        is_numbered = set(map(type, ours)) == {int}
        items = {}
        for step, child in stored.items():
            name: Any = names.get(str(step), step) if type(stored) is _Unknown else step
            if is_numbered and type(name) is str and _step(name) not in stored:
                name = _step(name)
            items[name] = shaped(ours.get(name, ABSENT), child, (*path, name), tensor, shrink)
        items |= {
            name: x
            for name, x in ours.items()
            if not (name in items or shrink or has_only_values(x))
        }
        return type(ours)(items) if tree.is_container(ours) else items
    others = own if isinstance(own, list | tuple) else stored[:0]
    form = others if others is own else stored
    children = [
        shaped(_child(others, i), x, (*path, i), tensor, shrink) for i, x in enumerate(stored)
    ]
    children += [child for child in others[len(stored) :] if not (shrink or has_only_values(child))]
    if hasattr(form, "_fields") and len(form) == len(children):
        return tree.rebuild(form, children)
    return tuple(children) if isinstance(others, tuple) else children


def _are_enums(*values: object) -> bool:
    return all(isinstance(each, enum.Enum) for each in values)
